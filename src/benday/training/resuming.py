"""A session's state as a checkpoint's arrays and facts, and back."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from benday.errors import CheckpointError
from benday.files import as_path
from benday.ir.types import Array, TensorType
from benday.memory import weights_file
from benday.runtime.session_memory import SessionMemory
from benday.training import checkpoints, state
from benday.training.arguments import largest_norm, one_of, whole
from benday.training.parallel.collectives import Collectives
from benday.training.step_builder import StepBuilder
from benday.training.updates.loss_scaling import checked_scale

Path = str | os.PathLike[str]
Types = Mapping[str, TensorType]

SETTINGS: dict[str, Callable[[Any], Any]] = {
    "accumulate": lambda value: whole("accumulate", value, 1),
    "accumulate_by": lambda value: one_of("accumulate_by", value, ["batches", "targets"]),
    "clip_norm": largest_norm,
    "loss_scale": checked_scale,
    "stochastic_rounding": bool,
}
"""Those of a session that become a loaded checkpoint's, each with its check."""

_WEIGHTS = "weights/"
_RUN = "run/"


class Restored(NamedTuple):
    builder: StepBuilder
    """With the checkpoint's settings, in an optimizer of its own."""
    values: dict[str, Array]
    """For the session's variables. Float32 copies are whole, even if the session has shares."""
    facts: dict[str, Any]
    of_run: dict[str, Array]
    """The arrays of the run's record."""


def _stored_types(builder: StepBuilder, weights: Types) -> dict[str, TensorType]:
    return {**weights, **builder.statistics, **builder.source.types(builder.assigned)}


def _variables(builder: StepBuilder, weights: Types) -> dict[str, tuple[str, TensorType]]:
    """For each array of a checkpoint but the pending gradients: its variable and its type."""
    found, mastered, slots = {}, builder.mastered, builder.slots()
    for name, type in _stored_types(builder, weights).items():
        variable = state.slot(state.MASTER, name) if name in mastered else name
        found[_WEIGHTS + name] = variable, state.wide(type)
    # The first release had no groups, and trained constants that are no weights today.
    usual = builder.optimizer._slots() if builder.optimizer else {}
    for name, type in weights.items():
        for kind in slots.get(name, usual):
            found[f"optimizer/{kind}/{name}"] = state.slot(kind, name), state.wide(type)
    return found


def _adapters(builder: StepBuilder) -> dict[str, Any] | None:
    if (lora := builder.adapters) is None:
        return None
    return {**dataclasses.asdict(lora), "patterns": list(lora.patterns)}


def _frozen_checksums(builder: StepBuilder) -> dict[str, int]:
    return {name: builder.source.checksum(name) for name in builder.frozen()}


def _counter_name(variable: str) -> str:
    return variable.removeprefix(state.PREFIX)


def _optimizer_name(builder: StepBuilder) -> str:
    return type(builder.optimizer).__name__ if builder.optimizer else "no optimizer"


def save(
    path: Path,
    builder: StepBuilder,
    memory: SessionMemory,
    processes: Collectives,
    more: Mapping[str, Any],
    of_run: Mapping[str, Array],
) -> None:
    """`more` holds the facts that the session knows."""
    facts = {_counter_name(x): memory.read(x).item() for x in (*state.COUNTERS, *state.AMOUNTS)}
    facts["pending_weight"] *= bool(facts["phase"])
    arrays = {_RUN + name: array for name, array in of_run.items()}
    shares, variables = builder.shares, _variables(builder, builder.weights)
    if shares or facts["phase"]:
        processes.together("save_checkpoint", lambda: None)
    for key, (variable, type) in variables.items():
        if shares and variable.startswith(state.PREFIX):
            arrays[key] = shares.gathered(memory.peek(variable), type)
    if facts["phase"]:
        for name in builder.weights:
            own = memory.peek(state.slot(state.PENDING, name))
            for rank, pending in enumerate(processes.gather(own)):
                arrays[f"pending/{rank}/{name}"] = pending
    if processes.rank:
        return
    builder.source.require_harmless(as_path(path))
    for key, (variable, type) in variables.items():
        if key not in arrays:
            arrays[key] = memory.peek(variable).astype(type.dtype, copy=False)
    facts |= {
        "ranks": processes.size,
        "optimizer": _optimizer_name(builder),
        "settings": builder.optimizer._stored() if builder.optimizer else {},
        **{name: getattr(builder, name) for name in SETTINGS},
        "batch_norm": "live" if builder.live_statistics else "frozen",
        "trainable": builder.patterns,
        "frozen_patterns": builder.frozen_patterns,
        "adapters": _adapters(builder),
        "stop_gradient": builder.stopped,
        "assigned": builder.assigned,
        "untied": builder.untied,
        "frozen": _frozen_checksums(builder),
    }
    checkpoints.write(path, arrays, {**facts, **more})


