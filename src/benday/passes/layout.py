"""Give every tensor its strides, pack weights, and copy where a consumer cannot read through."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from benday import ops
from benday.ir.dimensions import ceiling_divide, nominal, product
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ir.loops import Loop, invariant_inputs
from benday.ir.primitive import Kind
from benday.ir.strides import Strided, axis_order, dense_strides
from benday.ir.types import compute_dtype
from benday.ops.apply import apply
from benday.ops.control import LOOP
from benday.ops.elementwise import COPY
from benday.ops.fused import PACK, apparent_strides, innermost_axis, placement
from benday.ops.indexing import GATHER
from benday.ops.products import CONV, CONV_FILTER_GRADIENT
from benday.ops.sliding import OVERLAP_ADD
from benday.ops.views import CONCAT, RESHAPE
from benday.ops.winograd import IMAGES, WINOGRAD_INPUT, WINOGRAD_OUTPUT
from benday.options import Options
from benday.passes.layout_requests import (
    BY_TILE,
    LayoutRequests,
    Order,
    channels_last,
    linear,
    reshaped_order,
)
from benday.target import Target

_DEEPEST_READ = 12
"""A view without strides is read by code that grows with the views under it; this bounds it."""
_LARGE_RESHAPE = 4096
"""From this size on, one transposing copy costs less than reading by division and remainder."""
_COMPUTED_IN_PLACE = (Kind.ELEMENTWISE, Kind.INDEXED, Kind.REDUCTION, Kind.PRODUCT)


@dataclass
class Layouts:
    outer: dict[Tensor, Tensor] = field(default_factory=dict)
    requests: list[tuple[Op, Tensor, str]] = field(default_factory=list)


def choose_layouts(ir: Ir, options: Options, target: Target) -> Layouts:
    chooser = _Chooser(LayoutRequests(ir), options, target)
    for tensor in (*ir.main.inputs, *ir.main.variables.values()):
        _own(tensor)
    chooser.lay_out(ir.main)
    return chooser.layouts


def _own(tensor: Tensor, order: Order | None = None) -> Tensor:
    tensor.strided = Strided(tensor, 0, dense_strides(tensor.shape, order))
    return tensor


def _order_of(tensor: Tensor) -> Order:
    return axis_order(apparent_strides(tensor))


def _innermost(tensor: Tensor, order: Order) -> int | None:
    return innermost_axis(dense_strides(tensor.shape, order))


class _Chooser:
    def __init__(self, requests: LayoutRequests, options: Options, target: Target) -> None:
        self.requests, self.options, self.target = requests, options, target
        self.layouts = Layouts()
        self._depths: dict[Tensor, int] = {}
        self._copies: dict[tuple[Tensor, Order], Tensor] = {}
        self._slots: dict[Tensor, Op] = {}
        """The Concat whose result each of these tensors is written into."""

    def lay_out(self, graph: Graph) -> None:
        before, graph.ops = graph.ops, []
        for tensor in (*graph.outputs, *graph.updates.values()):
            self._own_constant(tensor)
        for op in before:
            if op.primitive is CONCAT and op.result in self.requests.live:
                self._reserve_slots(op)
        for op in before:
            with graph, graph.ir.origin(*op.nodes):
                self._place(op)
            graph.ops.append(op)

    def _own_constant(self, tensor: Tensor) -> None:
        if tensor.role == "constant":
            _own(tensor)

    def _place(self, op: Op) -> None:
        for tensor in op.inputs:
            self._own_constant(tensor)
        if op.kind is Kind.CONTROL:
            self._place_control(op)
        elif op.kind is Kind.VIEW:
            self._place_view(op)
        elif op.primitive in IMAGES:
            self._place_winograd(op)
        else:
            natural = self._prepare_product(op) if op.kind is Kind.PRODUCT else self._natural(op)
            self._store(op.result, self._granted(op.result, natural))

    def _natural(self, op: Op) -> list[Order]:
        """The orders in which the op reads and writes contiguous memory, best first."""
        result = op.result
        if op.primitive is COPY:
            return [linear(result.rank)]
        if op.primitive is GATHER:
            follows, order = op.attributes["follows"], _order_of(op.inputs[0])
            indexed = [axis for axis in range(result.rank) if axis not in follows]
            axes = (indexed if follows[axis] is None else [follows[axis]] for axis in order)
            return [tuple(dict.fromkeys([*(a for some in axes for a in some), *indexed]))]
        if op.primitive is OVERLAP_ADD:
            return [tuple(axis for axis in _order_of(op.inputs[0]) if axis < result.rank)]
        if op.kind is Kind.INDEXED or op.primitive.name in ("TopIndices", "Host"):
            return [linear(result.rank)]
        if op.kind is not Kind.ELEMENTWISE:
            return [_order_of(op.inputs[0])]
        strides = [apparent_strides(x) for x in op.inputs if x.rank == result.rank]
        spread = [sum(stride != 0 for stride in each) for each in strides]
        if max(spread) < sum(extent != 1 for extent in result.shape) - 1:
            return [self.requests.orders.get(result, linear(result.rank))]
        full = [axis_order(each) for each, n in zip(strides, spread) if n == max(spread)]
        # A linear order is often only a default; another was chosen for a reason.
        return sorted(full, key=lambda order: order == linear(result.rank))

    def _granted(self, tensor: Tensor, natural: list[Order]) -> Order:
        """The consumers' request if the producer can meet it with vector stores, else its own."""
        request = self.requests.orders.get(tensor)
        vectors = [_innermost(tensor, order) for order in natural]
        return (
            request
            if request is not None and _innermost(tensor, request) in vectors
            else natural[0]
        )

    def _store(self, tensor: Tensor, order: Order) -> None:
        concat = self._slots.get(tensor)
        if concat is not None:
            if concat.result.strided is None:
                _own(concat.result, self._granted(concat.result, [order]))
            if innermost_axis(placement(concat.result).strides) == _innermost(tensor, order):
                self._put_in_slot(tensor, concat, concat.inputs.index(tensor))
                return
        _own(tensor, order)

    def _copy(self, tensor: Tensor, order: Order, reason: str, *, shared: bool = True) -> Tensor:
        if not shared or (tensor, order) not in self._copies:
            copy = _own(apply(COPY, tensor), order)
            assert copy.producer is not None
            copy.producer.reason = reason
            if not shared:
                return copy
            self._copies[tensor, order] = copy
        return self._copies[tensor, order]

    # Views

    def _place_view(self, op: Op) -> None:
        result, rule, requests = op.result, op.primitive.strides_rule, self.requests
        live = result in requests.live
        op.inplace = self.options._in_place(op.nodes)
        if op.primitive is CONCAT and live and self._is_stored(op):
            self._fill_slots(op)
            return
        source = op.inputs[0]
        if rule is not None and source.strided is not None:
            result.strided = rule(source.strided, source, **op.attributes)
        reshaped = result.strided is None and live and op.inplace and op.primitive is RESHAPE
        if reshaped and (
            result in requests.needs_strides or nominal(result.size) >= _LARGE_RESHAPE
        ):
            self._copy_for_reshape(op)
        if result.strided is None:
            self._depths[result] = 1 + sum(self._depths.get(tensor, 0) for tensor in op.inputs)
        if self._depths.get(result, 0) > _DEEPEST_READ and not live:
            # Only a packed weight reads it, which needs no code.
            del self._depths[result]
            _own(result)
        elif live and (not op.inplace or self._depths.get(result, 0) > _DEEPEST_READ):
            self._depths.pop(result, None)
            op.inplace = False
            _own(result, requests.orders.get(result) or _order_of(result))

    def _copy_for_reshape(self, op: Op) -> None:
        source, result = op.inputs[0], op.result
        natural = linear(result.rank)
        inner = innermost_axis(apparent_strides(source))
        if inner is not None:
            # Keep the contiguous axis innermost if the reshape leaves it whole.
            place = product(source.shape[:inner]), source.shape[inner]
            for axis, extent in enumerate(result.shape):
                if (product(result.shape[:axis]), extent) == place:
                    natural = (*(each for each in natural if each != axis), axis)
        requested = self.requests.orders.get(result, natural)
        assert RESHAPE.strides_rule is not None
        for order in (reshaped_order(result, requested, source.shape), linear(source.rank)):
            dense = Strided(source, 0, dense_strides(source.shape, order))
            if order is not None and RESHAPE.strides_rule(dense, source, **op.attributes):
                copy = self._copy(source, order, "no strides describe the reshape that follows")
                op.replace_input(0, copy)
                result.strided = RESHAPE.strides_rule(placement(copy), copy, **op.attributes)
                return

    def _reserve_slots(self, op: Op) -> None:
        graph = op.result.graph
        if not self.options._in_place(op.nodes):
            return
        for piece in op.inputs:
            computed = piece.producer is not None and piece.producer.kind in _COMPUTED_IN_PLACE
            once = piece.uses.count(op) == 1
            if computed and once and piece not in (*graph.outputs, *graph.updates.values()):
                self._slots.setdefault(piece, op)
        if not self._is_stored(op) and not all(self._slots.get(x) is op for x in op.inputs):
            for piece in op.inputs:
                if self._slots.get(piece) is op:
                    del self._slots[piece]

    def _is_stored(self, concat: Op) -> bool:
        result = concat.result
        wanted = result in self.requests.needs_strides or len(concat.inputs) > 4
        return wanted or not self.options._in_place(concat.nodes) or result.strided is not None

    def _put_in_slot(self, tensor: Tensor, concat: Op, position: int) -> None:
        axis, strides = concat.attributes["axis"], placement(concat.result).strides
        start = sum(piece.shape[axis] for piece in concat.inputs[:position])
        own = tuple(0 if n == 1 else stride for n, stride in zip(tensor.shape, strides))
        tensor.strided = Strided(concat.result, start * strides[axis], own)

    def _fill_slots(self, op: Op) -> None:
        result = op.result
        if result.strided is None:
            _own(result, self._granted(result, [_order_of(piece) for piece in op.inputs]))
        for position, piece in enumerate(op.inputs):
            # A view of another piece also lies in the result, but not in its own slot.
            if self._slots.get(piece) is not op or placement(piece).root is not result:
                copy = self._copy(piece, linear(piece.rank), "a piece of a Concat", shared=False)
                op.replace_input(position, copy)
                self._put_in_slot(copy, op, position)

    # Products

    def _prepare_product(self, op: Op) -> list[Order]:
        if op.primitive in (CONV, CONV_FILTER_GRADIENT):
            self._prepare_image(op)
            if op.primitive is CONV:
                self._prepare_filters(op)
                return [channels_last(op.result.rank)]
            self._require_channels_last(op, 1)
            return [(*range(2, op.result.rank), 1, 0)]
        left, right = op.inputs[:2]
        self.layouts.requests.append((op, left, "rows"))
        if self.requests.is_prepackable(right):
            self._pack(op, right, right)
        for position, tensor in enumerate(op.inputs):
            if tensor.strided is None:
                reason = "a product needs strides"
                op.replace_input(position, self._copy(tensor, _order_of(tensor), reason))
        return [linear(op.result.rank)]

    def _place_winograd(self, op: Op) -> None:
        for position in IMAGES[op.primitive]:
            self._require_channels_last(op, position)
        if op.primitive is not WINOGRAD_OUTPUT:
            _own(op.result, BY_TILE if op.primitive is WINOGRAD_INPUT else None)
            return
        taps = op.inputs[3]
        if taps.strided is None or taps.strided.strides != dense_strides(taps.shape):
            op.replace_input(3, self._copy(taps, linear(2), "Winograd's direct tiles read taps"))
        self._store(op.result, self._granted(op.result, [channels_last(4)]))

    def _viewed(self, graph: Graph, start: int) -> None:
        """Give strides to the views that were added to the graph from position `start` on."""
        for op in graph.ops[start:]:
            rule, source = op.primitive.strides_rule, op.inputs[0]
            op.inplace = True
            if rule is not None and source.strided is not None:
                op.result.strided = rule(source.strided, source, **op.attributes)

    def _pack(self, op: Op, weight: Tensor, matrix: Tensor) -> None:
        panel = self.target.panel
        packed = _own(apply(PACK, matrix, panel=panel, dtype=compute_dtype(matrix.dtype)))
        self.layouts.requests.append((op, weight, f"panels of {panel} columns"))
        op.replace_input(1, packed)
        op.attributes = {**op.attributes, "packed": True}

    def _prepare_image(self, op: Op) -> None:
        x, attributes = op.inputs[0], op.attributes
        self.layouts.requests.append((op, x, "channels last"))
        pads: Sequence[tuple[int, int]] = attributes["pads"]
        # With its padding in memory, a row of a window is one contiguous run. That matters for few
        # channels, and for the filter gradient, whose sums run along the rows of the image.
        few = nominal(x.shape[1]) < self.target.panel and attributes["groups"] == 1
        if (few or op.primitive is not CONV) and any(pair != (0, 0) for pair in pads):
            start = len(x.graph.ops)
            padded = ops.pad(x, [0, 0, *(a for a, _ in pads)], [0, 0, *(b for _, b in pads)])
            self._viewed(x.graph, start)
            op.replace_input(0, padded)
            op.attributes = {**attributes, "pads": ((0, 0),) * len(pads)}
        self._require_channels_last(op, 0)

    def _require_channels_last(self, op: Op, position: int) -> None:
        x = op.inputs[position]
        if x.strided is None or x.strided.strides[1] != int(x.shape[1] != 1):
            x = self._copy(x, channels_last(x.rank), "Conv reads channels last")
        if x.dtype != compute_dtype(x.dtype):
            x = _own(ops.cast(x, compute_dtype(x.dtype)), channels_last(x.rank))
        op.replace_input(position, x)

    def _prepare_filters(self, op: Op) -> None:
        """Filters become [groups, panels, taps, channels, panel]."""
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
        panels = ceiling_divide(outputs, panel)
        high = [0, panels * panel - outputs, 0, *[0] * len(sizes)]
        filled = ops.pad(grouped, [0] * grouped.rank, high)
        split = ops.reshape(filled, (groups, panels, panel, channels, *sizes))
        self._viewed(graph, start)
        order = (0, 1, *range(4, split.rank), 3, 2)
        if split.dtype != compute_dtype(split.dtype):
            op.replace_input(1, _own(ops.cast(split, compute_dtype(split.dtype)), order))
        else:
            op.replace_input(1, self._copy(split, order, "filters that change are packed each run"))

    # Control flow

    def _place_control(self, op: Op) -> None:
        requests, sharing = self.requests, self.options.zero_copy and self.options.inplace
        if op.primitive.name != "Call" and op.inputs[0].strided is None:
            op.replace_input(0, self._copy(op.inputs[0], (), "the driver reads it from memory"))
        operands = list(op.inputs)
        for inner, position in invariant_inputs(op):
            operand = operands[position]
            self.layouts.outer[inner] = operand
            if inner in requests.live and (operand.strided is None or not sharing):
                order = requests.orders.get(inner) or _order_of(operand)
                reason = "a called graph needs strides" if sharing else "zero_copy is off"
                if op.inputs[position] is operand:
                    op.replace_input(position, self._copy(operand, order, reason))
                operand = op.inputs[position]
            # An input that is only packed has no storage, and nothing reads these strides.
            inner.strided = operand.strided or _own(inner).strided
        if op.primitive is LOOP:
            self._place_loop(op)
            return
        for graph, _ in op.calls:
            self.lay_out(graph)
        for result, tensor in zip(op.outputs, op.calls[0][0].outputs, strict=True):
            _own(result, _order_of(tensor))

    def _place_loop(self, op: Op) -> None:
        loop = Loop(op)
        for inner, first in zip(loop.body.inputs[: loop.first_invariant], op.inputs):
            _own(inner, self.requests.orders.get(inner) or _order_of(first))
        self.lay_out(loop.body)
        for result, inner in zip(loop.final, loop.current, strict=True):
            _own(result, _order_of(inner))
        for stack, row in zip(loop.stacks, loop.rows, strict=True):
            _own(stack, (0, *(1 + axis for axis in _order_of(row))))
