"""Copying the needed part of a graph, and removing the rest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from benday.ir.dimensions import canonical
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import TensorType
from benday.ops.apply import map_dimensions
from benday.ops.views import STOP_GRADIENT
from benday.ops.writes import VERSION


def needed_ops(graph: Graph, wanted: Iterable[Tensor]) -> list[Op]:
    """The ops that `wanted` depend on, in order."""
    needed, ops = set(wanted), []
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            ops.append(op)
    return ops[::-1]


def prune(graph: Graph) -> None:
    """Drop dead ops, and make each tensor's `uses` exact."""
    returned = [*graph._outputs, *graph.updates.values()]
    graph.ops = needed_ops(graph, returned)
    for tensor in (*graph.inputs, *graph.variables.values(), *returned):
        tensor.uses = []
    for op in graph.ops:
        for tensor in (*op.inputs, *op.outputs):
            tensor.uses = []
    for op in graph.ops:
        for tensor in op.inputs:
            tensor.uses.append(op)


def substitute(graph: Graph, replaced: Mapping[Tensor, Tensor]) -> None:
    """Make the graph read other tensors. `uses` is out of date until the next `prune`."""
    for op in graph.ops:
        op.inputs = [replaced.get(tensor, tensor) for tensor in op.inputs]
    graph._outputs = [replaced.get(tensor, tensor) for tensor in graph._outputs]
    graph._names = {name: replaced.get(each, each) for name, each in graph._names.items()}


def _canonical_type(tensor: Tensor) -> TensorType:
    if not tensor.graph.ir.symbols.replacements:
        return tensor.type
    return TensorType(tensor.dtype, tuple(map(canonical, tensor.shape)))


def copy_inputs(source: Graph, graph: Graph) -> dict[Tensor, Tensor]:
    copies = {old: Tensor(graph, _canonical_type(old), "input") for old in source.inputs}
    graph.inputs = list(copies.values())
    for old, new in copies.items():
        if not old.name.startswith("%") or source._names.get(old.name) is not None:
            new.name, graph._names[old.name] = old.name, new
    return copies


def copy_ops(
    source: Graph, graph: Graph, copies: dict[Tensor, Tensor], wanted: Sequence[Tensor]
) -> list[Tensor]:
    """Append to `graph` what computes `wanted` from the tensors in `copies`, which it extends.

    Control ops still call the graphs that they called.
    """

    def copy_of(tensor: Tensor) -> Tensor:
        if tensor not in copies:
            assert tensor.data is not None
            copies[tensor] = graph.stored(tensor.type, tensor.data)
        return copies[tensor]

    for op in needed_ops(source, wanted):
        inputs = [copy_of(tensor) for tensor in op.inputs]
        if op.primitive is VERSION or op.primitive is STOP_GRADIENT:
            copies[op.result] = inputs[0]
            continue
        attributes = op.attributes
        if graph.ir.symbols.replacements:
            attributes = map_dimensions(attributes, canonical)
        outputs = [Tensor(graph, _canonical_type(tensor)) for tensor in op.outputs]
        graph.ops.append(Op(op.primitive, inputs, outputs, attributes, op.nodes or graph.ir._nodes))
        copies.update(zip(op.outputs, outputs, strict=True))
    return [copy_of(tensor) for tensor in wanted]


def copy_names(source: Graph, graph: Graph, copies: Mapping[Tensor, Tensor]) -> None:
    for name, old in source._names.items():
        new = copies.get(old)
        if new is None or graph._names.setdefault(name, new) is not new:
            continue
        if name == old.name and new.role in ("result", "constant"):
            new.name = name
