"""The rules of element-wise primitives that need only operations which any device has."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from benday.codegen.formats import register
from benday.codegen.values import AnyValue
from benday.ir.types import FLOAT32, FLOAT64, INT32, DType, extreme, is_float, is_integer


def cast(x: AnyValue, dtype: DType, rounded: Callable[[AnyValue, DType], AnyValue]) -> AnyValue:
    """`x` as the Cast primitive converts it. `rounded` stands for a trip through memory."""
    wanted = register(dtype)
    if x.dtype.kind == "f" and is_integer(dtype):
        return _truncate(x, dtype)
    if is_float(dtype) and wanted != dtype and x.dtype.itemsize >= 4 and x.dtype != FLOAT32:
        x = _round_to_odd(x)
    return rounded(x.to(wanted), dtype)


def _round_to_odd(x: AnyValue) -> AnyValue:
    """Drop bits but remember that they were there, so that rounding twice is rounding once."""
    if x.dtype.itemsize == 8 and x.dtype.kind != "f":
        inexact = (x >> 52).differs(x >> 63) & (x & 0x7FF).differs(0)
        x = inexact.select(x & ~0x7FF | 0x800, x)
    wide = x.to(FLOAT64)
    near = wide.to(FLOAT32)
    size, near_size = abs(wide), abs(near.to(FLOAT64))
    beyond, short = near_size > size, near_size < size
    return (near.view(INT32) - beyond.to(INT32) | (beyond | short).to(INT32)).view(FLOAT32)


def _truncate(x: AnyValue, dtype: DType) -> AnyValue:
    low, high = extreme(dtype, highest=False), extreme(dtype, highest=True)
    x = x.equals(x).select(x, 0).maximum(low) if low else x.maximum(0)
    if dtype.itemsize < 4:
        return x.minimum(high).to(INT32).to(register(dtype))
    # The largest integer may not be a float, but the one after it is.
    return (x < high + 1).select(x.to(dtype), high)


def sign(x: AnyValue) -> AnyValue:
    return (x > 0).select(1, (x < 0).select(-1, x))


def harmless(divisor: AnyValue) -> AnyValue:
    """The divisor, with 1 in place of those that can trap."""
    traps = divisor.equals(0) | divisor.equals(-1) if divisor.dtype.kind == "i" else divisor < 1
    return traps.select(1, divisor)


def divide(left: AnyValue, right: AnyValue) -> AnyValue:
    if left.dtype.kind == "f":
        return left / right
    divisor = harmless(right)
    # Dividing by -1 is multiplying by it. What 0 gives is never seen: a Require follows.
    return divisor.equals(right).select(left / divisor, left * right)


def shift(leftward: bool, x: AnyValue, count: AnyValue) -> AnyValue:
    # LLVM leaves a count that is negative or past the width undefined.
    width = 8 * x.dtype.itemsize
    inside = count.to(np.dtype(f"uint{width}")) < width
    if x.dtype.kind == "i" and not leftward:
        return x >> inside.select(count, width - 1)
    return inside.select(x << count if leftward else x >> count, 0)


def signed_like_divisor(rest: AnyValue, divisor: AnyValue) -> AnyValue:
    """The remainder of Mod, from that of Fmod."""
    return (rest.differs(0) & ((rest < 0) ^ (divisor < 0))).select(rest + divisor, rest)
