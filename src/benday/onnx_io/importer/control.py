"""Functions, If, Loop and Scan as native control flow.

What does not fit one program raises `NeedsPython`, and the host interpreter then runs it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benday import ops
from benday.errors import Error, ModelError, ShapeError
from benday.ir.dimensions import Dim, guard, maximum, minimum
from benday.ir.graph import Graph, Tensor
from benday.ir.types import BOOL, INT64, is_integer
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer import all_trips, loop_forms
from benday.onnx_io.importer.eliminate_sequences import ListingLoop
from benday.onnx_io.importer.importer import ControlLowerings, Operand, Scope, mixed, only_tensors
from benday.onnx_io.importer.measuring import outermost
from benday.onnx_io.importer.registry import NeedsPython, NeedsValue, fixed, sizes
from benday.onnx_io.importer.trip_counts import conjuncts, counted_trips, steps
from benday.ops.apply import normalize_axis
from benday.ops.folding import constant_value, from_dims


@contextlib.contextmanager
def _if_it_runs() -> Iterator[None]:
    """A body that does not lower for these shapes is at fault only once a run reaches it."""
    try:
        yield
    except Error as error:
        raise NeedsPython(
            f"its shapes may change from run to run: {error.message}",
            error,
            "pad the values that change their shape to a fixed one",
        ) from None


def _inlining_may_help(scope: Scope, need: NeedsPython | NeedsValue) -> bool:
    """Sizes can be measured only in the main graph. The value of an operand needs no inlining."""
    is_operand = isinstance(need, NeedsValue) and outermost(need.tensor).graph is scope.graph
    return scope.measurements is not None and not is_operand


def body_of(node: ModelNode, name: str, inputs: int, outputs: int) -> ModelGraph:
    """The graph in an attribute, which must take `inputs` and give at least `outputs`."""
    if name not in node.bodies:
        raise ModelError(f"it has no graph in its attribute {name!r}")
    body = node.bodies[name]
    # Old files list a graph's initializers among its inputs.
    extra = set(body.inputs[inputs:]) - body.initializers.keys()
    if len(body.inputs) < inputs or extra or len(body.outputs) < outputs:
        raise ModelError(
            f"its {name} must take {inputs} inputs and give {outputs} outputs, but takes "
            f"{len(body.inputs)} and gives {len(body.outputs)}"
        )
    return body


def _single(tensor: Tensor, what: str, boolean: bool) -> Tensor:
    fits = tensor.dtype == BOOL if boolean else is_integer(tensor.dtype)
    if not fits or not guard(tensor.size, "==", 1):
        kind = "boolean" if boolean else "integer"
        raise ShapeError(f"{what} must be one {kind}, not {tensor.describe()}")
    return ops.reshape(tensor, ()) if tensor.rank else tensor


def _is_known(tensor: Tensor) -> bool:
    return tensor.role == "constant" or tensor.dims is not None


def lower_call(scope: Scope, node: ModelNode, function: ModelGraph) -> Sequence[Operand]:
    given = [scope.operand(name) for name in node.inputs]
    if not any(isinstance(value, list) for value in given):
        try:
            return _call(
                scope, node, function, [x if isinstance(x, Tensor) else None for x in given]
            )
        except (NeedsPython, NeedsValue) as need:
            if not _inlining_may_help(scope, need):
                raise
    return scope.inner(node, function).lower_all(given)


def _call(
    scope: Scope, node: ModelNode, function: ModelGraph, tensors: Sequence[Tensor | None]
) -> list[Tensor]:
    """Known operands become part of the body, and known results stay known to the caller."""
    importer = scope.importer
    key = (function, *map(_signature, tensors))
    graph = importer.called.get(key)
    if graph is None:
        graph, draws = importer.ir.create_graph(function.name), importer.draws
        inputs = [None if x is None else _parameter(graph, x) for x in tensors]
        graph.outputs = only_tensors(scope.inner(node, function, graph).lower_all(inputs))
        if importer.draws == draws:
            importer.called[key] = graph
    outputs = ops.call(graph, *(x for x in tensors if x is not None and not _is_known(x)))
    pairs = zip(graph.outputs, outputs)
    return [_remade(scope.graph, inner) if _is_known(inner) else outer for inner, outer in pairs]


def _parameter(graph: Graph, operand: Tensor) -> Tensor:
    return _remade(graph, operand) if _is_known(operand) else graph.input(None, *operand.type)


def _signature(tensor: Tensor | None) -> object:
    if tensor is None:
        return None
    if tensor.role == "constant" and tensor.data is not None:
        return tensor.data.key
    return tensor.type, None if tensor.dims is None else tuple(tensor.dims.flat)


def _remade(graph: Graph, known: Tensor) -> Tensor:
    if known.dims is not None:
        return from_dims(graph, known.dims, known.dtype)
    assert known.data is not None
    return graph.stored(known.type, known.data)


def branches_of(node: ModelNode) -> list[ModelGraph]:
    return [body_of(node, name, 0, len(node.outputs)) for name in ("then_branch", "else_branch")]


def _if(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    given = scope.tensor(node.inputs[0])
    condition = _single(given, "the condition", boolean=True)
    branches = branches_of(node)
    if (
        scope.measurements
        and given.role == "input"
        and given.name in scope.importer.model.graph.inputs
    ):
        # A fed switch, as in a merged decoder, seldom changes. Through an If, the backward pass
        # would repeat the forward pass, and no rewrite could see into the branch.
        raise NeedsValue(given, exact=True)
    if (known := constant_value(condition)) is not None:
        return scope.inner(node, branches[0 if known else 1]).lower_all([])
    try:
        return _both_branches(scope, node, condition, branches)
    except (NeedsPython, NeedsValue) as need:
        if not (scope.measurements and _inlining_may_help(scope, need)):
            raise
        holds = scope.measurements.holds(node.outputs, condition)
    return scope.inner(node, branches[0 if holds else 1]).lower_all([])


def _both_branches(
    scope: Scope, node: ModelNode, condition: Tensor, branches: Sequence[ModelGraph]
) -> Sequence[Tensor]:
    graphs = [scope.importer.ir.create_graph(branch.name or node.name) for branch in branches]
    with _if_it_runs():
        for branch, graph in zip(branches, graphs):
            results = scope.inner(node, branch, graph).lower_all([])
            graph.outputs = only_tensors(results[: len(node.outputs)])
        return ops.cond(condition, graphs[0], graphs[1])


class _Body:
    """A graph for `ops.loop`, under construction."""

    def __init__(self, scope: Scope, name: str, carried: Sequence[Tensor]) -> None:
        self.graph = scope.importer.ir.create_graph(name)
        self.trip = self.graph.input(None, INT64, ())
        self.condition = self.graph.input(None, BOOL, ())
        self.carried = [self.graph.input(None, *tensor.type) for tensor in carried]

    def lower(
        self, scope: Scope, node: ModelNode, inputs: Sequence[Tensor], trip: Tensor
    ) -> list[Tensor]:
        """`trip` tells this run of the node's body from all others, for random operators."""
        inner = scope.inner(node, node.bodies["body"], self.graph)
        outer_key = inner.random_key
        inner.random_key = lambda: mixed(outer_key(), trip)
        return only_tensors(inner.lower_all(inputs))


