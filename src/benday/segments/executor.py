"""Running a model's graph as a series of segments, each compiled when a run first reaches it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from benday.ir.types import Array
from benday.onnx_io.importer.resolver import Resolver
from benday.onnx_io.importer.unrounded import rounded
from benday.onnx_io.ropes import Rope
from benday.runtime.inspection import Timing
from benday.runtime.program import Call
from benday.runtime.program_cache import (
    Guards,
    ProgramCache,
    Specialization,
    Specializations,
    pinning_nodes,
)
from benday.segments.host_interpreter import HostInterpreter
from benday.segments.partition import BoundaryInfo, PrunedGraph, lower_segment
from benday.segments.segment_cache import Segment, SegmentCache

Selected: TypeAlias = tuple[Segment, Call | None]


class SegmentExecutor:
    """One run. With `timed_runs`, it adds each kernel and host op to `timings`."""

    def __init__(
        self,
        operators: Resolver,
        program_cache: ProgramCache,
        segments: SegmentCache,
        timed_runs: int = 0,
    ) -> None:
        assert segments.start is not None
        self._main, self._boundary = segments.start
        self._operators, self._program_cache, self._segments = operators, program_cache, segments
        self._timed_runs = timed_runs
        self.timings: list[Timing] = []
        self._fresh: dict[int, Array] = {}

    def results(self, first: Selected, feeds: Mapping[str, Any]) -> list[Any]:
        """The wanted tensors, sharing memory with nothing."""
        values = self.run_graph(self._main, dict(feeds), self._boundary, first)
        return [self._own(value) for value in values]

    def _own(self, value: Any) -> Any:
        if isinstance(value, list | Rope):
            return [self._own(element) for element in value]
        if value is not None and value.dtype.names:
            return rounded(value)
        return value if value is None or self._fresh.pop(id(value), None) is value else value.copy()

    def run_graph(
        self,
        pruned: PrunedGraph,
        values: dict[str, Any],
        boundary: BoundaryInfo,
        first: Selected | None = None,
    ) -> list[Any]:
        """The wanted values. `values` holds the graph's inputs, and is used up."""
        segment, call = first or self._select(pruned, 0, values, boundary)
        while True:
            if call and self._timed_runs:
                self.timings += call.time_kernels(self._timed_runs)
            results, cut = call.run() if call else [], segment.cut
            assert cut is not None
            if pruned is self._main:
                self._fresh = {id(result): result for result in results}
            for index, dtype in cut.carriers:
                results[index] = results[index].view(dtype)
            _unpack(cut.outputs, results, values)
            timings = self.timings if self._timed_runs else None
            interpreter = HostInterpreter(
                self._operators, self._segments, self.run_graph, timings, pruned, cut, values
            )
            if cut.by_python:
                interpreter.run()
            position = cut.end + cut.by_python
            if position == len(pruned.nodes):
                return [interpreter.value(name) for name in pruned.wanted]
            for name in [name for name in values if pruned.last_read.get(name, -1) < position]:
                del values[name]
            segment, call = self._select(pruned, position, values, cut.boundary)

    def _select(
        self, pruned: PrunedGraph, position: int, values: Mapping[str, Any], boundary: BoundaryInfo
    ) -> Selected:
        later = self._segments.later
        # Threads that race here must all get the same one.
        kept = later.get((pruned, position)) or later.setdefault(
            (pruned, position), Specializations()
        )
        return self._program_cache.select(
            kept,
            lambda segment: segment.fit(values) if segment.known_before == boundary.key else None,
            lambda: self._compile(kept, pruned, position, values, boundary),
        )

    def compile_first(self, feeds: Mapping[str, Any], shapes_only: bool) -> Selected:
        return self._compile(
            self._segments.first, self._main, 0, feeds, self._boundary, shapes_only
        )

    def _compile(
        self,
        kept: Specializations[Segment],
        pruned: PrunedGraph,
        position: int,
        values: Mapping[str, Any],
        boundary: BoundaryInfo,
        shapes_only: bool = False,
    ) -> Selected:
        ir, exact, cut = lower_segment(
            self._operators, pruned, position, values, boundary, shapes_only=shapes_only
        )
        inputs, specialization = ir.main.inputs, None
        # The first segment is the session's `program`, so it has one even if it computes nothing.
        if inputs or ir.main.outputs or kept is self._segments.first:
            given = {x.name: values[x.name].dtype for x in inputs}
            guards = Guards(
                tuple((x.name, x.dtype) for x in inputs),
                tuple((name, (x.shape, x.tobytes())) for name, x in exact.items()),
                tuple(x.name for x in inputs if x.dims is not None and x.dtype.kind == "f"),
                tuple((name, dtype) for name, dtype in given.items() if dtype.names),
            )
            specialization = Specialization(self._program_cache.compile(ir), guards)
        segment, end = Segment(specialization, cut, boundary.key), len(pruned.nodes)
        # A cut for want of a feed's value is not one that a run would make.
        if not shapes_only or cut is None or cut.by_python or cut.end == end:
            readers = [
                f"node {node.name!r}, which needs the value of {name!r}"
                for name in exact
                for node in pruned.nodes[position : cut.end if cut else end]
                if name in node.reads
            ]
            kept.add(segment, pinning_nodes(ir) + readers)
        selected = segment.fit(values)
        assert selected is not None
        return selected


def _unpack(
    outputs: Sequence[tuple[str, int | None]], results: Sequence[Array], values: dict[str, Any]
) -> None:
    remaining = iter(results)
    for name, length in outputs:
        values[name] = (
            next(remaining) if length is None else [next(remaining) for _ in range(length)]
        )
