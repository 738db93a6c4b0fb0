"""Unwinding: what consumers want of a tensor travels back to whoever owns its storage."""

from __future__ import annotations

from typing import TypeAlias

from benday.ir.dimensions import Shape
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ir.loops import Loop, invariant_inputs
from benday.ir.primitive import Kind
from benday.ir.strides import Strided, axis_order, dense_strides
from benday.ops.control import CALL, LOOP
from benday.ops.folding import is_symbolic
from benday.ops.views import CONCAT, RESHAPE, TRANSPOSE

Order: TypeAlias = tuple[int, ...]


def linear(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def reshaped_order(tensor: Tensor, order: Order, shape: Shape) -> Order | None:
    """The order of `shape` that is the same storage as `tensor` laid out densely in `order`."""
    assert RESHAPE.strides_rule is not None
    dense = Strided(tensor, 0, dense_strides(tensor.shape, order))
    placed = RESHAPE.strides_rule(dense, tensor, shape=shape)
    return None if placed is None else axis_order(placed.strides)


class LayoutRequests:
    """A backward analysis of a whole `Ir`, whose results the `LayoutChooser` follows."""

    def __init__(self, ir: Ir) -> None:
        self.orders: dict[Tensor, Order] = {}
        """The order of axes that a consumer prefers. Where they disagree, the first is heard."""
        self.needs_strides: set[Tensor] = set()
        """Tensors that some consumer needs to have strides."""
        self.live: set[Tensor] = set()
        """Tensors that are read at run time. Others are only on the way to a packed weight."""
        self.prepackable: set[Tensor] = set()
        """Constants, variables that the program does not write, and views of them."""
        main = ir.main
        changing = {*main.updates, *main.volatile}
        self.prepackable.update(x for name, x in main.variables.items() if name not in changing)
        self._find_prepackable(main)
        for tensor in main.outputs_and_updates:
            self.orders[tensor] = linear(tensor.rank)
        self._unwind(main)

    def is_prepackable(self, tensor: Tensor) -> bool:
        return tensor.role == "constant" or tensor in self.prepackable

    def _find_prepackable(self, graph: Graph) -> None:
        for op in graph.ops:
            of_prepackable = op.kind is Kind.VIEW and all(map(self.is_prepackable, op.inputs))
            # A view that changes with the inputs' shapes cannot be packed beforehand.
            if of_prepackable and not is_symbolic((*op.result.shape, *op.attributes.values())):
                self.prepackable.add(op.result)
            for inner, position in invariant_inputs(op):
                if self.is_prepackable(op.inputs[position]):
                    self.prepackable.add(inner)
            for callee, _ in op.calls:
                self._find_prepackable(callee)

    def _unwind(self, graph: Graph) -> None:
        for tensor in graph.outputs_and_updates:
            self.live.add(tensor)
            if tensor.produced_by(CONCAT):
                self.needs_strides.add(tensor)
        for op in reversed(graph.ops):
            if op.kind is Kind.CONTROL:
                self._through_control(op)
            elif op.result not in self.live:
                continue
            elif op.kind is Kind.VIEW:
                self._through_view(op)
            else:
                self.ask(op)

    def ask(self, op: Op) -> None:
        """Note what an op that computes wants of its operands. A back end may want more."""
        self.live.update(op.inputs)
        if op.kind in (Kind.ELEMENTWISE, Kind.UPDATE) and op.result in self.orders:
            for tensor in (x for x in op.inputs if x.shape == op.result.shape):
                self.orders.setdefault(tensor, self.orders[op.result])

    def _through_view(self, op: Op) -> None:
        source, order = op.inputs[0], self.orders.get(op.result)
        self.live.update(op.inputs)
        if op.result in self.needs_strides and op.primitive.strides_rule is not None:
            self.needs_strides.add(source)
        if op.primitive is RESHAPE:
            order = reshaped_order(op.result, order or linear(op.result.rank), source.shape)
        elif op.primitive is TRANSPOSE and order is not None:
            order = tuple(op.attributes["order"][axis] for axis in order)
        if order is not None and len(order) == source.rank:
            for tensor in op.inputs:
                self.orders.setdefault(tensor, order)

    def _through_control(self, op: Op) -> None:
        looping = op.primitive is LOOP
        carried = Loop(op).carried if looping else len(op.outputs)
        for graph, _ in op.calls:
            for result, tensor in zip(op.outputs[:carried], graph.outputs[looping:], strict=False):
                if result in self.orders:
                    self.orders[tensor] = self.orders[result]
            self._unwind(graph)
        if op.primitive is not CALL:
            self.live.update(op.inputs[: 2 + carried if looping else 1])
            self.needs_strides.add(op.inputs[0])
        for inner, position in invariant_inputs(op):
            if inner in self.live:
                self.live.add(op.inputs[position])
                self.needs_strides.add(op.inputs[position])
        for graph, positions in op.calls:
            for inner, position in zip(graph.inputs, positions, strict=True):
                if inner in self.orders:
                    self.orders[op.inputs[position]] = self.orders[inner]
