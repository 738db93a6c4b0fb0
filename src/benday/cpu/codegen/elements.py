"""The element-wise primitives on values in registers, scalars and vectors alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from benday.codegen import arithmetic
from benday.cpu.codegen import maths
from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.formats import decode, encode, narrow, register, rounded, storage
from benday.cpu.codegen.maths import at_least
from benday.cpu.codegen.values import Value
from benday.ir.graph import Op
from benday.ir.types import FLOAT32, FLOAT64, INT32, INT64, DType, is_float


def compute(op: Op, operands: list[Value]) -> Value:
    """The op's result, in its register type. Small floats are rounded only by a Cast or a store."""
    name, dtype = op.primitive.name, op.result.dtype
    if name == "Cast":
        return cast(operands[0], dtype)
    if name == "Bitcast":
        return decode(encode(operands[0], op.inputs[0].dtype).view(storage(dtype)), dtype)
    if name == "Narrow":
        return decode(narrow(operands[0]), dtype)
    if name == "Scale":
        return operands[0] * float(op.attributes["factor"])
    result = _RULES[name](*operands)
    return result if is_float(dtype) else rounded(result, dtype)


def combine(name: str, left: Value, right: Value) -> Value:
    """The binary primitive of that name."""
    return _RULES[name](left, right)


def cost(op: Op) -> int:
    """Roughly the cycles for one vector."""
    name, dtype = op.primitive.name, register(op.inputs[-1].dtype)
    if name in ("Mod", "Fmod") or (name in ("Div", "Pow") and dtype.kind != "f"):
        return 100
    if name in _POLYNOMIAL_CYCLES:
        return 200 if dtype == FLOAT64 else _POLYNOMIAL_CYCLES[name]
    return {"Div": 4, "Sqrt": 5, "Cast": 2, "Copy": 0}.get(name, 1)


def cast(x: Value, dtype: DType) -> Value:
    """`x` as the Cast primitive converts it to `dtype`."""
    return arithmetic.cast(x, dtype, rounded)


def _is_number(x: Value) -> bool:
    """Whether `x` is a constant that is known not to be NaN."""
    constant = getattr(x.raw, "constant", None)
    return isinstance(constant, float) and not math.isnan(constant)


def _extremum(name: str, left: Value, right: Value) -> Value:
    if left.dtype.kind == "f" and not left.code.target.triple.startswith("x86"):
        return left.intrinsic(name, right)
    if _is_number(right):
        left, right = right, left
    result: Value = getattr(left, name)(right)
    if left.dtype.kind != "f" or _is_number(left):
        return result
    # The processor's choice keeps a NaN on the right. All ones is a NaN for the left.
    bits = INT32 if left.dtype == FLOAT32 else INT64
    return (result.view(bits) | -left.differs(left).to(bits)).view(left.dtype)


def _fmod(left: Value, right: Value) -> Value:
    if left.dtype.kind == "f":
        return maths.library("fmod", left, right)
    return left.binary(arithmetic.harmless(right), "", "srem", "urem")


def _mod(left: Value, right: Value) -> Value:
    rest = arithmetic.signed_like_divisor(_fmod(left, right), right)
    if left.dtype.kind == "f":
        return rest.equals(0).select(rest.intrinsic("copysign", right), rest)
    return rest


def _power(base: Value, exponent: Value) -> Value:
    if base.dtype.kind == "f":
        return maths.pow(base, exponent)
    base, exponent = base.unify(exponent)
    code, negative = base.code, exponent < 0
    result = Variable(code.constant(1, base.dtype, base.lanes))
    square, bits = Variable(base), Variable(negative.select(exponent & 1, exponent))
    with code.repeat(lambda: maths.any_lane(bits.get().differs(0))):
        result.set((bits.get() & 1).equals(0).select(result.get(), result.get() * square.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return (negative & abs(base).differs(1)).select(0, result.get())


_RULES: dict[str, Callable[..., Value]] = {
    "Copy": lambda x: x,
    "Where": Value.select,
    "Neg": operator.neg,
    "Abs": abs,
    "Sign": arithmetic.sign,
    "Floor": lambda x: x.intrinsic("floor"),
    "Ceil": lambda x: x.intrinsic("ceil"),
    "Round": lambda x: x.intrinsic("rint"),
    "Sqrt": lambda x: x.intrinsic("sqrt"),
    "Relu": lambda x: at_least(x, 0),
    "Exp": maths.exp,
    "Expm1": maths.expm1,
    "Log": maths.log,
    "Log1p": maths.log1p,
    "Tanh": maths.tanh,
    "Sigmoid": maths.sigmoid,
    "Erf": maths.erf,
    "Sin": maths.sin,
    "Cos": maths.cos,
    "Atan2": maths.atan2,
    "Add": operator.add,
    "AddBias": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": arithmetic.divide,
    "Mod": _mod,
    "Fmod": _fmod,
    "Pow": _power,
    "Max": partial(_extremum, "maximum"),
    "Min": partial(_extremum, "minimum"),
    "Not": operator.invert,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "ShiftLeft": partial(arithmetic.shift, True),
    "ShiftRight": partial(arithmetic.shift, False),
    "Equal": Value.equals,
    "Less": operator.lt,
    "LessEqual": operator.le,
}

_POLYNOMIAL_CYCLES = {
    **dict.fromkeys(("Exp", "Tanh", "Sigmoid", "Erf"), 8),
    **dict.fromkeys(("Expm1", "Log", "Log1p", "Sin", "Cos", "Atan2"), 14),
    "Pow": 60,
}
