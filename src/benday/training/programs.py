"""A training session's compiled programs, and the search for one that meets a memory limit."""

from __future__ import annotations

import bisect
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benday.device import Target
from benday.errors import InputError, ShapeError
from benday.ir.dimensions import example
from benday.ir.graph import Ir
from benday.ir.types import Array
from benday.memory import arena
from benday.memory.plan import Launch, Plan
from benday.onnx_io.importer.measuring import Measurement
from benday.onnx_io.importer.registry import Unmeasured
from benday.options import Options
from benday.runtime.device_arrays import on_host
from benday.runtime.disk_cache import DiskCache
from benday.runtime.feeds import clash
from benday.runtime.program import Call, Program
from benday.runtime.program_cache import (
    ProgramCache,
    Specialization,
    Specializations,
    pinning_nodes,
)
from benday.runtime.replanning import Replan
from benday.training import graphs, state
from benday.training.probes import after_probes, probe_for
from benday.training.step_builder import Built, Request, StepBuilder, Task

_SHRINK = 0.75
"""Each attempt's segments are at most this share of the last one's."""
_MOST_SEGMENTS = 256
_PATIENCE = 3
"""How many attempts in a row may find no smaller arena."""


class _Note(NamedTuple):
    """What is known of a stage beside its program."""

    measurement: Measurement | None
    """For a probe, what Python makes of its outputs."""
    segment_bytes: int | None
    last_uses: dict[str, int]
    """For each staged variable, the last kernel that writes or reads it."""


class _Stage(NamedTuple):
    """The program for a request, or a probe: one that computes what Python must see first."""

    specialization: Specialization
    note: _Note


_Fitted: TypeAlias = tuple[Call, _Note]


class _Compiled(NamedTuple):
    call: Call
    stage: _Stage
    ir: Ir


class StepCall(NamedTuple):
    call: Call
    explain: Callable[[InputError], InputError | None]
    """A better error than the program's own, which is a fixed text."""
    last_uses: Mapping[str, int]

    def run(self) -> list[Array]:
        try:
            return self.call.run()
        except InputError as error:
            if better := self.explain(error):
                raise better from None
            raise


