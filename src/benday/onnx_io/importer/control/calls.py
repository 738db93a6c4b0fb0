"""Calls of a model's functions."""

from __future__ import annotations

from collections.abc import Sequence

from benday import ops
from benday.ir.graph import Graph, Tensor
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer.control.bodies import (
    inlining_may_help,
    is_known,
)
from benday.onnx_io.importer.importer import Operand, Scope, only_tensors
from benday.onnx_io.importer.registry import NeedsPython, NeedsValue
from benday.ops.folding import from_dims


def lower_call(scope: Scope, node: ModelNode, function: ModelGraph) -> Sequence[Operand]:
    given = [scope.operand(name) for name in node.inputs]
    if not any(isinstance(value, list) for value in given):
        try:
            return _call(
                scope, node, function, [x if isinstance(x, Tensor) else None for x in given]
            )
        except (NeedsPython, NeedsValue) as need:
            if not inlining_may_help(scope, need):
                raise
    return scope.inner(node, function).lower_all(given)


def _call(
    scope: Scope, node: ModelNode, function: ModelGraph, tensors: Sequence[Tensor | None]
) -> list[Tensor]:
    """Known operands become part of the body, and known results stay known to the caller."""
    importer = scope.importer
    key = (function, *map(_signature, tensors))
    graph = importer.called.get(key)
    if graph is None:
        graph, draws = importer.ir.create_graph(function.name), importer.draws
        inputs = [None if x is None else _parameter(graph, x) for x in tensors]
        graph.outputs = only_tensors(scope.inner(node, function, graph).lower_all(inputs))
        if importer.draws == draws:
            importer.called[key] = graph
    outputs = ops.call(graph, *(x for x in tensors if x is not None and not is_known(x)))
    pairs = zip(graph.outputs, outputs)
    return [_remade(scope.graph, inner) if is_known(inner) else outer for inner, outer in pairs]


def _parameter(graph: Graph, operand: Tensor) -> Tensor:
    return _remade(graph, operand) if is_known(operand) else graph.input(None, *operand.type)


def _signature(tensor: Tensor | None) -> object:
    if tensor is None:
        return None
    if tensor.role == "constant" and tensor.data is not None:
        return tensor.data.key
    return tensor.type, None if tensor.dims is None else tuple(tensor.dims.flat)


def _remade(graph: Graph, known: Tensor) -> Tensor:
    if known.dims is not None:
        return from_dims(graph, known.dims, known.dtype)
    assert known.data is not None
    return graph.stored(known.type, known.data)
