"""The number of trips of a Loop that only counts, which is how TensorFlow writes a recurrence."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from benday.ir.dimensions import Dim, guard, maximum, minimum
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import PRIMITIVES
from benday.ir.types import FLOAT32, FLOAT64, INT32, INT64
from benday.ops import views
from benday.ops.folding import constant_value, known_dims

_EXACT_UP_TO = {INT32: 2**31 - 1, INT64: 2**62, FLOAT32: 2**24, FLOAT64: 2**53}
"""The types that may count. tf2onnx compares its counters as floats."""


class _Sum(NamedTuple):
    """A known number, added to an input of the body if there is one."""

    input: Tensor | None
    number: Dim


class _Line(NamedTuple):
    """The value `start + step * trip`."""

    start: Dim
    step: int


def conjuncts(condition: Tensor, body: Graph) -> list[Tensor]:
    """What must hold for a body's condition to, besides the condition that it was given."""
    pending, seen, found = [condition], {condition}, []
    for tensor in pending:
        if op := tensor.produced_by(views.IDENTITY, views.RESHAPE, PRIMITIVES["And"]):
            pending += [operand for operand in op.inputs if operand not in seen]
            seen.update(op.inputs)
        elif tensor is not body.inputs[1] and not constant_value(tensor):
            found.append(tensor)
    return found


def counted_trips(
    body: Graph, tests: Sequence[Tensor], initial: Sequence[Tensor], results: Sequence[Tensor]
) -> Dim | None:
    """How often a body runs, once started, if each of its `tests` sets a bound to a counter.

    `initial` and `results` are the carried values before the first trip and after each.
    """
    counters = _Counters(body, initial, results)
    limits = [limit for test in tests if (limit := counters.last_trip(test)) is not None]
    if len(limits) < len(tests):
        return None
    last = functools.reduce(minimum, limits)
    return last + 1 if counters.are_exact(last) else None


def steps(body: Graph, initial: Sequence[Tensor], results: Sequence[Tensor]) -> list[int] | None:
    """What a trip adds to each carried value, if all of them only count."""
    lines = list(map(_Counters(body, initial, results).line, body.inputs[2 : 2 + len(initial)]))
    return [line.step for line in lines if line] if all(lines) else None


def _number(tensor: Tensor) -> Dim | None:
    dims = known_dims(tensor) if tensor.dtype in _EXACT_UP_TO else None
    return None if dims is None or dims.size != 1 else dims.item()


class _Counters:
    def __init__(self, body: Graph, initial: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        trip, _, *carried = body.inputs[: 2 + len(initial)]
        starts = {x: n for x, first in zip(carried, initial) if (n := _number(first)) is not None}
        self._sums = {tensor: _Sum(tensor, 0) for tensor in (trip, *starts)}
        for op in body.ops:
            if found := self._sum_by(op):
                self._sums[op.result] = found
        self._lines: dict[Tensor | None, _Line] = {None: _Line(0, 0), trip: _Line(0, 1)}
        for tensor, result in zip(carried, results):
            after = self._sums.get(result)
            if after and after.input is tensor and isinstance(after.number, int):
                self._lines[tensor] = _Line(starts[tensor], after.number)

    def _sum(self, tensor: Tensor) -> _Sum | None:
        number = _number(tensor)
        return self._sums.get(tensor) if number is None else _Sum(None, number)

    def _sum_by(self, op: Op) -> _Sum | None:
        name = op.primitive.name
        if name not in ("Add", "Cast", "Identity", "Reshape", "Sub"):
            return None
        terms = [term for operand in op.inputs if (term := self._sum(operand))]
        if len(terms) < len(op.inputs) or op.result.dtype not in _EXACT_UP_TO:
            return None
        if len(terms) == 1:
            return terms[0]
        left, right = terms
        if right.input is None:
            return _Sum(left.input, left.number + (1 if name == "Add" else -1) * right.number)
        if left.input is None and name == "Add":
            return _Sum(right.input, left.number + right.number)
        return None

    def line(self, tensor: Tensor) -> _Line | None:
        found = self._sum(tensor)
        line = self._lines.get(found.input) if found else None
        return _Line(line.start + found.number, line.step) if found and line else None

    def last_trip(self, test: Tensor) -> Dim | None:
        """The first trip in which a comparison is false."""
        op = test.produced_by(PRIMITIVES["Less"], PRIMITIVES["LessEqual"])
        low, high = map(self.line, op.inputs) if op else (None, None)
        if not (op and low and high) or low.step <= high.step:
            return None
        gap = high.start - low.start + int(op.primitive.name == "LessEqual")
        closing = low.step - high.step
        return maximum((gap + closing - 1) // closing, 0)

    def are_exact(self, last: Dim) -> bool:
        """Whether no counter rounds or wraps up to this trip."""
        return all(
            guard(value, "<=", limit) and guard(value, ">=", -limit)
            for tensor in self._sums
            if (line := self.line(tensor))
            for limit in [_EXACT_UP_TO[tensor.dtype]]
            for value in (line.start, line.start + line.step * last)
        )
