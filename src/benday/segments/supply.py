"""Where a model's segments come from: the disk cache, or else the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from benday.runtime.program_cache import ProgramCache, Specialization, Specializations
from benday.segments.segment_cache import (
    Boundary,
    Fetch,
    Handover,
    Junction,
    Route,
    Segment,
    Selected,
)

if TYPE_CHECKING:
    from benday.device import Target
    from benday.memory.plan import Plan
    from benday.onnx_io.importer.resolver import Resolver
    from benday.options import Options
    from benday.runtime.disk_cache import DiskCache
    from benday.runtime.replanning import Replan
    from benday.segments.partition import BoundaryInfo


class Start(NamedTuple):
    """Where a segment begins."""

    route: Route
    position: int
    boundary: Boundary


class _Note(NamedTuple):
    """A `Junction` in the disk cache."""

    handover: Handover
    boundary_key: str
    boundary: bytes


class SegmentSupply(NamedTuple):
    operators: Callable[[], Resolver]
    """Parses the model, the first time."""
    program_cache: ProgramCache
    disk_cache: DiskCache | None
    fetch: Fetch

    def add(
        self,
        kept: Specializations[Segment],
        start: Start,
        values: Mapping[str, Any],
        *,
        first: bool = False,
        shapes_only: bool = False,
    ) -> Selected:
        """A new segment that serves `values`. The `first` is the one that takes the feeds."""
        key = self.fetch, first, start.route.name, start.position, start.boundary.key
        segment = self._restored(key, start, values)
        if segment is not None:
            kept.put_first(segment)
        else:
            segment = self._compiled(key, kept, start, values, first, shapes_only)
        selected = segment.fit(values)
        assert selected is not None
        return selected

    def replan(self, start: Start) -> Replan:
        options, target = self.program_cache.options, self.program_cache.memory.backend.target
        return functools.partial(_plan_again, self.operators, start, options, target)

    def _restored(self, key: object, start: Start, values: Mapping[str, Any]) -> Segment | None:
        if self.disk_cache is None:
            return None
        for specialization, note in self.disk_cache.restore(key, values, self.replan(start)):
            self.program_cache.compilations += specialization is not None
            junction = None
            if note is not None:
                info = functools.partial(_unpickled, self.operators, note.boundary)
                boundary = Boundary(note.boundary_key, functools.cache(info))
                junction = Junction(note.handover, boundary)
            return Segment(specialization, junction, start.boundary.key)
        return None

    def _compiled(
        self,
        key: object,
        kept: Specializations[Segment],
        start: Start,
        values: Mapping[str, Any],
        first: bool,
        shapes_only: bool,
    ) -> Segment:
        from benday.segments import boundaries, compiling
        from benday.segments.partition import lower_segment

        operators, pruned, known = self.operators(), start.route.pruned(), start.boundary.info()
        ir, _, cut = lowered = lower_segment(
            operators, pruned, start.position, values, known, shapes_only=shapes_only
        )
        specialization = junction = note = None
        # The first segment is the session's `program`, so it has one even if it computes nothing.
        if ir.main.inputs or ir.main.outputs or first:
            guards = compiling.guards_of(lowered, values)
            cached = self.disk_cache is not None
            program = self.program_cache.compile(ir, cached=cached, feed_random=True)
            specialization = Specialization(program, guards)
            specialization.plan_again_by(self.replan(start), values)
        if cut is not None:
            handover = compiling.handover_at(cut, operators, pruned, values)
            junction = Junction(handover, Boundary.of(cut.boundary))
        segment = Segment(specialization, junction, start.boundary.key)
        # A cut for want of a feed's value is not one that a run would make.
        if shapes_only and cut and not cut.by_python and cut.end < len(pruned.nodes):
            return segment
        kept.add(segment, compiling.culprits(lowered, pruned, start.position))
        if self.disk_cache is not None:
            if cut is not None:
                note = _Note(handover, cut.boundary.key, boundaries.pickled(cut.boundary))
            self.disk_cache.save(key, specialization, ir, values, note)
        return segment


def _unpickled(operators: Callable[[], Resolver], contents: bytes) -> BoundaryInfo:
    from benday.segments import boundaries

    return boundaries.unpickled(contents, operators().model)


def _plan_again(
    operators: Callable[[], Resolver],
    start: Start,
    options: Options,
    target: Target,
    examples: Mapping[str, Any],
    _: _Note | None,
) -> Plan:
    """The plan of a segment, for those who look into it."""
    from benday.compiler import prepare
    from benday.segments.partition import lower_segment

    route, position, boundary = start
    lowered = lower_segment(operators(), route.pruned(), position, examples, boundary.info())
    return prepare(lowered.ir, options, target, feed_random=True)
