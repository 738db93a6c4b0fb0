"""Elementary functions. Float32 is vector polynomials; float64 calls the C library lane by lane.

`scripts/fit_polynomials.py` makes the coefficients, and tests/cpu/test_maths.py states the errors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.formats import has_feature
from benday.cpu.codegen.values import Value
from benday.ir.types import FLOAT32, FLOAT64, INT32, INT64

_EXP = (0.9999997, 0.49999148, 0.16667654, 0.041898157, 0.008289207)
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.00836626, 0.0013870655)
_LOG = (
    -0.4999999,
    0.33333945,
    -0.25001773,
    0.19962235,
    -0.16570395,
    0.149165,
    -0.14307176,
    0.08737684,
)
_SIN = (-0.1666665, 0.008331826, -0.0001947106)
_COS = (-0.5, 0.041666634, -0.0013886796, 2.4376903e-05)
_ATAN = (
    -0.33333153,
    0.19993769,
    -0.14211024,
    0.10665893,
    -0.075519934,
    0.043209426,
    -0.01636652,
    0.0029203598,
)
_ERF_ABOVE = (1.1283791, 0.1904073, 0.052748557, 0.003765706, 0.00028487708, 2.050289e-06)
_ERF_BELOW = (1.0, 0.50207657, 0.114109345, 0.014969266, 0.0011625418, 3.8091726e-05)

_ROUNDER = 1.5 * 2**23
"""Added to a small float32, this leaves the nearest integer in the low bits."""
_LN2_HIGH = 355 / 512
"""So few bits that its product with an exponent is exact, also without a fused multiply-add."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_SIGN = -(2**31)
_LARGEST_QUICK_ANGLE = 2.0**19


def library(name: str, *operands: Value) -> Value:
    """The C library's function, for each lane. `jit.C_FUNCTIONS` must list it."""
    first, *_ = values = operands[0].unify(*operands[1:])
    code, dtype = first.code, first.dtype
    name += "f" * (dtype == FLOAT32)
    if first.lanes == 1:
        return code.call(name, *values, returns=dtype)
    slots = [code.allocate(dtype, first.lanes) for _ in values]
    for slot, value in zip(slots, values, strict=True):
        code.store(slot, value)
    with code.loop(first.lanes) as lane:
        result = code.call(name, *(code.load(slot, dtype, lane) for slot in slots), returns=dtype)
        code.store(slots[0], result, lane)
    return code.load(slots[0], dtype, lanes=first.lanes)


def _float32_only(function: Callable[..., Value]) -> Callable[..., Value]:
    @functools.wraps(function)
    def either(x: Value, *others: Value) -> Value:
        if x.dtype == FLOAT64:
            return library(function.__name__, x, *others)
        return function(x, *others)

    return either


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.code.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def at_least(x: Value, low: Value | float) -> Value:
    """One instruction, which keeps a NaN in `x`."""
    return (x < low).select(low, x)


def at_most(x: Value, high: Value | float) -> Value:
    """One instruction, which keeps a NaN in `x`."""
    return (x > high).select(high, x)


def _signed_like(magnitude: Value, x: Value) -> Value:
    return (magnitude.view(INT32) | x.view(INT32) & _SIGN).view(FLOAT32)


def _power_of_two(biased: Value) -> Value:
    return (biased << 23).view(FLOAT32)


def _split_exponent(x: Value, bias: int) -> tuple[Value, Value]:
    """x = n ln 2 + rest. Gives an integer whose low bits are n + bias, and the rest."""
    shifted = x.multiply_add(math.log2(math.e), _ROUNDER + bias)
    n = shifted - (_ROUNDER + bias)
    return shifted.view(INT32), n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, x))


@_float32_only
def exp(x: Value) -> Value:
    # 2**n is two factors, so that the product overflows and underflows by itself. At the lower
    # limit both are exactly zero, and no slow subnormal arithmetic happens.
    biased, rest = _split_exponent(at_most(at_least(x, -176.0), 89.0), 254)
    half = biased >> 1
    return _polynomial(rest, (1, *_EXP)) * _power_of_two(half) * _power_of_two(biased - half)


def exp_of_nonpositive(x: Value) -> Value:
    """`exp` in two thirds of the instructions, where x <= 0 or is NaN, as in a softmax."""
    if x.dtype == FLOAT64:
        return exp(x)
    # With 2**-32 moved into the polynomial, one normal factor reaches every subnormal result.
    biased, rest = _split_exponent(at_least(x, -110.0), 127 + 32)
    return _polynomial(rest, [term * 2.0**-32 for term in (1, *_EXP)]) * _power_of_two(biased)


@_float32_only
def expm1(x: Value) -> Value:
    biased, rest = _split_exponent(at_most(at_least(x, -20.0), 89.0), 126)
    near = (rest * rest).multiply_add(_polynomial(rest, _EXPM1), rest)
    half_scale = _power_of_two(biased)
    result = half_scale.multiply_add(near, half_scale - 0.5) * 2
    return (x.intrinsic("fabs") < 2.0**-25).select(x, result)


@_float32_only
def tanh(x: Value) -> Value:
    # e / (e + 2) with e = expm1(2|x|), which rounds to exactly 1 at the limit.
    size = at_most(x.intrinsic("fabs"), 10.0)
    shifted = size.multiply_add(2 * math.log2(math.e), _ROUNDER + 127)
    rest = (shifted - (_ROUNDER + 127)).multiply_add(-math.log(2) / 2, size)
    doubled = [term * 2 ** (power + 1) for power, term in enumerate((1, *_EXPM1))]
    scale = _power_of_two(shifted.view(INT32))
    grown = (rest * scale).multiply_add(_polynomial(rest, doubled), scale - 1)
    return _signed_like(grown / (grown + 2), x)


