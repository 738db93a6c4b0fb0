"""ONNX's tensors and types as Benday's."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benday.errors import ModelError, UnsupportedError
from benday.ir.types import Array, DType, TensorType, as_dtype


def element_type(code: int) -> DType:
    """The NumPy type of a `TensorProto.DataType`."""
    if code == onnx.TensorProto.STRING:
        raise UnsupportedError(
            "tensors of strings are not supported",
            hint="handle text outside the model, and feed it numbers",
        )
    try:
        return as_dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is no ONNX element type") from None


def type_of(proto: onnx.TensorProto) -> TensorType:
    shape = tuple(proto.dims)
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**60 or len(shape) > 32:
        raise ModelError(f"tensor {proto.name!r} has the impossible shape {list(shape[:33])}")
    return TensorType(element_type(proto.data_type), shape)


def decode(proto: onnx.TensorProto) -> Array:
    """The value of a tensor whose data lies in the message itself."""
    type = type_of(proto)
    try:
        return numpy_helper.to_array(proto).astype(type.dtype, copy=False)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise ModelError(
            f"the data of tensor {proto.name!r} does not fill {type}: {error}",
            hint="the file is damaged; export or download it again",
        ) from None


def densify(proto: onnx.SparseTensorProto, read: Callable[[onnx.TensorProto], Array]) -> Array:
    values, indices = read(proto.values), read(proto.indices)
    try:
        dense = np.zeros(tuple(proto.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (ValueError, IndexError, MemoryError) as error:
        raise ModelError(f"sparse tensor {proto.values.name!r} is malformed: {error}") from None
    return dense
