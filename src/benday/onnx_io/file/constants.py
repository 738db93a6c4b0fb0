"""The tensors that a main graph holds, as initializers or as the floats of Constant nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from benday.onnx_io.file import protos
from benday.onnx_io.file.structure import domain_of

_FLOATS = {
    n for name, n in protos.TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE"
}


def held_in(graph: protos.GraphProto) -> dict[str, Any]:
    """By name. All are parts of `graph`, except those made for a Constant's plain floats."""
    held: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
    held.update({sparse.values.name: sparse for sparse in graph.sparse_initializer})
    for name, attribute in _values(graph).items():
        if attribute.type == protos.AttributeProto.TENSOR and attribute.t.data_type in _FLOATS:
            held[name] = attribute.t
        elif attribute.type == protos.AttributeProto.FLOAT:
            held[name] = _of_floats(name, [], [attribute.f])
        elif attribute.type == protos.AttributeProto.FLOATS:
            held[name] = _of_floats(name, [len(attribute.floats)], attribute.floats)
    return held


def _of_floats(name: str, dims: list[int], floats: Iterable[float]) -> protos.TensorProto:
    float32 = protos.TensorProto.FLOAT
    return protos.TensorProto(name=name, data_type=float32, dims=dims, float_data=floats)


def writable(graph: protos.GraphProto, names: set[str]) -> dict[str, protos.TensorProto]:
    """The dense tensors of these names, as parts of `graph`. Plain floats become a `value`.

    A sparse initializer becomes a dense one, which has no data yet.
    """
    from onnx import helper

    for sparse in [each for each in graph.sparse_initializer if each.values.name in names]:
        _make_dense(graph, sparse)
    held = held_in(graph)
    for name, attribute in _values(graph).items():
        if name in names and name in held and attribute.type != protos.AttributeProto.TENSOR:
            attribute.CopyFrom(helper.make_attribute("value", held[name]))
            held[name] = attribute.t
    return {name: held[name] for name in names if isinstance(held.get(name), protos.TensorProto)}


def _make_dense(graph: protos.GraphProto, sparse: protos.SparseTensorProto) -> None:
    from onnx import helper

    name, data_type = sparse.values.name, sparse.values.data_type
    graph.initializer.add(name=name, data_type=data_type, dims=sparse.dims)
    for info in (*graph.input, *graph.value_info, *graph.output):
        if info.name == name:
            info.type.CopyFrom(helper.make_tensor_type_proto(data_type, sparse.dims))
    graph.sparse_initializer.remove(sparse)


def _values(graph: protos.GraphProto) -> dict[str, protos.AttributeProto]:
    return {
        node.output[0]: node.attribute[0]
        for node in graph.node
        if (domain_of(node.domain), node.op_type) == ("", "Constant")
        and len(node.attribute) == len(node.output) == 1
    }
