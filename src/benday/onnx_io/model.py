"""A parsed model."""

from __future__ import annotations

import os
import uuid
from typing import Any

import onnx
from onnx import helper

from benday.errors import ModelError
from benday.ir.constants import Constant, digest
from benday.ir.types import Array, TensorType
from benday.onnx_io import tensors
from benday.onnx_io.structure import ModelNode, domain_of, opsets_of, read_graph


class Model:
    """`source` is a path, serialized bytes or an `onnx.ModelProto`, which is never modified."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, onnx.ModelProto):
            source = source.SerializeToString()
        is_path = isinstance(source, str | os.PathLike)
        self.proto = onnx.load(source) if is_path else onnx.load_from_string(source)
        self.identity = uuid.uuid4().hex
        self.graph = read_graph(self.proto.graph, opsets_of(self.proto.opset_import), {})
        self.graph.require_closed()
        self.functions = {
            (domain_of(function.domain), function.name, function.overload): function
            for function in self.proto.functions
        }

    def read(self, proto: Any) -> Array:
        """The value of a dense or sparse tensor of this model. Nobody may write to it."""
        if isinstance(proto, onnx.SparseTensorProto):
            return tensors.densify(proto, self.read)
        return tensors.decode(proto)

    def stored(self, proto: Any) -> tuple[TensorType, Constant]:
        """A tensor of this model, under a key that is the same each time."""
        array = self.read(proto)
        key = digest(self.identity, id(proto))
        return TensorType(array.dtype, array.shape), Constant.of(array, key)

    def attributes(self, node: ModelNode) -> dict[str, Any]:
        """A node's attributes as lowerings take them."""
        return {name: self._attribute(proto) for name, proto in node.attributes.items()}

    def _attribute(self, proto: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(proto)
        if value is None:
            raise ModelError(f"attribute {proto.name!r} has no type")
        return [self._item(x) for x in value] if isinstance(value, list) else self._item(value)

    def _item(self, value: Any) -> Any:
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self.read(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def to_proto(self) -> onnx.ModelProto:
        """A copy of the whole model, with all its data in memory."""
        copy = onnx.ModelProto()
        copy.CopyFrom(self.proto)
        return copy
