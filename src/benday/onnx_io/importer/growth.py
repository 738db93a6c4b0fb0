"""What a model's nodes say of the tensors that a state may hold."""

from __future__ import annotations

from collections.abc import Iterator

from benday.onnx_io import INT8_ACCURACY
from benday.onnx_io.file.model import Model
from benday.onnx_io.file.structure import ModelGraph
from benday.onnx_io.file.tensors import declared_shape
from benday.onnx_io.pairs import Pair

_PASTS = {
    ("", "Attention"): {1: 4, 2: 5},
    ("com.microsoft", "GroupQueryAttention"): {1: 3, 2: 4},
    ("com.microsoft", "MultiHeadAttention"): {1: 6, 2: 7},
}
"""For the position of each present among the outputs, that of its past among the inputs."""


def growing_pairs(graph: ModelGraph) -> dict[tuple[str, str], Pair]:
    """Each output that is an input with more rows, by both names. Axes may be negative."""
    return {
        (source, name): Pair(source, name, axis, fixed, keeps_rows)
        for name in graph.outputs
        for source, axis, fixed, keeps_rows in _extended(graph, name)
        if source in graph.inputs
    }


def _unchanged(graph: ModelGraph, name: str) -> str:
    return graph.original(name, "Identity", "Cast")


def _extended(graph: ModelGraph, name: str) -> Iterator[tuple[str, int, bool, bool]]:
    name = _unchanged(graph, name)
    node = graph.producers.get(name)
    if node is None or not node.inputs:
        return
    position, first = node.outputs.index(name), _unchanged(graph, node.inputs[0])
    past = _PASTS.get(node.kind, {}).get(position, len(node.inputs))
    if past < len(node.inputs):
        slides = node.integer("sliding_window_cache")
        yield _unchanged(graph, node.inputs[past]), 2, False, not slides
    elif node.kind == ("", "Concat"):
        yield first, node.integer("axis"), False, True
    elif node.kind == ("", "TensorScatter"):
        if node.string("mode", "linear") == "linear":
            yield first, node.integer("axis", -2), True, False
    elif node.kind == ("", "If"):
        for branch in node.bodies.values():
            if position < len(branch.outputs):
                yield from _extended(branch, branch.outputs[position])


def head_sizes(model: Model) -> dict[str, int]:
    """The last size of each past of GroupQueryAttention, which GenAI's builder leaves open."""
    types, sizes = {value.name: value.type for value in model.proto.graph.value_info}, {}
    for node in model.graph.nodes:
        if node.operator != "GroupQueryAttention" or len(node.inputs) < 5:
            continue
        shape = declared_shape(types[node.inputs[0]].tensor_type) if node.inputs[0] in types else ()
        packed = 0 if node.inputs[1] else 2 * node.integer("kv_num_heads")
        heads = node.integer("num_heads") + packed
        if shape and isinstance(shape[-1], int) and heads > 0:
            sizes.update(dict.fromkeys(node.inputs[3:5], shape[-1] // heads))
    return sizes


def rounds_to_int8(graph: ModelGraph) -> bool:
    """Whether the file lets some product round its activations to eight bits."""
    return any(
        node.integer("accuracy_level") == INT8_ACCURACY
        or any(map(rounds_to_int8, node.bodies.values()))
        for node in graph.nodes
    )
