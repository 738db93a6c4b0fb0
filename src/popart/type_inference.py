"""The types of a new node's results, where ONNX's inference lacks them or is not PopART's."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

import benday
from popart import models
from popart.dialect import Translation
from popart.errors import popart_exception
from popart.lowerings import LOWERINGS
from popart.models import DEFAULT_OPSET, is_graphcore
from popart.tensors import DType

_MOST_FOLDED = 64
"""How many tensors inference follows back, to learn the value of a computed shape."""

_SIZED_BY_FLOATS = ("Resize", "Upsample", "Range", "OneHot")


def infer_types(
    builder: benday.Builder,
    node: NodeProto,
    producers: Mapping[str, NodeProto],
    initializers: Sequence[TensorProto],
) -> None:
    """The operator's own lowering is the rule. If that fails, a session will say why."""
    if _onnx_is_right(builder, node) and all(_is_static(builder, name) for name in node.output):
        return
    part = _extracted(builder, node, producers, initializers)
    with contextlib.suppress(benday.Error, popart_exception):
        types = _result_types(part, builder.opset or DEFAULT_OPSET, node.output)
        for name, (dtype, shape) in zip(node.output, types):
            builder.declare(name, dtype, shape)


def _onnx_is_right(builder: benday.Builder, node: NodeProto) -> bool:
    # ONNX's inference stacks a Scan's outputs, and gives a result the type of the first operand.
    if node.op_type == "Scan":
        return False
    types = {builder.dtype(name) for name in node.input if name}
    if node.op_type in ("Mul", "BatchNormalization") and len(types) > 1:
        return False
    # It also passes over an old opset's negative axes, takes no axes for all, and counts a last
    # window that starts in the padding.
    stated = models.attributes(node)
    axes = np.ravel(stated.get("axes", stated.get("axis", 0)))
    return bool(axes.size and axes.min() >= 0 and not stated.get("ceil_mode"))


def _is_static(builder: benday.Builder, name: str) -> bool:
    shape = builder.shape(name)
    return shape is not None and all(isinstance(extent, int) for extent in shape)


def _extracted(
    builder: benday.Builder,
    node: NodeProto,
    producers: Mapping[str, NodeProto],
    initializers: Sequence[TensorProto],
) -> GraphProto:
    """The node, after the constants and the computed shapes that it reads."""
    part, seen = GraphProto(), set[str]()

    def include(maker: NodeProto) -> None:
        seen.update(maker.output)
        from_parents = (x.name for body in models.bodies(maker) for x in body.input)
        for name in (*models.reads(maker), *from_parents):
            if name in seen or name not in builder:
                continue
            seen.add(name)
            source, dtype, shape = producers.get(name), builder.dtype(name), builder.shape(name)
            may_be_sizes = node.op_type in _SIZED_BY_FLOATS or dtype in (np.int32, np.int64)
            holds_sizes = may_be_sizes and len(shape or ()) < 2 and len(seen) < _MOST_FOLDED
            if source is not None and (source.op_type == "Constant" or holds_sizes):
                include(source)
            elif holds_sizes and (stored := [x for x in initializers if x.name == name]):
                part.initializer.extend(stored)
            elif dtype is not None and _is_static(builder, name):
                code = helper.np_dtype_to_tensor_dtype(dtype)
                part.input.append(helper.make_tensor_value_info(name, code, shape))
        part.node.append(maker)

    include(node)
    return part


def _result_types(
    graph: GraphProto, opset: int, outputs: Sequence[str]
) -> list[tuple[DType, list[int]]]:
    """The types of some tensors of a small graph, as a session would find them."""
    if any(is_graphcore(node, "ReplicatedReduceScatter") for node in graph.node):
        raise popart_exception("the shape depends on the number of replicas")
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    ir = benday.load(Translation(model).finish(outputs), lowerings=LOWERINGS, wide=False)
    return [(x.dtype, [int(extent) for extent in x.shape]) for x in ir.main.outputs]
