"""Running a model's graph as a series of segments, each obtained when a run first reaches it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from benday import stopping
from benday.errors import ModelError
from benday.ir.types import Array
from benday.onnx_io.importer.unrounded import rounded
from benday.onnx_io.ropes import Rope
from benday.runtime.inspection import Timing
from benday.runtime.ports import dense
from benday.runtime.profiles import Profile, Visit
from benday.runtime.program_cache import Specializations
from benday.runtime.random_stream import Draws
from benday.segments.segment_cache import Boundary, Junction, Route, SegmentCache, Selected
from benday.segments.supply import SegmentSupply, Start

if TYPE_CHECKING:
    from benday.ir.tracing import Place
    from benday.segments.host_interpreter import HostInterpreter


class SegmentExecutor:
    """One run. With `timed_runs`, it adds each kernel and host op to `profile`.

    It has the model parsed only for control flow, for a constant that Python reads, or an error.
    """

    def __init__(self, supply: SegmentSupply, segments: SegmentCache, timed_runs: int = 0) -> None:
        assert segments.main is not None
        self._supply, self._segments, self._main = supply, segments, segments.main
        self._timed_runs = timed_runs
        self.profile = Profile()
        self._fresh: dict[int, Any] = {}
        self._draws = Draws(supply.program_cache.memory.random, segments.draws)

    def results(self, first: Selected, feeds: Mapping[str, Any]) -> list[Any]:
        """The wanted tensors, sharing memory with nothing."""
        with self._draws:
            values = self._run_from(first, self._main, dict(feeds))
        return [self._own(value) for value in values]

    def _own(self, value: Any) -> Any:
        if isinstance(value, dict):
            return dict(value)
        if isinstance(value, list | Rope):
            if self._fresh.pop(id(value), None) is value:
                return value
            return [self._own(element) for element in value]
        if value is not None and value.dtype.names:
            return rounded(value)
        return value if value is None or self._fresh.pop(id(value), None) is value else value.copy()

    def run_graph(self, route: Route, values: dict[str, Any], boundary: Boundary) -> list[Any]:
        """The wanted values. `values` holds the graph's inputs, and is used up."""
        return self._run_from(self._select(Start(route, 0, boundary), values), route, values)

    def _run_from(self, selected: Selected, route: Route, values: dict[str, Any]) -> list[Any]:
        while True:
            stopping.check()
            segment, call = selected
            if call and self._timed_runs:
                self.profile._add(*call.time_kernels(self._timed_runs)._visits)
            results, junction = call.run(self._draws) if call else [], segment.cut
            assert junction is not None
            handover = junction.handover
            handover.converted(results)
            if route is self._main:
                self._fresh = {id(result): result for result in results}
            for index, dtype in handover.carriers:
                results[index] = results[index].view(dtype)
            _unpack(handover.outputs, results, values)
            if handover.by_python:
                self._run_node(route, junction, values)
            if handover.wanted is not None:
                return self._read(handover.wanted, route, junction, values)
            for name in handover.dead:
                values.pop(name, None)
            position = handover.end + handover.by_python
            selected = self._select(Start(route, position, junction.boundary), values)

    def _run_node(self, route: Route, junction: Junction, values: dict[str, Any]) -> None:
        handover, timings = junction.handover, list[Timing]()
        if (host_call := handover.host_call) is None:
            results = self._interpreter(route, junction, values).run()
        else:
            values.update(host_call.constants)
            operands = self._read(host_call.inputs, route, junction, values)
            for name in host_call.constants:
                del values[name]
            try:
                results = host_call.run(operands, timings if self._timed_runs else None)
            except Exception:
                with self._interpreter(route, junction, values).blaming():
                    raise
        if self._timed_runs:
            place = functools.partial(_place_of, route, handover.end)
            key = route.name, handover.end, len(timings)
            self.profile._add(Visit(key, timings, host_node=place))
        for position, name in enumerate(handover.results):
            if name and position >= len(results):
                node = route.pruned().nodes[handover.end]
                raise ModelError(f"{node.describe()}: it has no output {position} to call {name!r}")
            if name:
                value = results[position]
                is_held = value is None or isinstance(value, list | Rope | dict)
                values[name] = value if is_held else dense(value)

    def _read(
        self, names: Sequence[str], route: Route, junction: Junction, values: dict[str, Any]
    ) -> list[Any]:
        if all(name in values or not name for name in names):
            return list(map(values.get, names))
        return list(map(self._interpreter(route, junction, values).value, names))

    def _interpreter(
        self, route: Route, junction: Junction, values: dict[str, Any]
    ) -> HostInterpreter:
        from benday.segments.host_interpreter import HostInterpreter

        operators = self._supply.operators()
        return HostInterpreter(
            operators, self._segments, self.run_graph, route.pruned(), junction, values
        )

    def _select(self, start: Start, values: Mapping[str, Any]) -> Selected:
        route, position, known = start
        later, place = self._segments.later, (route.name, position)
        # Threads that race here must all get the same one.
        kept = later.get(place) or later.setdefault(place, Specializations())
        selected = self._supply.program_cache.select(
            kept,
            lambda segment: segment.fit(values) if segment.known_before == known.key else None,
            lambda: self._supply.add(kept, start, values),
        )
        segment, call = selected
        if self._timed_runs and not call and segment.cut and segment.cut.handover.end > position:
            # Its nodes leave nothing to compute, which is a fate too.
            replan = functools.partial(self._supply.replan(start), dict(values), None)
            self.profile._add(Visit(segment.cut, replan=replan))
        return selected


def _place_of(route: Route, position: int) -> Place:
    node = route.pruned().nodes[position]
    return (node.chunk_of or node).place


def _unpack(
    outputs: Sequence[tuple[str, int | None]], results: Sequence[Array], values: dict[str, Any]
) -> None:
    remaining = iter(results)
    for name, length in outputs:
        values[name] = (
            next(remaining) if length is None else [next(remaining) for _ in range(length)]
        )