def sigmoid(x: Value) -> Value:
    small = exp_of_nonpositive(-x.intrinsic("fabs"))
    return (x < 0).select(small, 1) / (small + 1)


@_float32_only
def erf(x: Value) -> Value:
    # Past the fitted range the quotient grows with x, and the limits make it exactly 1.
    square = (x * x).minimum(3.92**2)
    quotient = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    return at_most(at_least(quotient, -1.0), 1.0)


@_float32_only
def log(x: Value) -> Value:
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2.0**23, x).view(INT32)
    # x = 2**n (1 + rest), with 1 + rest between the square roots of 1/2 and 2.
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(INT32))) >> 23
    rest = (bits - (exponent << 23)).view(FLOAT32) - 1
    n = tiny.select(exponent - 23, exponent).to(FLOAT32)
    small = (rest * rest).multiply_add(_polynomial(rest, _LOG), n * _LN2_LOW) + rest
    result = n.multiply_add(_LN2_HIGH, small)
    result = (x < math.inf).select(result, x)
    return (x <= 0).select((x < 0).select(math.nan, x.code.constant(-math.inf, FLOAT32)), result)


@_float32_only
def log1p(x: Value) -> Value:
    whole = x + 1
    lost = (x - (whole - 1)) / whole
    return whole.equals(1).select(x, log(whole) + lost.equals(lost).select(lost, 0))


def _sine(x: Value, name: str, quarter_turns: int) -> Value:
    code, size = x.code, x.intrinsic("fabs")
    shifted = size.multiply_add(2 / math.pi, _ROUNDER)
    n, quadrant = shifted - _ROUNDER, shifted.view(INT32) + quarter_turns
    # Near a zero of the function nearly all bits cancel, so pi / 2 comes in exact parts.
    first = float(np.float32(math.pi / 2))
    second = (math.pi / 2 - first) + math.cos(math.pi / 2)
    if has_feature(code.target, "fma"):
        rest = size
        for part in (first, second, second - float(np.float32(second))):
            rest = n.intrinsic("fma", -part, rest)
    else:
        wide = n.to(FLOAT64)
        rest = (size.to(FLOAT64) - wide * first - wide * second).to(FLOAT32)
    square = rest * rest
    odd = (rest * square).multiply_add(_polynomial(square, _SIN), rest)
    result = (quadrant & 1).equals(0).select(odd, _polynomial(square, (1, *_COS)))
    sign = quadrant << 30 if quarter_turns else quadrant << 30 ^ x.view(INT32)
    held = Variable((result.view(INT32) ^ sign & _SIGN).view(FLOAT32))
    # Larger angles need hundreds of bits of pi, and are too rare to pay for that every time.
    large = size > _LARGEST_QUICK_ANGLE
    with code.when(any_lane(large)):
        held.set(large.select(library(name, x), held.get()))
    return held.get()


def any_lane(condition: Value) -> Value:
    if condition.lanes == 1:
        return condition
    name = f"llvm.vector.reduce.or.v{condition.lanes}i1"
    return condition.code.call(name, condition, returns=condition.dtype)


@_float32_only
def sin(x: Value) -> Value:
    return _sine(x, "sin", 0)


@_float32_only
def cos(x: Value) -> Value:
    return _sine(x, "cos", 1)


def _positive_power(base: Value, exponent: Value) -> Value:
    """In float64, since the logarithm's error is multiplied by as much as 100."""
    wide = base.to(FLOAT64)
    bits = wide.view(INT64)
    biased = (bits + (1023 << 52) - int(np.float64(math.sqrt(0.5)).view(INT64))).to(np.uint64) >> 52
    mantissa = (bits - (biased.to(INT64) - 1023 << 52)).view(FLOAT64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(ratio * ratio, [2 / math.log(2) / power for power in range(1, 15, 2)])
    log2 = ratio.multiply_add(series, (biased.to(INT32) - 1023).to(FLOAT64))
    log2 = wide.equals(0).select(-math.inf, (wide < math.inf).select(log2, wide))
    product = at_most(at_least(log2 * exponent.to(FLOAT64), -200.0), 200.0)
    shifted = product + (1.5 * 2**52 + 1023)
    rest = product - (shifted - (1.5 * 2**52 + 1023))
    near = _polynomial(rest, [math.log(2) ** power / math.factorial(power) for power in range(10)])
    return (near * (shifted.view(INT64) << 52).view(FLOAT64)).to(FLOAT32)


@_float32_only
def pow(base: Value, exponent: Value) -> Value:
    size = base.intrinsic("fabs")
    result = (size.equals(1) | exponent.equals(0)).select(1, _positive_power(size, exponent))
    whole = exponent.intrinsic("floor").equals(exponent)
    odd = whole & (exponent * 0.5).intrinsic("floor").differs(exponent * 0.5)
    result = odd.select(_signed_like(result, base), result)
    undefined = (base < 0) & (base > -math.inf) & ~whole
    return undefined.select(math.nan, result)


@_float32_only
def atan2(y: Value, x: Value) -> Value:
    rise, run = y.intrinsic("fabs"), x.intrinsic("fabs")
    steep = rise > run
    slope = steep.select(run, rise) / steep.select(rise, run)
    # Two zeros and two infinities have no quotient.
    slope = rise.equals(run).select((rise > 0).to(FLOAT32), slope)
    square = slope * slope
    angle = (slope * square).multiply_add(_polynomial(square, _ATAN), slope)
    angle = steep.select(math.pi / 2 - angle, angle)
    return _signed_like((x.view(INT32) < 0).select(math.pi - angle, angle), y)
