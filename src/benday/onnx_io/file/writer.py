"""Writing a model, so that a kill or a full disk leaves the old one whole."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from onnx import numpy_helper

from benday import files
from benday.errors import InputError
from benday.ir.types import Array
from benday.onnx_io.file import constants, data_files, tensors, text
from benday.onnx_io.file.model import Model

LARGEST_SINGLE_FILE = 2**31 - 2**20

_ALIGNMENT = 4096
_SMALLEST_EXTERNAL = 1024
_CHARACTERS_PER_BYTE = 8
"""More than any text format spends on a weight."""

ExternalTensor = tuple[onnx.TensorProto, int, Callable[[], Any]]


def save(
    model: Any, path: str | os.PathLike[str], weights: Mapping[str, Array] | None = None
) -> None:
    """Write a `Model`, or anything that gives one, with `weights` for the named constants.

    The extension chooses the format, as for `onnx.save`. A model too large for one file gets its
    tensors in a second, beside it.
    """
    parsed = model if isinstance(model, Model) else Model(model)
    target = files.as_path(path)
    require_harmless(parsed, target, saves_model=True)
    proto, data = _emptied(parsed, weights or {})
    inside, outside = _divided(proto, data, target)
    try:
        old_data = data_files.named_by(target)
    except OSError:
        old_data = []
    remove_unnamed = functools.partial(data_files.remove_unnamed, folder=target.parent)
    files.remove_dead_drafts(target.parent, remove_unnamed)
    with files.replaced(target, old_data) as draft:
        if outside:
            # A new name each time: the old model stays whole until the new one takes its place.
            with files.data_beside(draft, target) as file:
                _write_data(file, outside)
        draft.write(_serialized(proto, inside, target))
    # Data that another tool wrote, or that a link leads to, may serve models anywhere.
    own = (x for x in old_data if files.is_data(x) and x.parent == target.parent)
    remove_unnamed([x for x in own if not x.is_symlink()])


def require_harmless(model: Model, target: Path, saves_model: bool = False) -> None:
    """Refuse a path that cannot be written, or that the model was read from."""
    files.require_writable(target)
    entry, snapshot = files.entry(target), model.snapshot
    if entry in snapshot.data_paths:
        what = f"the external data of {snapshot.label}"
    elif entry in snapshot.own_paths and not saves_model:
        what = "the model itself"
    else:
        return
    raise InputError(f"{str(target)!r} holds {what}", hint="choose another name")


def require_format(model: Path, target: Path) -> None:
    """Refuse a name whose format cannot hold this model."""
    if text.format_named(target) == "onnxtxt":
        proto, data = _emptied(Model(model), {})
        _serialized(proto, _divided(proto, data, target)[0], target)


def _emptied(
    parsed: Model, weights: Mapping[str, Array]
) -> tuple[onnx.ModelProto, list[ExternalTensor]]:
    """A copy of the model, and the data that its new and its large tensors lack."""
    proto = onnx.ModelProto.FromString(parsed.snapshot.skeleton)
    writable = constants.writable(proto.graph, set(weights))
    data: list[ExternalTensor] = []
    for name, array in weights.items():
        tensor = writable.get(name)
        if tensor is None or tensors.type_of(tensor) != (array.dtype, array.shape):
            raise InputError(
                f"the model has no initializer or Constant node {name!r} of "
                f"{array.dtype.name}{list(array.shape)}"
            )
        tensors.fill(tensor, None)
        data.append((tensor, array.nbytes, functools.partial(raw_data, array)))
    for tensor, offset, length in parsed.set_aside(proto):
        data.append((tensor, length, functools.partial(parsed.snapshot.read, offset, length)))
    return proto, data


def _divided(
    proto: onnx.ModelProto, data: list[ExternalTensor], target: Path
) -> tuple[list[ExternalTensor], list[ExternalTensor]]:
    """The data for the model's own file, and that for a second."""
    size = proto.ByteSize() + sum(length for _, length, _ in data)
    if size * (_CHARACTERS_PER_BYTE if text.format_named(target) else 1) <= LARGEST_SINGLE_FILE:
        return data, []
    inside = [each for each in data if each[1] < _SMALLEST_EXTERNAL]
    return inside, [each for each in data if each[1] >= _SMALLEST_EXTERNAL]


def _serialized(proto: onnx.ModelProto, data: list[ExternalTensor], target: Path) -> bytes:
    for tensor, _, read in data:
        tensors.fill(tensor, bytes(read()))
    format = text.format_named(target) or "protobuf"
    content: bytes = onnx.serialization.registry.get(format).serialize_proto(proto)
    if format == "onnxtxt" and not _reads_back(content, proto):
        raise InputError(
            f"cannot write {str(target)!r}: ONNX's textual syntax cannot hold this model's tensors",
            hint="end the name with .onnx, or with .json or .textproto for text",
        )
    return content


def _reads_back(content: bytes, proto: onnx.ModelProto) -> bool:
    """The printer leaves out sparse tensors and the values of some types, and does not say so."""

    def values(model: onnx.ModelProto) -> list[object]:
        return [
            list(x.external_data) or list(x.string_data) or numpy_helper.to_array(x).tobytes()
            for x in tensors.all_in(model)
        ]

    try:
        return values(text.parse(content, "onnxtxt")) == values(proto)
    except ValueError:
        return False


def raw_data(array: Array) -> bytes:
    return numpy_helper.from_array(array).raw_data


def _write_data(file: BinaryIO, data: list[ExternalTensor]) -> None:
    name = Path(file.name).name
    for tensor, _, read in data:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        place = {"location": name, "offset": file.tell(), "length": file.write(read())}
        tensors.fill(tensor, None)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
