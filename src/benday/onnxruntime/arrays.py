"""NumPy arrays for the ways in which ONNX Runtime's callers describe memory."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.errors import Error
from benday.onnxruntime.errors import InvalidArgument

if TYPE_CHECKING:
    from benday.ir.types import Array, DType

# One type for every length, since ctypes takes many microseconds to make each new one.
_Memory = ctypes.c_char * sys.maxsize


def dtype_of(element_type: Any) -> DType:
    """From a NumPy type, or a number of `onnx.TensorProto`. Its elements fill whole bytes."""
    try:
        return _dtype_of(element_type)
    except (Error, TypeError, ValueError):
        raise InvalidArgument(
            f"{element_type!r:.60} is no element type for a buffer",
            hint="give a type of numbers of 8 bits or more, as np.float32 or TensorProto.FLOAT",
        ) from None


@functools.cache
def _dtype_of(element_type: Any) -> DType:
    from benday.ir.types import as_dtype
    from benday.onnx_io.file import tensors

    is_code = isinstance(element_type, int)
    dtype = tensors.element_type(element_type) if is_code else as_dtype(element_type)
    # ONNX Runtime packs these several to a byte, and NumPy does not.
    is_packed = dtype.name.removeprefix("u").startswith(("int2", "int4", "float4_", "float6_"))
    if element_type is None or dtype.hasobject or is_packed:
        raise TypeError
    return dtype


def zeros(shape: Sequence[int], element_type: Any) -> Array:
    dtype = dtype_of(element_type)
    try:
        return np.zeros(shape, dtype)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{shape!r:.60} is no shape: {error}") from None


def at_address(name: str, address: int, shape: Sequence[int], element_type: Any) -> Array:
    """A view of memory that the caller owns, and must keep for as long as it is bound."""
    dtype = dtype_of(element_type)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        if 0 in shape:
            return np.empty(shape, dtype)
        if address <= 0:
            raise ValueError("the pointer is null")
        memory: Any = _Memory.from_address(address.__index__())
        return np.ndarray(shape, dtype, memory)
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"{name!r} cannot be bound to the shape {shape!r:.60} at {address!r:.40}: {error}",
            hint="give whole sizes and an integer address, such as array.ctypes.data",
        ) from None


def from_capsule(capsule: Any) -> Array:
    """The tensor in a DLPack capsule. NumPy makes it read-only, but outputs are bound to it too."""
    from benday.runtime.dlpack import as_array

    array = as_array(
        SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0))
    )
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(array.dtype)