def counter_shapes(body: ModelGraph) -> list[tuple[int, ...]]:
    """Some exporters declare a body's trip number and condition as vectors of one element."""
    return [(1,) * len(body.declared[name].tensor_type.shape.dim) for name in body.inputs[:2]]


def loop_body(node: ModelNode) -> ModelGraph:
    carried = max(len(node.inputs) - 2, 0)
    return body_of(node, "body", 2 + carried, 1 + max(carried, len(node.outputs)))


def _lower_trip(
    scope: Scope, node: ModelNode, body: _Body, trip: Tensor, carried: Sequence[Tensor]
) -> list[Tensor]:
    source = node.bodies["body"]
    pairs = zip((trip, body.condition), counter_shapes(source))
    counters = [ops.reshape(tensor, shape) if shape else tensor for tensor, shape in pairs]
    condition, *others = body.lower(scope, node, [*counters, *carried], trip)
    return [_single(condition, "the body's condition", boolean=True), *others]


class _Loop:
    """A Loop node whose body has been lowered.

    With a trip count and no condition input, the specification ignores the body's condition. But
    ONNX Script writes `for ... break` so, and ONNX Runtime stops.
    """

    def __init__(self, scope: Scope, node: ModelNode) -> None:
        source, self._scope, self._node = loop_body(node), scope, node
        count, first = [scope.tensor(x) if x else None for x in (*node.inputs, "", "")[:2]]
        self._count, self._first = count, first
        self._limit = None if count is None else _single(count, "the trip count", boolean=False)
        self._starts = True if first is None else _single(first, "the condition", boolean=True)
        self._given = [scope.tensor(name) for name in node.inputs[2:]]
        # The body reads the others from outside, where they may be weights or known sizes.
        self._changing = sorted({*range(len(self._given))} - {*loop_forms.unchanged(node)})
        self._initial = [self._given[n] for n in self._changing]
        self._body = body = _Body(scope, source.name or node.name, self._initial)
        with _if_it_runs(), body.graph:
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
        with _if_it_runs():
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
            if counted is None or not all(x is None or _is_known(x) for x in (count, first)):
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
            with _if_it_runs():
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
    body = _Body(scope, node.bodies["body"].name or node.name, carried)
    body.graph.input(None, INT64, ())
    body.graph.input(None, BOOL, ())
    kept = len(node.outputs) - 2
    with _if_it_runs():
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


