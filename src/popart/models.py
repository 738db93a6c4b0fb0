"""Reading ONNX models and walking over them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx
from onnx import helper

import benday
from popart.errors import popart_exception, translated
from popart.external import read_back
from popart.tensors import decode_sparse, encode, unpack

GRAPHCORE = "ai.graphcore"
DEFAULT_OPSET = 10


def read_model(source: Any) -> onnx.ModelProto:
    """A private copy of a model that is given as bytes or as a path."""
    if not source:
        raise popart_exception(f"{source!r} is no model; give a path, or getModelProto()")
    with translated():
        model = benday.Builder(source).model
    if model.ir_version == onnx.IR_VERSION_2019_1_22:
        # Benday's builder takes an older file's weights off its inputs, and PopART lists them.
        replace(model.graph.input, _as_written(source).graph.input)
    # Benday's builder has filled in its own default, which PopART's would refuse.
    if all(node.domain not in ("", "ai.onnx") for node in all_nodes(model.graph)):
        others = [each for each in model.opset_import if each.domain not in ("", "ai.onnx")]
        replace(model.opset_import, others)
    for tensor in stored_tensors(model.graph):
        read_back(tensor)
        unpack(tensor)
    for graph in graphs(model.graph):
        _make_dense(graph)
    return model


def _make_dense(graph: onnx.GraphProto) -> None:
    """A sparse initializer is a weight like any other."""
    for sparse in graph.sparse_initializer:
        for part in (sparse.values, sparse.indices):
            read_back(part)
        tensor = encode(decode_sparse(sparse), sparse.values.name)
        graph.initializer.append(tensor)
        for value in (x for x in (*graph.input, *graph.value_info) if x.name == tensor.name):
            value.type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
    graph.ClearField("sparse_initializer")


def _as_written(source: Any) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    if isinstance(source, bytes):
        return onnx.load_from_string(source)
    return onnx.load(source, load_external_data=False)


def is_graphcore(node: onnx.NodeProto, *op_types: str) -> bool:
    return node.domain == GRAPHCORE and node.op_type in op_types


def make_node(
    op_type: str, inputs: Sequence[str], outputs: Sequence[str], **given: Any
) -> onnx.NodeProto:
    return helper.make_node(op_type, inputs, outputs, **given)


def standard_opset(model: onnx.ModelProto) -> int | None:
    return next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), None)


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH]


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and all that are nested in it, outer ones first."""
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from graphs(body)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for each in graphs(graph) for node in each.node)


def stored_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for each in graphs(graph):
        yield from each.initializer
        for attribute in (x for node in each.node for x in node.attribute):
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("sparse_tensor"):
                yield attribute.sparse_tensor.values


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and what its bodies take from the graphs around them."""
    captured = (name for body in bodies(node) for name in captures(body))
    return list(dict.fromkeys([*filter(None, node.input), *captured]))


def defined(graph: onnx.GraphProto) -> set[str]:
    """The ids of the graph's own tensors, without those of its bodies."""
    names = {each.name for each in (*graph.input, *graph.initializer)}
    return names.union(*(node.output for node in graph.node))


def captures(graph: onnx.GraphProto) -> list[str]:
    own = defined(graph)
    read = [name for node in graph.node for name in reads(node)] + [x.name for x in graph.output]
    return [name for name in dict.fromkeys(read) if name not in own]


def renamed(node: onnx.NodeProto, rename: Callable[[str], str]) -> onnx.NodeProto:
    """A copy of the node in which every tensor has another name, in its bodies too."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    inner = [graph for body in bodies(copy) for graph in graphs(body)]
    for each in (copy, *(nested for graph in inner for nested in graph.node)):
        each.input[:] = [name and rename(name) for name in each.input]
        each.output[:] = [name and rename(name) for name in each.output]
    for graph in inner:
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = rename(value.name)
    return copy


def substitute(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Let all that reads `old` read `new`, but in a body that has its own input of that name."""
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for body in bodies(node):
            if all(each.name != old for each in body.input):
                substitute(body, old, new)
    for output in (each for each in graph.output if each.name == old):
        output.name = new


def replace(field: Any, items: list[Any]) -> None:
    """Make a repeated field hold `items`, which may be its own."""
    before = len(field)
    field.extend(items)
    del field[:before]
