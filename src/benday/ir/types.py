"""Element types and tensor types."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np
import numpy.typing as npt

from benday.errors import ModelError, UnsupportedError
from benday.ir.dimensions import Dim, Shape, product

Array: TypeAlias = npt.NDArray[Any]
Bytes: TypeAlias = npt.NDArray[np.uint8]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)
"""Of arrays of `str`. No tensor of a graph has it."""

LARGEST_RANK = 32


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


def as_dtype(dtype: Any) -> DType:
    """A NumPy type, from anything that names one. Sub-byte types take a byte for each element."""
    if isinstance(dtype, str) and dtype not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  Slow to import; it registers the small types' names.
    try:
        result: DType = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise ModelError(f"{dtype!r} is no element type", hint='try "float32"') from None
    result = np.dtype(result.type)
    if not (is_float(result) or is_integer(result) or result == BOOL) or result.itemsize > 8:
        raise UnsupportedError(f"tensors of type {result.name} are not supported")
    return result


def is_float(dtype: DType) -> bool:
    return (dtype.kind != "c" and "float" in dtype.type.__name__) or dtype == FLOAT64


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype.type.__name__.startswith(("int", "uint"))


def is_signed(dtype: DType) -> bool:
    return is_integer(dtype) and not dtype.name.startswith("u")


def compute_dtype(dtype: DType) -> DType:
    """The type of arithmetic: small floats are storage formats, computed in float32."""
    return FLOAT32 if is_small_float(dtype) else dtype


def is_small_float(dtype: DType) -> bool:
    return dtype.itemsize < 4 and is_float(dtype)


def is_half(dtype: DType) -> bool:
    """Whether it is float16 or bfloat16."""
    return dtype.itemsize == 2 and is_float(dtype)


def is_whole(value: object) -> TypeGuard[int]:
    """Whether a user's argument is an integer of Python's or NumPy's, and no bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def largest_finite(dtype: DType) -> float:
    """Of a type of floats."""
    if issubclass(dtype.type, np.floating):
        return float(np.finfo(dtype).max)
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def extreme(dtype: DType, *, highest: bool) -> float | int:
    """The value that no other value of the type exceeds, in one direction."""
    if is_float(dtype):
        return np.inf if highest else -np.inf
    if dtype == BOOL:
        return highest
    bits = int(dtype.name.lstrip("uint"))
    if is_signed(dtype):
        return (1 << bits - 1) - 1 if highest else -(1 << bits - 1)
    return (1 << bits) - 1 if highest else 0
