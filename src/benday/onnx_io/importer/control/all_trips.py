"""All the trips of a Loop at once, where each reduces the rows between two offsets.

This is how PyTorch's exporters write EmbeddingBag. The body slices by data, so no native Loop can
hold it. But no trip needs another's result, and the slices do not overlap. So each of the body's
values becomes one tensor for all trips, and each node is restated on those tensors.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from benday import ops
from benday.errors import Error
from benday.ir.dimensions import Dim, guard, product
from benday.ir.editing import prune_tail
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, INT64, is_float
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer.control.bags import REDUCTIONS, Bags, leading
from benday.onnx_io.importer.importer import Scope, only_tensors
from benday.onnx_io.importer.loop_forms import filter_form
from benday.onnx_io.importer.registry import NeedsPython, NeedsValue, fixed
from benday.ops import views
from benday.ops.apply import normalize_axes, same_shape
from benday.ops.folding import constant_value, known_dims

_OLDEST_OPSET = 11
"""Before it, some of the operators here had other attributes and inputs."""


class Counter(NamedTuple):
    """An input of a body: its value in the first trip, and what each trip adds to it."""

    start: Tensor
    step: int


class _Place(NamedTuple):
    """The number `vector[trip + shift]`, or without a vector `trip + shift`."""

    vector: Tensor | None
    shift: int


@dataclass(eq=False)
class _Each:
    """A value of one shape. Axis 0 of `tensor` is the trip."""

    tensor: Tensor
    place: _Place | None = None
    once: bool = False
    """Whether it is a condition that holds in one trip at most."""


@dataclass(eq=False)
class _Rows:
    """A value whose length differs: in each trip, the rows of `tensor` that are in its bag."""

    tensor: Tensor
    bags: Bags


_Value: TypeAlias = Tensor | _Each | _Rows
"""A plain tensor is the same in all trips."""

Kind = TypeVar("Kind", Tensor, _Each, _Rows)


class _Unfit(Exception):
    """The body is not of this kind."""


def stacks_of(
    scope: Scope, loop: ModelNode, inputs: Sequence[Counter], trips: Dim, names: Sequence[str]
) -> list[Tensor] | None:
    """The stacks of these outputs of the Loop's body, or None if its trips cannot run at once."""
    body, first, draws = loop.bodies["body"], len(scope.graph.ops), scope.importer.draws
    try:
        values = {name: _counted(x, trips) for name, x in zip(body.inputs, inputs)}
        evaluator = _Evaluator(_inner(scope, loop, body), trips, values)
        stacks = [evaluator.each(value).tensor for value in evaluator.results(names)]
        _expect(scope.importer.draws == draws)
    except (_Unfit, Error, NeedsPython, NeedsValue):
        prune_tail(scope.graph, first, [])
        return None
    return stacks


def _expect(condition: object) -> None:
    if not condition:
        raise _Unfit


def _as(kind: type[Kind], value: _Value) -> Kind:
    if not isinstance(value, kind):
        raise _Unfit
    return value


def _tensor(value: _Value) -> Tensor:
    return value if isinstance(value, Tensor) else value.tensor


def _inner(scope: Scope, node: ModelNode, body: ModelGraph) -> Scope:
    inner = scope.inner(node, body)
    inner.used, inner.measurements = body.producers, None
    return inner


def _number(value: _Value) -> int | None:
    dims = known_dims(value) if isinstance(value, Tensor) and value.size == 1 else None
    return dims.item() if dims is not None and isinstance(dims.item(), int) else None


def _counted(counter: Counter, trips: Dim) -> _Value:
    start, step = counter
    if not step:
        return start
    _expect(start.dtype == INT64)
    tensor = leading(ops.iota(start.graph, trips), start.rank + 1) * step + start
    shift = _number(start) if step == 1 else None
    return _Each(tensor, None if shift is None else _Place(None, shift))


def _where(condition: Tensor, chosen: Tensor, other: Tensor | int) -> Tensor:
    return ops.where(leading(condition, chosen.rank), chosen, other)


def _follows(start: _Place, end: _Place) -> bool:
    """Whether each trip's end is the next one's start."""
    if start.vector is None or end.vector is None or not start.vector.rank == end.vector.rank == 1:
        return False
    if start.vector is end.vector:
        return end.shift == start.shift + 1
    if op := end.vector.produced_by(views.SLICE):
        is_tail = op.attributes["starts"] == op.attributes["steps"] == (1,)
        return is_tail and _follows(start, _Place(op.inputs[0], end.shift + 1))
    starts, ends = (
        constant_value(x) if x.dims is None else x.dims for x in (start.vector, end.vector)
    )
    if starts is None or ends is None:
        return False
    return all(a == b for a, b in zip(starts[start.shift + 1 :], ends[end.shift :]))