class ScanForm(NamedTuple):
    """Of each scanned input and stacked output: its axis, and whether it runs backwards."""

    body: ModelGraph
    states: int
    inputs: list[tuple[int, bool]]
    outputs: list[tuple[int, bool]]


def scan_form(node: ModelNode) -> ScanForm:
    given = len(node.inputs) - (node.opset <= 8)
    scanned = node.integer("num_scan_inputs")
    if not 0 < scanned <= given:
        raise ModelError(f"num_scan_inputs is {scanned}, but must be from 1 to {given}")
    states = given - scanned
    body = body_of(node, "body", given, max(states, len(node.outputs)))

    def listed(name: str, length: int) -> list[int]:
        values = list(node.attributes[name].ints) if name in node.attributes else [0] * length
        if len(values) != length:
            raise ModelError(f"{name} must have {length} element(s), not {len(values)}")
        return values

    def ways(axes: str, directions: str, length: int) -> list[tuple[int, bool]]:
        return list(zip(listed(axes, length), map(bool, listed(directions, length))))

    directions = "directions" if node.opset <= 8 else "scan_input_directions"
    inputs = ways("scan_input_axes", directions, scanned)
    outputs = ways("scan_output_axes", "scan_output_directions", len(body.outputs) - states)
    return ScanForm(body, states, inputs, outputs)


def _common_length(tensors: Sequence[Tensor], axes: Sequence[int]) -> Dim:
    lengths = [x.shape[normalize_axis(axis, x.rank)] for x, axis in zip(tensors, axes)]
    if not all(guard(length, "==", lengths[0]) for length in lengths):
        raise ShapeError(f"the scanned inputs have different lengths, {lengths}")
    return lengths[0]


def _row(x: Tensor, index: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    if x.shape[axis] == 0:
        # No trip runs, but the body still gives the stacked outputs their shapes.
        return index.graph.zeros(x.dtype, x.shape[:axis] + x.shape[axis + 1 :])
    return ops.take(x, index, axis, checked=False)


def _scan_loop(
    scope: Scope,
    node: ModelNode,
    form: ScanForm,
    operands: Sequence[Tensor],
    trips: Tensor | Dim,
    length: Dim,
    offset: Tensor | int = 0,
) -> tuple[Tensor, ...]:
    states, scanned = operands[: form.states], operands[form.states :]
    body = _Body(scope, form.body.name or node.name, states)
    with _if_it_runs():
        with body.graph:
            rows = [
                _row(x, (-1 - body.trip) + trips if backwards else body.trip, axis)
                for x, (axis, backwards) in zip(scanned, form.inputs)
            ]
            results = body.lower(scope, node, [*body.carried, *rows], body.trip + offset)
            body.graph.outputs = [body.condition, *results]
        return ops.loop(body.graph, states, trips, max_trips=length)


def _scan(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    form, operands = scan_form(node), list(map(scope.tensor, node.inputs))
    length = _common_length(operands[form.states :], [axis for axis, _ in form.inputs])
    outputs = _scan_loop(scope, node, form, operands, length, length)
    stacks = [
        ops.move_axis(ops.flip(stack, 0) if backwards else stack, 0, axis)
        for stack, (axis, backwards) in zip(outputs[form.states :], form.outputs)
    ]
    return [*outputs[: form.states], *stacks]


def _batched_scan(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    """In opset 8, axis 0 of everything is a batch whose members have lengths of their own."""
    form, operands = scan_form(node), list(map(scope.tensor, node.inputs[1:]))
    lengths = [scope.tensor(node.inputs[0])] if node.inputs[0] else []
    batch = _common_length([*operands, *lengths], [0] * (len(operands) + 1))
    length = _common_length(operands[form.states :], [1] * len(form.inputs))
    member = _Body(scope, node.name, [])
    with member.graph:
        trips: Tensor | Dim = length
        if lengths:
            own = _single(_row(lengths[0], member.trip, 0), "a length", boolean=False)
            fits = (own >= 0) & (own <= length)
            trips = ops.require(own, fits, "a sequence's length is outside the scanned inputs")
        rows = [_row(operand, member.trip, 0) for operand in operands]
        results = _scan_loop(scope, node, form, rows, trips, length, member.trip * length)
        member.graph.outputs = [member.condition, *results]
    return ops.loop(member.graph, [], batch)


def _any_loop(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    if node.chunk_of:
        return _loop_chunk(scope, node)
    return _listing_loop(scope, node) if isinstance(node, ListingLoop) else _loop(scope, node)


def _sequence_map(scope: Scope, node: ModelNode) -> Sequence[Operand]:
    raise NeedsPython("it runs once for each element of a sequence")


CONTROL = ControlLowerings(
    lower_call,
    {
        "If": _if,
        "Loop": _any_loop,
        "Scan": lambda scope, node: (_scan if node.opset > 8 else _batched_scan)(scope, node),
        "SequenceMap": _sequence_map,
    },
)
