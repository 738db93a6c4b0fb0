"""`builder.aiOnnx`: a function for each operator of an opset, made from its schema."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper
from onnx.defs import OpSchema

from popart.errors import popart_exception
from popart.tensors import encode, encode_sparse, numpy_type

if TYPE_CHECKING:
    from popart.builder import Builder

OPSETS = range(6, 12)

_KEYWORDS = ("And", "Or", "Not", "Xor", "If")
_REQUIRED = inspect.Parameter.empty
_SLIDING = ("Conv", "AveragePool", "MaxPool")
_Type = OpSchema.AttrType


@functools.cache
def _schemas(version: int) -> dict[str, OpSchema]:
    known = [each for each in onnx.defs.get_all_schemas_with_history() if not each.domain]
    return {
        "logical_" * (schema.name in _KEYWORDS) + schema.name.lower(): schema
        for schema in sorted(known, key=lambda schema: schema.since_version)
        if schema.since_version <= version
    }


def _default(schema: OpSchema, attribute: OpSchema.Attribute) -> Any:
    if attribute.required or attribute.type == _Type.TENSOR:
        return _REQUIRED
    if attribute.type in (_Type.INTS, _Type.FLOATS, _Type.STRINGS):
        return None if schema.name.startswith("Reduce") else []
    value = helper.get_attribute_value(attribute.default_value)
    return value.decode() if isinstance(value, bytes) else value


@functools.cache
def _signature(name: str, version: int) -> inspect.Signature:
    schema = _schemas(version)[name]
    parameters: dict[str, Any] = {"args": _REQUIRED} if schema.max_input else {}
    if schema.min_output != schema.max_output:
        parameters["num_outputs"] = _REQUIRED
    defaults = {key: _default(schema, each) for key, each in schema.attributes.items()}
    for key in sorted(defaults, key=lambda key: (defaults[key] is not _REQUIRED, key)):
        if key == "sparse_value":
            parameters["is_value_sparse"] = False
        elif key != "auto_pad":
            parameters[key] = defaults[key]
    parameters["name" if schema.name == "If" else "debugContext"] = ""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [inspect.Parameter(key, kind, default=default) for key, default in parameters.items()]
    )


def _written(schema: OpSchema, name: str, value: Any) -> Any:
    """The attribute's value in the node, or None if the node goes without it."""
    stated = schema.attributes[name]
    default = _default(schema, stated)
    if value is None and default is not _REQUIRED:
        return None
    if (schema.name, name) == ("Cast", "to"):
        return helper.np_dtype_to_tensor_dtype(numpy_type(value))
    if stated.type == _Type.TENSOR:
        return encode(value)
    if stated.type == _Type.SPARSE_TENSOR:
        return encode_sparse(value)
    if stated.type == _Type.GRAPH:
        return value._inner.graph
    if stated.type == _Type.INT:
        return int(value)
    if stated.type == _Type.FLOAT:
        with np.errstate(over="ignore"):
            value = float(np.float32(value))
    elif stated.type != _Type.STRING:
        value = [int(each) if stated.type == _Type.INTS else each for each in value]
    return None if value == default else value


def _check_lengths(op_type: str, shape: Sequence[int], attributes: Mapping[str, Any]) -> None:
    spatial = len(shape) - 2
    wanted = {"pads": 2 * len(shape)} if op_type == "Pad" else {}
    if op_type in _SLIDING:
        wanted = dict.fromkeys(("kernel_shape", "strides", "dilations"), spatial)
        wanted["pads"] = 2 * spatial
    for name, length in wanted.items():
        if shape and attributes.get(name) and len(attributes[name]) != length:
            raise popart_exception(
                f"{op_type} of an input of shape {list(shape)} needs {length} values in {name}, "
                f"not {attributes[name]}"
            )


class Opset:
    """The standard operators of one version, in lower case and with PopART's order of arguments."""

    def __init__(self, builder: Builder, version: int) -> None:
        self._builder, self.version = builder, version

    def __dir__(self) -> list[str]:
        return sorted(_schemas(self.version))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in _schemas(self.version):
            raise AttributeError(f"ai.onnx has no operator {name!r} in this opset")
        schema, signature = _schemas(self.version)[name], _signature(name, self.version)

        def add(*arguments: Any, **keywords: Any) -> Any:
            return self._add(schema, dict(signature.bind(*arguments, **keywords).arguments), name)

        add.__name__, add.__doc__ = name, schema.doc
        add.__signature__ = signature  # type: ignore[attr-defined]
        return add

    def _add(self, schema: OpSchema, given: dict[str, Any], method: str) -> Any:
        parameters = _signature(method, self.version).parameters
        values = {key: given.get(key, each.default) for key, each in parameters.items()}
        name = values.pop("debugContext", None) or values.pop("name", "")
        if values.get("is_value_sparse") is True:
            values["sparse_value"] = values.pop("value")
        attributes = {
            key: _written(schema, key, value)
            for key, value in values.items()
            if key in schema.attributes
        }
        inputs = self._builder._operands(
            schema.name, values.get("args", []), schema.min_input, schema.max_input
        )
        count = values.get("num_outputs", schema.max_output)
        if not schema.min_output <= count <= schema.max_output:
            raise popart_exception(
                f"{schema.name} has {schema.min_output} to {schema.max_output} outputs, not {count}"
            )
        if inputs and inputs[0]:
            _check_lengths(schema.name, self._builder.getTensorShape(inputs[0]), attributes)
        outputs = self._builder._add("", schema.name, inputs, count, attributes, name)
        return outputs[0] if schema.max_output == 1 else outputs
