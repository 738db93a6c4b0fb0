"""MatMul, of floats and of integers."""

from __future__ import annotations

from benday.codegen.indices import Index, broadcast_index
from benday.cuda.codegen.builder import KernelBuilder
from benday.cuda.codegen.values import Value
from benday.cuda.kernels.products.blocks import VECTOR_ACROSS
from benday.cuda.kernels.products.dots import Span, operand
from benday.cuda.kernels.products.product import Place, Product
from benday.cuda.kernels.tiles import Axes
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Shape
from benday.ir.graph import Op
from benday.ir.strides import placement
from benday.ops.groups import Group


class MatMul(Product):
    """Leading axes along which the right operand does not change count as rows."""

    def __init__(self, group: Group, target: CudaTarget) -> None:
        op = group.product
        (left, right, *_), shape = op.inputs, op.result.shape
        own = self.right_batch(op)
        changing = [axis for axis, n in enumerate(own, len(shape) - 2 - len(own)) if n != 1]
        self.batch_axes = Axes(shape, changing)
        self.row_axes = Axes(shape, [a for a in range(len(shape) - 1) if a not in changing])
        sizes = self.batch_axes.size, self.row_axes.size, left.shape[-1], shape[-1]
        super().__init__(group, target, *sizes)
        if placement(right).strides[-1] == 1:
            self.vector_blocks = VECTOR_ACROSS

    def right_batch(self, op: Op) -> Shape:
        return op.inputs[1].shape[:-2]

    def result_index(self, place: Place) -> Index:
        index = self.row_axes.at(place.rows.at, self.batch_axes.at(place.batch))
        return [*index[:-1], place.columns.at]

    def left(self, code: KernelBuilder, place: Place, terms: Span) -> Value:
        left = self.op.inputs[0]
        index = broadcast_index([*self.result_index(place)[:-1], terms.at], left)
        return operand(code, left, index, [*place.rows.mask, *terms.mask])

    def right(self, code: KernelBuilder, place: Place, terms: Span) -> Value:
        right = self.op.inputs[1]
        index = [*self.batch_axes.at(place.batch)[:-2], terms.at, place.columns.at]
        return operand(
            code, right, broadcast_index(index, right), [*terms.mask, *place.columns.mask]
        )
