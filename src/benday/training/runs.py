"""The record of a run of `fit`, by which it can go on after a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from benday.ir.types import Array

Figures: TypeAlias = dict[str, float]


@dataclass
class RunRecord:
    """Its fields are a checkpoint's fact "run". What is None was not recorded by version 1."""

    settings: dict[str, Any] = field(default_factory=dict)
    """All that decides which rows a step sees, and what it computes from them."""
    data: dict[str, str] | None = None
    epochs: int | None = None
    first_step: int = 0
    """How many steps the session had taken before."""
    batches: int = 0
    """How many have been trained on, over all epochs."""
    streamed: int = 0
    """How many batches of a stream's first pass `stream_checksum` covers."""
    stream_checksum: int = 0
    finished: bool = False
    samples: list[list[int]] = field(default_factory=list)
    """For each rank with data of its own: the checksums of a few rows that are read on demand."""

    loss_sum: float = 0.0
    """Over the batches of the epoch that is under way, each by its weight."""
    weight_sum: float = 0.0
    stop: dict[str, Any] | None = None
    """If callbacks ended the run: their names, the step that they saw, and the epoch's figures."""

    patience: int | None = None
    best_loss: float | None = None
    waited: int = 0
    """How many epochs have ended since the best one."""
    spare: dict[str, Array] = field(default_factory=dict)
    """The best epoch's weights and statistics; or the last ones, if the session has the best."""
    has_best: bool = False
    """Whether the two have been exchanged."""

    first_settings: dict[str, str] = field(default_factory=dict)
    """In a folder's run: those of the update as they were at the start."""
    history: list[Figures] = field(default_factory=list)
    """In a folder's run only, since the seconds in it would make no two checkpoints alike."""

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """What a checkpoint holds of it: plain data, and arrays."""
        return {name: x for name, x in vars(self).items() if name != "spare"}, self.spare

    @classmethod
    def restored(cls, facts: Mapping[str, Any], arrays: Mapping[str, Array]) -> RunRecord:
        return cls(**facts, spare=dict(arrays))

    @property
    def steps(self) -> int:
        """The session's, after the run's last batch."""
        return self.first_step + self.batches

    def is_same_run(self, other: RunRecord) -> bool:
        """Either may have come further."""
        names = "first_step", "settings", "data", "first_settings"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def difference(self, settings: Mapping[str, Any], data: Mapping[str, str]) -> str | None:
        old = {**(self.data or data), **settings, **self.settings}
        return difference(old, {**data, **settings})


def difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            was, now = (side.get(name, "absent") for side in (old, new))
            return f"{name} was {was}, but now is {now}"
    return None
