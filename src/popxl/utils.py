"""Host data as arrays."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from popart.tensors import Array
from popxl import dtypes
from popxl.fp8_utils import host_pow2scale_cast_to_fp8

downcast_np_dtypes = {
    np.dtype("int64"): np.dtype("int32"),
    np.dtype("uint64"): np.dtype("uint32"),
    np.dtype("float64"): np.dtype("float32"),
}


def is_array(data: Any) -> bool:
    """As opposed to numbers and lists, which have no type of their own."""
    return hasattr(data, "dtype") and not isinstance(data, np.generic)


def as_array(data: Any) -> Array:
    """A number, nested sequence, array or PyTorch tensor, in its own type. It may be no copy."""
    if hasattr(data, "detach") and hasattr(data, "numpy"):
        data = data.detach().cpu()
        if "float8" in str(data.dtype):
            # PyTorch makes no array of these, but does of their bytes.
            host = dtypes.dtype.as_dtype(data)._host
            return np.asarray(data.view(dtypes.uint8.as_torch()).numpy().view(host))
        data = data.numpy()
    array = np.asarray(data)
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"{data!r:.80} is no host data; give numbers, an array or a torch tensor")
    return array


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Array:
    """A dense copy of host data, in the host's form of `dtype`."""
    array = as_array(x)
    own = dtypes.dtype.as_dtype(array)
    if dtype is None and downcast:
        dtype = dtypes.dtype.as_dtype(downcast_np_dtypes.get(own._host, own))
    wanted = own if dtype is None else dtypes.dtype.as_dtype(dtype)
    if own._is_float8:
        if wanted is not own:
            raise TypeError(f"{own.name} data cannot become {wanted.name}; see popxl.fp8_utils")
        return np.array(array, order="C").view(own._host)
    if wanted._is_float8:
        overflows = nan_on_overflow is None or nan_on_overflow
        return host_pow2scale_cast_to_fp8(array, wanted, log2_scale or 0, overflows)
    if log2_scale:
        raise ValueError(f"log2_scale is for conversion to float8, not to {wanted.name}")
    return np.array(array, wanted._host, order="C")


def integers(values: int | Iterable[int]) -> tuple[int, ...]:
    """One integer or several, as Python's own."""
    return tuple(map(operator.index, values if np.iterable(values) else [values]))


def as_shape(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = integers(shape)
    if min(sizes, default=0) < 0:
        raise ValueError(f"{sizes} is no shape, since a size is negative")
    return sizes
