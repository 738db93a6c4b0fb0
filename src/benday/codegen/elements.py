"""The element-wise primitives, as far as they need only operations which any device has."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, Protocol

import numpy as np

from benday.codegen.formats import register
from benday.codegen.values import AnyValue
from benday.ir.graph import Op
from benday.ir.types import BOOL, FLOAT32, FLOAT64, INT32, DType, extreme, is_float, is_integer


class Formats(Protocol[AnyValue]):
    """A back end's module of that name."""

    def storage(self, dtype: DType, /) -> DType: ...
    def decode(self, raw: AnyValue, dtype: DType, /) -> AnyValue: ...
    def encode(self, value: AnyValue, dtype: DType, /) -> AnyValue: ...
    def rounded(self, value: AnyValue, dtype: DType, /) -> AnyValue: ...


class ElementRules(Generic[AnyValue]):
    """A device's rules by their primitives' names: those that all have, and its `own`."""

    def __init__(
        self, formats: Formats[AnyValue], own: Mapping[str, Callable[..., AnyValue]]
    ) -> None:
        self._formats = formats
        self._rules: dict[str, Callable[..., AnyValue]] = {**_PORTABLE, **own}

    def compute(self, op: Op, operands: list[AnyValue]) -> AnyValue:
        """The result, in its register type. Small floats are rounded only by a Cast or a store."""
        formats, name, dtype = self._formats, op.primitive.name, op.result.dtype
        if name == "Cast":
            return self.cast(operands[0], dtype)
        if name == "Bitcast":
            raw = formats.encode(operands[0], op.inputs[0].dtype)
            return formats.decode(raw.view(formats.storage(dtype)), dtype)
        if name == "Scale":
            return operands[0] * float(op.attributes["factor"])
        result = self._rules[name](*operands)
        return result if is_float(dtype) else formats.rounded(result, dtype)

    def combine(self, name: str, left: AnyValue, right: AnyValue) -> AnyValue:
        """The binary primitive of that name."""
        return self._rules[name](left, right)

    def cast(self, x: AnyValue, dtype: DType) -> AnyValue:
        """`x` as the Cast primitive converts it."""
        wanted = register(dtype)
        if x.dtype.kind == "f" and is_integer(dtype):
            return _truncate(x, dtype)
        if is_float(dtype) and wanted != dtype and x.dtype.itemsize >= 4 and x.dtype != FLOAT32:
            x = _round_to_odd(x)
        return self._formats.rounded(x.to(wanted), dtype)


def scatter_combination(scatter: Op) -> str | None:
    """The binary primitive by which an update joins what is there. None if it replaces that."""
    name: str = scatter.attributes["reduction"].capitalize()
    if name == "None":
        return None
    return {"Add": "Max", "Mul": "Min"}.get(name, name) if scatter.result.dtype == BOOL else name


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


def _sign(x: AnyValue) -> AnyValue:
    return (x > 0).select(1, (x < 0).select(-1, x))


def harmless(divisor: AnyValue) -> AnyValue:
    """The divisor, with 1 in place of those that can trap."""
    traps = divisor.equals(0) | divisor.equals(-1) if divisor.dtype.kind == "i" else divisor < 1
    return traps.select(1, divisor)


def _divide(left: AnyValue, right: AnyValue) -> AnyValue:
    if left.dtype.kind == "f":
        return left / right
    divisor = harmless(right)
    # Dividing by -1 is multiplying by it. What 0 gives is never seen: a Require follows.
    return divisor.equals(right).select(left / divisor, left * right)


def _shift(leftward: bool, x: AnyValue, count: AnyValue) -> AnyValue:
    # LLVM leaves a count that is negative or past the width undefined.
    width = 8 * x.dtype.itemsize
    inside = count.to(np.dtype(f"uint{width}")) < width
    if x.dtype.kind == "i" and not leftward:
        return x >> inside.select(count, width - 1)
    return inside.select(x << count if leftward else x >> count, 0)


def signed_like_divisor(rest: AnyValue, divisor: AnyValue) -> AnyValue:
    """The remainder of Mod, from that of Fmod."""
    return (rest.differs(0) & ((rest < 0) ^ (divisor < 0))).select(rest + divisor, rest)


_PORTABLE: dict[str, Callable[..., Any]] = {
    "Copy": lambda x: x,
    "Where": lambda condition, chosen, otherwise: condition.select(chosen, otherwise),
    "Neg": operator.neg,
    "Abs": abs,
    "Sign": _sign,
    "Add": operator.add,
    "AddBias": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Not": operator.invert,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "ShiftLeft": partial(_shift, True),
    "ShiftRight": partial(_shift, False),
    "Equal": lambda left, right: left.equals(right),
    "Less": operator.lt,
    "LessEqual": operator.le,
}