def exported_facts(builder: StepBuilder) -> dict[str, Any]:
    """What the weights file of a C library says of the problem."""
    return {
        "optimizer": _optimizer_name(builder),
        "adapters": _adapters(builder),
        "weights": list(builder.weights),
        "assigned": builder.assigned,
        "frozen": _frozen_checksums(builder),
    }


def load_exported(path: Path, builder: StepBuilder) -> tuple[StepBuilder, dict[str, Array]]:
    """The problem and the variables, from such a file."""
    values, facts = weights_file.read(path)
    if "weights" not in facts:
        raise CheckpointError(
            f"{os.fspath(path)!r} is of a library that does not train",
            hint="export a TrainingSession, and give the file that its library saves",
        )
    _require_optimizer(path, builder, facts["optimizer"])
    _require_adapters(path, builder, facts["adapters"])
    checkpoints.require_fit(path, {x: values[x] for x in facts["weights"]}, builder.weights)
    _require_frozen(path, builder, facts["frozen"])
    builder = dataclasses.replace(builder, assigned=facts["assigned"])
    return builder, values


def _resumed(builder: StepBuilder, facts: Mapping[str, Any]) -> StepBuilder:
    """The problem as the checkpoint has it."""
    held = builder.source.stored_names()
    return dataclasses.replace(
        builder,
        optimizer=builder.optimizer and builder.optimizer._restored(facts["settings"]),
        untied=facts["untied"],
        assigned=[name for name in facts["assigned"] if name in held],
        **{name: facts[name] for name in SETTINGS if name in facts},
    )


def _read(path: Path, builder: StepBuilder) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays and facts, checked against the problem and completed for it.

    The first release may have trained other constants for the same patterns. Those that are no
    weights keep its values, and weights that it lacks start from the model's.
    """
    arrays, facts = checkpoints.read(path)
    _require_optimizer(path, builder, facts["optimizer"])
    _require_adapters(path, builder, facts["adapters"])
    builder, source = _resumed(builder, facts), builder.source
    stored = {key.removeprefix(_WEIGHTS) for key in arrays if key.startswith(_WEIGHTS)}
    written, own = builder.weights, {*builder.weights, *builder.statistics}
    if facts["version"] == 1 and stored != own:
        reads = builder.reads.names
        earlier = source.trained_by_first_release(reads, builder.patterns)
        if stored == {*earlier, *builder.statistics}:
            written = source.types(earlier)
    ranks = facts["ranks"] if facts["phase"] else 0
    types = {key: type for key, (_, type) in _variables(builder, written).items()}
    for rank in range(ranks):
        types |= {f"pending/{rank}/{name}": state.wide(type) for name, type in written.items()}
    of_run = {
        key: TensorType(x.dtype, x.shape) for key, x in arrays.items() if key.startswith(_RUN)
    }
    checkpoints.require_fit(path, arrays, types | of_run)
    _require_frozen(path, builder, facts["frozen"])
    if not any(key.startswith("optimizer/") for key in arrays):
        facts["stateful_updates"] = 0
    for name in own - stored:
        arrays |= _first_arrays(builder, name, ranks)
    return arrays, {**facts, "assigned": sorted(stored - own), "of_run": of_run}


def _require_optimizer(path: Path, builder: StepBuilder, stored: str | None) -> None:
    if stored != _optimizer_name(builder):
        raise CheckpointError(
            f"checkpoint {os.fspath(path)!r} was trained with {stored}, but this "
            f"session has {_optimizer_name(builder)}",
            hint="use the same optimizer; to change it, carry the weights over with set_weights",
        )


def _require_adapters(path: Path, builder: StepBuilder, stored: Mapping[str, Any] | None) -> None:
    """Other patterns may match the same products, which the arrays' names then show."""
    was, now = (
        f"adapters of rank {x['rank']} and alpha {x['alpha']!r}" if x else "no adapters"
        for x in (stored, _adapters(builder))
    )
    if was != now:
        raise CheckpointError(
            f"checkpoint {os.fspath(path)!r} was trained with {was}, but this session has {now}",
            hint="give the session the same adapters",
        )


