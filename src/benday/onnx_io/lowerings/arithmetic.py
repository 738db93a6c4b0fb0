"""Element-wise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from benday import ops
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT64, INT64, is_float, largest_finite
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings.common import check_choice, clamp, in_floats, scalar
from benday.ops.apply import normalize_axis
from benday.ops.elementwise import to_compute_type
from benday.ops.folding import constant_value

_SQUARE_DWARFS_ONE = 2.0**28


def _unary(operator: str, since: int, function: Callable[[Tensor], Tensor]) -> None:
    lowers(operator, since=since)(lambda x: function(x))


def _binary(operator: str, since: int, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    lowers(operator, since=since)(lambda left, right: function(left, right))


def _old_binary(operator: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    """An operator whose right operand, before opset 7, lines up with the left from `axis` on."""

    @lowers(operator, since=1)
    def lined_up(
        left: Tensor, right: Tensor, *, axis: int | None = None, broadcast: int = 0
    ) -> Tensor:
        if broadcast and axis is not None:
            trailing = left.rank - normalize_axis(axis, left.rank) - right.rank
            right = ops.reshape(right, right.shape + (1,) * trailing)
        return function(left, right)

    _binary(operator, 7, function)


_SIMPLE_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    -2: lambda x: 1 / (x * x),
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / ops.sqrt(x),
    0.5: ops.sqrt,
    1: ops.identity,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (square := x * x) * square,
}


def power(base: Tensor, exponent: Tensor) -> Tensor:
    value = constant_value(exponent) if exponent.size == 1 and exponent.rank <= base.rank else None
    number = None if value is None else float(value.flat[0])
    if number in _SIMPLE_POWERS and (is_float(base.dtype) or number >= 1):
        return ops.cast(_SIMPLE_POWERS[number](to_compute_type(base)), base.dtype)
    if base.dtype == exponent.dtype:
        return base**exponent
    if is_float(base.dtype):
        common = FLOAT64 if exponent.dtype == FLOAT64 else to_compute_type(base).dtype
    else:
        common = FLOAT64 if is_float(exponent.dtype) else INT64
    return ops.cast(ops.cast(base, common) ** ops.cast(exponent, common), base.dtype)


_old_binary("Add", ops.add)
_old_binary("Sub", ops.sub)
_old_binary("Mul", ops.mul)
_old_binary("Div", ops.div)
_old_binary("Pow", power)
_old_binary("And", ops.bitwise_and)
_old_binary("Or", ops.bitwise_or)
_old_binary("Xor", ops.bitwise_xor)
_old_binary("Equal", ops.equal)
_old_binary("Less", ops.less)
_old_binary("Greater", lambda left, right: left > right)
_binary("LessOrEqual", 12, ops.less_equal)
_binary("GreaterOrEqual", 12, lambda left, right: left >= right)
_binary("BitwiseAnd", 18, ops.bitwise_and)
_binary("BitwiseOr", 18, ops.bitwise_or)
_binary("BitwiseXor", 18, ops.bitwise_xor)

_unary("Abs", 1, ops.abs)
_unary("Neg", 1, ops.neg)
_unary("Sign", 9, ops.sign)
_unary("Floor", 1, ops.floor)
_unary("Ceil", 1, ops.ceil)
_unary("Round", 11, ops.round)
_unary("Reciprocal", 1, lambda x: 1 / x)
_unary("Sqrt", 1, ops.sqrt)
_unary("Exp", 1, ops.exp)
_unary("Expm1", 29, ops.expm1)
_unary("Log", 1, ops.log)
_unary("Log1p", 29, ops.log1p)
_unary("Erf", 9, in_floats(ops.erf))
_unary("Sin", 7, ops.sin)
_unary("Cos", 7, ops.cos)
_unary("Tan", 7, in_floats(lambda x: ops.sin(x) / ops.cos(x)))
_unary("Asin", 7, in_floats(lambda x: ops.atan2(x, ops.sqrt((1 - x) * (1 + x)))))
_unary("Acos", 7, in_floats(lambda x: ops.atan2(ops.sqrt((1 - x) * (1 + x)), x)))
_unary("Atan", 7, lambda x: ops.atan2(x, 1))
_unary("Tanh", 1, ops.tanh)
_unary("Atanh", 9, in_floats(lambda x: (ops.log1p(x) - ops.log1p(-x)) * 0.5))
_unary("Not", 1, ops.bitwise_not)
_unary("BitwiseNot", 18, ops.bitwise_not)
_unary("IsNaN", 9, lambda x: ~ops.equal(x, x))


@lowers("Sinh", since=9)
@in_floats
def sinh(x: Tensor) -> Tensor:
    # Through the half angle, so that nothing overflows before the result does.
    up, down = ops.expm1(x * 0.5), ops.expm1(x * -0.5)
    return (up - down) * 0.5 * (up + down + 2)


@lowers("Cosh", since=9)
@in_floats
def cosh(x: Tensor) -> Tensor:
    half = ops.exp(abs(x) * 0.5)
    return half * 0.5 * half + 0.5 / half / half


def _log_of_sum(size: Tensor, excess: Callable[[Tensor], Tensor]) -> Tensor:
    """log(1 + excess(size)), where that sum tends to twice `size` and its parts could overflow."""
    large = size > _SQUARE_DWARFS_ONE
    argument = ops.where(large, size, excess(ops.where(large, 2, size)))
    logarithm = ops.log1p(argument)
    return ops.where(large, logarithm + math.log(2), logarithm)


@lowers("Asinh", since=9)
@in_floats
def asinh(x: Tensor) -> Tensor:
    # Abs would lose the gradient at 0.
    size = ops.where(x < 0, -x, x)
    result = _log_of_sum(size, lambda a: a + a * a / (1 + ops.sqrt(1 + a * a)))
    return ops.where(x < 0, -result, result)


@lowers("Acosh", since=9)
@in_floats
def acosh(x: Tensor) -> Tensor:
    return _log_of_sum(x, lambda a: a - 1 + ops.sqrt(a - 1) * ops.sqrt(a + 1))


@lowers("IsInf", since=10)
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    wide = to_compute_type(x)
    below, above = ops.equal(wide, -np.inf), ops.equal(wide, np.inf)
    return (below & bool(detect_negative)) | (above & bool(detect_positive))


@lowers("Mod", since=10)
def modulo(left: Tensor, right: Tensor, *, fmod: int = 0) -> Tensor:
    check_choice("fmod", fmod, (0, 1))
    return ops.fmod(left, right) if fmod else left % right


@lowers("BitShift", since=11)
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return x << amount if direction == "LEFT" else x >> amount


@lowers("Where", since=9)
def where(condition: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return ops.where(condition, left, right)


@lowers("Max")
def maximum(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(ops.maximum, others, first)


@lowers("Min")
def minimum(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(ops.minimum, others, first)


@lowers("Sum")
def total(first: Tensor, *others: Tensor) -> Tensor:
    return ops.cast(sum(map(to_compute_type, others), to_compute_type(first)), first.dtype)


@lowers("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return ops.cast(
        sum(map(to_compute_type, others), to_compute_type(first)) / (1 + len(others)), first.dtype
    )


def _clip(x: Tensor, low: Tensor | float | None, high: Tensor | float | None) -> Tensor:
    """A bound that is left out is the type's last finite number, so no infinity passes it."""
    if not is_float(x.dtype) or x.dims is not None:
        return clamp(x, low, high)
    largest = largest_finite(x.dtype)
    # Between nodes, half precision may hold finite values beyond that number, and they pass.
    x = ops.where(ops.equal(x, -np.inf), -largest, x) if low is None else clamp(x, low)
    return ops.where(ops.equal(x, np.inf), largest, x) if high is None else clamp(x, high=high)


@lowers("Clip", since=1)
def clip_1(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    return _clip(x, min, max)


@lowers("Clip", since=11)
def clip_11(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return _clip(x, low and scalar(low), high and scalar(high))
