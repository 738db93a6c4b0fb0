"""Conv and its filters' gradient as implicit products: no matrix of patches is ever stored.

Groups are a batch of products, unless they are narrow. Then the columns run through all of them,
and each column reads the channels of its own group.
"""

from __future__ import annotations

from collections.abc import Iterator

from benday.codegen.indices import Index, unravel
from benday.cuda.codegen.builder import KernelBuilder
from benday.cuda.codegen.indices import Mask
from benday.cuda.codegen.values import Value
from benday.cuda.kernels.products.blocks import VECTOR_ACROSS
from benday.cuda.kernels.products.dots import Span, operand
from benday.cuda.kernels.products.product import Form, Place, Product
from benday.cuda.lower import has_narrow_groups
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Dim, bounds, product
from benday.ir.graph import Op, Tensor
from benday.ops.groups import Group


class _Geometry:
    """A pixel counts through the images of a result, and a tap through a filter, channels last."""

    def __init__(self, op: Op, filters: Tensor, result: Tensor) -> None:
        self.op, self.is_narrow = op, has_narrow_groups(op)
        self.pixels = (result.shape[0], *result.shape[2:])
        self.taps = (*filters.shape[2:], filters.shape[1])
        self.group_outputs = filters.shape[0] // op.attributes["groups"]
        self.batches = 1 if self.is_narrow else op.attributes["groups"]
        self.outputs = filters.shape[0] if self.is_narrow else self.group_outputs

    def result_index(self, batch: Dim, pixel: Dim, output: Dim) -> Index:
        image, *position = unravel(pixel, self.pixels)
        return [image, batch * self.outputs + output, *position]

    def filter_index(self, batch: Dim, tap: Dim, output: Dim) -> Index:
        *offsets, channel = unravel(tap, self.taps)
        return [batch * self.outputs + output, channel, *offsets]

    def patches(
        self, code: KernelBuilder, batch: Dim, pixels: Span, taps: Span, outputs: Span
    ) -> Value:
        x, given = self.op.inputs[0], self.op.attributes
        image, *position = unravel(pixels.at, self.pixels)
        *offsets, channel = unravel(taps.at, self.taps)
        group = outputs.at // self.group_outputs if self.is_narrow else batch
        index = [image, group * self.taps[-1] + channel]
        mask: Mask = [*pixels.mask, *taps.mask, *(outputs.mask if self.is_narrow else ())]
        for axis, (low, high) in enumerate(given["pads"]):
            start = position[axis] * given["strides"][axis] - low
            index.append(start + offsets[axis] * given["dilations"][axis])
            if max(bounds(low)[1], bounds(high)[1]) > 0:
                mask = [*mask, *code.within(index[-1], x.shape[2 + axis])]
        # Past the last tap, this padding meets filters of zeros.
        return operand(code, x, index, mask, given.get("padding", 0))


class Conv(Product):
    """[pixels, taps] by [taps, outputs]."""

    kind = "conv"

    def __init__(self, group: Group, target: CudaTarget) -> None:
        op = group.product
        self.geometry = shape = _Geometry(op, op.inputs[1], op.result)
        sizes = shape.batches, product(shape.pixels), product(shape.taps), shape.outputs
        super().__init__(group, target, *sizes)
        self.is_lanewise = shape.is_narrow
        if not isinstance(product(shape.pixels[1:]), int):
            # Few pixels are too rare to be worth a kernel.
            self.vector_blocks = None

    def left(self, code: KernelBuilder, place: Place, terms: Span) -> Value:
        return self.geometry.patches(code, place.batch, place.rows, terms, place.columns)

    def right(self, code: KernelBuilder, place: Place, terms: Span) -> Value:
        index = self.geometry.filter_index(place.batch, terms.at, place.columns.at)
        return operand(code, self.op.inputs[1], index, [*terms.mask, *place.columns.mask])

    def result_index(self, place: Place) -> Index:
        return self.geometry.result_index(place.batch, place.rows.at, place.columns.at)


class FilterGradient(Product):
    """[taps, pixels] by [pixels, outputs]."""

    kind = "conv"
    vector_blocks = None

    def __init__(self, group: Group, target: CudaTarget) -> None:
        op = group.product
        self.geometry = shape = _Geometry(op, op.result, op.inputs[1])
        sizes = shape.batches, product(shape.taps), product(shape.pixels), shape.outputs
        super().__init__(group, target, *sizes)

    def forms(self) -> Iterator[Form]:
        if self.geometry.is_narrow or self.precision == "":
            yield self.vector_form(VECTOR_ACROSS, wanted=8)
        else:
            yield from super().forms()

    def left(self, code: KernelBuilder, place: Place, terms: Span) -> Value:
        return self.geometry.patches(code, place.batch, terms, place.rows, place.columns)

    def right(self, code: KernelBuilder, place: Place, terms: Span) -> Value:
        index = self.geometry.result_index(place.batch, terms.at, place.columns.at)
        return operand(code, self.op.inputs[1], index, [*terms.mask, *place.columns.mask])

    def result_index(self, place: Place) -> Index:
        return self.geometry.filter_index(place.batch, place.rows.at, place.columns.at)
