"""The optimizer and the adapters of `benday train`, from its options and a checkpoint's facts."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import benday

OptimizerName = enum.StrEnum(
    "OptimizerName", ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Lamb"]
)
ScheduleName = enum.StrEnum("ScheduleName", ["Constant", "Cosine", "Linear"])

Facts = Mapping[str, Any]
"""Empty for a run that starts from the model."""


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def optimizer_class(choice: OptimizerName | None, facts: Facts, settings: Mapping[str, Any]) -> Any:
    choice = choice or OptimizerName.__members__.get(
        facts.get("optimizer", ""), OptimizerName.AdamW
    )
    kind = getattr(benday, choice.name)
    for name in settings.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise benday.InputError(f"{choice.name} has no {name}", hint="choose another --optimizer")
    return kind


def read_groups(options: Sequence[str] | None) -> dict[str, dict[str, Any]] | None:
    """Each is GLOB:SETTING=VALUE,... Names of tensors may hold colons, and settings do not."""
    groups: dict[str, dict[str, Any]] = {}
    for option in options or ():
        pattern, _, text = option.rpartition(":")
        try:
            pairs = [setting.split("=") for setting in text.split(",")]
            settings = {name.strip().replace("-", "_"): _value(value) for name, value in pairs}
            if not pattern:
                raise ValueError
        except ValueError:
            raise benday.InputError(
                f"cannot understand --group {option}",
                hint="write GLOB:SETTING=VALUE, as in '*bias:weight_decay=0,lr_scale=2'",
            ) from None
        groups.setdefault(pattern, {}).update(settings)
    return groups or None


def _value(text: str) -> float | bool:
    return json.loads(text.lower()) if text.strip().lower() in ("true", "false") else float(text)


def adapters(
    patterns: Sequence[str] | None, rank: int | None, alpha: float | None, facts: Facts
) -> Any:
    settings = (facts.get("adapters") or {}) | given(patterns=patterns, rank=rank, alpha=alpha)
    if settings and "patterns" not in settings:
        raise benday.InputError(
            "no product is chosen for an adapter", "add --lora, as in --lora '*attn*proj*'"
        )
    return benday.LoRA(**settings) if settings else None


class Length(NamedTuple):
    """Of a run. The end of each epoch updates from the gradients that are pending."""

    epochs: int
    batches: int
    """In an epoch."""
    accumulate: int

    def updates_after(self, done: int, pending: int) -> int:
        epoch = max(done - 1, 0) // self.batches
        rest = (epoch + 1) * self.batches - done + pending
        later = (self.epochs - epoch - 1) * math.ceil(self.batches / self.accumulate)
        return math.ceil(rest / self.accumulate) + later


class Rate(NamedTuple):
    """The options that make the learning rate."""

    lr: float | None
    schedule: ScheduleName | None
    warmup: float | None

    def completed(self, facts: Facts, resume: bool) -> Rate:
        """A new run takes a checkpoint's peak, but not its schedule, which has run its course."""
        recorded = facts.get("settings", {}).get("lr")
        # Version 1 has no rate unless the run changed it.
        has_rate = recorded is not None
        recorded = recorded if isinstance(recorded, dict) else {"peak": recorded}
        kind = recorded.get("schedule") if resume else None
        follows = bool(facts) and not resume and self.schedule not in (None, ScheduleName.Constant)
        lr = recorded.get("peak") if self.lr is None and not follows else self.lr
        lacks_peak = lr is None and (has_rate or follows)
        if lacks_peak or (kind == "function" and self.schedule is None):
            raise benday.InputError(
                "a checkpoint does not hold the schedule of a run that starts from another",
                hint="give --lr and --schedule, with the --warmup if there is one",
            )
        schedule = self.schedule or ScheduleName.__members__.get(kind or "", ScheduleName.Constant)
        if self.warmup and schedule == ScheduleName.Constant:
            raise benday.InputError("a constant rate has no warmup", "add --schedule cosine")
        warmup = recorded.get("warmup") if resume and self.warmup is None else self.warmup
        return Rate(lr, schedule, warmup)

    def over(self, length: Length, peak: float, facts: Facts, resume: bool) -> Any:
        """For `lr=`. A schedule ends with the run, however its length has been changed."""
        if self.schedule in (None, ScheduleName.Constant):
            return peak
        run = facts.get("run") or {} if resume else {}
        remaining = length.updates_after(run.get("batches", 0), facts.get("phase", 0))
        end = facts.get("updates", 0) + max(remaining, 0)
        follows = run.get("first_step") if resume else facts.get("steps")
        steps = max(length.updates_after(0, 0) if follows else end, 1)
        warmup = self.warmup or 0
        if not warmup <= steps or (warmup > 1 and warmup % 1):
            raise benday.InputError(
                f"cannot warm up for {warmup:g} of the run's {steps} updates",
                hint="give a smaller whole number, or a share such as 0.1",
            )
        count = math.ceil(warmup * steps) if warmup < 1 else int(warmup)
        assert self.schedule is not None
        schedule = getattr(benday, self.schedule.name)(peak, steps, count)
        return (lambda updates: schedule(updates - (end - steps))) if follows else schedule


def require_unchanged(options: Mapping[str, Any], facts: Facts) -> None:
    """For a run that has no step left."""
    recorded = {**facts, **facts["settings"], "seed": options.get("seed")}
    if isinstance(rate := recorded.get("lr"), dict):
        recorded["lr"] = rate.get("peak", options.get("lr"))
    for name, value in options.items():
        if recorded.get(name, value) != value:
            raise benday.InputError(
                f"the run has no step left, so {name} = {value} would change nothing",
                hint="raise --epochs",
            )
