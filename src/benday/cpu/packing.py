"""The layouts that the CPU's products need: weights in panels, and images with channels last."""

from __future__ import annotations

from benday import ops
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, nominal, product
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.strides import dense_strides
from benday.ir.types import DType, as_dtype, compute_dtype
from benday.ops.apply import apply
from benday.ops.integers import PACKED_INT8_CONV
from benday.ops.prepared import (
    DEPTHWISE_CONV,
    IN_PANELS,
    PACK,
    cut_into_panels,
    terms_in_word,
    terms_of,
)
from benday.ops.prepared_blocks import PACK_BLOCKS
from benday.ops.products import CONV, CONV_FILTER_GRADIENT, NARROW, Pads, padded_image
from benday.ops.winograd import IMAGES, WINOGRAD_INPUT, WINOGRAD_OUTPUT
from benday.options import Options
from benday.passes.layout import LayoutChooser, give_storage, order_of
from benday.passes.layout_requests import LayoutRequests, Order, channels_last, linear

BY_TILE: Order = (1, 0, 2)
"""Of Winograd's [points, tiles, channels]: a transform then touches one run of memory."""
_CONVOLUTIONS = CONV, PACKED_INT8_CONV
_FEW_CHANNELS = 8


class ProductRequests(LayoutRequests):
    def ask(self, op: Op) -> None:
        if op.primitive in IMAGES:
            self._of_winograd(op)
        elif op.primitive is DEPTHWISE_CONV:
            self.live.update(op.inputs)
            self.orders[op.inputs[0]] = channels_last(op.result.rank)
            self.needs_strides.update(op.inputs)
        elif op.kind is Kind.PRODUCT:
            self._of_product(op)
        else:
            super().ask(op)

    def _of_product(self, op: Op) -> None:
        left, right = op.inputs[:2]
        packed = op.primitive is not CONV_FILTER_GRADIENT and self.is_prepackable(right)
        read = [left] if packed else [left, right]
        self.live.update([*read, *op.inputs[2:]])
        if op.primitive in (*_CONVOLUTIONS, CONV_FILTER_GRADIENT):
            read = read[: 1 if op.primitive in _CONVOLUTIONS else 2]
            self.orders.update((tensor, channels_last(tensor.rank)) for tensor in read)
        self.needs_strides.update(read)

    def _of_winograd(self, op: Op) -> None:
        self.live.update(op.inputs)
        self.needs_strides.update(op.inputs)
        self.orders.update((op.inputs[n], channels_last(4)) for n in IMAGES[op.primitive])
        if op.primitive is WINOGRAD_OUTPUT:
            self.orders.update(zip(op.inputs[2:], (BY_TILE, linear(2))))


