"""A parsed model."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from benday.errors import ModelError
from benday.ir.constants import SMALL, Constant, digest
from benday.ir.types import FLOAT32, INT64, STRING, Array, TensorType
from benday.onnx_io.file import protos, tensors
from benday.onnx_io.file.serialized import check_node_count
from benday.onnx_io.file.snapshot import Snapshot
from benday.onnx_io.file.structure import (
    ModelNode,
    domain_of,
    is_annotation,
    opsets_of,
    read_graph,
    subgraphs,
)
from benday.onnx_io.importer.eliminate_sequences import with_stacks
from benday.onnx_io.importer.masked_writes import with_masked_writes

# The field that holds an attribute's value, by its number in `AttributeProto.AttributeType`.
_SINGLE = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 11: "sparse_tensor", 13: "tp"}
_REPEATED = {
    6: "floats",
    7: "ints",
    8: "strings",
    9: "tensors",
    10: "graphs",
    12: "sparse_tensors",
    14: "type_protos",
}


class Model:
    """`source` is a path, serialized bytes or an `onnx.ModelProto`, which is never modified.

    The large tensors in `proto` hold no data: `read` gives it.
    """

    def __init__(self, source: Any) -> None:
        self.snapshot = source if isinstance(source, Snapshot) else Snapshot(source)
        self.proto = _parsed(self.snapshot)
        self._small: dict[bytes, tuple[TensorType, Constant]] = {}
        opsets = opsets_of(self.proto.opset_import)
        if not opsets and self.proto.ir_version >= 3:
            raise ModelError(
                f"{self.snapshot.label} does not say which opset it uses",
                hint="it may be truncated; export or download it again",
            )
        _count_nodes(self.snapshot, self.proto)
        self.graph = with_masked_writes(with_stacks(read_graph(self.proto.graph, opsets, {})))
        self.graph.require_closed()
        self.functions = {
            (domain_of(function.domain), function.name, function.overload): function
            for function in self.proto.functions
        }
        for tensor in self.proto.graph.initializer:
            tensors.check_length(tensor, _place(self.snapshot, tensor))

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.snapshot,)

    def read(self, proto: Any) -> Array:
        """The value of a dense or sparse tensor of this model. Nobody may write to it."""
        if isinstance(proto, protos.SparseTensorProto):
            return tensors.densify(proto, self.read)
        place = _place(self.snapshot, proto)
        tensors.check_length(proto, place)
        return tensors.decode(proto, None if place is None else self.snapshot.read(*place))

    def stored(self, proto: Any) -> tuple[TensorType, Constant]:
        """A tensor of this model, under a key that is the same in every process."""
        # Exporters repeat a few small constants in every layer.
        serialized = proto.SerializeToString()
        if known := self._small.get(serialized):
            return known
        read = functools.partial(self.read, proto)
        if isinstance(proto, protos.TensorProto):
            type = tensors.type_of(proto)
            if type.dtype != STRING and math.prod(proto.dims) <= SMALL:
                return self._small.setdefault(serialized, (type, Constant.of(read())))
            tensors.check_length(proto, _place(self.snapshot, proto))
        else:
            dense = protos.TensorProto(dims=proto.dims, data_type=proto.values.data_type)
            type = tensors.type_of(dense)
        return type, Constant(digest(self.snapshot.identity, serialized), read)

    def attributes(self, node: ModelNode, as_arrays: bool = False) -> dict[str, Any]:
        """A node's attributes as lowerings take them. Only a custom domain's see annotations.

        With `as_arrays`, lists of numbers and of strings are vectors.
        """
        custom = node.domain not in ("", "com.microsoft") and not as_arrays
        return {
            name: self._vector(proto) if as_arrays else self._attribute(proto)
            for name, proto in node.attributes.items()
            if custom or not is_annotation(name)
        }

    def _vector(self, proto: protos.AttributeProto) -> Any:
        field = _REPEATED.get(proto.type)
        if field == "strings":
            return tensors.decoded(proto.strings, f"attribute {proto.name!r}")
        if field in ("floats", "ints"):
            return np.array(getattr(proto, field), FLOAT32 if field == "floats" else INT64)
        return self._attribute(proto)

    def _attribute(self, proto: protos.AttributeProto) -> Any:
        if proto.type in _SINGLE:
            return self._item(getattr(proto, _SINGLE[proto.type]))
        if proto.type in _REPEATED:
            return [self._item(x) for x in getattr(proto, _REPEATED[proto.type])]
        raise ModelError(f"attribute {proto.name!r} has no type")

    def _item(self, value: Any) -> Any:
        if isinstance(value, protos.TensorProto | protos.SparseTensorProto):
            return self.read(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def set_aside(self, proto: protos.ModelProto) -> Iterator[tuple[protos.TensorProto, int, int]]:
        """Each tensor without data in a copy of `self.proto`, with its place in the snapshot."""
        return _set_aside(self.snapshot, proto)

    def to_proto(self) -> protos.ModelProto:
        """A copy of the whole model, with all its data in memory."""
        return whole_proto(self.snapshot)


def whole_proto(snapshot: Snapshot) -> protos.ModelProto:
    """The model with all its data in memory. Its graph is not checked."""
    proto = _parsed(snapshot)
    for tensor, offset, length in _set_aside(snapshot, proto):
        tensors.fill(tensor, snapshot.read(offset, length).tobytes())
    return proto


def _parsed(snapshot: Snapshot) -> protos.ModelProto:
    try:
        proto: protos.ModelProto = protos.ModelProto.FromString(snapshot.skeleton)
    except DecodeError:
        raise snapshot.refusal() from None
    if not proto.HasField("graph"):
        raise snapshot.refusal()
    return proto


def _count_nodes(snapshot: Snapshot, proto: protos.ModelProto) -> None:
    """Refuse too many before any is read, which costs far more than parsing it."""
    count, lists = 0, [proto.graph.node, *(function.node for function in proto.functions)]
    for nodes in lists:
        check_node_count(snapshot.label, count := count + len(nodes))
        lists += [body.node for node in nodes for body in subgraphs(node)]


def _place(snapshot: Snapshot, proto: protos.TensorProto) -> tuple[int, int] | None:
    if proto.data_location != protos.TensorProto.EXTERNAL:
        return None
    if [entry.key for entry in proto.external_data] != ["offset", "length"]:
        raise ModelError(f"tensor {proto.name!r} has external data, but does not say where")
    return snapshot.place(proto.name, *(entry.value for entry in proto.external_data))


def _set_aside(
    snapshot: Snapshot, proto: protos.ModelProto
) -> Iterator[tuple[protos.TensorProto, int, int]]:
    for tensor in tensors.all_in(proto):
        if place := _place(snapshot, tensor):
            yield tensor, *place
