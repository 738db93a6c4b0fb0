"""Give every tensor its strides, and copy where a consumer cannot read through."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from benday.ir.dimensions import Dim, nominal, running_totals
from benday.ir.editing import visit_ops
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ir.loops import Loop, invariant_inputs
from benday.ir.primitive import Kind
from benday.ir.strides import (
    Strided,
    apparent_strides,
    axis_order,
    dense_strides,
    innermost_axis,
    placement,
    whole_innermost_axis,
)
from benday.ops.apply import apply
from benday.ops.control import CALL, LOOP
from benday.ops.elementwise import COPY
from benday.ops.indexing import GATHER
from benday.ops.sliding import OVERLAP_ADD
from benday.ops.views import CONCAT, RESHAPE
from benday.options import Options
from benday.passes.layout_requests import LayoutRequests, Order, linear, reshaped_order

_DEEPEST_READ = 12
"""A view without strides is read by code that grows with the views under it; this bounds it."""
_LARGE_RESHAPE = 4096
"""From this size on, one transposing copy costs less than reading by division and remainder."""
_LONG_AXIS = 16
_STORED_LINEARLY = (
    "TopIndices",
    "TreeScores",
    "Host",
    "PartialAttention",
    "AttentionGradient",
    "QuantizeRows",
    "BlockGather",
    "PackBlocks",
)
COMPUTED_IN_PLACE = (Kind.ELEMENTWISE, Kind.INDEXED, Kind.REDUCTION, Kind.PRODUCT)


@dataclass
class Layouts:
    """What the `Plan` keeps of this pass, besides the tensors' strides."""

    outer: dict[Tensor, Tensor] = field(default_factory=dict)
    requests: list[tuple[Op, Tensor, str]] = field(default_factory=list)


class _Slot(NamedTuple):
    """A piece's place in the result of a Concat."""

    concat: Op
    start: Dim

    def put(self, tensor: Tensor) -> None:
        result, axis = self.concat.result, self.concat.attributes["axis"]
        strides = placement(result).strides
        own = tuple(0 if n == 1 else stride for n, stride in zip(tensor.shape, strides))
        tensor.strided = Strided(result, self.start * strides[axis], own)


def _slots_of(concat: Op) -> list[_Slot]:
    starts = running_totals(piece.shape[concat.attributes["axis"]] for piece in concat.inputs)
    return [_Slot(concat, start) for start in starts[:-1]]


def give_storage(tensor: Tensor, order: Order | None = None) -> Tensor:
    tensor.strided = Strided(tensor, 0, dense_strides(tensor.shape, order))
    return tensor


def order_of(tensor: Tensor) -> Order:
    return axis_order(apparent_strides(tensor))


def _innermost(tensor: Tensor, order: Order) -> int | None:
    return innermost_axis(dense_strides(tensor.shape, order))


def _whole_axis(reshape: Op) -> int | None:
    source = reshape.inputs[0]
    return whole_innermost_axis(source, apparent_strides(source), reshape.result.shape)


def _is_slow_to_read(reshape: Op) -> bool:
    """Along an axis that stays whole, all the lanes of a vector share one division."""
    axis, result = _whole_axis(reshape), reshape.result
    in_vectors = axis is not None and nominal(result.shape[axis]) >= _LONG_AXIS
    return nominal(result.size) >= _LARGE_RESHAPE and not in_vectors


