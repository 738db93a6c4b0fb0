"""The element-wise primitives, and reductions, on blocks in registers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from benday.codegen.elements import ElementRules, harmless, signed_like_divisor
from benday.cuda.codegen import formats
from benday.cuda.codegen.values import Value
from benday.ir.types import BOOL, FLOAT32, as_dtype, extreme

_MULTIPLY = """@triton.jit
def multiply(left, right):
    return left * right
"""
_EXTREME = """@triton.jit
def {0}(block, axis: tl.constexpr):
    # Triton's own drops NaNs. Among integers in the same order, one can be the last of all.
    bits = block.to(tl.{1}, bitcast=True)
    keys = tl.where(block != block, {3:#x}, bits ^ (bits >> {2}))
    bits = tl.{4}(keys, axis, keep_dims=True)
    return (bits ^ (bits >> {2})).to(block.dtype, bitcast=True)
"""
_INTEGER_POWER = """@triton.jit
def integer_power(base, exponent, bits: tl.constexpr):
    base, exponent = tl.broadcast(base, exponent)
    result = base * 0 + 1
    for _ in range(bits):
        result = tl.where(exponent & 1 != 0, result * base, result)
        base *= base
        exponent >>= 1
    return result
"""


def reduce(name: str, block: Value, axis: int) -> Value:
    """Combine a block along an axis, which stays, by Add, Mul, Max or Min."""
    dtype, options = block.dtype, f", {axis}, keep_dims=True"
    if name == "Mul":
        block.writer.helpers[_MULTIPLY] = None
        return block.like(f"tl.reduce({block}, {axis}, multiply, keep_dims=True)", hint="product")
    if dtype.itemsize < 4:
        return reduce(name, block.to(np.int32), axis).to(dtype)
    if name == "Add":
        return block.call("tl.sum", options=options)
    if dtype.kind != "f":
        return block.call(f"tl.{name.lower()}", options=options)
    whole = np.dtype(f"int{8 * dtype.itemsize}")
    function, last = f"{name.lower()}_of_{dtype}", extreme(whole, highest=name == "Max")
    magnitude = f"{8 * dtype.itemsize - 1} & {extreme(whole, highest=True):#x}"
    block.writer.helpers[_EXTREME.format(function, whole, magnitude, last, name.lower())] = None
    return block.like(f"{function}({block}, {axis})", hint=f"{name.lower()}imum")


def _extremum(name: str, left: Value, right: Value | float) -> Value:
    if left.dtype == BOOL:
        return left | right if name == "maximum" else left & right
    keeping = ", propagate_nan=tl.PropagateNan.ALL" if left.dtype.kind == "f" else ""
    return left.call(f"tl.{name}", right, options=keeping)


def _library(name: str) -> Callable[..., Value]:
    """Triton's own functions of these names are quick approximations."""
    return lambda x, *others: x.call(f"libdevice.{name}", *others)


def _sigmoid(x: Value) -> Value:
    small = (-abs(x)).call("libdevice.exp")
    return (x < 0).select(small, 1) / (small + 1)


def _fmod(left: Value, right: Value) -> Value:
    if left.dtype.kind == "f":
        return left.call("libdevice.fmod", right)
    return left % harmless(right)


def _mod(left: Value, right: Value) -> Value:
    rest = signed_like_divisor(_fmod(left, right), right)
    return rest.call("libdevice.copysign", right) if left.dtype.kind == "f" else rest


def _power(base: Value, exponent: Value) -> Value:
    if base.dtype.kind == "f":
        return base.call("libdevice.pow", exponent)
    base.writer.helpers[_INTEGER_POWER] = None
    negative, bits = exponent < 0, f", {8 * base.dtype.itemsize}"
    result = base.call("integer_power", negative.select(exponent & 1, exponent), options=bits)
    return (negative & abs(base).differs(1)).select(0, result)


_OWN_RULES: dict[str, Callable[..., Value]] = {
    **{
        name: _library(name.lower())
        for name in ("Exp", "Expm1", "Log", "Log1p", "Tanh", "Erf", "Sin", "Cos", "Atan2")
    },
    "Floor": lambda x: x.call("tl.floor"),
    "Ceil": lambda x: x.call("tl.ceil"),
    "Round": _library("rint"),
    "Sqrt": lambda x: x.call("tl.sqrt_rn" if x.dtype == FLOAT32 else "tl.sqrt"),
    "Relu": lambda x: _extremum("maximum", x, 0),
    "Sigmoid": _sigmoid,
    "Mod": _mod,
    "Fmod": _fmod,
    "Pow": _power,
    "Max": partial(_extremum, "maximum"),
    "Min": partial(_extremum, "minimum"),
    "Narrow": lambda x: _RULES.cast(x, as_dtype("bfloat16")),
}
_RULES: ElementRules[Value] = ElementRules(formats, _OWN_RULES)
compute, combine, cast = _RULES.compute, _RULES.combine, _RULES.cast
