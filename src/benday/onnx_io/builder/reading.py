"""The model that a `Builder` starts from."""

from __future__ import annotations

import contextlib
import copy
import os

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from benday.errors import ModelError
from benday.onnx_io.file.declarations import open_negative_sizes
from benday.onnx_io.file.model import whole_proto
from benday.onnx_io.file.snapshot import Snapshot
from benday.onnx_io.file.structure import all_graphs, opsets_of

# Before this version, every initializer had to be an input too.
OLDEST_IR_VERSION = 4


def read(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> onnx.ModelProto:
    """A copy, without the quirks that would mislead inference or a reader of the built model."""
    model = _copy_of(source)
    _import_each_domain_once(model)
    open_negative_sizes(model.graph)
    if 0 < model.ir_version < OLDEST_IR_VERSION:
        for graph in all_graphs(model.graph):
            _unlist_initializers(graph)
    return model


def _copy_of(model: str | os.PathLike[str] | bytes | onnx.ModelProto) -> onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        return copy.deepcopy(model)
    if isinstance(model, bytes):
        # Bytes may name external data, which stays where it is.
        with contextlib.suppress(DecodeError):
            if (parsed := onnx.load_from_string(model)).HasField("graph"):
                return parsed
    if isinstance(model, bytes | str | os.PathLike):
        return whole_proto(Snapshot(model))
    raise ModelError(
        f"cannot read a model from {model!r:.200}",
        hint="give the path or the bytes of a whole ONNX file, or an onnx.ModelProto",
    )


def _import_each_domain_once(model: onnx.ModelProto) -> None:
    """The highest import of a domain counts, but many readers take the first or the last."""
    versions = opsets_of(model.opset_import)
    if len(versions) < len(model.opset_import):
        del model.opset_import[:]
        model.opset_import.extend(helper.make_opsetid(*pair) for pair in versions.items())


def _unlist_initializers(graph: onnx.GraphProto) -> None:
    """Take the initializers off the inputs, where a newer IR version would let them be fed."""
    constants = {tensor.name for tensor in graph.initializer}
    for position in reversed(range(len(graph.input))):
        if graph.input[position].name in constants:
            del graph.input[position]
