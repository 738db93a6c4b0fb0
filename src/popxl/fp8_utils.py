"""Conversions to and from float8 on the host."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from popart.tensors import Array
from popxl import dtypes


def _float8(dtype: Any) -> dtypes.dtype:
    found = dtypes.dtype.as_dtype(dtype)
    if not found._is_float8:
        raise TypeError(f"{found.name} is neither float8_143 nor float8_152")
    return found


def _numbers(src: Any) -> Array:
    # NumPy would read the bytes of the host's float8 as integers.
    if np.asarray(src).dtype.names:
        raise TypeError("the data is float8 already; widen it with host_pow2scale_cast_from_fp8")
    return np.asarray(src, np.float64)


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: dtypes.dtype, log2_scale: int = 0, nan_on_overflow: bool = True
) -> Array:
    """`src` times 2 to the `log2_scale`, rounded to nearest even. Infinity always gives NaN."""
    target, values = _float8(dtype), _numbers(src)
    with np.errstate(all="ignore"):
        scaled = np.ldexp(values, int(log2_scale))
        if not nan_on_overflow:
            largest = float(ml_dtypes.finfo(target._native).max)  # type: ignore[no-untyped-call]
            scaled = np.where(np.isinf(values), np.nan, np.clip(scaled, -largest, largest))
        return np.array(scaled, target._native, order="C").view(target._host)


def host_pow2scale_cast_from_fp8(src: Array, dtype: dtypes.dtype, log2_scale: int = 0) -> Array:
    """`src` as `dtype`, times 2 to the `log2_scale`."""
    wide = np.asarray(src).view(_float8(src)._native).astype(np.float64)
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(wide, int(log2_scale)), dtypes.dtype.as_dtype(dtype)._host)


def host_fp8_mse_scale(src: Any, dtype: dtypes.dtype) -> tuple[float, int]:
    """The least mean squared error of a round trip, and the middle of the scales that give it."""
    values, errors = _numbers(src), {}
    if not (values.size and np.isfinite(values).all()):
        raise ValueError("a scale can be chosen only for finite numbers, and at least one")
    for scale in range(-31, 32):
        rounded = host_pow2scale_cast_to_fp8(values, dtype, scale, nan_on_overflow=False)
        back = host_pow2scale_cast_from_fp8(rounded, dtypes.float64, -scale)
        errors[scale] = float(np.mean(np.square(back - values)))
    least = min(errors.values())
    ties = [scale for scale, error in errors.items() if error == least]
    return least, ties[len(ties) // 2]


def host_fp8_mse_scale_pb(src: Any, dtype: dtypes.dtype) -> int:
    return host_fp8_mse_scale(src, dtype)[1]
