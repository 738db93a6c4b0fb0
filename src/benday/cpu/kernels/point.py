"""The values of a group's ops at one point of its loop nest."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from benday.codegen.indices import Index, broadcast_index, overlapping_index, unravel
from benday.cpu.codegen import elements, formats, maths
from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.values import Value
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.ir.dimensions import Dim, bounds, nominal, product
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.strides import dense_strides
from benday.ir.types import FLOAT32, INT64
from benday.ops.elementwise import REQUIRE
from benday.ops.folding import DIMENSIONS
from benday.ops.indexing import GATHER, IOTA
from benday.ops.sliding import OVERLAP_ADD

_MOST_UNROLLED_TAPS = 16


def cost(ops: Iterable[Op]) -> int:
    """Rough cycles for one vector of results."""
    return 2 + sum(
        elements.cost(op) if op.kind is Kind.ELEMENTWISE and op.primitive is not REQUIRE else 2
        for op in ops
    )


class Point:
    """Computes each tensor when it is first asked for. `given` holds those that are known."""

    def __init__(
        self,
        access: TensorAccess,
        index: Index,
        lanes: Lanes,
        given: Mapping[Tensor, Value] | None = None,
    ) -> None:
        self.access, self.index, self.lanes = access, index, lanes
        self.values = dict(given or {})
        self._ops = {op.result: op for op in access.signature.group.ops}

    def __getitem__(self, tensor: Tensor) -> Value:
        if tensor not in self.values:
            op = self._ops.get(tensor)
            index = broadcast_index(self.index, tensor)
            self.values[tensor] = (
                self.access.read(tensor, index, self.lanes)
                if op is None
                else self._compute(op, index)
            )
        return self.values[tensor]

    def store(self, tensors: Sequence[Tensor]) -> None:
        # All reads come first: a result may have an operand's storage.
        for tensor, value in [(tensor, self[tensor]) for tensor in tensors]:
            self.access.write(tensor, broadcast_index(self.index, tensor), self.lanes, value)

    def _compute(self, op: Op, index: Index) -> Value:
        access, primitive, dtype = self.access, op.primitive, op.result.dtype
        if primitive is REQUIRE:
            access.check(op, ~self[op.inputs[1]], self.lanes, 0, 0)
            return self[op.inputs[0]]
        if op.kind is Kind.ELEMENTWISE:
            if self._is_softmax_weight(op):
                return maths.exp_of_nonpositive(self[op.inputs[0]])
            return elements.compute(op, [self[tensor] for tensor in op.inputs])
        if op.kind is Kind.VIEW:
            return access.read_through(op, index, self.lanes)
        if primitive is IOTA:
            return elements.cast(access.code.index(index[0]), dtype)
        if primitive is DIMENSIONS:
            strides = dense_strides(op.result.shape)
            place = access.code.index(sum(i * stride for i, stride in zip(index, strides)))
            value = access.code.index(0)
            for position, dim in enumerate(op.attributes["values"]):
                value = place.equals(position).select(access.code.index(dim), value)
            return elements.cast(value, dtype)
        if primitive is GATHER:
            x = op.inputs[0]
            chosen, conditions = chosen_index(access, op, op.inputs[1:], index, self.lanes)
            zero = access.constant(0, dtype)
            return access.provided(conditions, self.lanes, zero, access.reader(x, chosen))
        assert primitive is OVERLAP_ADD, op
        return self._overlap_add(op, index)

    def _is_softmax_weight(self, op: Op) -> bool:
        if op.primitive.name != "Exp" or op.result.dtype != FLOAT32:
            return False
        shift = self._ops.get(op.inputs[0])
        top = self._ops.get(shift.inputs[1]) if shift and shift.primitive.name == "Sub" else None
        if shift is None or top is None:
            return False
        return top.primitive.name == "ReduceMax" and top.inputs[0] is shift.inputs[0]

    def _overlap_add(self, op: Op, index: Index) -> Value:
        access, x, given = self.access, op.inputs[0], op.attributes
        rank, code = len(given["extents"]), self.access.code
        sizes = x.shape[x.rank - rank :]
        zero = access.constant(0, x.dtype)
        total = Variable(zero.splat(self.lanes.count))

        def add(taps: Sequence[Dim]) -> None:
            inner, limits = overlapping_index(op, index, taps)
            conditions, read = access.conditions(limits), access.reader(x, inner)
            total.set(total.get() + access.provided(conditions, self.lanes, zero, read))

        count = product(sizes)
        if isinstance(count, int) and count <= _MOST_UNROLLED_TAPS:
            for taps in itertools.product(*(range(nominal(size)) for size in sizes)):
                add(taps)
        else:
            with code.loop(count) as flat:
                add(unravel(flat, sizes))
        return total.get()


def finish_row(
    access: TensorAccess,
    product: Tensor,
    sums: Value,
    length: Dim,
    index_of: Callable[[Dim], Index],
    results: Sequence[Tensor],
) -> None:
    """The epilogue: compute and store `results` from a row of a product's `sums`."""
    code, dtype = access.code, formats.register(product.dtype)

    def step(column: Dim, lanes: Lanes) -> None:
        given = {product: code.load(sums, dtype, column, lanes.count)}
        Point(access, index_of(column + lanes.offset), lanes, given).store(results)

    access.vector_loop(length, code.target.panel, step)


def chosen_index(
    access: TensorAccess, op: Op, indices: Sequence[Tensor], index: Index, lanes: Lanes
) -> tuple[list[Dim], list[Value]]:
    """Where a Gather or Scatter meets its data, and the conditions for that place to exist."""
    code, given = access.code, iter(indices)
    chosen, conditions = [], []
    for extent, axis in zip(op.inputs[0].shape, op.attributes["follows"], strict=True):
        if axis is not None:
            chosen.append(index[axis])
            continue
        tensor, size = next(given), code.index(extent)
        value = access.read(tensor, broadcast_index(index, tensor), lanes).to(INT64)
        position = (value < 0).select(value + size, value)
        if op.attributes["checked"]:
            access.check(op, position.to("uint64") >= size.to("uint64"), lanes, value, extent)
        chosen.append(code.symbol(position.minimum(size - 1).maximum(0)))
        if bounds(extent)[0] <= 0:
            conditions.append(size > 0)
    return chosen, conditions
