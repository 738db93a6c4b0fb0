"""The element-wise primitives on values in registers, scalars and vectors alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from benday.codegen.elements import ElementRules, harmless, signed_like_divisor
from benday.cpu.codegen import formats, maths
from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.maths import at_least
from benday.cpu.codegen.values import Value
from benday.ir.graph import Op
from benday.ir.types import FLOAT32, FLOAT64, INT32, INT64, as_dtype


def cost(op: Op) -> int:
    """Roughly the cycles for one vector."""
    name, dtype = op.primitive.name, formats.register(op.inputs[-1].dtype)
    if name in ("Mod", "Fmod") or (name in ("Div", "Pow") and dtype.kind != "f"):
        return 100
    if name in _POLYNOMIAL_CYCLES:
        return 200 if dtype == FLOAT64 else _POLYNOMIAL_CYCLES[name]
    return {"Div": 4, "Sqrt": 5, "Cast": 2, "Copy": 0}.get(name, 1)


def _is_number(x: Value) -> bool:
    """Whether `x` is a constant that is known not to be NaN."""
    constant = getattr(x.raw, "constant", None)
    return isinstance(constant, float) and not math.isnan(constant)


def _extremum(name: str, left: Value, right: Value) -> Value:
    if left.dtype.kind == "f" and not left.code.target.is_x86:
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
    return left.binary(harmless(right), "", "srem", "urem")


def _mod(left: Value, right: Value) -> Value:
    rest = signed_like_divisor(_fmod(left, right), right)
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


_OWN_RULES: dict[str, Callable[..., Value]] = {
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
    "Mod": _mod,
    "Fmod": _fmod,
    "Pow": _power,
    "Max": partial(_extremum, "maximum"),
    "Min": partial(_extremum, "minimum"),
    "Narrow": lambda x: formats.decode(formats.narrow(x), as_dtype("bfloat16")),
}
_RULES: ElementRules[Value] = ElementRules(formats, _OWN_RULES)
compute, combine, cast = _RULES.compute, _RULES.combine, _RULES.cast

_POLYNOMIAL_CYCLES = {
    **dict.fromkeys(("Exp", "Tanh", "Sigmoid", "Erf"), 8),
    **dict.fromkeys(("Expm1", "Log", "Log1p", "Sin", "Cos", "Atan2"), 14),
    "Pow": 60,
}
