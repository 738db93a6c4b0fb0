"""A session's state as a checkpoint's arrays, and back."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from benday.errors import CheckpointError
from benday.ir.types import Array, TensorType
from benday.runtime.session import Workshop
from benday.runtime.store import Store
from benday.training import checkpoints, state
from benday.training.problem import Problem, loss_reads
from benday.training.replicas import Replicas

Path = str | os.PathLike[str]

_WEIGHTS = "weights/"


def _stored_types(problem: Problem, restored: Sequence[str]) -> dict[str, TensorType]:
    others = {name: problem.source.stored(name)[0] for name in restored}
    return {**problem.weights, **problem.statistics, **others}


def _variables(problem: Problem, restored: Sequence[str]) -> dict[str, tuple[str, TensorType]]:
    """For each array of a checkpoint but the pending gradients: its variable and its type."""
    found = {}
    for name, type in _stored_types(problem, restored).items():
        has_master = problem.optimizer and name in problem.weights and state.wide(type) != type
        variable = state.slot(state.MASTER, name) if has_master else name
        found[_WEIGHTS + name] = variable, state.wide(type)
    for kind in problem.optimizer._slots() if problem.optimizer else ():
        for name, type in problem.weights.items():
            found[f"optimizer/{kind}/{name}"] = state.slot(kind, name), state.wide(type)
    return found


def _counter_name(variable: str) -> str:
    return variable.removeprefix(state.PREFIX)


def save(
    path: Path, problem: Problem, store: Store, replicas: Replicas | None, given: dict[str, Any]
) -> None:
    """`given` holds the optimizer's settings as they were when the session was made."""
    facts: dict[str, Any] = {_counter_name(x): int(store.read(x)) for x in state.COUNTERS}
    if facts["stateful_updates"] == facts["updates"]:
        del facts["stateful_updates"]
    arrays = {}
    if facts["phase"]:
        if replicas:
            replicas.together("save_checkpoint", lambda: None)
        for name in problem.weights:
            own = store.home(state.slot(state.PENDING, name))
            for rank, pending in enumerate(replicas.gather(own) if replicas else [own]):
                arrays[f"pending/{rank}/{name}"] = pending
    if replicas and replicas.rank:
        return
    for key, (variable, type) in _variables(problem, problem.source.restored).items():
        arrays[key] = store.home(variable).astype(type.dtype, copy=False)
    settings = dataclasses.asdict(problem.optimizer) if problem.optimizer else {}
    facts["ranks"] = replicas.size if replicas else 1
    facts["optimizer"] = _optimizer_name(problem)
    facts["changed"] = {name: value for name, value in settings.items() if value != given[name]}
    if problem.source.restored:
        facts["restored"] = problem.source.restored
    checkpoints.write(path, arrays, facts)


def _optimizer_name(problem: Problem) -> str:
    return type(problem.optimizer).__name__ if problem.optimizer else "no optimizer"