@dataclass
class Programs:
    """Finds or compiles the program for a `Request`. `memory_limit` bounds its arena."""

    builder: StepBuilder
    program_cache: ProgramCache
    memory_limit: int | None

    def call(self, request: Request, values: Mapping[str, Array]) -> StepCall:
        """A program for `request` that serves `values`, compiled if need be.

        If sizes depend on data, this runs their probes, so the call holds for the current weights
        and random key only.
        """
        call, note = after_probes(functools.partial(self._select, request), values)
        self.program_cache.latest.program = call.program
        return StepCall(call, functools.partial(self._misfit, values), note.last_uses)

    def for_shapes(self, request: Request, stand_ins: Mapping[str, Array]) -> Program:
        """The program for `request`, where there is no data to run a probe on."""
        call, note = self._select(request, stand_ins, ())
        if note.measurement is not None:
            raise InputError(
                "some of this model's sizes depend on its data, so shapes alone give no program",
                hint="call step or gradients, and then read session.program",
            )
        self.program_cache.latest.program = call.program
        return call.program

    def _select(
        self, request: Request, values: Mapping[str, Array], measured: tuple[str, ...]
    ) -> _Fitted:
        builder, program_cache = self.builder, self.program_cache
        form = builder.optimizer._form() if builder.optimizer else None
        overridden = tuple(x.name for x in builder.source.interface.overridable if x.name in values)
        key = request, form, overridden, graphs.COUNTED in values
        stages: dict[tuple[str, ...], Specializations[_Stage]] = program_cache.keep(key, dict)
        kept = stages.get(measured) or stages.setdefault(measured, Specializations())

        def fit(stage: _Stage) -> _Fitted | None:
            call = stage.specialization.fit(values)
            allowed = call and self._allows(call.binding.footprint.arena_bytes)
            return (call, stage.note) if call and allowed else None

        def add() -> _Fitted:
            # Names that are fed but not read may still decide how a model is lowered.
            disk_cache, place = self._disk_cache(request), (key, measured, sorted(values))
            for stage in self._restored(disk_cache, place, request, values) if disk_cache else ():
                if fitted := fit(stage):
                    kept.put_first(stage)
                    program_cache.compilations += 1
                    return fitted
            # The importer reads the feeds on the host.
            call, stage, ir = self._compile(request, copies := on_host(values))
            stage.specialization.plan_again_by(self._replan(request), copies, stage.note)
            kept.add(stage, pinning_nodes(ir))
            if disk_cache:
                disk_cache.save(place, stage.specialization, ir, copies, stage.note)
            return call, stage.note

        return program_cache.select(kept, fit, add)

    def _disk_cache(self, request: Request) -> DiskCache | None:
        if self.builder.shares and request.task in (Task.APPLY, Task.FLUSH):
            # Their exchanges call back into this process.
            return None
        model, settings = self.builder.source.identity, self.builder.identity()
        if model is None or settings is None or not self.program_cache.options.cache:
            return None
        identity = model, settings, self.memory_limit
        return DiskCache(identity, self.program_cache.options, self.program_cache.memory)

    def _restored(
        self, disk_cache: DiskCache, place: object, request: Request, values: Mapping[str, Array]
    ) -> Iterator[_Stage]:
        for specialization, note in disk_cache.restore(place, values, self._replan(request)):
            assert specialization is not None
            yield _Stage(specialization, note)

    def _replan(self, request: Request) -> Replan:
        # The settings may change before anybody looks into the program.
        builder = copy.copy(self.builder)
        builder.optimizer = copy.copy(builder.optimizer)
        options, target = self.program_cache.options, self.program_cache.memory.backend.target
        return functools.partial(_plan_again, builder, request, options, target)

    def run_aside(self, task: Task, numbers: Mapping[str, Array]) -> list[Array]:
        """Run a program that only updates. The session's `program` stays that of the step."""
        program = getattr(self.program_cache.latest, "program", None)
        results = self.call(Request(task), numbers).run()
        self.program_cache.latest.program = program
        return results

    def _misfit(self, values: Mapping[str, Array], error: InputError) -> InputError | None:
        values = on_host(values)
        return self.builder.misfit(error, values, lambda request: self.call(request, values).run())

    def _allows(self, arena_bytes: int) -> bool:
        return self.memory_limit is None or arena_bytes <= self.memory_limit

    def _compile(self, request: Request, values: Mapping[str, Array]) -> _Compiled:
        def attempt(segment_bytes: int | None) -> tuple[_Compiled | None, int, Built]:
            built, measurement = _built(self.builder, request, values, segment_bytes)
            ir = built.ir
            if self.memory_limit is not None and not self._allows(size := self._arena_of(ir)):
                return None, size, built
            specialization = Specialization.of(self.program_cache.compile(ir), ir)
            call = specialization.fit({**_stand_ins(ir), **values})
            assert call is not None
            if not self._allows(size := call.binding.footprint.arena_bytes):
                return None, size, built
            last_uses = _last_uses(call.program._plan())
            stage = _Stage(specialization, _Note(measurement, segment_bytes, last_uses))
            return _Compiled(call, stage, ir), size, built

        return self._search(attempt)

    def _search(
        self, attempt: Callable[[int | None], tuple[_Compiled | None, int, Built]]
    ) -> _Compiled:
        """Shorter segments keep less and recompute more, until their borders are what is kept."""
        call, size, built = attempt(None)
        if call is None and len(built.ir.graphs) > 1:
            # One segment recomputes nothing, but its loops are frugal.
            call, size, _ = attempt(built.stored_bytes + 1)
        segment, smallest, misses = built.stored_bytes, size, 0
        while call is None:
            assert self.memory_limit is not None
            aimed = segment - (size - self.memory_limit)
            segment = int(min(max(aimed, segment * _SHRINK**3), segment * _SHRINK))
            if misses == _PATIENCE or segment <= built.stored_bytes // _MOST_SEGMENTS:
                raise InputError(
                    f"memory_limit is {self.memory_limit} bytes, but the smallest plan found for "
                    f"these shapes needs {smallest} bytes ({smallest / 2**20:.1f} MiB)",
                    hint="raise the limit, or use smaller batches with accumulate",
                )
            call, size, built = attempt(segment)
            smallest, misses = min(smallest, size), 0 if size < smallest else misses + 1
        return call

    def _arena_of(self, ir: Ir) -> int:
        """Found without generating code, and without asking the machine for the memory."""
        from benday.compiler import prepare

        plan = prepare(ir, self.program_cache.options, self.program_cache.memory.backend.target)
        buffers = [x for x in dict.fromkeys(plan.buffers.values()) if x.place == "arena"]
        sizes = [arena.aligned(example(buffer.size)) for buffer in buffers]
        return arena.offsets(arena.stack([(x.first, x.last) for x in buffers], sizes), sizes)[0]


def _built(
    builder: StepBuilder, request: Request, values: Mapping[str, Array], segment_bytes: int | None
) -> tuple[Built, Measurement | None]:
    """The graph for `request`; or else a probe, and what follows it."""
    try:
        return builder.build(request, values, segment_bytes), None
    except Unmeasured as need:
        ir = probe_for(need, values, builder.ties)
        ir.main.volatile.update(builder.weights)
        return Built(ir), need.measurement
    except ShapeError as error:
        fed = {name: x for name, x in values.items() if not name.startswith(state.PREFIX)}
        raise clash(error, fed) from None


def _plan_again(
    builder: StepBuilder,
    request: Request,
    options: Options,
    target: Target,
    examples: Mapping[str, Any],
    note: _Note,
) -> Plan:
    """The plan of a program, for those who look into it."""
    from benday.compiler import prepare

    built, _ = _built(builder, request, examples, note.segment_bytes)
    return prepare(built.ir, options, target)


def _last_uses(plan: Plan) -> dict[str, int]:
    launches = [at for at, step in enumerate(plan.steps) if isinstance(step, Launch)]
    return {
        name: bisect.bisect_left(launches, plan.buffers[variable].last)
        for name, variable in plan.ir.main.variables.items()
        if name.startswith(state.slot(state.STAGED, "")) and variable in plan.buffers
    }


def _stand_ins(ir: Ir) -> dict[str, Array]:
    return {
        tensor.name: np.broadcast_to(np.zeros((), tensor.dtype), list(map(example, tensor.shape)))
        for tensor in ir.main.inputs
    }
