"""Sharing tensors with other libraries by DLPack, where NumPy alone would not do."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from benday.ir.types import Array, DType, as_dtype

HOST, CUDA = (1, 0), 2
"""The host as DLPack's device, and the kind of device that a GPU is."""

# By DLPack's code and bits, the types that NumPy refuses.
_SMALL_FLOATS = {
    (4, 16): "bfloat16",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}
_CODES = {name: code for (code, _), name in _SMALL_FLOATS.items()}
_UNSIGNED = 1
# Where a capsule of each name has its DLTensor.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """A DLTensor, as far as its element type."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def _tensor_in(capsule: Any) -> _Tensor:
    name = _capsule_name(capsule)
    return _Tensor.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])


def exported(array: Array, **request: Any) -> Any:
    """As `array.__dlpack__`, for small floats too."""
    if (code := _CODES.get(array.dtype.name)) is None:
        return array.__dlpack__(**request)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**request)
    _tensor_in(capsule).code = code
    return capsule


class _AsBits:
    """Exports a tensor of small floats as one of unsigned integers, and notes the true `dtype`."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.dtype: str | None = None

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self._source.__dlpack__(**request)
        if _capsule_name(capsule) in _TENSOR_OFFSETS:
            tensor = _tensor_in(capsule)
            self.dtype = _SMALL_FLOATS.get((tensor.code, tensor.bits))
            if self.dtype:
                tensor.code = _UNSIGNED
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()


class Memory(NamedTuple):
    """A dense tensor that the host may be unable to read. It lasts as long as `owner`."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    owner: Any
    is_writable: bool = True

    @property
    def __array_interface__(self) -> dict[str, Any]:
        bits = f"u{self.dtype.itemsize}"
        return {"data": (self.address, False), "typestr": bits, "shape": self.shape, "version": 3}


def exported_from(device: tuple[int, int], memory: Memory, version: Any) -> Any:
    """NumPy makes the capsule, and never reads the elements. Only the device is changed."""
    capsule = exported(np.asarray(memory).view(memory.dtype), max_version=version)
    _tensor_in(capsule).device[:] = device
    return capsule


class _AsOnHost:
    """Exports a GPU's tensor as if its address were the host's, for NumPy to describe."""

    def __init__(self, source: Any, stream: int | None) -> None:
        self._source, self._stream = source, stream

    def __dlpack__(self, **request: Any) -> Any:
        version = {"max_version": request["max_version"]} if "max_version" in request else {}
        capsule = self._source.__dlpack__(stream=self._stream, **version)
        _tensor_in(capsule).device[:] = HOST
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST


def borrowed(value: Any, stream: int | None) -> Memory:
    """A GPU's tensor, which its owner makes ready for `stream`."""
    if hasattr(value, "resolve_neg"):
        value = value.resolve_neg()
    array = _imported(_AsOnHost(value, stream))
    is_dense, is_writable = array.flags.c_contiguous, array.flags.writeable
    # The iterator hides the array, whose `repr` would read its elements.
    memory = Memory(array.ctypes.data, array.dtype, array.shape, iter([array]), is_writable)
    del array
    if not is_dense:
        raise BufferError("it is not contiguous")
    return memory


def as_array(value: Any) -> Array:
    """As `numpy.asarray`, but by DLPack for an object that offers it."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    # PyTorch may hold a negation as a flag, which it leaves out of what it exports.
    if hasattr(value, "resolve_neg"):
        value = value.resolve_neg()
    try:
        return _imported(value)
    except (BufferError, RuntimeError, TypeError):
        # A library may convert what it cannot share, as Arrow does its packed booleans.
        if not hasattr(value, "__array__"):
            raise
        return np.asarray(value)


def _imported(value: Any) -> Array:
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        bits = _AsBits(value)
        array = np.from_dlpack(bits)
        return array.view(as_dtype(bits.dtype)) if bits.dtype else array
