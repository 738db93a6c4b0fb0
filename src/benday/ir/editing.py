"""Changing graphs: pruning, substitution and copying."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import TensorType


def prune(graph: Graph) -> None:
    """Drop dead ops, and make each tensor's `uses` exact."""
    returned = graph.outputs_and_updates
    graph.ops = graph.needed_ops(returned)
    for tensor in (*graph.inputs, *graph.variables.values(), *returned):
        tensor.uses = []
    for op in graph.ops:
        for tensor in (*op.inputs, *op.outputs):
            tensor.uses = []
    for op in graph.ops:
        for tensor in op.inputs:
            tensor.uses.append(op)


def prune_tail(graph: Graph, first: int, wanted: Iterable[Tensor]) -> None:
    """In a graph that is still being built: drop what `wanted` do not need of the latest ops."""
    live = graph.needed_ops(wanted, first)
    dead = set(graph.ops[first:]).difference(live)
    graph.ops[first:] = live
    for tensor in {tensor for op in dead for tensor in op.inputs}:
        tensor.uses = [op for op in tensor.uses if op not in dead]


def redirect(ops: Iterable[Op], replaced: Mapping[Tensor, Tensor]) -> None:
    """Make `ops` read the replacements."""
    for op in ops:
        for position, tensor in enumerate(op.inputs):
            if tensor in replaced:
                op.replace_input(position, replaced[tensor])


def replace_results(graph: Graph, replacement: Callable[[Tensor], Tensor]) -> None:
    """Let the graph's outputs, updates and names stand for other tensors."""
    graph.outputs = map(replacement, graph.outputs)
    graph.updates = {name: replacement(new) for name, new in graph.updates.items()}
    graph.names = {name: replacement(tensor) for name, tensor in graph.names.items()}


def substitute(graph: Graph, replaced: Mapping[Tensor, Tensor]) -> None:
    """Make the graph read other tensors. `uses` is out of date until the next `prune`."""
    if graph.ir.trace:
        graph.ir.trace.succeeded(replaced.items())
    for op in graph.ops:
        op.inputs = [replaced.get(tensor, tensor) for tensor in op.inputs]
    replace_results(graph, lambda tensor: replaced.get(tensor, tensor))


def visit_ops(graph: Graph, visit: Callable[[Op], object]) -> None:
    """Call `visit` with each op in order. Ops that it makes go before that op, with its origin."""
    ops, graph.ops = graph.ops, []
    with graph, graph.ir.origin():
        for op in ops:
            graph.ir.set_origin(op.nodes)
            visit(op)
            graph.ops.append(op)


def replace_ops(graph: Graph, replacement: Callable[[Op], Tensor | None]) -> dict[Tensor, Tensor]:
    """Take out each op for whose result there is a `replacement`, and map those results to it."""
    replaced: dict[Tensor, Tensor] = {}

    def visit(op: Op) -> None:
        if (new := replacement(op)) is not None:
            replaced[op.result] = new

    visit_ops(graph, visit)
    graph.ops = [op for op in graph.ops if replaced.keys().isdisjoint(op.outputs)]
    substitute(graph, replaced)
    return replaced


class Copier:
    """Appends copies of ops to `graph`. `copies` maps old tensors to new ones, and grows.

    A subclass may change types, attributes, or how a tensor or an op is copied.
    """

    def __init__(self, graph: Graph, copies: dict[Tensor, Tensor]) -> None:
        self.graph, self.copies = graph, copies

    def __call__(self, tensor: Tensor) -> Tensor:
        """The tensor's copy. One that no copied op yields is copied when it is first read."""
        if tensor not in self.copies:
            self.copies[tensor] = self.copy_tensor(tensor)
        return self.copies[tensor]

    def copy_ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            outputs = self.copy_op(op, [self(tensor) for tensor in op.inputs])
            self.copies.update(zip(op.outputs, outputs, strict=True))
            if trace := self.graph.ir.trace:
                trace.succeeded((x, self.copies[x]) for x in (*op.inputs, *op.outputs))

    def copy_op(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        graph, outputs = self.graph, [self.copy_tensor(tensor) for tensor in op.outputs]
        nodes = op.nodes or graph.ir.origin_nodes
        graph.ops.append(Op(op.primitive, inputs, outputs, self.attributes_for(op), nodes))
        return outputs

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        copy = Tensor(self.graph, self.type_for(tensor), tensor.role)
        copy.data = tensor.data
        return copy

    def type_for(self, tensor: Tensor) -> TensorType:
        return tensor.type

    def attributes_for(self, op: Op) -> dict[str, Any]:
        return op.attributes
