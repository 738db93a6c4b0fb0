"""A session's state as a checkpoint's arrays and facts, and back."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from benday.errors import CheckpointError
from benday.files import as_path
from benday.ir.types import Array, TensorType
from benday.runtime.session_memory import SessionMemory
from benday.training import checkpoints, state
from benday.training.parallel.replicas import Replicas
from benday.training.step_builder import StepBuilder, loss_reads

Path = str | os.PathLike[str]
Types = Mapping[str, TensorType]

_WEIGHTS = "weights/"
_RUN = "run/"


class Restored(NamedTuple):
    builder: StepBuilder
    """With the checkpoint's settings, in an optimizer of its own."""
    values: dict[str, Array]
    """For the session's variables."""
    facts: dict[str, Any]
    of_run: dict[str, Array]
    """The arrays of the run's record."""


def _stored_types(builder: StepBuilder, weights: Types) -> dict[str, TensorType]:
    others = {name: builder.source.stored(name)[0] for name in builder.restored}
    return {**weights, **builder.statistics, **others}


def _variables(builder: StepBuilder, weights: Types) -> dict[str, tuple[str, TensorType]]:
    """For each array of a checkpoint but the pending gradients: its variable and its type."""
    found = {}
    for name, type in _stored_types(builder, weights).items():
        has_master = builder.optimizer and name in weights and state.wide(type) != type
        variable = state.slot(state.MASTER, name) if has_master else name
        found[_WEIGHTS + name] = variable, state.wide(type)
    for kind in builder.optimizer._slots() if builder.optimizer else ():
        for name, type in weights.items():
            found[f"optimizer/{kind}/{name}"] = state.slot(kind, name), state.wide(type)
    return found


def _counter_name(variable: str) -> str:
    return variable.removeprefix(state.PREFIX)


def _optimizer_name(builder: StepBuilder) -> str:
    return type(builder.optimizer).__name__ if builder.optimizer else "no optimizer"


def save(
    path: Path,
    builder: StepBuilder,
    memory: SessionMemory,
    replicas: Replicas | None,
    more: Mapping[str, Any],
    of_run: Mapping[str, Array],
) -> None:
    """`more` holds the facts that the session knows."""
    facts: dict[str, Any] = {_counter_name(x): int(memory.read(x)) for x in state.COUNTERS}
    arrays = {_RUN + name: array for name, array in of_run.items()}
    if facts["phase"]:
        if replicas:
            replicas.together("save_checkpoint", lambda: None)
        for name in builder.weights:
            own = memory.peek(state.slot(state.PENDING, name))
            for rank, pending in enumerate(replicas.gather(own) if replicas else [own]):
                arrays[f"pending/{rank}/{name}"] = pending
    if replicas and replicas.rank:
        return
    builder.source.require_harmless(as_path(path))
    for key, (variable, type) in _variables(builder, builder.weights).items():
        arrays[key] = memory.peek(variable).astype(type.dtype, copy=False)
    facts |= {
        "ranks": replicas.size if replicas else 1,
        "optimizer": _optimizer_name(builder),
        "settings": dataclasses.asdict(builder.optimizer) if builder.optimizer else {},
        "accumulate": builder.accumulate,
        "clip_norm": builder.clip_norm,
        "batch_norm": "live" if builder.live_statistics else "frozen",
        "trainable": builder.patterns,
        "restored": list(builder.restored),
        "tied": {name: tie.table for name, tie in builder.ties.items()},
        "frozen": {name: builder.source.checksum(name) for name in builder.frozen()},
    }
    checkpoints.write(path, arrays, {**facts, **more})


def _resumed(builder: StepBuilder, facts: Mapping[str, Any]) -> StepBuilder:
    """The problem as the checkpoint has it."""
    held = builder.source.stored_names()
    return dataclasses.replace(
        builder,
        optimizer=builder.optimizer and dataclasses.replace(builder.optimizer, **facts["settings"]),
        accumulate=facts.get("accumulate", builder.accumulate),
        clip_norm=facts.get("clip_norm", builder.clip_norm),
        untied=not facts["tied"],
        restored=[name for name in facts["restored"] if name in held],
    )


def _read(path: Path, builder: StepBuilder) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays and facts, checked against the problem and completed for it.

    The first release may have trained other constants for the same patterns. Those that are no
    weights keep its values, and weights that it lacks start from the model's.
    """
    arrays, facts = checkpoints.read(path)
    if facts["optimizer"] != _optimizer_name(builder):
        raise CheckpointError(
            f"checkpoint {os.fspath(path)!r} was trained with {facts['optimizer']}, but this "
            f"session has {_optimizer_name(builder)}",
            hint="use the same optimizer; to change it, carry the weights over with set_weights",
        )
    builder, source = _resumed(builder, facts), builder.source
    stored = {key.removeprefix(_WEIGHTS) for key in arrays if key.startswith(_WEIGHTS)}
    written, own = builder.weights, {*builder.weights, *builder.statistics}
    if facts["version"] == 1 and stored != own:
        reads = loss_reads(builder.loss, source)
        earlier = source.trained_by_first_release(reads, builder.patterns)
        if stored == {*earlier, *builder.statistics}:
            written = {name: source.stored(name)[0] for name in earlier}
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
    return arrays, {**facts, "restored": sorted(stored - own), "of_run": of_run}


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
    slots = builder.optimizer._slots() if builder.optimizer else {}
    firsts = {f"optimizer/{kind}/{name}": value for kind, value in slots.items()}
    firsts |= {f"pending/{rank}/{name}": 0 for rank in range(ranks)}
    value = data.read().astype(state.wide(type).dtype)
    return {_WEIGHTS + name: value, **{key: np.full_like(value, x) for key, x in firsts.items()}}


def load(path: Path, given: StepBuilder, replicas: Replicas | None) -> Restored:
    """This changes nothing. With replicas only rank 0 reads the file: others need not see it."""
    arrays: dict[str, Array] = {}

    def read() -> dict[str, Any]:
        if replicas and replicas.rank:
            return {}
        found, facts = _read(path, given)
        arrays.update(found)
        return facts

    facts = replicas.together("load_checkpoint", read)[0] if replicas else read()
    builder = _resumed(given, facts)
    values = {name: np.array(facts[_counter_name(name)], np.int64) for name in state.COUNTERS}
    for key, (variable, type) in _variables(builder, builder.weights).items():
        value = arrays.pop(key) if key in arrays else np.empty(state.sizes(type), type.dtype)
        if replicas:
            replicas.broadcast([value])
        values[variable] = value
    for name, type in _stored_types(builder, builder.weights).items():
        master = state.slot(state.MASTER, name)
        values[name] = values[master if master in values else name].astype(type.dtype, copy=False)
    for name, type in builder.weights.items() if facts["phase"] else ():
        keys = [f"pending/{rank}/{name}" for rank in range(facts["ranks"])]
        saved = [arrays.pop(key) for key in keys if key in arrays]
        size = replicas.size if replicas else 1
        if saved and len(saved) != size:
            saved = [np.asarray(sum(saved)), *[np.zeros_like(saved[0])] * (size - 1)]
        own = np.empty(state.sizes(type), state.wide(type).dtype) if replicas else saved[0]
        if replicas:
            replicas.scatter(saved, own)
        values[state.slot(state.PENDING, name)] = own
    of_run = {}
    for key, type in facts["of_run"].items():
        value = arrays.pop(key) if key in arrays else np.empty(state.sizes(type), type.dtype)
        if replicas:
            replicas.broadcast([value])
        of_run[key.removeprefix(_RUN)] = value
    return Restored(builder, values, facts, of_run)
