"""Loop: as a whole, in chunks of trips, or with all its trips at once."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from benday import ops
from benday.errors import ModelError
from benday.ir.dimensions import Dim, maximum, minimum
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, INT64
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer import loop_forms
from benday.onnx_io.importer.control import all_trips
from benday.onnx_io.importer.control.bodies import (
    LoopBody,
    body_of,
    if_it_runs,
    is_known,
    single,
)
from benday.onnx_io.importer.control.trip_counts import conjuncts, counted_trips, steps
from benday.onnx_io.importer.eliminate_sequences import ListingLoop
from benday.onnx_io.importer.importer import Operand, Scope
from benday.onnx_io.importer.registry import NeedsPython, NeedsValue, fixed, sizes


def counter_shapes(body: ModelGraph) -> list[tuple[int, ...]]:
    """Some exporters declare a body's trip number and condition as vectors of one element."""
    return [(1,) * len(body.declared[name].tensor_type.shape.dim) for name in body.inputs[:2]]


def loop_body(node: ModelNode) -> ModelGraph:
    carried = max(len(node.inputs) - 2, 0)
    return body_of(node, "body", 2 + carried, 1 + max(carried, len(node.outputs)))


def _lower_trip(
    scope: Scope, node: ModelNode, body: LoopBody, trip: Tensor, carried: Sequence[Tensor]
) -> list[Tensor]:
    source = node.bodies["body"]
    pairs = zip((trip, body.condition), counter_shapes(source))
    counters = [ops.reshape(tensor, shape) if shape else tensor for tensor, shape in pairs]
    condition, *others = body.lower(scope, node, [*counters, *carried], trip)
    return [single(condition, "the body's condition", boolean=True), *others]


class _Loop:
    """A Loop node whose body has been lowered.

    With a trip count and no condition input, the specification ignores the body's condition. But
    ONNX Script writes `for ... break` so, and ONNX Runtime stops.
    """

    def __init__(self, scope: Scope, node: ModelNode) -> None:
        source, self._scope, self._node = loop_body(node), scope, node
        count, first = [scope.tensor(x) if x else None for x in (*node.inputs, "", "")[:2]]
        self._count, self._first = count, first
        self._limit = None if count is None else single(count, "the trip count", boolean=False)
        self._starts = True if first is None else single(first, "the condition", boolean=True)
        self._given = [scope.tensor(name) for name in node.inputs[2:]]
        # The body reads the others from outside, where they may be weights or known sizes.
        self._changing = sorted({*range(len(self._given))} - {*loop_forms.unchanged(node)})
        self._initial = [self._given[n] for n in self._changing]
        self._body = body = LoopBody(scope, source.name or node.name, self._initial)
        with if_it_runs(), body.graph:
            inputs = self._with_unchanged(body.carried)
            going, *results = _lower_trip(scope, node, body, body.trip, inputs)
            self._tests = conjuncts(going, body.graph)
        self._going = going if self._tests else body.condition
        self._next = [results[n] for n in self._changing]
        self._rows = results[len(self._given) :]

    def _with_unchanged(self, changing: Sequence[Tensor]) -> list[Tensor]:
        found = dict(zip(self._changing, changing))
        return [found.get(n, tensor) for n, tensor in enumerate(self._given)]

    def results(self, stacked: Sequence[int]) -> list[Tensor]:
        """The carried values, then the stacks of these rows."""
        body, rows = self._body, [self._rows[n] for n in stacked]
        with if_it_runs():
            trips = self.known_trips() if rows or self._tests else None
            if rows or trips is not None:
                trips = self._measured_trips() if trips is None else trips
                body.graph.outputs = [body.condition, *self._next, *rows]
                outputs = ops.loop(body.graph, self._initial, trips, max_trips=trips)
            else:
                body.graph.outputs = [self._going, *self._next]
                outputs = ops.loop(body.graph, self._initial, self._limit, self._starts)
        final = self._with_unchanged(outputs)
        return [*final, *outputs[len(self._initial) :]]

    def known_trips(self) -> Dim | None:
        """How often the body runs, if that follows from sizes."""
        count, first, bounds = self._count, self._first, []
        if self._tests:
            counted = counted_trips(self._body.graph, self._tests, self._initial, self._next)
            if counted is None or not all(x is None or is_known(x) for x in (count, first)):
                return None
            bounds.append(counted)
        elif count is None:
            return None
        if first is not None and not fixed(first).all():
            return 0
        if count is not None:
            bounds.append(maximum(sizes(count)[0], 0))
        return functools.reduce(minimum, bounds)

    def _measured_trips(self) -> Dim:
        if self._scope.measurements is None:
            raise NeedsPython(
                "it may stop early, so the length of its stacked outputs is unknown",
                mend="let it run a fixed number of trips and mask the rest, or train it outside "
                "any other Loop or Scan",
            )
        return self._scope.measurements.size(self._node, self._count_trips)

    def _count_trips(self) -> Tensor:
        body = self._body
        with body.graph:
            body.graph.input(None, INT64, ())
            body.graph.outputs = [self._going, *self._next, body.trip + 1]
        initial = [*self._initial, self._scope.graph.constant(0, INT64)]
        return ops.loop(body.graph, initial, self._limit, self._starts)[-1]

    def counters(self) -> list[all_trips.Counter] | None:
        """The body's inputs, if they only count."""
        found = steps(self._body.graph, self._initial, self._next)
        if found is None:
            return None
        constant, added = self._scope.graph.constant, dict(zip(self._changing, found))
        trip, condition = counter_shapes(self._node.bodies["body"])
        return [
            all_trips.Counter(ops.reshape(constant(0, INT64), trip), 1),
            all_trips.Counter(ops.reshape(constant(True), condition), 0),
            *(all_trips.Counter(x, added.get(n, 0)) for n, x in enumerate(self._given)),
        ]


