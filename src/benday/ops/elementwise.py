"""Element-wise primitives. With `inplace=True` the result is written to the first operand.

Gradient rules may return a broadcast shape: the caller sums it down to the operand's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from benday.errors import InputError, ModelError
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, Primitive, primitive
from benday.ir.types import (
    BOOL,
    Array,
    DType,
    TensorType,
    as_dtype,
    compute_dtype,
    extreme,
    is_float,
    is_half,
    is_integer,
)
from benday.ops.aliases import written
from benday.ops.apply import apply, as_tensors, broadcast_shapes, common_dtype
from benday.ops.folding import constant_value
from benday.ops.views import aligned, reshape, unchanged

_ACCEPTS: dict[str, Callable[[DType], bool]] = {
    "floats": is_float,
    "numbers": lambda dtype: dtype != BOOL,
    "integers": is_integer,
    "integers or booleans": lambda dtype: not is_float(dtype),
    "anything": lambda dtype: True,
}


class Unary(Protocol):
    def __call__(self, x: Tensor, *, inplace: bool = False) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, left: Any, right: Any, *, inplace: bool = False) -> Tensor: ...


def widened(array: Array) -> Array:
    """The array in a type that NumPy computes with."""
    if is_integer(array.dtype) and array.dtype.kind not in "iu":
        return array.astype(np.int8)
    return array.astype(compute_dtype(array.dtype), copy=False)


def _define(
    name: str,
    accepts: str,
    meaning: Callable[..., Any],
    gradient: Callable[..., Any] | None = None,
    dtype: DType | None = None,
) -> Primitive:
    def type_rule(*operands: Tensor, **_: Any) -> TensorType:
        if not _ACCEPTS[accepts](common_dtype(*operands)):
            raise ModelError(
                f"{name} takes {accepts}, not {operands[0].describe()}", hint="cast it first"
            )
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return TensorType(operands[0].dtype if dtype is None else dtype, shape)

    def rounded(*arrays: Array, **attributes: Any) -> Array:
        result = np.asarray(meaning(*map(widened, arrays), **attributes))
        return result.astype(arrays[0].dtype if dtype is None else dtype, copy=False)

    defined = Primitive(name, Kind.ELEMENTWISE, type_rule, gradient is not None)
    defined.meaning_rule, defined.gradient_rule = rounded, gradient
    return defined


def _unary(name: str, accepts: str, meaning: Any, slope: Any = None) -> Unary:
    """`slope(gradient, result, x)` is the gradient of `x`."""
    defined = _define(name, accepts, meaning, slope and (lambda *given: (slope(*given),)))

    def function(x: Tensor, *, inplace: bool = False) -> Tensor:
        return written(x, apply(defined, x), inplace)

    return function


def _binary(name: str, accepts: str, meaning: Any, slopes: Any = None, dtype: Any = None) -> Binary:
    """`slopes(gradient, result, left, right)` are the gradients of both operands."""
    defined = _define(name, accepts, meaning, slopes, dtype)

    def function(left: Any, right: Any, *, inplace: bool = False) -> Tensor:
        return written(left, apply(defined, *aligned(as_tensors(left, right))), inplace)

    return function


def _division(name: str, meaning: Any, slopes: Any) -> Binary:
    """The primitive takes any divisor without trapping. A Require after it refuses an integer 0."""
    defined = _define(name, "numbers", meaning, slopes)

    def function(left: Any, right: Any, *, inplace: bool = False) -> Tensor:
        dividend, divisor = as_tensors(left, right)
        result = apply(defined, *aligned([dividend, divisor]))
        if is_integer(divisor.dtype) and not _is_nonzero_constant(divisor):
            nonzero = bitwise_not(equal(divisor, 0))
            # For a divisor made of sizes this has folded, and the result must stay a size.
            if not _is_nonzero_constant(nonzero):
                result = require(result, nonzero, "integer division by zero")
        return written(left, result, inplace)

    return function


def _is_nonzero_constant(x: Tensor) -> bool:
    value = constant_value(x)
    return value is not None and bool(widened(value).all())


def _divide(a: Array, b: Array) -> Any:
    if is_float(a.dtype):
        return a / b
    return (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    if is_float(a.dtype):
        # For one exponent of 0.5 NumPy takes a square root, which differs at minus infinity.
        return np.where((a == -np.inf) & (b == 0.5), np.inf, np.power(a, b))
    # A negative exponent leaves something only of 1 and -1.
    return np.where((b >= 0) | (np.abs(a) == 1), np.power(a, np.where(b < 0, b & 1, b)), 0)


def _power_slopes(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # The inner selections keep 0 * infinity out of both this gradient and the next.
    lowered = pow(a, where(equal(b, 0), 0, b - 1))
    return g * b * lowered, g * y * log(where(equal(a, 0) & (b >= 0), 1, a))


def _tie_slopes(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    share = where(equal(a, b), g * 0.5, g)
    return where(equal(a, y), share, 0), where(equal(b, y), share, 0)


def _erf(x: Array) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), dtype=np.float64)


neg = _unary("Neg", "numbers", np.negative, lambda g, y, x: -g)
sign = _unary("Sign", "numbers", np.sign)
abs = _unary("Abs", "numbers", np.abs, lambda g, y, x: g * sign(x))
floor = _unary("Floor", "floats", np.floor)
ceil = _unary("Ceil", "floats", np.ceil)
round = _unary("Round", "floats", np.rint)
relu = _unary("Relu", "numbers", lambda x: np.maximum(x, 0), lambda g, y, x: where(y > 0, g, 0))
sqrt = _unary("Sqrt", "floats", np.sqrt, lambda g, y, x: g * 0.5 / y)
exp = _unary("Exp", "floats", np.exp, lambda g, y, x: g * y)
expm1 = _unary("Expm1", "floats", np.expm1, lambda g, y, x: g * exp(x))
log = _unary("Log", "floats", np.log, lambda g, y, x: g / x)
log1p = _unary("Log1p", "floats", np.log1p, lambda g, y, x: g / (x + 1))
tanh = _unary("Tanh", "floats", np.tanh, lambda g, y, x: g * (1 - y * y))
sigmoid = _unary(
    "Sigmoid",
    "floats",
    lambda x: np.exp(-np.logaddexp(0, -x.astype(np.float64))),
    lambda g, y, x: g * y * (1 - y),
)
erf = _unary("Erf", "floats", _erf, lambda g, y, x: g * (exp(-(x * x)) * (2 / math.sqrt(math.pi))))
sin = _unary("Sin", "floats", np.sin, lambda g, y, x: g * cos(x))
cos: Unary = _unary("Cos", "floats", np.cos, lambda g, y, x: -g * sin(x))
bitwise_not = _unary("Not", "integers or booleans", np.invert)

add = _binary("Add", "numbers", np.add, lambda g, y, a, b: (g, g))
sub = _binary("Sub", "numbers", np.subtract, lambda g, y, a, b: (g, -g))
mul = _binary("Mul", "numbers", np.multiply, lambda g, y, a, b: (g * b, g * a))
div = _division("Div", _divide, lambda g, y, a, b: (g / b, -(g / b) * y))
"""Integers divide toward zero, and a divisor of 0 fails the run, as for `mod` and `fmod`."""
mod = _division("Mod", np.mod, lambda g, y, a, b: (g, g * round((y - a) / b)))
"""The remainder with the sign of the divisor."""
fmod = _division("Fmod", np.fmod, lambda g, y, a, b: (g, g * round((y - a) / b)))
"""The remainder with the sign of the dividend."""
pow = _binary("Pow", "numbers", _power, _power_slopes)
maximum = _binary("Max", "anything", np.maximum, _tie_slopes)
minimum = _binary("Min", "anything", np.minimum, _tie_slopes)
atan2 = _binary(
    "Atan2",
    "floats",
    np.arctan2,
    lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
)
bitwise_and = _binary("And", "integers or booleans", np.bitwise_and)
bitwise_or = _binary("Or", "integers or booleans", np.bitwise_or)
bitwise_xor = _binary("Xor", "integers or booleans", np.bitwise_xor)
shift_left = _binary("ShiftLeft", "integers", np.left_shift)
shift_right = _binary("ShiftRight", "integers", np.right_shift)
equal = _binary("Equal", "anything", np.equal, dtype=BOOL)
less = _binary("Less", "anything", np.less, dtype=BOOL)
less_equal = _binary("LessEqual", "anything", np.less_equal, dtype=BOOL)

SCALE = _define(
    "Scale",
    "floats",
    lambda x, *, factor: x * x.dtype.type(factor),
    lambda g, y, x, *, factor: (scale(g, factor),),
)
ADD_BIAS = _define("AddBias", "numbers", np.add, lambda g, y, x, bias: (g, g))


def scale(x: Tensor, factor: float, *, inplace: bool = False) -> Tensor:
    return written(x, apply(SCALE, x, factor=float(factor)), inplace)


def add_bias(x: Tensor, bias: Tensor, *, inplace: bool = False) -> Tensor:
    """`x` plus one value for each channel, which is axis 1."""
    spread = reshape(bias, (*x.shape[1:2], *[1] * (x.rank - 2)))
    return written(x, apply(ADD_BIAS, x, spread), inplace)


@primitive("Copy", Kind.ELEMENTWISE)
def COPY(x: Tensor) -> TensorType:
    """The same value in storage of its own. Only the compiler makes these."""
    return x.type


COPY.meaning(lambda x: x)
COPY.gradient(lambda gradient, result, x: (gradient,))


def _condition(tensor: Tensor) -> Tensor:
    if tensor.dtype != BOOL:
        raise ModelError(f"the condition {tensor.describe()} must be boolean")
    return tensor


@primitive("Where", Kind.ELEMENTWISE)
def WHERE(condition: Tensor, left: Tensor, right: Tensor) -> TensorType:
    shape = broadcast_shapes(_condition(condition).shape, left.shape, right.shape)
    return TensorType(common_dtype(left, right), shape)


WHERE.meaning(np.where)
WHERE.gradient(lambda g, y, chosen, a, b: (None, where(chosen, g, 0), where(chosen, 0, g)))


def where(condition: Tensor, left: Any, right: Any) -> Tensor:
    """`left` where `condition` holds, else `right`. One of the two must be a tensor."""
    return apply(WHERE, *aligned([condition, *as_tensors(left, right)]))


@primitive("Cast", Kind.ELEMENTWISE)
def CAST(x: Tensor, *, dtype: DType, rounds: bool = True) -> TensorType:
    """Floats round to nearest even. Float to integer truncates and saturates, and NaN gives 0.

    Without `rounds` it only declares a half-precision type, and its readers see float32.
    """
    return TensorType(dtype, x.shape)


@CAST.meaning
def _(x: Array, *, dtype: DType, rounds: bool = True) -> Array:
    wide = widened(x)
    if is_float(x.dtype) and is_integer(dtype):
        low, high = extreme(dtype, highest=False), extreme(dtype, highest=True)
        whole = np.nan_to_num(np.trunc(wide.astype(np.float64)))
        carrier = dtype if dtype.kind in "iu" else np.dtype(np.int8)
        inside = np.where(whole >= high, 0, np.maximum(whole, low)).astype(carrier)
        wide = np.where(whole >= high, carrier.type(high), inside)
    return wide.astype(dtype)


CAST.gradient(lambda gradient, result, x, **_: (cast(gradient, x.dtype),))


def cast(x: Tensor, dtype: Any) -> Tensor:
    return _cast(x, as_dtype(dtype), rounds=x.graph.ir.casts_round)


def converted(x: Tensor, dtype: DType) -> Tensor:
    """`x` itself, if it has that type."""
    return x if x.dtype == dtype else cast(x, dtype)


def retype(x: Tensor, dtype: DType) -> Tensor:
    """`x` as a tensor of `dtype`. If that is half precision, its readers still see float32."""
    return _cast(x, dtype, rounds=False)


def _cast(x: Tensor, dtype: DType, *, rounds: bool) -> Tensor:
    if dtype == x.dtype:
        return unchanged(x)
    if rounds or not (is_half(dtype) and x.graph.ir.wide):
        return apply(CAST, x, dtype=dtype)
    return apply(CAST, x, dtype=dtype, rounds=False)


@primitive("Bitcast", Kind.ELEMENTWISE, differentiable=False)
def BITCAST(x: Tensor, *, dtype: DType) -> TensorType:
    if dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"cannot read the bits of {x.describe()} as {dtype.name}: sizes differ")
    return TensorType(dtype, x.shape)


BITCAST.meaning(lambda x, *, dtype: x.view(dtype))


def bitcast(x: Tensor, dtype: Any) -> Tensor:
    return apply(BITCAST, x, dtype=as_dtype(dtype))


@primitive("Require", Kind.ELEMENTWISE)
def REQUIRE(x: Tensor, condition: Tensor, *, message: str) -> TensorType:
    return TensorType(x.dtype, broadcast_shapes(x.shape, _condition(condition).shape))


@REQUIRE.meaning
def _(x: Array, condition: Array, *, message: str) -> Array:
    x, condition = np.broadcast_arrays(x, condition)
    if not condition.all():
        raise InputError(message)
    return x


REQUIRE.gradient(lambda gradient, result, x, condition, *, message: (gradient, None))


def require(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """`x`. If it is used and `condition` is false anywhere, the run fails and changes nothing."""
    return apply(REQUIRE, *aligned([x, condition]), message=str(message))


def to_compute_type(x: Tensor) -> Tensor:
    """`x` in the type that arithmetic on it uses."""
    return converted(x, compute_dtype(x.dtype))
