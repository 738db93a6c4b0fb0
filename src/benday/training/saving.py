"""A training session's weights and state: reading, replacing, saving and loading them."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from benday.errors import InputError
from benday.files import as_path
from benday.ir.types import INT64, Array
from benday.runtime.ports import Port
from benday.training import resuming, state
from benday.training.arguments import signed_seed
from benday.training.parallel.distributed import DataParallel
from benday.training.runs import RunRecord
from benday.training.sources.assignable import require_assignable
from benday.training.step_builder import StepBuilder, Task
from benday.training.stepping import Stepping
from benday.training.weights.ties import with_copies

_PENDING_ON_RANKS = (
    "the saved model lacks the last {} step(s), whose gradients are pending on several ranks; "
    "save after a step that updates, or after fit"
)


class Saving(Stepping):
    """The part of `TrainingSession` that reads and writes its variables."""

    _run: RunRecord | None
    _saved_at: int | None
    """The step after which the model was last saved."""

    def weights(self) -> dict[str, Array]:
        """Copies of the trainable weights, in the file's names, shapes and types."""
        with self._program_cache.lock:
            return {name: self._program_cache.memory.read(name) for name in self._builder.weights}

    def set_weights(self, values: Mapping[str, Any]) -> None:
        """Replace some weights, trained or frozen: all of these, or none if any does not fit.

        Only the first time that a frozen weight is set does the next step compile.
        """
        new: dict[str, Array] = {}

        def convert() -> dict[str, Any]:
            if not isinstance(values, Mapping):
                raise InputError(f"the weights cannot be {values!r:.60}", "give a dict by name")
            builder, changing = self._builder, set(self._builder.changing)
            others = dict.fromkeys(name for name in values if name not in changing)
            require_assignable(others, builder.source, {} if builder.untied else builder.usage.ties)
            for name, value in values.items():
                type, _ = builder.source.stored(name)
                new[name] = Port(name, type.dtype, tuple(state.sizes(type))).converted(value)
            return {"the weights that are set": sorted(new)}

        with self._program_cache.lock:
            if (replicas := self._replicas) is None:
                convert()
            else:
                replicas.require_equal(replicas.together("set_weights", convert))
                new = {name: np.array(new[name]) for name in sorted(new)}
                replicas.broadcast(new.values())
            if fresh := new.keys() - self._builder.changing:
                assigned = [*self._builder.assigned, *fresh]
                self._switch_to(dataclasses.replace(self._builder, assigned=assigned))
            masters = {
                state.slot(state.MASTER, name): self._master_for(name, new[name])
                for name in self._builder.mastered & new.keys()
            }
            self._program_cache.memory.write(new | masters)
            self._saved_at = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the given model with all that has been trained. With replicas, rank 0 does.

        If gradients are pending, the file has their update. The session goes on accumulating.
        """
        if self._builder.rank:
            return
        with self._program_cache.lock:
            steps, pending, updated = self.steps, self._count(state.PHASE), {}
            if pending and self._processes.size > 1:
                warnings.warn(_PENDING_ON_RANKS.format(pending), UserWarning, stacklevel=2)
            elif pending and self._builder.weights:
                results = self._programs.run_aside(Task.PREVIEW, self._numbers_for_pending())
                updated = dict(zip(self._builder.weights, results, strict=True))
            weights = self._current(updated)
        self._builder.source.save(path, weights)
        self._saved_at = steps

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write all that `load_checkpoint` needs to go on with the same bits."""
        with self._program_cache.lock:
            self._declare_slots()
            run, arrays = self._run.stored() if self._run else (None, {})
            facts = {"run": run, "saved": self._saved_at == self.steps}
            memory = self._program_cache.memory
            resuming.save(path, self._builder, memory, self._processes, facts, arrays)

    def load_checkpoint(self, path: str | os.PathLike[str], **overrides: Any) -> None:
        """Go on from a checkpoint. A damaged or mismatched one changes nothing.

        The optimizer's settings, `seed`, and the session's settings for accumulating, clipping,
        scaling and rounding become the checkpoint's, except those that are given here.
        """
        with self._program_cache.lock:
            builder, values, facts, of_run = resuming.load(path, self._builder, self._processes)
            if "seed" in overrides:
                values[state.SEED] = np.array(signed_seed(overrides.pop("seed")), INT64)
            for name in resuming.SETTINGS.keys() & overrides.keys():
                setattr(builder, name, resuming.SETTINGS[name](overrides.pop(name)))
            if overrides and builder.optimizer is None:
                raise InputError(f"this session has no optimizer to take {list(overrides)}")
            for name, value in overrides.items():
                setattr(builder.optimizer, name, value)
            if builder.optimizer:
                # These fail for a rate that only the other process had, and for a bad pattern.
                builder.optimizer._scalars(facts["updates"], 0)
                builder.groups()
            self._adopt(builder, values)
            self._run = facts["run"] and RunRecord.restored(facts["run"], of_run)
            self._saved_at = self.steps if facts["saved"] else None

    def load_exported(self, path: str | os.PathLike[str]) -> None:
        """Go on from the file that an exported library has saved. The settings stay as they are."""
        if self._parallel is not None:
            raise InputError(
                "a session with replicas cannot load a library's file",
                hint="load it into a session without, and save a checkpoint from that",
            )
        with self._program_cache.lock:
            builder, values = resuming.load_exported(as_path(path), self._builder)
            self._program_cache.memory.declare_values(values)
            self._adopt(builder, values)
            self._run = self._saved_at = None

    def _adopt(self, builder: StepBuilder, values: dict[str, Array]) -> None:
        earlier, memory, mastered = self._builder, self._program_cache.memory, builder.mastered
        if builder.optimizer and earlier.optimizer:
            # The user may hold the optimizer, to change its rate.
            vars(earlier.optimizer).update(vars(builder.optimizer))
            builder.optimizer = earlier.optimizer
        self._switch_to(builder)
        if self._parallel and builder.weights != earlier.weights:
            self._parallel = DataParallel(self._parallel.replicas, self._programs)
        self._declared_for = None
        self._declare_slots()
        # State that the checkpoint lacks, such as a momentum that is switched on later, is fresh.
        fresh = state.first_slots(builder.updated, self._slots)
        for name, type in builder.weights.items():
            master = state.slot(state.MASTER, name)
            if name in mastered:
                whole = values.get(master, values[name])
                values[master] = builder.own(whole.astype(state.wide(type).dtype, copy=False))
            else:
                values.pop(master, None)
        memory.write(fresh | values)
        self._seed_graph()

    def _switch_to(self, builder: StepBuilder) -> None:
        stored = {name: builder.source.stored(name) for name in builder.changing}
        state.declare(self._program_cache.memory, stored)
        if builder.form != self._builder.form:
            self._program_cache.kept.clear()
        self._programs.builder = builder

    def _seed_graph(self) -> None:
        """An `Ir` from `benday.load` has a variable of its own for the seed."""
        self._program_cache.memory.seed(self._count(state.SEED) + (self._builder.rank << 64))

    def _master_for(self, name: str, value: Array) -> Array:
        """An element that is set to what it was keeps the progress that its type cannot show."""
        memory, own = self._program_cache.memory, self._builder.own
        bits, value = f"u{value.itemsize}", own(value)
        unchanged = value.view(bits) == own(memory.peek(name)).view(bits)
        master = memory.peek(state.slot(state.MASTER, name))
        return np.where(unchanged, master, value.astype(master.dtype))

    def _current(self, updated: Mapping[str, Array]) -> dict[str, Array]:
        """What differs from the given model. `updated` replaces some of the variables' values."""
        memory, builder = self._program_cache.memory, self._builder
        values = {x: updated[x] if x in updated else memory.read(x) for x in builder.changing}
        return with_copies(values, builder.ties)
