"""A step that several ranks take together.

Each rank's program only stages its gradients. The staged values are summed in place, and if all
ranks have succeeded, every rank applies the same update to the same weights. With a sharded
optimizer, each rank sums and updates only its share, and the new weights are gathered.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from benday import stopping
from benday.errors import Error
from benday.ir.types import FLOAT64, Array, is_float
from benday.runtime.session_memory import Storage
from benday.training import graphs, state
from benday.training.batches import rows_of
from benday.training.feeding import Prepared
from benday.training.parallel.collectives import Collectives
from benday.training.parallel.overlap import Overlap
from benday.training.programs import Programs, StepCall
from benday.training.step_builder import Request, StepBuilder, Task


class DataParallel:
    """One rank's part. MPI reads and writes the variables through mappings of their storage."""

    def __init__(self, replicas: Collectives, programs: Programs) -> None:
        self.replicas, self.programs = replicas, programs
        self.memory = programs.program_cache.memory
        weights, statistics = self.builder.weights, self.builder.statistics
        self.staged = self._flatten(state.STAGED) if self.builder.optimizer else []
        self.pending = self._flatten(state.PENDING) if self.builder.optimizer else []
        names = [state.slot(state.STAGED, name) for name in weights if self.staged]
        if shares := self.builder.shares:
            values = {name: self.memory.read(name) for name in weights}
            shares.lay_out(self.memory, weights)
            self.memory.write(values)
        self.overlap: Overlap | None = None
        if replicas.may_overlap and self.memory.backend.shares_memory and not shares:
            flats = [x.array(self.memory.backend.download(x.block)) for x in self.staged]
            self.overlap = Overlap(replicas, flats, {x: self.memory.peek(x) for x in names})
        state.flatten(self.memory, {state.slot(state.STAGED, x): t for x, t in statistics.items()})
        with self.memory.lock:
            self.memory.changing(frozenset([*weights, *statistics]))
            for name in (*weights, *statistics):
                with self.memory.mapped([self.memory.storage(name)]) as arrays:
                    replicas.broadcast(arrays)

    @property
    def builder(self) -> StepBuilder:
        return self.programs.builder

    def _flatten(self, kind: str) -> list[Storage]:
        types = {state.slot(kind, x): state.wide(t) for x, t in self.builder.weights.items()}
        shares = self.builder.shares
        return shares.lay_out(self.memory, types) if shares else state.flatten(self.memory, types)

    def shares(
        self, task: str, prepare: Callable[[], Prepared], settings: Mapping[str, Any]
    ) -> tuple[dict[str, Array] | None, float, float]:
        """This rank's feeds, its loss's factor in the whole batch's, and that batch's weight."""
        mine: list[Prepared] = []

        def announce() -> tuple[float, Mapping[str, Any]]:
            mine.append(prepare())
            return mine[0][1], settings

        weights, given = zip(*self.replicas.together(task, announce), strict=True)
        self.replicas.require_equal(list(given))
        values, weight = mine[0]
        if getattr(self.builder.loss, "reduction", "mean") == "sum":
            return values, 1, 1
        return values, weight / (sum(weights) or 1), sum(weights)

    def step(
        self,
        values: dict[str, Array] | None,
        share: float,
        request: Request,
        numbers: dict[str, Array],
        total: float | None,
    ) -> list[Array]:
        """The whole batch's loss, then this rank's fetched tensors.

        `total` is the weight of the gradients that then are pending, or None if the step updates.
        """
        last = total is None
        results: list[Array] = []
        request = request if last else request._replace(task=Task.STAGE_PENDING)
        compiled = functools.cache(
            lambda: None if values is None else self.programs.call(request, values | numbers)
        )

        def run(call: StepCall | None) -> None:
            results[:] = self._stage_nothing() if call is None else call.run()

        agreed = self.overlap.agree(compiled) if last and self.overlap else None

        def stage() -> tuple[float, int]:
            if self.overlap and agreed:
                self.overlap.run(compiled(), agreed, run)
            else:
                run(compiled())
            return (0, 0) if values is None else (float(results[0]) * share, rows_of(values))

        losses, rows = zip(*self.replicas.together("a step's gradients", stage), strict=True)
        if last:
            with self._undivided():
                statistics = self._mean_statistics(rows)
                if not agreed:
                    self._add_up(state.STAGED, self.staged)
                self._update(Task.APPLY, numbers)
                if self.builder.loss_scale == "dynamic":
                    statistics[state.LAST_SCALE] = numbers[graphs.SCALE]
                self.memory.write(statistics)
        else:
            statistics = self._mean_statistics(rows)
            self._copy(self.staged, self.pending)
            statistics |= {x: self.memory.read(x) + 1 for x in (state.STEPS, state.PHASE)}
            statistics[state.PENDING_WEIGHT] = np.array(total, FLOAT64)
            self.memory.write(statistics)
        return [np.array(sum(losses)), *results[1:]]

    def flush(self, numbers: dict[str, Array]) -> None:
        """Update from the gradients that are pending on all ranks."""
        self.replicas.together("the last update of an epoch", lambda: None)
        with self._undivided():
            self._copy(self.pending, self.staged)
            self._add_up(state.PENDING, self.pending)
            try:
                self._update(Task.FLUSH, numbers)
            except Error:
                self._copy(self.staged, self.pending)
                raise

    @contextlib.contextmanager
    def _undivided(self) -> Iterator[None]:
        """Ctrl-C waits for a sharded update, since a rank's weights need the shares of all."""
        if self.builder.shares is None:
            yield
            return
        with stopping.signals_held():
            # A rank that passes this knows that no other can be interrupted any more.
            self.replicas.together("the start of an update", lambda: None)
            yield

    def _stage_nothing(self) -> list[Array]:
        begun = self.memory.peek(state.PHASE) > 0
        if begun:
            self._copy(self.pending, self.staged)
            return []
        with self.memory.mapped(self.staged) as flats:
            for flat in flats:
                flat[:] = 0
        return []

    def _add_up(self, kind: str, storages: list[Storage]) -> None:
        if self.builder.shares:
            with self._rows(state.slot(kind, name) for name in self.builder.weights) as rows:
                self.replicas.reduce_scatter(rows)
        else:
            with self.memory.mapped(storages) as flats:
                self.replicas.all_reduce(flats)

    def _update(self, task: Task, numbers: dict[str, Array]) -> None:
        if self.builder.shares is None:
            self.programs.run_aside(task, numbers)
            return
        self.replicas.together("an update", lambda: self.programs.run_aside(task, numbers))
        self.memory.changing(frozenset(self.builder.weights))
        with self._rows(self.builder.weights) as rows:
            self.replicas.all_gather(rows)

    def _rows(self, names: Iterable[str]) -> contextlib.AbstractContextManager[list[Array]]:
        return self.memory.mapped([self.memory.storage(state.slot(state.ROWS, x)) for x in names])

    def _copy(self, sources: list[Storage], targets: list[Storage]) -> None:
        backend = self.memory.backend
        for source, target in zip(sources, targets, strict=True):
            with backend.mapped(target.block, discard=True) as data:
                data[:] = backend.download(source.block)

    def _mean_statistics(self, rows: tuple[int, ...]) -> dict[str, Array]:
        share, types = rows[self.replicas.rank] / (sum(rows) or 1), self.builder.statistics
        if not (types and any(rows)):
            return {}
        parts = [self.memory.read(state.slot(state.STAGED, name)).ravel() for name in types]
        flat = np.concatenate([part.astype(FLOAT64) for part in parts])
        flat = flat * share if share else np.zeros_like(flat)
        self.replicas.all_reduce([flat])
        means = np.split(flat, np.cumsum([part.size for part in parts])[:-1])
        return {
            name: (mean if is_float(type.dtype) else mean.round())
            .astype(type.dtype)
            .reshape(state.sizes(type))
            for (name, type), mean in zip(types.items(), means, strict=True)
        }