class _Evaluator:
    """Evaluates one graph for all trips. In a branch, `active` says which trips take it."""

    def __init__(
        self,
        scope: Scope,
        trips: Dim,
        values: Mapping[str, _Value],
        active: Tensor | None = None,
        once: bool = False,
    ) -> None:
        self._scope, self._trips, self._active, self._once = scope, trips, active, once
        self._varying = {name: x for name, x in values.items() if not isinstance(x, Tensor)}
        scope.values.update({name: x for name, x in values.items() if isinstance(x, Tensor)})
        self._bags: dict[tuple[_Value, _Value], Bags] = {}

    def results(self, names: Sequence[str]) -> list[_Value]:
        scope = self._scope
        for node in scope.source.needed(names):
            if self._varying.keys().isdisjoint(node.reads):
                scope.lower(node)
                continue
            is_standard = not node.domain and not scope.importer.operators.is_replaced(node)
            _expect(is_standard and node.operator in _RULES and node.opset >= _OLDEST_OPSET)
            for name, value in zip(node.outputs, _RULES[node.operator](self, node)):
                if isinstance(value, Tensor):
                    scope.values[name] = value
                else:
                    self._varying[name] = value
        return [self._value(name) for name in names]

    def each(self, value: _Value) -> _Each:
        if isinstance(value, Tensor):
            return _Each(ops.broadcast(value, (self._trips, *value.shape)))
        return _as(_Each, value)

    def _value(self, name: str) -> _Value:
        return self._varying.get(name) or only_tensors([self._scope.find(name)])[0]

    def _operands(self, node: ModelNode, count: int) -> list[_Value]:
        _expect(len(node.inputs) >= count)
        return [self._value(name) for name in node.inputs[:count]]

    def _setting(self, node: ModelNode, position: int) -> list[int] | None:
        name = node.inputs[position] if position < len(node.inputs) else ""
        return fixed(_as(Tensor, self._value(name))).ravel().tolist() if name else None

    def _axes(self, node: ModelNode, rank: int) -> tuple[int, ...]:
        given = node.attributes.get("axes")
        return normalize_axes((given.ints if given else self._setting(node, 1)) or (), rank)

    def _lowered(self, node: ModelNode, *operands: Tensor) -> Tensor:
        """The node's own lowering, with these in place of its first inputs."""
        scope = _inner(self._scope, node, ModelGraph(node.name, (), (), ()))
        scope.values.update(zip(node.inputs, operands))
        _expect(self._varying.keys().isdisjoint(node.inputs[len(operands) :]))
        scope.lower(node)
        return scope.tensor(node.outputs[0])

    def _branch(
        self, node: ModelNode, name: str, active: Tensor | None, once: bool = False
    ) -> _Evaluator:
        _expect(name in node.bodies)
        body = node.bodies[name]
        values = {x: self._varying[x] for x in body.free if x in self._varying}
        return _Evaluator(
            _inner(self._scope, node, body), self._trips, values, active, once or self._once
        )

    def _per_trip(self, value: _Value) -> Tensor:
        """A value of one element, as a vector."""
        tensor = self.each(value).tensor
        _expect(product(tensor.shape[1:]) == 1)
        return ops.reshape(tensor, (self._trips,))

    def _identity(self, node: ModelNode) -> Sequence[_Value]:
        return self._operands(node, 1)

    def _cast(self, node: ModelNode) -> Sequence[_Value]:
        x, *like = self._operands(node, len(node.inputs))
        result = self._lowered(node, *map(_tensor, [x, *like]))
        if isinstance(x, _Each):
            return [_Each(result, x.place if result.dtype == INT64 else None)]
        return [result if isinstance(x, Tensor) else _Rows(result, x.bags)]

    def _reshape(self, node: ModelNode) -> Sequence[_Value]:
        (x,) = self._operands(node, 1)
        if isinstance(x, _Rows):
            _expect(node.operator == "Unsqueeze")
            result = self._lowered(node, x.tensor)
            _expect(0 not in self._axes(node, result.rank))
            return [_Rows(result, x.bags)]
        x = _as(_Each, x)
        one = self._lowered(node, self._scope.graph.zeros(x.tensor.dtype, x.tensor.shape[1:]))
        return [_Each(ops.reshape(x.tensor, (self._trips, *one.shape)), x.place, x.once)]

    def _elementwise(self, node: ModelNode) -> Sequence[_Value]:
        operands = self._operands(node, len(node.inputs))
        rank = max(_tensor(x).rank - isinstance(x, _Each) for x in operands)
        if sliced := [x for x in operands if isinstance(x, _Rows)]:
            bags = sliced[0].bags
            _expect(self._active is None)
            for x in operands:
                _expect(isinstance(x, _Rows) and x.bags is bags and x.tensor.rank == rank)
            tensors = [_without_gradient_but(bags.owned, _tensor(x)) for x in operands]
            return [_Rows(self._lowered(node, *tensors), bags)]
        tensors = [leading(self.each(x).tensor, rank + 1) for x in operands]
        if self._active is not None:
            tensors = [_without_gradient_but(self._active, x) for x in tensors]
            if node.operator == "Div":
                # A branch may be there to keep an integer from being divided by zero.
                tensors[-1] = _where(self._active, tensors[-1], 1)
        varying = [x.place for x in operands if isinstance(x, _Each)]
        counts = len(varying) == 1 and varying[0] is not None and varying[0].vector is None
        return [_Each(self._lowered(node, *tensors), once=counts and node.operator == "Equal")]

    def _add(self, node: ModelNode) -> Sequence[_Value]:
        (result,), operands = self._elementwise(node), self._operands(node, 2)
        for x, other in (operands, operands[::-1]):
            number = _number(other)
            if isinstance(x, _Each) and x.place and not x.place.vector and number is not None:
                return [_Each(_tensor(result), _Place(None, x.place.shift + number))]
        return [result]

    def _gather(self, node: ModelNode) -> Sequence[_Value]:
        _expect(node.integer("axis") == 0)
        data, indices = self._operands(node, 2)
        table = _as(Tensor, data)
        if isinstance(indices, _Rows):
            bags = indices.bags
            if indices.tensor is bags.positions and same_shape(table.shape[:1], [bags.length]):
                return [_Rows(table, bags)]
            _expect(self._active is None)
            return [_Rows(ops.take(table, _where(bags.owned, indices.tensor, 0)), bags)]
        at = _as(_Each, indices)
        chosen = at.tensor if self._active is None else _where(self._active, at.tensor, 0)
        place = _Place(table, at.place.shift) if at.place and not at.place.vector else None
        return [_Each(ops.take(table, chosen), place)]

    def _slice(self, node: ModelNode) -> Sequence[_Value]:
        _expect(self._setting(node, 3) in (None, [0]) and self._setting(node, 4) in (None, [1]))
        data, start, end = self._operands(node, 3)
        x, first = _as(Tensor, data), _as(_Each, start).place
        last = end.place if isinstance(end, _Each) else None
        if first is None or not x.rank:
            raise _Unfit
        length = x.shape[0]
        if first.vector is None:
            _expect(first.shift >= 0 and last == _Place(None, first.shift + 1))
            _expect(guard(self._trips + first.shift, "<=", length))
            rows = ops.slice(x, [first.shift], [first.shift + self._trips])
            return [_Each(ops.unsqueeze(rows, 1), _Place(x, first.shift))]
        # A branch for the last trip may take all the rows that are left.
        _expect(_follows(first, last) if last else isinstance(end, Tensor) and self._once)
        if (start, end) not in self._bags:
            bounds = [ops.cast(self._per_trip(bound), INT64) for bound in (start, end)]
            bounds = [ops.where(bound < 0, bound + length, bound) for bound in bounds]
            starts, ends = (ops.minimum(ops.maximum(bound, 0), length) for bound in bounds)
            self._bags[start, end] = Bags(starts, self._if_active(ends, starts), length)
        bags = self._bags[start, end]
        _expect(same_shape([length], [bags.length]))
        return [_Rows(x, bags)]

    def _if_active(self, chosen: Tensor, other: Tensor) -> Tensor:
        return chosen if self._active is None else ops.where(self._active, chosen, other)

    def _size(self, node: ModelNode) -> Sequence[_Value]:
        x = _as(_Rows, *self._operands(node, 1))
        return [_Each(x.bags.sizes * product(x.tensor.shape[1:]))]

    def _reduce(self, node: ModelNode) -> Sequence[_Value]:
        x = _as(_Rows, *self._operands(node, 1))
        _expect(is_float(x.tensor.dtype) and self._axes(node, x.tensor.rank) == (0,))
        result = x.bags.reduce(node.operator, x.tensor)
        return [_Each(ops.unsqueeze(result, 1) if node.integer("keepdims", 1) else result)]

    def _if(self, node: ModelNode) -> Sequence[_Value]:
        def results(name: str, active: Tensor | None) -> list[_Value]:
            once = name == "then_branch" and isinstance(condition, _Each) and condition.once
            return self._branch(node, name, active, once).results(node.bodies[name].outputs)

        (condition,) = self._operands(node, 1)
        _expect(_tensor(condition).dtype == BOOL)
        if (known := _number(condition)) is not None:
            return results("then_branch" if known else "else_branch", self._active)
        holds = self._per_trip(condition)
        masks = [x if self._active is None else x & self._active for x in (holds, ~holds)]
        pairs = zip(*map(results, ("then_branch", "else_branch"), masks))
        return [self._chosen(holds, *pair) for pair in pairs]

    def _chosen(self, holds: Tensor, first: _Value, second: _Value) -> _Value:
        if isinstance(first, _Rows) and isinstance(second, _Rows):
            a, b = first.bags, second.bags
            _expect(first.tensor is second.tensor and a.kept is b.kept)
            starts, ends = ops.where(holds, a.starts, b.starts), ops.where(holds, a.ends, b.ends)
            return _Rows(first.tensor, dataclasses.replace(a, starts=starts, ends=ends))
        chosen, other = self.each(first).tensor, self.each(second).tensor
        _expect(same_shape(chosen.shape, other.shape))
        return _Each(_where(holds, chosen, other))

    def _filter(self, node: ModelNode) -> Sequence[_Value]:
        """A Loop that lists a bag's positions but for those of padding."""
        if (form := filter_form(node, self._scope.source)) is None:
            raise _Unfit
        _expect(self._varying.keys().isdisjoint(form.outer))
        start, end = (_as(_Each, self._value(name)) for name in (form.start, form.end))
        _expect(start.place and end.place and _follows(start.place, end.place))
        _expect(_as(Tensor, self._value(form.nothing)).shape == (0,))
        x = _as(Tensor, self._value(form.read))
        _expect(x.rank and start.tensor.dtype == INT64 and start.tensor.rank == 1)
        length, scope = x.shape[0], _inner(self._scope, node, node.bodies["body"])
        position = _Each(ops.iota(x.graph, length), _Place(None, 0))
        rows = _Evaluator(scope, length, {form.position: position})
        keep, following, *_ = rows.results([form.choice.inputs[0], form.following, *form.needed])
        (added,) = rows._branch(form.choice, "then_branch", None).results([form.added])
        _expect(_as(_Each, following).place == _Place(None, 1))
        _expect(_as(_Each, added).place == position.place and _tensor(added).rank == 2)
        starts = self._per_trip(start)
        ends = self._if_active(self._per_trip(end), starts)
        inside = (ends <= starts) | ((starts >= 0) & (ends <= length))
        starts = ops.require(starts, inside, "an offset lies outside the indices")
        bags = Bags(starts, ends, length, rows._per_trip(keep))
        results: list[_Value] = [_Each(ops.maximum(starts, ends)), _Rows(bags.positions, bags)]
        return results[:: 1 if form.counts_first else -1]


def _without_gradient_but(counts: Tensor, x: Tensor) -> Tensor:
    """What the Loop would not compute may be infinite, and must not turn a zero gradient to NaN."""
    return _where(counts, x, ops.stop_gradient(x)) if is_float(x.dtype) else x


_RULES: dict[str, Callable[[_Evaluator, ModelNode], Sequence[_Value]]] = {
    **dict.fromkeys(["And", "Div", "Mul", "Neg", "Not", "Or", "Sub"], _Evaluator._elementwise),
    **dict.fromkeys(["Equal", "Greater", "Less"], _Evaluator._elementwise),
    **dict.fromkeys(["GreaterOrEqual", "LessOrEqual"], _Evaluator._elementwise),
    **dict.fromkeys(["Cast", "CastLike"], _Evaluator._cast),
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze"], _Evaluator._reshape),
    **dict.fromkeys(REDUCTIONS, _Evaluator._reduce),
    "Add": _Evaluator._add,
    "Gather": _Evaluator._gather,
    "Identity": _Evaluator._identity,
    "If": _Evaluator._if,
    "Loop": _Evaluator._filter,
    "Size": _Evaluator._size,
    "Slice": _Evaluator._slice,
}