def _loop(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    carried = len(node.inputs[2:])
    stacked = [n for n, name in enumerate(node.outputs[carried:]) if name in scope.used]
    try:
        loop = _Loop(scope, node)
    except (NeedsPython, NeedsValue):
        if not stacked or (results := _at_once(scope, node, stacked)) is None:
            raise
    else:
        results = loop.results(stacked)
    stacks = dict(zip(stacked, results[carried:]))
    return [*results[:carried], *map(stacks.get, range(len(node.outputs) - carried))]


def _at_once(scope: Scope, node: ModelNode, stacked: Sequence[int]) -> list[Tensor] | None:
    """The results of a Loop that only counts, and whose rows can be found for all trips at once."""
    body, carried = node.bodies["body"], len(node.inputs[2:])
    counting = body.with_nodes(body.nodes, body.outputs[: 1 + carried])
    loop = _Loop(
        scope, dataclasses.replace(node, outputs=node.outputs[:carried], bodies={"body": counting})
    )
    if (counters := loop.counters()) is None or (trips := loop.known_trips()) is None:
        return None
    rows = [body.outputs[1 + carried + n] for n in stacked]
    stacks = all_trips.stacks_of(scope, node, counters, trips, rows)
    final = [start + step * trips if step else start for start, step in counters[2:]]
    return None if stacks is None else [*final, *stacks]


def _listing_loop(scope: Scope, node: ListingLoop) -> Sequence[Operand]:
    """A native body's rows have one shape, so here the lists are stacks."""
    results = dict(zip(node.stacking.outputs, _loop(scope, node.stacking)))
    for name, start in node.starts.items():
        heads, stack = scope.operand(start), results[name]
        if not isinstance(heads, list):
            raise ModelError(f"its body appends to {start!r}, which is no sequence")
        if heads and isinstance(stack, Tensor):
            with if_it_runs():
                results[name] = ops.concat([*(ops.unsqueeze(x, 0) for x in heads), stack], 0)
    return [results.get(name) for name in node.outputs]


def loop_chunk(loop: ModelNode) -> ModelGraph:
    """A graph that runs some of a Loop's trips, so that stacks of unknown length can grow.

    It takes (first trip, most trips, condition, *carried) to (trips done, condition, *carried,
    *stacked). The stacks may have more rows than trips were done.
    """
    body, carried = loop_body(loop), max(len(loop.inputs) - 2, 0)
    taken = set(body.free)
    names = (name for n in itertools.count() if (name := f"{loop.name}:{n}") not in taken)
    inputs = tuple(itertools.islice(names, 3 + carried))
    outputs = tuple(itertools.islice(names, 2 + max(carried, len(loop.outputs))))
    node = dataclasses.replace(
        loop, inputs=inputs, outputs=outputs, reads=(*inputs, *body.free), chunk_of=loop
    )
    return ModelGraph(loop.name, inputs, outputs, [node])


def _loop_chunk(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    start, count, condition, *carried = map(scope.tensor, node.inputs)
    body = LoopBody(scope, node.bodies["body"].name or node.name, carried)
    body.graph.input(None, INT64, ())
    body.graph.input(None, BOOL, ())
    kept = len(node.outputs) - 2
    with if_it_runs():
        with body.graph:
            going, *results = _lower_trip(scope, node, body, body.trip + start, body.carried)
            body.graph.outputs = [
                going,
                *results[: len(carried)],
                body.trip + 1,
                going,
                *results[len(carried) : kept],
            ]
        initial = [*carried, scope.graph.constant(0, INT64), condition]
        length = sizes(count)[0] if kept > len(carried) else None
        outputs = ops.loop(body.graph, initial, count, condition, max_trips=length)
    after = len(carried)
    return [*outputs[after : after + 2], *outputs[:after], *outputs[after + 2 :]]


def lower_loop(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    if node.chunk_of:
        return _loop_chunk(scope, node)
    return _listing_loop(scope, node) if isinstance(node, ListingLoop) else _loop(scope, node)
