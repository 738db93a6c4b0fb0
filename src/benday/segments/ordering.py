"""An order of a graph's nodes in which text does not cut the numeric ones apart."""

from __future__ import annotations

from benday.onnx_io.file import protos
from benday.onnx_io.file.structure import ModelGraph, ModelNode

_KEEP_TEXT = frozenset(
    [
        *("ArrayFeatureExtractor", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice"),
        *("Squeeze", "StringConcat", "StringNormalizer", "Tokenizer", "Transpose", "Unsqueeze"),
    ]
)


def text_first(graph: ModelGraph, nodes: list[ModelNode]) -> list[ModelNode]:
    """The nodes that read only fed strings and constants, and then the others.

    Converters write a table's columns one after another, which would take a program for each.
    """
    string = protos.TensorProto.STRING
    declared = [(name, graph.declared.get(name)) for name in graph.inputs]
    text = {name for name, type in declared if type and type.tensor_type.elem_type == string}
    if not text:
        return nodes
    constant = set(graph.initializers)
    early: list[ModelNode] = []
    late: list[ModelNode] = []
    for node in nodes:
        varying = set(node.reads) - constant
        if node.kind == ("", "Constant"):
            constant.update(node.outputs)
        elif not varying or not varying <= text:
            late.append(node)
            continue
        elif node.operator in _KEEP_TEXT or "values_strings" in node.attributes:
            text.update(node.outputs)
        early.append(node)
    return early + late
