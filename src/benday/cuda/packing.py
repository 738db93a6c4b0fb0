"""The layouts that a GPU's products need: the terms of each sum side by side, in both operands."""

from __future__ import annotations

from benday import ops
from benday.cuda.lower import has_narrow_groups
from benday.ir.dimensions import nominal
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.strides import innermost_axis
from benday.ir.types import DType, as_dtype, compute_dtype
from benday.ops.apply import apply
from benday.ops.host import HOST
from benday.ops.integers import BYTE_CONV, BYTE_MATMUL
from benday.ops.prepared import PACK
from benday.ops.prepared_blocks import BLOCK_MATMUL, PACK_BLOCKS
from benday.ops.products import CONV, CONV_FILTER_GRADIENT, MATMUL, swap_last
from benday.ops.sliding import OVERLAP_ADD
from benday.ops.views import TRANSPOSE
from benday.passes.layout import LayoutChooser, give_storage, order_of
from benday.passes.layout_requests import LayoutRequests, Order, channels_last, linear

_CONVOLUTIONS = CONV, BYTE_CONV
_FEW_CHANNELS = 8
"""Fewer fill no sector of memory, and are read as they lie."""


def _weights_order(op: Op) -> Order:
    rank = op.inputs[1].rank
    if op.primitive not in _CONVOLUTIONS:
        return (*range(rank - 2), rank - 1, rank - 2)
    return (*range(2, rank), 1, 0) if has_narrow_groups(op) else channels_last(rank)


def _weights_dtype(op: Op) -> DType:
    if op.attributes.get("precision") == "bfloat16":
        return as_dtype("bfloat16")
    return compute_dtype(op.inputs[1].dtype) if has_narrow_groups(op) else op.inputs[1].dtype


def _packs(op: Op, requests: LayoutRequests) -> bool:
    """Whether the right operand is put in order, and rounded, when the weights are loaded."""
    right = op.inputs[1]
    if op.primitive not in (MATMUL, BYTE_MATMUL, *_CONVOLUTIONS) or right.size == 0:
        return False
    view = right.produced_by(TRANSPOSE)
    is_ordered = view is not None and view.attributes["order"] == _weights_order(op)
    if view and is_ordered and view.inputs[0].producer is None:
        return requests.is_prepackable(right) and right.dtype != _weights_dtype(op)
    return requests.is_prepackable(right)


class ProductRequests(LayoutRequests):
    def is_prepackable(self, tensor: Tensor) -> bool:
        """The host packs, and a variable must not have to leave the device when it changes."""
        return tensor.role != "variable" and super().is_prepackable(tensor)

    def ask(self, op: Op) -> None:
        if op.primitive is OVERLAP_ADD and (order := self.orders.get(op.result)):
            # A pooling's gradient keeps its image's innermost axis, so that it coalesces too.
            taps = range(op.result.rank, op.inputs[0].rank)
            self.orders.setdefault(op.inputs[0], (*order[:-1], *taps, order[-1]))
        if op.kind is not Kind.PRODUCT:
            super().ask(op)
            return
        read = op.inputs[:1] if _packs(op, self) else op.inputs
        self.live.update(read)
        self.needs_strides.update(read[:2])
        if op.primitive in (*_CONVOLUTIONS, CONV_FILTER_GRADIENT):
            images = read[: 1 if op.primitive in _CONVOLUTIONS else 2]
            self.orders.update((image, channels_last(image.rank)) for image in images)


class ProductLayouts(LayoutChooser):
    """Packs the weights of products, and copies other operands that they would read slowly."""

    def place_result(self, op: Op) -> None:
        for position, tensor in enumerate(op.inputs if op.primitive is HOST else ()):
            if tensor.strided is None:
                reason = "NumPy needs strides"
                op.replace_input(position, self._copy(tensor, order_of(tensor), reason))
        if op.kind is not Kind.PRODUCT:
            super().place_result(op)
            return
        has_images = op.primitive in (*_CONVOLUTIONS, CONV_FILTER_GRADIENT)
        self.layouts.requests.append((op, op.inputs[0], "channels last" if has_images else "rows"))
        if _packs(op, self.requests):
            self._pack(op)
        elif op.primitive is BLOCK_MATMUL and (packing := op.inputs[1].produced_by(PACK_BLOCKS)):
            layout = f"panels of {op.attributes['layout'].panel} columns"
            self.layouts.requests += [(op, field, layout) for field in packing.inputs]
        for position, tensor in enumerate(op.inputs[:2]):
            if has_images:
                self._order_channels(op, position)
            elif tensor.strided is None:
                reason = "a product needs strides"
                op.replace_input(position, self._copy(tensor, order_of(tensor), reason))
        order = (channels_last if has_images else linear)(op.result.rank)
        self._store(op.result, self._granted(op.result, [order]))

    def _order_channels(self, op: Op, position: int) -> None:
        x, are_filters = op.inputs[position], position == 1 and op.primitive in _CONVOLUTIONS
        order = _weights_order(op) if are_filters else channels_last(x.rank)
        is_short = nominal(x.shape[order[-1]]) < _FEW_CHANNELS
        if x.strided is None or not (is_short or innermost_axis(x.strided.strides) == order[-1]):
            op.replace_input(position, self._copy(x, order, "Conv reads channels last"))

    def _pack(self, op: Op) -> None:
        """Panels of one column are a matrix's transpose, with even rows in bfloat16."""
        weights, order = op.inputs[1], _weights_order(op)
        graph, start = weights.graph, len(weights.graph.ops)
        ordered = ops.transpose(weights, order)
        matrix = swap_last(ordered)
        self._viewed(graph, start)
        packed = give_storage(apply(PACK, matrix, panel=1, dtype=_weights_dtype(op)))
        start = len(graph.ops)
        op.replace_input(1, _unpacked(packed, ordered, order))
        self._viewed(graph, start)
        layout = "channels last" if op.primitive in _CONVOLUTIONS else "columns"
        self.layouts.requests.append((op, weights, layout))


def _unpacked(packed: Tensor, ordered: Tensor, order: Order) -> Tensor:
    rows = ops.reshape(packed, (*packed.shape[:-2], packed.shape[-2] * packed.shape[-1]))
    whole = ops.narrow(rows, rows.rank - 1, 0, ordered.shape[-1])
    return ops.transpose(whole, [order.index(axis) for axis in range(len(order))])