def _require_frozen(path: Path, builder: StepBuilder, checksums: Mapping[str, int]) -> None:
    source = builder.source
    for name, checksum in checksums.items():
        held = name in source.stored_names()
        if not held or source.checksum(name) != checksum:
            raise CheckpointError(
                f"checkpoint {os.fspath(path)!r} was trained beside the frozen weight {name!r}, "
                + ("which has other values in this model" if held else "which this model lacks"),
                hint="load it with the model that it was trained from",
            )


def _first_arrays(builder: StepBuilder, name: str, ranks: int) -> dict[str, Array]:
    """What a checkpoint would hold for a weight that no step has changed."""
    type, data = builder.source.stored(name)
    slots = builder.slots().get(name, {})
    firsts = {f"optimizer/{kind}/{name}": value for kind, value in slots.items()}
    firsts |= {f"pending/{rank}/{name}": 0 for rank in range(ranks)}
    value = data.read().astype(state.wide(type).dtype)
    return {_WEIGHTS + name: value, **{key: np.full_like(value, x) for key, x in firsts.items()}}


def load(path: Path, given: StepBuilder, processes: Collectives) -> Restored:
    """This changes nothing. Only rank 0 reads the file: others need not see it."""
    arrays: dict[str, Array] = {}

    def read() -> dict[str, Any]:
        if processes.rank:
            return {}
        found, facts = _read(path, given)
        arrays.update(found)
        return facts

    def received(key: str, type: TensorType) -> Array:
        value = arrays.pop(key) if key in arrays else np.empty(state.sizes(type), type.dtype)
        processes.broadcast([value])
        return value

    facts = processes.together("load_checkpoint", read)[0]
    builder = _resumed(given, facts)
    values = {name: np.array(facts[_counter_name(name)], np.int64) for name in state.COUNTERS}
    values |= {name: np.array(facts[_counter_name(name)], np.float64) for name in state.AMOUNTS}
    for key, (variable, type) in _variables(builder, builder.weights).items():
        value = received(key, type)
        values[variable] = value if key.startswith(_WEIGHTS) else builder.own(value)
    for name, type in _stored_types(builder, builder.weights).items():
        master = state.slot(state.MASTER, name)
        values[name] = values[master if master in values else name].astype(type.dtype, copy=False)
    for name, type in builder.weights.items() if facts["phase"] else ():
        keys = [f"pending/{rank}/{name}" for rank in range(facts["ranks"])]
        saved = [arrays.pop(key) for key in keys if key in arrays]
        if saved and len(saved) != processes.size:
            saved = [np.asarray(sum(saved)), *[np.zeros_like(saved[0])] * (processes.size - 1)]
        own = np.empty(state.sizes(type), state.wide(type).dtype)
        processes.scatter(saved, own)
        values[state.slot(state.PENDING, name)] = own
    of_run = {key.removeprefix(_RUN): received(key, type) for key, type in facts["of_run"].items()}
    return Restored(builder, values, facts, of_run)