class Packer(LayoutChooser):
    """Packs the weights of products, and copies other operands that their kernels cannot read."""

    def __init__(self, requests: LayoutRequests, options: Options, target: CpuTarget) -> None:
        super().__init__(requests, options)
        self.target = target

    def place_result(self, op: Op) -> None:
        if op.primitive in IMAGES:
            self._place_winograd(op)
        elif op.kind is Kind.PRODUCT:
            self._store(op.result, self._granted(op.result, self._prepare_product(op)))
        else:
            super().place_result(op)

    def _prepare_product(self, op: Op) -> list[Order]:
        if op.primitive is DEPTHWISE_CONV:
            self._prepare_depthwise(op)
            return [channels_last(op.result.rank)]
        if op.primitive in (*_CONVOLUTIONS, CONV_FILTER_GRADIENT):
            self._prepare_image(op)
            if op.primitive in _CONVOLUTIONS:
                self._prepare_filters(op)
                return [channels_last(op.result.rank)]
            self._require_channels_last(op, 1)
            return [(*range(2, op.result.rank), 1, 0)]
        left, right = op.inputs[:2]
        self.layouts.requests.append((op, left, "rows"))
        if op.primitive in IN_PANELS and self.requests.is_prepackable(right):
            self._pack(op, right, right)
        elif packing := right.produced_by(PACK_BLOCKS):
            layout = f"panels of {self.target.panel} columns"
            self.layouts.requests += [(op, field, layout) for field in packing.inputs]
        for position, tensor in enumerate(op.inputs):
            if tensor.strided is None:
                reason = "a product needs strides"
                op.replace_input(position, self._copy(tensor, order_of(tensor), reason))
        return [linear(op.result.rank)]

    def _prepare_depthwise(self, op: Op) -> None:
        x, taps = op.inputs
        self.layouts.requests.append((op, x, "channels last"))
        op.replace_input(0, self._with_channels_last(x))
        if taps.strided is None or taps.strided.strides != dense_strides(taps.shape):
            reason = "a depthwise filter is read with its channels innermost"
            op.replace_input(1, self._copy(taps, linear(3), reason))

    def _place_winograd(self, op: Op) -> None:
        for position in IMAGES[op.primitive]:
            self._require_channels_last(op, position)
        if op.primitive is not WINOGRAD_OUTPUT:
            give_storage(op.result, BY_TILE if op.primitive is WINOGRAD_INPUT else None)
            return
        taps = op.inputs[3]
        if taps.strided is None or taps.strided.strides != dense_strides(taps.shape):
            op.replace_input(3, self._copy(taps, linear(2), "Winograd's direct tiles read taps"))
        self._store(op.result, self._granted(op.result, [channels_last(4)]))

    def _pack(self, op: Op, weight: Tensor, matrix: Tensor) -> None:
        panel = self.target.panel
        packed = give_storage(apply(PACK, matrix, panel=panel, dtype=operand_dtype(op, matrix)))
        self.layouts.requests.append((op, weight, f"panels of {panel} columns"))
        read_panels(op, packed, matrix.shape[-1])

    def _prepare_image(self, op: Op) -> None:
        x, attributes = op.inputs[0], op.attributes
        self.layouts.requests.append((op, x, "channels last"))
        pads: Pads = attributes["pads"]
        # With its padding in memory, a row of a window is one contiguous run. That matters for few
        # channels, and for the filter gradient, whose sums run along the rows of the image.
        few = nominal(x.shape[1]) < _FEW_CHANNELS * terms_of(op) and attributes["groups"] == 1
        if (few or op.primitive is CONV_FILTER_GRADIENT) and any(pair != (0, 0) for pair in pads):
            start = len(x.graph.ops)
            padded = padded_image(x, pads, attributes.get("padding", 0))
            self._viewed(x.graph, start)
            op.replace_input(0, padded)
            op.attributes = {**attributes, "pads": ((0, 0),) * len(pads)}
        self._require_channels_last(op, 0)

    def _with_channels_last(self, x: Tensor) -> Tensor:
        if x.strided is None or x.strided.strides[1] != int(x.shape[1] != 1):
            return self._copy(x, channels_last(x.rank), "Conv reads channels last")
        return x

    def _require_channels_last(self, op: Op, position: int) -> None:
        x = self._with_channels_last(op.inputs[position])
        if x.dtype != operand_dtype(op, x):
            x = give_storage(as_operand(op, x), channels_last(x.rank))
        op.replace_input(position, x)

    def _prepare_filters(self, op: Op) -> None:
        """Filters become [groups, panels, taps * channels, panel]."""
        filters, groups, panel = op.inputs[1], op.attributes["groups"], self.target.panel
        graph, start = filters.graph, len(filters.graph.ops)
        outputs, channels, *sizes = filters.shape[0] // groups, *filters.shape[1:]
        op.attributes = {**op.attributes, "sizes": tuple(sizes)}
        grouped = ops.reshape(filters, (groups, outputs, channels, *sizes))
        if self.requests.is_prepackable(filters):
            ordered = ops.transpose(grouped, (0, *range(3, grouped.rank), 2, 1))
            matrix = ops.reshape(ordered, (groups, product(sizes) * channels, outputs))
            self._viewed(graph, start)
            self._pack(op, filters, matrix)
            return
        terms = terms_in_word(op.attributes.get("precision"))
        pieces, order, shape = cut_into_panels(grouped, panel, terms, depth=2, columns=1)
        self._viewed(graph, start)
        if pieces.dtype != operand_dtype(op, pieces):
            stored = give_storage(as_operand(op, pieces), order)
        else:
            stored = self._copy(pieces, order, "filters that change are packed each run")
        start = len(graph.ops)
        matrix = ops.reshape(ops.transpose(stored, order), shape)
        self._viewed(graph, start)
        read_panels(op, matrix, outputs)


def operand_dtype(op: Op, operand: Tensor) -> DType:
    """The type in which the register tile reads it."""
    precision = op.attributes.get("precision")
    return compute_dtype(operand.dtype) if precision is None else as_dtype(precision)


def as_operand(op: Op, x: Tensor) -> Tensor:
    if x.dtype == operand_dtype(op, x):
        return x
    if "precision" in op.attributes:
        return apply(NARROW, x, precision=op.attributes["precision"])
    return ops.cast(x, compute_dtype(x.dtype))


def read_panels(op: Op, panels: Tensor, columns: Dim) -> None:
    op.replace_input(1, panels)
    op.primitive, op.attributes = IN_PANELS[op.primitive], {**op.attributes, "columns": columns}
