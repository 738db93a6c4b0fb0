"""Sequences that are only the rows of one tensor.

A scripted PyTorch loop reads `x.unbind()` and appends to a list that is then stacked. As sequences
these need Python on every trip and have no gradient, so their readers are given the tensor instead.
Every sequence keeps a node that makes it, which runs only if something still asks for it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benday import ops
from benday.ir.graph import Tensor
from benday.ir.types import INT64, Array
from benday.onnx_io.file import protos
from benday.onnx_io.file.structure import ModelGraph, ModelNode, unused_name
from benday.onnx_io.importer import loop_forms
from benday.onnx_io.lowerings.sequences import split_to_sequence, split_to_sequence_on_host
from benday.ops.apply import normalize_axis

_Rows = Mapping[str, tuple[str, int]]
"""For the name of a sequence: the tensor, and the axis along which the elements lie."""


def _at(along: int, x: Tensor, position: Tensor) -> Tensor:
    return ops.take(x, ops.reshape(position, ()), along)


def _length(along: int, x: Tensor) -> Tensor:
    count = x.shape[normalize_axis(along, x.rank)]
    return ops.cast(ops.reshape(ops.dimensions(x.graph, [count]), ()), INT64)


def _join(along: int, x: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    if new_axis:
        return ops.move_axis(x, along, axis)
    axis = normalize_axis(axis, x.rank - 1)
    moved = ops.move_axis(x, along, axis)
    shape = moved.shape
    return ops.reshape(moved, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


def _listed(along: int, x: Tensor) -> tuple[list[Tensor]]:
    return split_to_sequence(x, axis=along, keepdims=0)


def listed_on_host(x: Array | list[Array]) -> list[Array]:
    """The result of a `ListingLoop` as a list, which it is already if Python ran the Loop."""
    return x if isinstance(x, list) else split_to_sequence_on_host(x, keepdims=0)


READERS: dict[str, Callable[..., Any]] = {
    "SequenceAt": _at,
    "SequenceLength": _length,
    "ConcatFromSequence": _join,
    "SplitToSequence": _listed,
}
"""The lowerings of nodes that have `rows_along`, which they take first."""


@dataclasses.dataclass(eq=False, kw_only=True)
class ListingLoop(ModelNode):
    """A Loop that appends to lists whose elements may differ in shape.

    If it is lowered, they do not, and it yields each list as a stack. If Python runs it, it yields
    the lists, and their readers are the host ops that they were.
    """

    stacking: ModelNode
    """The same Loop with stacked outputs, under the lists' names."""
    starts: Mapping[str, str]
    """For each list that may not start empty, the list that it starts as."""


def with_stacks(graph: ModelGraph, outer: _Rows | None = None) -> ModelGraph:
    """A graph of the same meaning, in which rows are read from their tensors."""
    own = {*graph.inputs, *graph.initializers, *graph.producers}
    rows = {name: x for name, x in (outer or {}).items() if own.isdisjoint((name, x[0]))}
    nodes = []
    for original in graph.nodes:
        bodies = {key: with_stacks(body, rows) for key, body in original.bodies.items()}
        node = original if bodies == original.bodies else original.changed(bodies=bodies)
        if _reads_rows(node) and node.inputs[0] in rows:
            tensor, axis = rows[node.inputs[0]]
            node = node.changed(inputs=(tensor, *node.inputs[1:]), rows_along=axis)
        for each in _with_stacked_lists(node, graph):
            nodes.append(each)
            if _unbinds(each, graph):
                rows[each.outputs[0]] = each.inputs[0], each.integer("axis")
    return graph.with_nodes(nodes)


def _stacks(node: ModelNode) -> bool:
    return node.kind == ("", "ConcatFromSequence") and node.integer("new_axis") == 1


def _reads_rows(node: ModelNode) -> bool:
    reads = node.operator in ("ConcatFromSequence", "SequenceAt", "SequenceLength")
    return reads and not node.domain and bool(node.inputs)


def _unbinds(node: ModelNode, graph: ModelGraph) -> bool:
    if node.kind == ("", "SplitToSequence") and node.rows_along is not None:
        return True
    if node.kind != ("", "SplitToSequence") or node.integer("keepdims", 1):
        return False
    x, split = (*node.inputs, "", "")[:2]
    return bool(x and any(node.outputs[:1])) and (not split or _is_one(split, graph))


def _is_one(name: str, graph: ModelGraph) -> bool:
    if (stored := graph.constant(name)) is None or stored.dims:
        return False
    is_one = stored.raw_data == (1).to_bytes(8, "little") or stored.int64_data == [1]
    return is_one and stored.data_type == protos.TensorProto.INT64


def _with_stacked_lists(loop: ModelNode, graph: ModelGraph) -> list[ModelNode]:
    """A Loop that yields stacks in place of its lists, and nodes that split them again."""
    elements = loop_forms.appended(loop)
    if not elements:
        return [loop]
    outputs = [*loop.outputs, *[""] * (len(loop.inputs) - 2 - len(loop.outputs))]
    taken = graph.producers, graph.inputs, graph.initializers, graph.free
    splits, starts, have_one_shape = [], {}, True
    for position in elements:
        if sequence := outputs[position]:
            stack = outputs[position] = unused_name(f"{sequence}:stacked", *taken)
            split = ModelNode(loop.name, "", "SplitToSequence", (stack,), (sequence,), loop.opsets)
            splits.append(split.changed(rows_along=0))
            if not _is_empty(start := loop.inputs[2 + position], graph):
                starts[stack] = start
            have_one_shape &= _is_only_stacked(sequence, graph)
    loop = loop.changed(outputs=tuple(outputs))
    stacking = _stacking(loop, elements)
    if have_one_shape and not starts:
        return [stacking, *splits]
    return [ListingLoop(**vars(loop), stacking=stacking, starts=starts), *splits]


def _is_empty(name: str, graph: ModelGraph) -> bool:
    return graph.producer(graph.original(name), "SequenceEmpty") is not None


def _is_only_stacked(name: str, graph: ModelGraph) -> bool:
    """This proves that the elements have one shape, as a Loop's stacked output must."""
    readers = [node for node in graph.nodes if name in node.reads]
    return bool(readers) and all(map(_stacks, readers)) and name not in graph.outputs


def _stacking(loop: ModelNode, elements: Mapping[int, str]) -> ModelNode:
    """The Loop with a stacked output in place of each of these carried lists."""
    body, carried = loop.bodies["body"], len(loop.inputs) - 2

    def without(names: Sequence[str], first: int) -> list[str]:
        return [name for n, name in enumerate(names) if n - first not in elements]

    results = without(body.outputs[: 1 + carried], 1)
    results += [*elements.values(), *body.outputs[1 + carried :]]
    outputs = without(loop.outputs[:carried], 0)
    outputs += [*(loop.outputs[n] for n in elements), *loop.outputs[carried:]]
    declared = {**dict.fromkeys(elements.values(), protos.TypeProto()), **body.declared}
    body = ModelGraph(
        body.name,
        without(body.inputs, 2),
        results,
        body.needed(results),
        body.initializers,
        declared,
    )
    inputs = tuple(without(loop.inputs, 2))
    return loop.changed(inputs=inputs, outputs=tuple(outputs), bodies={"body": body})
