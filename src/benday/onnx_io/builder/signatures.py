"""From the arguments of a Python call to the parts of an ONNX node, by the operator's schema."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper
from onnx.defs import OpSchema

from benday.errors import ModelError
from benday.ir.types import Array, DType, as_dtype, is_float
from benday.onnx_io.file import tensors
from benday.onnx_io.file.structure import domain_of
from benday.onnx_io.importer.checks import check_schema

_NAMING_A_TYPE = ("to", "dtype", "output_dtype", "output_datatype", "stash_type")


class UnknownOperator(ModelError, AttributeError):
    """Also an AttributeError, so that `hasattr` works on `builder.op`."""


def find(op_type: str, version: int, domain: str = "") -> OpSchema | None:
    known = onnx.defs.has(op_type, version, domain_of(domain))
    return onnx.defs.get_schema(op_type, version, domain_of(domain)) if known else None


def names(opset: int) -> list[str]:
    schemas = onnx.defs.get_all_schemas_with_history()
    return sorted(
        {each.name for each in schemas if not each.domain and each.since_version <= opset}
    )


def require(op_type: str, opset: int) -> OpSchema:
    schema = find(op_type, opset)
    if schema is not None:
        return schema
    versions = range(opset, onnx.defs.onnx_opset_version() + 1)
    since = next((version for version in versions if find(op_type, version)), None)
    by_lower_case = {name.lower(): name for name in names(opset)}
    close = difflib.get_close_matches(op_type.lower(), by_lower_case)
    hint = f"did you mean {by_lower_case[close[0]]}?" if close else None
    raise UnknownOperator(
        f"opset {opset} has no operator {op_type!r}",
        hint=f"it came with opset {since}" if since else hint,
    )


def numpy_type(dtype: Any) -> DType:
    """From a NumPy type, its name, or ONNX's number."""
    return (
        tensors.element_type(int(dtype)) if isinstance(dtype, int | np.integer) else as_dtype(dtype)
    )


def element_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(numpy_type(dtype)))


def tensor_type(dtype: Any, shape: Iterable[int | str | None] | None) -> onnx.TypeProto:
    if dtype is None and shape is None:
        return onnx.TypeProto()
    if shape is None:
        return helper.make_tensor_type_proto(element_type(dtype), None)
    if isinstance(shape, str) or not isinstance(shape, Iterable):
        raise ModelError(f"{shape!r} is no shape", hint=f"write [{shape!r}]")
    sizes = [int(size) if isinstance(size, np.integer) else size for size in shape]
    for size in sizes:
        if not (size is None or isinstance(size, str) or (isinstance(size, int) and size >= 0)):
            raise ModelError(f"{size!r} is no dimension", hint="use a size, a name or None")
    return helper.make_tensor_type_proto(element_type(dtype), sizes)


def is_variadic(parameters: Sequence[OpSchema.FormalParameter]) -> bool:
    return bool(parameters) and parameters[-1].option == OpSchema.FormalParameterOption.Variadic


def attribute(schema: OpSchema | None, name: str, value: Any) -> AttributeProto:
    """An attribute of the type that the schema states, else of the type that `value` suggests."""
    stated: Any = schema.attributes.get(name) if schema else None
    kind: Any = None if stated is None else int(stated.type)
    try:
        if kind == AttributeProto.INT and name in _NAMING_A_TYPE:
            value = value if isinstance(value, int | np.integer) else element_type(value)
        elif kind == AttributeProto.TENSOR or (kind is None and isinstance(value, np.ndarray)):
            ready = isinstance(value, onnx.TensorProto)
            value = value if ready else numpy_helper.from_array(np.asarray(value))
        elif kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            value = np.asarray(value, np.float64).tolist()
        elif isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if kind is None and isinstance(value, list | tuple) and not value:
            kind = AttributeProto.INTS
        return helper.make_attribute(
            name, int(value) if isinstance(value, bool) else value, None, kind
        )
    except (TypeError, ValueError, NotImplementedError):
        wanted = f"; it takes {AttributeProto.AttributeType.Name(kind).lower()}" if stated else ""
        raise ModelError(f"attribute {name!r} cannot be {value!r:.80}{wanted}") from None


def check(schema: OpSchema, node: onnx.NodeProto) -> None:
    check_schema(schema, node.input, node.output, [each.name for each in node.attribute])


def bind(
    schema: OpSchema, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The inputs in order, and the attributes. So `axes=` works whichever the opset makes it."""
    positions = {formal.name: index for index, formal in enumerate(schema.inputs)}
    operands, attributes = list(inputs), {}
    for key, value in keywords.items():
        if value is None:
            continue
        if key in schema.attributes or key not in positions:
            attributes[key] = value
            continue
        operands += [None] * (positions[key] + 1 - len(operands))
        if operands[positions[key]] is not None:
            raise ModelError(f"input {key!r} of {schema.name} is given twice")
        operands[positions[key]] = value
    while len(operands) > schema.min_input and operands[-1] is None:
        operands.pop()
    return operands, attributes


def constants(
    schema: OpSchema, operands: Sequence[Any], dtypes: Sequence[DType | None]
) -> dict[int, Array]:
    """The operands that are no names, by position. Numbers take the type the schema implies."""
    formals = [
        schema.inputs[min(index, len(schema.inputs) - 1)]
        for index in range(len(operands))
        if schema.inputs
    ]
    bound = {
        formal.type_str: dtype
        for formal, dtype in zip(formals, dtypes)
        if dtype is not None and formal.is_homogeneous
    }
    result = {}
    for index, (formal, operand) in enumerate(zip(formals, operands)):
        if operand is None or isinstance(operand, str):
            continue
        array = np.asarray(operand)
        if array.dtype.kind in "OSU":
            raise ModelError(
                f"input {index} of {schema.name} is neither a tensor's name nor numbers",
                hint="pass each input as an argument of its own",
            )
        if not isinstance(operand, np.ndarray | np.generic):
            wanted = bound.get(formal.type_str, _literal_type(array, formal.types))
            converted = array.astype(wanted)
            if not is_float(wanted) and not np.array_equal(converted, array):
                raise ModelError(f"{operand!r} does not fit {wanted}, which {schema.name} needs")
            array = converted
        result[index] = array
    return result


def _literal_type(array: Array, allowed: Iterable[str]) -> DType:
    natural = {"b": "bool", "i": "int64"}.get(array.dtype.kind, "float")
    chosen = next(
        (x for x in (natural, "int64", "int32", "float") if f"tensor({x})" in allowed), natural
    )
    return np.dtype("float32" if chosen == "float" else chosen)


def output_count(
    schema: OpSchema, attributes: Mapping[str, Any], split_shape: Sequence[Any] | None
) -> int:
    """The number of outputs that a call means if it does not say."""
    body = attributes.get("body", attributes.get("then_branch"))
    if isinstance(body, onnx.GraphProto):
        return len(body.output) - (schema.name == "Loop")
    if schema.name != "Split":
        return max(schema.min_output, 1)
    count = attributes.get("num_outputs") or len(attributes.get("split", ()))
    count = count or (split_shape[0] if split_shape else None)
    if not isinstance(count, int):
        raise ModelError("the number of Split's outputs is not known", hint="give outputs=")
    return count
