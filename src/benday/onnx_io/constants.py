"""The tensors that a main graph holds, as initializers or as the floats of Constant nodes."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import helper

from benday.onnx_io.structure import domain_of

_FLOATS = {
    n for name, n in onnx.TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE"
}


def held_in(graph: onnx.GraphProto) -> dict[str, Any]:
    """By name. All are parts of `graph`, except those made for a Constant's plain floats."""
    held: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
    held.update({sparse.values.name: sparse for sparse in graph.sparse_initializer})
    for name, attribute in _values(graph).items():
        if attribute.type == onnx.AttributeProto.TENSOR and attribute.t.data_type in _FLOATS:
            held[name] = attribute.t
        elif attribute.type == onnx.AttributeProto.FLOAT:
            held[name] = helper.make_tensor(name, onnx.TensorProto.FLOAT, [], [attribute.f])
        elif attribute.type == onnx.AttributeProto.FLOATS:
            floats = attribute.floats
            held[name] = helper.make_tensor(name, onnx.TensorProto.FLOAT, [len(floats)], floats)
    return held


def writable(graph: onnx.GraphProto, names: set[str]) -> dict[str, onnx.TensorProto]:
    """The dense tensors of these names, as parts of `graph`. Plain floats become a `value`."""
    held = held_in(graph)
    for name, attribute in _values(graph).items():
        if name in names and name in held and attribute.type != onnx.AttributeProto.TENSOR:
            attribute.CopyFrom(helper.make_attribute("value", held[name]))
            held[name] = attribute.t
    return {name: held[name] for name in names if isinstance(held.get(name), onnx.TensorProto)}


def _values(graph: onnx.GraphProto) -> dict[str, onnx.AttributeProto]:
    return {
        node.output[0]: node.attribute[0]
        for node in graph.node
        if (domain_of(node.domain), node.op_type) == ("", "Constant")
        and len(node.attribute) == len(node.output) == 1
    }
