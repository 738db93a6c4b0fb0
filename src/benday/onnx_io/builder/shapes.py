"""ONNX's shape inference on a few nodes at a time, with no weight copied."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from benday.errors import ShapeError
from benday.onnx_io.builder import editing

_LARGEST_VALUE_THAT_SHAPES_READ = 256


def is_small(tensor: onnx.TensorProto) -> bool:
    """Whether inference may want the tensor's value, as it does for a shape or a list of axes."""
    inline = tensor.data_location != onnx.TensorProto.EXTERNAL
    return inline and math.prod(tensor.dims) <= _LARGEST_VALUE_THAT_SHAPES_READ


def type_of(tensor: onnx.TensorProto) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(tensor.data_type, tensor.dims)


def knowledge(type: onnx.TypeProto) -> int:
    """How many of these are known, each with those before it: the kind, the rank, every size."""
    if type.WhichOneof("value") != "tensor_type":
        return 3 * (type.WhichOneof("value") is not None)
    if not type.tensor_type.HasField("shape"):
        return 1
    return 2 + all(size.WhichOneof("value") for size in type.tensor_type.shape.dim)


def infer(
    nodes: Sequence[onnx.NodeProto],
    model: onnx.ModelProto,
    types: Mapping[str, onnx.TypeProto],
    values: Mapping[str, onnx.TensorProto],
    *,
    strict: bool,
) -> dict[str, onnx.TypeProto]:
    """The types of the nodes' outputs, from the `types` and `values` of what they read."""
    part = onnx.ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    part.functions.extend(model.functions if any(node.domain for node in nodes) else ())
    part.graph.node.extend(nodes)
    made = {name for node in nodes for name in node.output}
    for name in dict.fromkeys(editing.names_read(nodes)):
        if name in values and name not in made:
            part.graph.initializer.append(values[name])
            part.graph.initializer[-1].name = name
        elif name in types and name not in made:
            part.graph.input.add(name=name, type=types[name])
    try:
        inferred = onnx.shape_inference.infer_shapes(
            part, check_type=strict, strict_mode=strict, data_prop=len(nodes) > 1
        ).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        if strict:
            raise ShapeError(str(error).strip().rpartition("Error] ")[2]) from None
        return {}
    found = {info.name: info.type for info in itertools.chain(inferred.value_info, inferred.output)}
    for type in found.values():
        for dimension in type.tensor_type.shape.dim:
            # Every call numbers its unknown sizes from 0, so the same name proves nothing.
            if dimension.dim_param.startswith("unk__"):
                dimension.ClearField("dim_param")
    return found