def _read(
    path: Path, problem: Problem, patterns: Sequence[str] | None
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Among the facts, "restored" lists the stored constants that this session does not train."""
    arrays, facts = checkpoints.read(path)
    if facts["optimizer"] != _optimizer_name(problem):
        raise CheckpointError(
            f"checkpoint {os.fspath(path)!r} was trained with {facts['optimizer']}, but this "
            f"session has {_optimizer_name(problem)}",
            hint="use the same optimizer; to change it, carry the weights over with set_weights",
        )
    source, writer = problem.source, _resumed(problem, facts)
    stateful = any(key.startswith("optimizer/") for key in arrays)
    facts["stateful_updates"] = facts.get("stateful_updates", facts["updates"]) if stateful else 0
    stored = {key.removeprefix(_WEIGHTS) for key in arrays if key.startswith(_WEIGHTS)}
    own = {*problem.weights, *problem.statistics}
    restored = [x for x in facts.get("restored", ()) if x in source.stored_names() and x not in own]
    if stored != {*own, *restored} and not restored:
        earlier = source.trained_by_first_release(loss_reads(problem.loss, source), patterns)
        if stored == {*earlier, *problem.statistics}:
            writer = dataclasses.replace(writer, weights={x: source.stored(x)[0] for x in earlier})
    types = {key: type for key, (_, type) in _variables(writer, restored).items()}
    for rank in range(facts["ranks"] if facts["phase"] else 0):
        types |= {f"pending/{rank}/{x}": state.wide(type) for x, type in writer.weights.items()}
    checkpoints.require_fit(path, arrays, types)
    return arrays, {**facts, "restored": sorted(stored - own), "fresh": sorted(own - stored)}


def _resumed(problem: Problem, facts: dict[str, Any]) -> Problem:
    optimizer = problem.optimizer and dataclasses.replace(problem.optimizer, **facts["changed"])
    return dataclasses.replace(problem, optimizer=optimizer)


def _first_arrays(problem: Problem, name: str, ranks: int) -> dict[str, Array]:
    """What a checkpoint would hold for a weight that no step has changed."""
    type, data = problem.source.stored(name)
    slots = problem.optimizer._slots() if problem.optimizer else {}
    firsts = {f"optimizer/{kind}/{name}": value for kind, value in slots.items()}
    firsts |= {f"pending/{rank}/{name}": 0 for rank in range(ranks)}
    value = data.read().astype(state.wide(type).dtype)
    return {_WEIGHTS + name: value, **{key: np.full_like(value, x) for key, x in firsts.items()}}


def load(
    path: Path,
    problem: Problem,
    workshop: Workshop,
    replicas: Replicas | None,
    patterns: Sequence[str] | None,
) -> None:
    """With replicas only rank 0 reads the file, so the others need not see it.

    A checkpoint of the first release may have trained other constants for the same `patterns`.
    Those that are no weights keep its values, and weights that it lacks start from the model's.
    """
    arrays: dict[str, Array] = {}
    source, store = problem.source, workshop.store

    def read() -> dict[str, Any]:
        if replicas and replicas.rank:
            return {}
        found, facts = _read(path, problem, patterns)
        arrays.update(found)
        ranks = facts["ranks"] if facts["phase"] else 0
        for name in facts["fresh"]:
            arrays.update(_first_arrays(_resumed(problem, facts), name, ranks))
        return facts

    facts = replicas.together("load_checkpoint", read)[0] if replicas else read()
    restored = facts["restored"]
    values = {name: np.array(facts[_counter_name(name)], np.int64) for name in state.COUNTERS}
    values |= {name: source.stored(name)[1].read() for name in source.restored}
    for key, (variable, type) in _variables(_resumed(problem, facts), restored).items():
        value = arrays.pop(key) if key in arrays else np.empty(state.sizes(type), type.dtype)
        if replicas:
            replicas.broadcast([value])
        values[variable] = value
    for name, type in _stored_types(problem, restored).items():
        master = state.slot(state.MASTER, name)
        values[name] = values[master if master in values else name].astype(type.dtype, copy=False)
    for name in problem.weights if facts["phase"] else ():
        saved = [arrays[f"pending/{rank}/{name}"] for rank in range(facts["ranks"]) if arrays]
        size = replicas.size if replicas else 1
        if saved and len(saved) != size:
            saved = [np.asarray(sum(saved)), *[np.zeros_like(saved[0])] * (size - 1)]
        values[state.slot(state.PENDING, name)] = replicas.scatter(saved) if replicas else saved[0]
    if problem.optimizer:
        for name, value in facts["changed"].items():
            setattr(problem.optimizer, name, value)
        state.declare_slots(store, problem.weights, problem.optimizer._slots())
    if restored != source.restored:
        state.declare(store, {name: source.stored(name) for name in restored})
        # The programs so far have the old constants compiled in.
        workshop.kept.clear()
        source.restored = restored
    store.write(values)
