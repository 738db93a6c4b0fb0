"""The tensors that a main graph holds, as initializers or as the floats of Constant nodes."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import helper

from benday.onnx_io.file.structure import domain_of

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
    """The dense tensors of these names, as parts of `graph`. Plain floats become a `value`.

    A sparse initializer becomes a dense one, which has no data yet.
    """
    for sparse in [each for each in graph.sparse_initializer if each.values.name in names]:
        _make_dense(graph, sparse)
    held = held_in(graph)
    for name, attribute in _values(graph).items():
        if name in names and name in held and attribute.type != onnx.AttributeProto.TENSOR:
            attribute.CopyFrom(helper.make_attribute("value", held[name]))
            held[name] = attribute.t
    return {name: held[name] for name in names if isinstance(held.get(name), onnx.TensorProto)}


def _make_dense(graph: onnx.GraphProto, sparse: onnx.SparseTensorProto) -> None:
    name, data_type = sparse.values.name, sparse.values.data_type
    graph.initializer.add(name=name, data_type=data_type, dims=sparse.dims)
    for info in (*graph.input, *graph.value_info, *graph.output):
        if info.name == name:
            info.type.CopyFrom(helper.make_tensor_type_proto(data_type, sparse.dims))
    graph.sparse_initializer.remove(sparse)


def _values(graph: onnx.GraphProto) -> dict[str, onnx.AttributeProto]:
    return {
        node.output[0]: node.attribute[0]
        for node in graph.node
        if (domain_of(node.domain), node.op_type) == ("", "Constant")
        and len(node.attribute) == len(node.output) == 1
    }
