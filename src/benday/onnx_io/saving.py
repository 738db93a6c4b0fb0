"""Writing a model, so that a kill or a full disk leaves the old one whole."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from benday.errors import InputError
from benday.files import replaced
from benday.ir.types import Array
from benday.onnx_io import constants, tensors
from benday.onnx_io.model import Model

LARGEST_SINGLE_FILE = 2**31 - 2**20

_ALIGNMENT = 4096
_SMALLEST_EXTERNAL = 1024

Data = tuple[onnx.TensorProto, int, Callable[[], Any]]


def save(
    model: Any, path: str | os.PathLike[str], weights: Mapping[str, Array] | None = None
) -> None:
    """Write a `Model`, or anything that gives one, with `weights` for the named constants.

    A model too large for one file gets its tensors in a second, beside it.
    """
    parsed = model if isinstance(model, Model) else Model(model)
    weights = weights or {}
    proto = onnx.ModelProto.FromString(parsed.snapshot.skeleton)
    homes = constants.writable(proto.graph, set(weights))
    data: list[Data] = []
    for name, array in weights.items():
        tensor = homes.get(name)
        if tensor is None or tensors.type_of(tensor) != (array.dtype, array.shape):
            raise InputError(
                f"the model has no initializer or Constant node {name!r} of "
                f"{array.dtype.name}{list(array.shape)}"
            )
        tensors.fill(tensor, None)
        data.append((tensor, array.nbytes, functools.partial(_raw, array)))
    for tensor, offset, length in parsed.set_aside(proto):
        data.append((tensor, length, functools.partial(parsed.snapshot.read, offset, length)))
    target = Path(path)
    beside = None
    if proto.ByteSize() + sum(length for _, length, _ in data) > LARGEST_SINGLE_FILE:
        # A new name each time: the old model stays whole until the new one takes its place.
        beside = target.parent / f"{target.name}.{uuid.uuid4().hex[:12]}.data"
        _write_beside(beside, [each for each in data if each[1] >= _SMALLEST_EXTERNAL])
    try:
        for tensor, length, read in data:
            if beside is None or length < _SMALLEST_EXTERNAL:
                tensors.fill(tensor, bytes(read()))
        stale = _own_data_files(target)
        with replaced(target) as file:
            file.write(proto.SerializeToString())
    except Exception:
        if beside is not None:
            beside.unlink()
        raise
    for each in stale:
        with contextlib.suppress(OSError):
            each.unlink()


def _raw(array: Array) -> bytes:
    return numpy_helper.from_array(array).raw_data


def _write_beside(path: Path, data: list[Data]) -> None:
    with replaced(path) as file:
        for tensor, _, read in data:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": path.name, "offset": file.tell(), "length": file.write(read())}
            tensors.fill(tensor, None)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))


def _own_data_files(target: Path) -> list[Path]:
    """The data that `save` wrote for the model now at `target`. Any other may be shared."""
    if not target.is_file():
        return []
    pattern = re.escape(target.name) + r"\.[0-9a-f]{12}\.data"
    with contextlib.suppress(OSError):
        found = [each for each in target.parent.iterdir() if re.fullmatch(pattern, each.name)]
        content = target.read_bytes() if found else b""
        return [each for each in found if os.fsencode(each.name) in content]
    return []
