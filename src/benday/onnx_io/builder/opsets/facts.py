"""What a conversion may need to know of a tensor, in whichever graph it lies."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from benday.errors import Error, ModelError
from benday.ir.types import Array, DType
from benday.onnx_io.builder import editing, shapes
from benday.onnx_io.builder.lowered import Lowered
from benday.onnx_io.file.declarations import Declared
from benday.onnx_io.file.tensors import declared_shape, element_type


class Facts:
    """Those of one graph and the graphs around it. Made for the main graph, and then `within`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._types: dict[str, onnx.TypeProto] = {}
        self._values: dict[str, onnx.TensorProto] = {}

    @contextlib.contextmanager
    def within(self, graph: onnx.GraphProto) -> Iterator[None]:
        outer = self._types, self._values
        own = set(editing.names_defined(graph))
        self._types = {name: type for name, type in outer[0].items() if name not in own}
        self._values = {name: value for name, value in outer[1].items() if name not in own}
        fed = {info.name for info in graph.input}
        stored = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in fed}
        for node in graph.node:
            if node.op_type == "Constant" and (tensor := constant_tensor(node)) is not None:
                stored[node.output[0]] = tensor
        self._values.update({name: x for name, x in stored.items() if shapes.is_small(x)})
        self._types.update(
            {x.name: x.type for x in (*graph.value_info, *graph.output, *graph.input)}
        )
        self._types.update({name: shapes.type_of(tensor) for name, tensor in stored.items()})
        nodes = [node for node in graph.node if stored.keys().isdisjoint(node.output)]
        found = shapes.infer(nodes, self._model, self._types, self._values, strict=False)
        for name, type in found.items():
            if shapes.knowledge(type) > shapes.knowledge(self._types.get(name, onnx.TypeProto())):
                self._types[name] = type
        yield
        self._types, self._values = outer

    @functools.cached_property
    def _lowered(self) -> Lowered | None:
        """Slower than ONNX's inference, and so asked only where that cannot tell."""
        made = (name for node in self._model.graph.node for name in node.output if name)
        with contextlib.suppress(Error):
            return Lowered(self._model, made)
        return None

    def stated_dtype(self, name: str) -> int:
        """ONNX's number for it, or 0."""
        return int(self._types.get(name, onnx.TypeProto()).tensor_type.elem_type)

    def dtype(self, name: str) -> DType:
        if code := self.stated_dtype(name):
            return element_type(code)
        if self._lowered and name in self._lowered:
            return self._lowered.dtype(name)
        raise ModelError(f"the type of {name!r} is not known")

    def shape(self, name: str) -> Declared | None:
        shape = declared_shape(self._types.get(name, onnx.TypeProto()).tensor_type)
        if shape is None and self._lowered and name in self._lowered:
            is_static = self._lowered.is_static
            return tuple(int(size) if is_static else None for size in self._lowered.shape(name))
        return shape

    def rank(self, name: str) -> int:
        if (shape := self.shape(name)) is None:
            raise ModelError(f"the rank of {name!r} is not known")
        return len(shape)

    def stored(self, name: str) -> Array | None:
        return numpy_helper.to_array(self._values[name]) if name in self._values else None

    def value(self, name: str) -> Array:
        value = self.stored(name)
        if value is None and self._lowered and name in self._lowered:
            value = self._lowered.constant(name)
        if value is None:
            raise ModelError(f"{name!r} would have to be a constant")
        return value


def constant_tensor(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """The value of a Constant node, unless it is sparse."""
    for each in node.attribute:
        if each.name == "value":
            tensor: onnx.TensorProto = each.t
            return tensor
        for kind, dtype in (("int", np.int64), ("float", np.float32), ("string", object)):
            if each.name.startswith(f"value_{kind}"):
                return numpy_helper.from_array(np.array(editing.attribute(node, each.name), dtype))
    return None
