"""Sequences that are only the rows of one tensor.

A scripted PyTorch loop reads `x.unbind()` and appends to a list that is then stacked. As sequences
these need Python on every trip and have no gradient, so their readers are given the tensor instead.
Every sequence keeps a node that makes it, which runs only if something still asks for it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import onnx
from onnx import helper

from benday import ops
from benday.ir.graph import Tensor
from benday.ir.types import INT64
from benday.onnx_io.file.structure import ModelGraph, ModelNode, reads_of
from benday.ops.apply import normalize_axis

_Rows = Mapping[str, tuple[str, int]]
"""For the name of a sequence: the tensor, and the axis along which the elements lie."""


def _at(along: int, x: Tensor, position: Tensor) -> Tensor:
    return ops.take(x, ops.reshape(position, ()), along)


def _length(along: int, x: Tensor) -> Tensor:
    count = x.shape[normalize_axis(along, x.rank)]
    return ops.cast(ops.reshape(ops.dimensions(x.graph, [count]), ()), INT64)


def _stack(along: int, x: Tensor, *, axis: int, new_axis: int) -> Tensor:
    return ops.move_axis(x, along, axis)


READERS: dict[str, Callable[..., Tensor]] = {
    "SequenceAt": _at,
    "SequenceLength": _length,
    "ConcatFromSequence": _stack,
}
"""The lowerings of nodes that have `rows_along`, which they take first."""


def with_stacks(graph: ModelGraph, outer: _Rows | None = None) -> ModelGraph:
    """A graph of the same meaning, in which rows are read from their tensors."""
    own = {*graph.inputs, *graph.initializers, *graph.producers}
    rows = {name: x for name, x in (outer or {}).items() if own.isdisjoint((name, x[0]))}
    nodes = []
    for original in graph.nodes:
        bodies = {key: with_stacks(body, rows) for key, body in original.bodies.items()}
        node = original if bodies == original.bodies else _changed(original, bodies=bodies)
        if _reads_rows(node) and node.inputs[0] in rows:
            tensor, axis = rows[node.inputs[0]]
            node = _changed(node, inputs=(tensor, *node.inputs[1:]), rows_along=axis)
        for each in _with_stacked_lists(node, graph) if node.kind == ("", "Loop") else [node]:
            nodes.append(each)
            if _unbinds(each, graph):
                rows[each.outputs[0]] = each.inputs[0], _number(each, "axis", 0)
    if nodes == graph.nodes:
        return graph
    return ModelGraph(
        graph.name, graph.inputs, graph.outputs, nodes, graph.initializers, graph.declared
    )


def _changed(node: ModelNode, **fields: Any) -> ModelNode:
    node = dataclasses.replace(node, **fields)
    node.reads = reads_of(node)
    return node


def _number(node: ModelNode, attribute: str, default: int) -> int:
    return node.attributes[attribute].i if attribute in node.attributes else default


def _stacks(node: ModelNode) -> bool:
    return node.kind == ("", "ConcatFromSequence") and _number(node, "new_axis", 0) == 1


def _reads_rows(node: ModelNode) -> bool:
    indexes = node.kind in (("", "SequenceAt"), ("", "SequenceLength"))
    return bool(node.inputs) and (indexes or _stacks(node))


def _unbinds(node: ModelNode, graph: ModelGraph) -> bool:
    if node.kind != ("", "SplitToSequence") or _number(node, "keepdims", 1):
        return False
    x, split = (*node.inputs, "", "")[:2]
    return bool(x and any(node.outputs[:1])) and (not split or _is_one(split, graph))


def _is_one(name: str, graph: ModelGraph) -> bool:
    stored = None if name in graph.inputs else graph.initializers.get(name)
    source = graph.producers.get(name)
    if source and source.kind == ("", "Constant") and "value" in source.attributes:
        stored = source.attributes["value"].t
    if not isinstance(stored, onnx.TensorProto) or stored.dims:
        return False
    is_one = stored.raw_data == (1).to_bytes(8, "little") or stored.int64_data == [1]
    return is_one and stored.data_type == onnx.TensorProto.INT64


def _readers(graph: ModelGraph, name: str) -> list[ModelNode]:
    return [node for node in graph.nodes if name in node.reads]


def _appended(loop: ModelNode, position: int, graph: ModelGraph) -> ModelNode | None:
    """The node that appends to this carried list, if the list is good for nothing but a stack."""
    body, start = loop.bodies["body"], graph.producers.get(loop.inputs[2 + position])
    if start is None or start.kind != ("", "SequenceEmpty"):
        return None
    before, after = body.inputs[2 + position], body.outputs[1 + position]
    append, result = body.producers.get(after), loop.outputs[position]
    if append is None or append.kind != ("", "SequenceInsert") or len(append.inputs) != 2:
        return None
    only_appended = (
        append.inputs[0] == before != append.inputs[1]
        and _readers(body, before) == [append]
        and not _readers(body, after)
        and (body.outputs.count(before), body.outputs.count(after)) == (0, 1)
    )
    # Stacking proves that the elements have one shape, as a Loop's stacked output must.
    readers = _readers(graph, result)
    only_stacked = readers and all(map(_stacks, readers)) and result not in graph.outputs
    return append if only_appended and only_stacked else None


def _with_stacked_lists(loop: ModelNode, graph: ModelGraph) -> list[ModelNode]:
    """The Loop with stacked outputs in place of such lists, and nodes that split them again."""
    body, splits = loop.bodies.get("body"), []
    if body is None or len(body.inputs) < len(loop.inputs):
        return [loop]
    carried = len(loop.inputs) - 2
    for position in reversed(range(carried if len(body.outputs) > carried else 0)):
        append = _appended(loop, position, graph) if position < len(loop.outputs) else None
        if append is None:
            continue
        inputs, body_inputs, body_outputs = map(list, (loop.inputs, body.inputs, body.outputs))
        outputs = [*loop.outputs, *[""] * (carried - len(loop.outputs))]
        del inputs[2 + position], body_inputs[2 + position], body_outputs[1 + position]
        sequence, element, carried = outputs.pop(position), append.inputs[1], carried - 1
        stack = f"{sequence}:stacked"
        while any(
            stack in x for x in (graph.producers, graph.inputs, graph.initializers, graph.free)
        ):
            stack += "_"
        outputs.insert(carried, stack)
        body_outputs.insert(1 + carried, element)
        others = [node for node in body.nodes if node is not append]
        declared = {element: onnx.TypeProto(), **body.declared}
        body = ModelGraph(body.name, body_inputs, body_outputs, others, body.initializers, declared)
        loop = _changed(loop, inputs=tuple(inputs), outputs=tuple(outputs), bodies={"body": body})
        split = ModelNode(loop.name, "", "SplitToSequence", (stack,), (sequence,), loop.opsets)
        splits.append(
            _changed(split, attributes={"keepdims": helper.make_attribute("keepdims", 0)})
        )
    return [loop, *splits]
