"""Running a model's graph as a series of compiled segments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from benday.runtime.binding import Binding
from benday.runtime.inspection import Timing
from benday.runtime.program import Program, without_full_collections
from benday.runtime.program_cache import (
    ProgramCache,
    Specialization,
    Specializations,
    pinning_nodes,
)

if TYPE_CHECKING:
    from benday.ir.types import Array, DType
    from benday.onnx_io.file.structure import ModelGraph, ModelNode
    from benday.onnx_io.importer.resolver import Resolver
    from benday.segments.partition import BoundaryInfo, PrunedGraph


class Segment:
    """The nodes of a pruned graph up to `end`. With `by_python`, Python then runs the node at `end`."""

    def __init__(self, known_before: str, entry: Specialization | None, lowered: Any) -> None:
        self.known_before, self.entry = known_before, entry
        self.outputs: list[tuple[str, int | None]] = lowered.outputs
        self.carriers: tuple[tuple[int, DType], ...] = lowered.carriers
        self.end: int = lowered.end
        self.by_python: bool = lowered.by_python
        self.boundary: BoundaryInfo = lowered.boundary
        self.is_whole: bool = lowered.is_whole
        self.prepared: dict[Any, Any] = {}
        """What running the node at `end` has worked out once and for all."""


class SegmentCache:
    """The segments compiled for one list of fetched names, in the main graph and in its bodies."""

    def __init__(self, operators: Resolver, pruned: PrunedGraph, boundary: BoundaryInfo) -> None:
        self.operators, self.pruned, self.boundary = operators, pruned, boundary
        self.segments: dict[tuple[PrunedGraph, int], Specializations[Segment]] = {}
        self.bodies: dict[ModelGraph, PrunedGraph] = {}
        self.loop_chunks: dict[ModelNode, ModelGraph] = {}

    def specializations(self, pruned: PrunedGraph, position: int) -> Specializations[Segment]:
        found = self.segments.get((pruned, position))
        # Threads that race here must all get the same one.
        return (
            self.segments.setdefault((pruned, position), Specializations())
            if found is None
            else found
        )


class SegmentExecutor:
    """One run through the segments. With `timed_runs`, it adds each kernel and host op to `timings`."""

    def __init__(
        self, program_cache: ProgramCache, segment_cache: SegmentCache, timed_runs: int = 0
    ) -> None:
        self.program_cache, self.segment_cache, self.timed_runs = (
            program_cache,
            segment_cache,
            timed_runs,
        )
        self.timings: list[Timing] = []
        self.operators = segment_cache.operators
        self.first: Segment | None = None
        self._fresh: dict[int, Array] = {}

    def results(self, feeds: Mapping[str, Any]) -> list[Any]:
        """The wanted tensors, sharing memory with nothing."""
        segment_cache = self.segment_cache
        return [
            self._own(x)
            for x in self.follow(segment_cache.pruned, dict(feeds), segment_cache.boundary)
        ]

    def _own(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._own(element) for element in value]
        if value is not None and value.dtype.names:
            from benday.onnx_io.importer.unrounded import rounded

            return rounded(value)
        return value if value is None or self._fresh.pop(id(value), None) is value else value.copy()

    def follow(
        self, pruned: PrunedGraph, values: dict[str, Any], boundary: BoundaryInfo
    ) -> list[Any]:
        """The wanted values. `values` holds its inputs, and is used up."""
        from benday.segments.host_interpreter import HostInterpreter

        position = 0
        while True:
            segment, bound = self.segment_at(pruned, position, values, boundary)
            results = self._launch(*bound) if bound else []
            if pruned is self.segment_cache.pruned:
                self._fresh = {id(result): result for result in results}
            if segment.is_whole:
                return results
            for index, dtype in segment.carriers:
                results[index] = results[index].view(dtype)
            _unpack(segment.outputs, results, values)
            position, boundary = segment.end, segment.boundary
            step = HostInterpreter(self, pruned, segment, values)
            if segment.by_python:
                step.run()
                position += 1
            if position == len(pruned.nodes):
                return [step.value(name) for name in pruned.wanted]
            for name in [name for name in values if pruned.last_read.get(name, -1) < position]:
                del values[name]

    def _launch(self, program: Program, binding: Binding, arrays: Sequence[Array]) -> list[Array]:
        if self.timed_runs:
            self.timings += program.time_kernels(binding, arrays, self.timed_runs)
        return program.run(binding, arrays)

    def segment_at(
        self,
        pruned: PrunedGraph,
        position: int,
        values: Mapping[str, Any],
        boundary: BoundaryInfo,
        shapes_only: bool = False,
    ) -> tuple[Segment, Any]:
        """A segment that serves these values, and the arguments of `_launch` if it has any."""

        def fit(segment: Segment) -> tuple[Segment, Any] | None:
            if segment.known_before != boundary.key:
                return None
            bound = () if segment.entry is None else segment.entry.fit(values)
            return None if bound is None else (segment, bound)

        specializations = self.segment_cache.specializations(pruned, position)
        found = specializations.find(fit)
        if found is None:
            with self.program_cache.lock:
                found = specializations.find(fit)
                if found is None:
                    found = fit(self._compile(pruned, position, values, boundary, shapes_only))
                    assert found is not None
        if self.first is None:
            self.first = found[0]
            self.program_cache.latest.program = found[1][0]
        return found

    @without_full_collections()
    def _compile(
        self,
        pruned: PrunedGraph,
        position: int,
        values: Mapping[str, Any],
        boundary: BoundaryInfo,
        shapes_only: bool,
    ) -> Segment:
        from benday.segments.partition import lower_segment

        lowered = lower_segment(
            self.operators, pruned, position, values, boundary, shapes_only=shapes_only
        )
        main, entry = lowered.ir.main, None
        if main.inputs or main.outputs or self.first is None:
            given = {tensor.name: values[tensor.name] for tensor in main.inputs}
            entry = Specialization(
                self.program_cache.compile(lowered.ir),
                tuple((x.name, x.dtype) for x in main.inputs),
                tuple((name, (x.shape, x.tobytes())) for name, x in lowered.exact.items()),
                tuple(x.name for x in main.inputs if x.dims is not None and x.dtype.kind == "f"),
                tuple((name, x.dtype) for name, x in given.items() if x.dtype.names),
            )
        segment = Segment(boundary.key, entry, lowered)
        # A cut for want of a feed's value is not one that a run would make.
        if not shapes_only or lowered.by_python or lowered.end == len(pruned.nodes):
            readers = [
                f"node {node.name!r}, which needs the value of {name!r}"
                for name in lowered.exact
                for node in pruned.nodes[position : lowered.end]
                if name in node.reads
            ]
            self.segment_cache.specializations(pruned, position).add(
                segment, pinning_nodes(lowered.ir) + readers
            )
        return segment


def _unpack(
    outputs: Sequence[tuple[str, int | None]], results: Sequence[Array], values: dict[str, Any]
) -> None:
    remaining = iter(results)
    for name, length in outputs:
        values[name] = (
            next(remaining) if length is None else [next(remaining) for _ in range(length)]
        )