class LayoutChooser:
    """A forward pass. A result is stored in the order that its readers request, if that costs its
    producer nothing, and a view takes strides from its source.

    A back end whose kernels need certain layouts overrides `place_result`.
    """

    def __init__(self, requests: LayoutRequests, options: Options) -> None:
        self.requests, self.options = requests, options
        self.layouts = Layouts()
        self._depths: dict[Tensor, int] = {}
        self._copies: dict[tuple[Tensor, Order], Tensor] = {}
        self._slots: dict[Tensor, _Slot] = {}
        """Where in a Concat's result each of these tensors is written."""

    def choose(self, ir: Ir) -> Layouts:
        # A copy of a constant must stay an op from here on.
        ir.folding = False
        for tensor in (*ir.main.inputs, *ir.main.variables.values()):
            give_storage(tensor)
        self.lay_out(ir.main)
        return self.layouts

    def lay_out(self, graph: Graph) -> None:
        returned = set(graph.outputs_and_updates)
        for tensor in returned:
            self._own_constant(tensor)
        for op in graph.ops:
            if op.primitive is CONCAT and op.result in self.requests.live:
                self._reserve_slots(op, returned)
        visit_ops(graph, self._place)

    def _own_constant(self, tensor: Tensor) -> None:
        if tensor.role == "constant":
            give_storage(tensor)

    def _place(self, op: Op) -> None:
        for tensor in op.inputs:
            self._own_constant(tensor)
        if op.kind is Kind.CONTROL:
            self._place_control(op)
        elif op.kind is Kind.VIEW:
            self._place_view(op)
        else:
            self.place_result(op)

    def place_result(self, op: Op) -> None:
        """Give strides to the result of an op that computes. Ops that this adds come before it."""
        self._store(op.result, self._granted(op.result, self._natural(op)))

    def _natural(self, op: Op) -> list[Order]:
        """The orders in which the op reads and writes contiguous memory, best first."""
        result = op.result
        if op.primitive is COPY:
            return [linear(result.rank)]
        if op.primitive is GATHER:
            follows, order = op.attributes["follows"], order_of(op.inputs[0])
            indexed = [axis for axis in range(result.rank) if axis not in follows]
            axes = (indexed if follows[axis] is None else [follows[axis]] for axis in order)
            return [tuple(dict.fromkeys([*(a for some in axes for a in some), *indexed]))]
        if op.primitive is OVERLAP_ADD:
            return [tuple(axis for axis in order_of(op.inputs[0]) if axis < result.rank)]
        if op.kind in (Kind.INDEXED, Kind.PRODUCT) or op.primitive.name in _STORED_LINEARLY:
            return [linear(result.rank)]
        if op.kind is not Kind.ELEMENTWISE:
            return [order_of(op.inputs[0])]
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
        vectors = {_innermost(tensor, order) for order in set(natural)}
        return (
            request
            if request is not None and _innermost(tensor, request) in vectors
            else natural[0]
        )

    def _store(self, tensor: Tensor, order: Order) -> None:
        slot = self._slots.get(tensor)
        if slot is not None:
            whole = slot.concat.result
            if whole.strided is None:
                give_storage(whole, self._granted(whole, [order]))
            if innermost_axis(placement(whole).strides) == _innermost(tensor, order):
                slot.put(tensor)
                return
        give_storage(tensor, order)

    def _copy(self, tensor: Tensor, order: Order, reason: str, *, shared: bool = True) -> Tensor:
        if not shared or (tensor, order) not in self._copies:
            copy = give_storage(apply(COPY, tensor), order)
            assert copy.producer is not None
            copy.producer.reason = reason
            if not shared:
                return copy
            self._copies[tensor, order] = copy
        return self._copies[tensor, order]

    # Views

    def _viewed(self, graph: Graph, start: int) -> None:
        """Give strides to the views that were added to the graph from position `start` on."""
        for op in graph.ops[start:]:
            rule, source = op.primitive.strides_rule, op.inputs[0]
            op.inplace = True
            if rule is not None and source.strided is not None:
                op.result.strided = rule(source.strided, source, **op.attributes)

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
        if reshaped and (result in requests.needs_strides or _is_slow_to_read(op)):
            self._copy_for_reshape(op)
        if result.strided is None:
            self._depths[result] = 1 + sum(self._depths.get(tensor, 0) for tensor in op.inputs)
        if self._depths.get(result, 0) > _DEEPEST_READ and not live:
            # Only a packed weight reads it, which needs no code.
            del self._depths[result]
            give_storage(result)
        elif live and (not op.inplace or self._depths.get(result, 0) > _DEEPEST_READ):
            self._depths.pop(result, None)
            op.inplace = False
            give_storage(result, requests.orders.get(result) or order_of(result))

    def _copy_for_reshape(self, op: Op) -> None:
        source, result = op.inputs[0], op.result
        whole = _whole_axis(op)
        natural = tuple(sorted(range(result.rank), key=lambda axis: axis == whole))
        requested = self.requests.orders.get(result, natural)
        assert RESHAPE.strides_rule is not None
        for order in (reshaped_order(result, requested, source.shape), linear(source.rank)):
            dense = Strided(source, 0, dense_strides(source.shape, order))
            if order is not None and RESHAPE.strides_rule(dense, source, **op.attributes):
                copy = self._copy(source, order, "no strides describe the reshape that follows")
                op.replace_input(0, copy)
                result.strided = RESHAPE.strides_rule(placement(copy), copy, **op.attributes)
                return

    def _reserve_slots(self, op: Op, returned: Container[Tensor]) -> None:
        if not self.options._in_place(op.nodes):
            return
        counts, free = Counter(op.inputs), {}
        for piece, slot in zip(op.inputs, _slots_of(op), strict=True):
            computed = piece.producer is not None and piece.producer.kind in COMPUTED_IN_PLACE
            taken = piece in returned or piece in self._slots
            if computed and counts[piece] == 1 and not taken:
                free[piece] = slot
        if self._is_stored(op) or len(free) == len(op.inputs):
            self._slots.update(free)

    def _is_stored(self, concat: Op) -> bool:
        result = concat.result
        wanted = result in self.requests.needs_strides or len(concat.inputs) > 4
        return wanted or not self.options._in_place(concat.nodes) or result.strided is not None

    def _fill_slots(self, op: Op) -> None:
        result = op.result
        if result.strided is None:
            give_storage(result, self._granted(result, [order_of(piece) for piece in op.inputs]))
        for position, (piece, slot) in enumerate(zip(op.inputs, _slots_of(op), strict=True)):
            reserved = piece in self._slots and self._slots[piece].concat is op
            # A view of another piece also lies in the result, but not in its own slot.
            if not reserved or placement(piece).root is not result:
                copy = self._copy(piece, linear(piece.rank), "a piece of a Concat", shared=False)
                op.replace_input(position, copy)
                slot.put(copy)

    # Control flow

    def _place_control(self, op: Op) -> None:
        requests, sharing = self.requests, self.options.zero_copy and self.options.inplace
        if op.primitive is not CALL and op.inputs[0].strided is None:
            op.replace_input(0, self._copy(op.inputs[0], (), "the driver reads it from memory"))
        operands = list(op.inputs)
        for inner, position in invariant_inputs(op):
            operand = operands[position]
            self.layouts.outer[inner] = operand
            if inner in requests.live and (operand.strided is None or not sharing):
                order = requests.orders.get(inner) or order_of(operand)
                reason = "a called graph needs strides" if sharing else "zero_copy is off"
                if op.inputs[position] is operand:
                    op.replace_input(position, self._copy(operand, order, reason))
                operand = op.inputs[position]
            # An input that is only packed has no storage, and nothing reads these strides.
            inner.strided = operand.strided or give_storage(inner).strided
        if op.primitive is LOOP:
            self._place_loop(op)
            return
        for graph, _ in op.calls:
            self.lay_out(graph)
        for result, tensor in zip(op.outputs, op.calls[0][0].outputs, strict=True):
            give_storage(result, order_of(tensor))

    def _place_loop(self, op: Op) -> None:
        loop = Loop(op)
        for inner, first in zip(loop.body.inputs[: loop.first_invariant], op.inputs):
            give_storage(inner, self.requests.orders.get(inner) or order_of(first))
        self.lay_out(loop.body)
        for result, inner in zip(loop.final, loop.current, strict=True):
            give_storage(result, order_of(inner))
        for stack, row in zip(loop.stacks, loop.rows, strict=True):
            give_storage(stack, (0, *(1 + axis for axis in order_of(row))))
