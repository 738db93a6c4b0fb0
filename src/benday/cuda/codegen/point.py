"""The values of a group's ops at one block of indices."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from benday.codegen.formats import register
from benday.codegen.indices import Index, broadcast_index, dot, overlapping_index, unravel
from benday.codegen.operands import checks
from benday.cuda.codegen import elements, formats
from benday.cuda.codegen.builder import KernelBuilder
from benday.cuda.codegen.indices import Mask
from benday.cuda.codegen.values import Value
from benday.ir.dimensions import Dim, bounds, maximum, nominal, product
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.strides import dense_strides
from benday.ir.types import INT32, INT64
from benday.memory.storage import reads_in_step
from benday.ops.elementwise import REQUIRE
from benday.ops.folding import DIMENSIONS
from benday.ops.groups import Group
from benday.ops.indexing import GATHER, IOTA
from benday.ops.sliding import OVERLAP_ADD

_MOST_UNROLLED_TAPS = 9


class Point:
    """Computes each tensor when it is first asked for. `given` holds those that are known."""

    def __init__(
        self,
        code: KernelBuilder,
        index: Index,
        mask: Mask,
        given: Mapping[Tensor, Value | str] | None = None,
    ) -> None:
        self.code, self.index, self.mask = code, index, mask
        self.values = {x: Value(code, str(v), register(x.dtype)) for x, v in (given or {}).items()}
        self._ops = {op.result: op for op in code.group.ops}

    def __getitem__(self, tensor: Tensor) -> Value:
        if tensor not in self.values:
            op = self._ops.get(tensor)
            index = broadcast_index(self.index, tensor)
            self.values[tensor] = (
                self.code.read(tensor, index, self.mask) if op is None else self._compute(op, index)
            )
        return self.values[tensor]

    def store(self, tensors: Sequence[Tensor]) -> None:
        # All reads come first: a result may have an operand's storage.
        values = [self[tensor] for tensor in tensors]
        if _may_race(self.code.group, tensors):
            self.code.line("tl.debug_barrier()")
        for tensor, value in zip(tensors, values):
            self.code.write(tensor, broadcast_index(self.index, tensor), self.mask, value)

    def _compute(self, op: Op, index: Index) -> Value:
        code, primitive, dtype = self.code, op.primitive, op.result.dtype
        if primitive is REQUIRE:
            code.check(op, ~self[op.inputs[1]], self.mask)
            return self[op.inputs[0]]
        if op.kind is Kind.ELEMENTWISE:
            return elements.compute(op, [self[tensor] for tensor in op.inputs])
        if op.kind is Kind.VIEW:
            return formats.decode(code.load_through(op, index, self.mask), dtype)
        if primitive is IOTA:
            return elements.cast(code.value(index[0]), dtype)
        if primitive is DIMENSIONS:
            place = code.value(dot(index, dense_strides(op.result.shape)))
            value, *rest = (code.value(dim, INT64) for dim in op.attributes["values"] or [0])
            for position, each in enumerate(rest, 1):
                value = place.equals(position).select(each, value)
            return elements.cast(value, dtype)
        if primitive is GATHER:
            chosen, exists = chosen_index(code, op, op.inputs[1:], index, self.mask)
            return code.read(op.inputs[0], chosen, [*self.mask, *exists], 0 if exists else None)
        assert primitive is OVERLAP_ADD, op
        return self._overlap_add(op, index)

    def _overlap_add(self, op: Op, index: Index) -> Value:
        code, x = self.code, op.inputs[0]
        sizes = x.shape[x.rank - len(op.attributes["extents"]) :]

        def term(taps: Index, mask: Mask = ()) -> Value:
            inner, limits = overlapping_index(op, index, taps)
            return code.read(x, inner, [*self.mask, *mask, *code.conditions(limits)], 0)

        count, total = product(sizes), code.constant(0, x.dtype)
        if isinstance(count, int) and count <= _MOST_UNROLLED_TAPS:
            for taps in itertools.product(*(range(nominal(size)) for size in sizes)):
                total += term(taps)
            return total
        # A variable of a loop keeps its shape, so the first term takes the same way as the others.
        first = code.symbol(code.value(0), 0, bounds(count)[1] - 1, "tap")
        total = code.variable("total", term(unravel(first, sizes), code.within(first, count)))
        with code.loop(count, 1, "tap") as tap:
            later = code.symbol(code.value(tap), 0, bounds(count)[1] - 1, "tap")
            total.set(total + term(unravel(later, sizes)))
        return total


def _may_race(group: Group, stored: Sequence[Tensor]) -> bool:
    """Whether a thread could overwrite an element that another has yet to read.

    Triton shares out each load and store among the threads in a way of its own, and orders none.
    """
    if len(group.results) == 1 and not group.axes and not checks(group):
        # The value that is stored waits for every read of its element.
        return False
    widths = {tensor.dtype.itemsize for tensor in stored if tensor.shape == group.shape}
    alike = (x for x in group.operands if x.strided is not None and x.dtype.itemsize in widths)
    return any(reads_in_step(group, operand) for operand in alike)


def checked_position(code: KernelBuilder, op: Op, value: Value, extent: Dim, mask: Mask) -> Dim:
    """An index from data, which may count from the end, as one within the axis."""
    value = value.to(code.index_type if value.dtype == INT32 else INT64)
    size = code.value(extent, value.dtype)
    position = (value < 0).select(value + size, value)
    if op.attributes["checked"]:
        code.check(op, (position < 0) | (position >= size), mask, value, extent)
    clamped = position.minimum(size - 1).maximum(0)
    return code.symbol(clamped, 0, bounds(extent)[1] - 1, "place")


def chosen_index(
    code: KernelBuilder, op: Op, indices: Sequence[Tensor], index: Index, mask: Mask
) -> tuple[list[Dim], Mask]:
    """Where a Gather or Scatter meets its data, and the conditions for that place to exist."""
    given, chosen, exists = iter(indices), list[Dim](), list[Value | str]()
    for extent, axis in zip(op.inputs[0].shape, op.attributes["follows"], strict=True):
        if axis is not None:
            chosen.append(index[axis])
            continue
        tensor = next(given)
        value = code.read(tensor, broadcast_index(index, tensor), mask)
        chosen.append(checked_position(code, op, value, extent, mask))
        exists += code.within(0, maximum(extent, 0))
    return chosen, exists
