"""Pickling what the compiler knows at a cut, for a later process to go on from there.

A constant that crosses the cut is written as the way to compute it, and not as its value.
"""

from __future__ import annotations

import functools
import io
import pickle
from typing import Any

import numpy as np

from benday.ir.constants import Constant, Unrounded
from benday.ir.primitive import PRIMITIVES, Primitive
from benday.onnx_io.file import protos
from benday.onnx_io.file.model import Model
from benday.ops.folding import Folded
from benday.ops.quantized import Matrices
from benday.segments.partition import BoundaryInfo


def pickled(boundary: BoundaryInfo) -> bytes:
    file = io.BytesIO()
    _Writer(file).dump(boundary)
    return file.getvalue()


def unpickled(contents: bytes, model: Model) -> BoundaryInfo:
    class Reader(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return PRIMITIVES[name] if name else model

    boundary: BoundaryInfo = Reader(io.BytesIO(contents)).load()
    return boundary


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Primitive):
            return value.name
        return "" if isinstance(value, Model) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Unrounded):
            return Unrounded, (value.wide, value.dtype)
        if isinstance(value, Constant):
            # A tensor of the model is a partial call of `Model.read`.
            is_lazy = isinstance(value.read, Folded | Matrices | functools.partial)
            read = value.read if is_lazy else functools.partial(np.asarray, value.read())
            return Constant, (value.key, read), (None, {"origins": value.origins})
        if isinstance(value, protos.TensorProto | protos.SparseTensorProto):
            return protos.parsed, (type(value).__name__, value.SerializeToString())
        return NotImplemented
