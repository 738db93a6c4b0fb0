"""Ops that work element by element. A trailing `_` overwrites the first operand."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benday import ops
from popart.lowerings.table import wide
from popart.tensors import is_float
from popxl import dtypes
from popxl.context import ipu
from popxl.op import Function, Native, compute, view
from popxl.ops.formulas import Factor, formula
from popxl.ops.meanings import graphcore, onnx
from popxl.tensor import Tensor, as_tensor


def alike(*values: Any) -> list[Tensor]:
    """Tensors. Host data becomes a constant of the first tensor's type."""
    dtype = next((value.dtype for value in values if isinstance(value, Tensor)), None)
    return [as_tensor(value, dtype) for value in values]


def each(type: str, function: Function, *inputs: Tensor) -> Tensor:
    """An element-wise op, which is in place if its name ends in `_`."""
    into = inputs[0] if type.endswith("_") else None
    return compute(type, function, *inputs, into=into, elementwise=True)


def _unary(name: str, function: Function) -> Callable[[Tensor], Tensor]:
    def op(t: Tensor) -> Tensor:
        return each(name, function, t)

    op.__name__ = op.__qualname__ = name
    return op


def _binary(name: str, function: Function) -> Callable[[Any, Any], Tensor]:
    def op(lhs: Any, rhs: Any) -> Tensor:
        return each(name, function, *alike(lhs, rhs))

    op.__name__ = op.__qualname__ = name
    return op


def _both(name: str, function: Function) -> tuple[Callable[[Tensor], Tensor], ...]:
    return _unary(name, function), _unary(f"{name}_", function)


def _truth(x: Native) -> Native:
    return ops.cast(x, "bool")


abs = _unary("abs", ops.abs)
ceil = _unary("ceil", lambda x: ops.ceil(x) if is_float(x.dtype) else x)
floor = _unary("floor", lambda x: ops.floor(x) if is_float(x.dtype) else x)
sign = _unary("sign", ops.sign)
cos = _unary("cos", ops.cos)
sin = _unary("sin", ops.sin)
tanh = _unary("tanh", ops.tanh)
sqrt = _unary("sqrt", ops.sqrt)
log = _unary("log", ops.log)
log2 = _unary("log2", lambda x: ops.cast(ops.log(wide(x)) / math.log(2), x.dtype))
negate = _unary("negate", ops.neg)
isnan = _unary("isnan", lambda x: ~ops.equal(x, x))
isinf = _unary("isinf", lambda x: ops.equal(ops.abs(_real(x)), math.inf))
isfinite = _unary("isfinite", lambda x: ops.abs(_real(x)) < math.inf)
logical_not = _unary("logical_not", lambda x: ~_truth(x))
exp, exp_ = _both("exp", ops.exp)
relu, relu_ = _both("relu", ops.relu)
gelu, gelu_ = _both("gelu", functools.partial(graphcore, "Gelu"))
geluerf, geluerf_ = _both("geluerf", functools.partial(graphcore, "GeluErf"))
swish, swish_ = _both("swish", functools.partial(graphcore, "Swish"))
detach = _unary("detach", ops.stop_gradient)

add, add_ = _binary("add", ops.add), _binary("add_", ops.add)
sub = _binary("sub", ops.sub)
mul = _binary("mul", ops.mul)
div = _binary("div", ops.div)
fmod = _binary("fmod", ops.fmod)
equal = _binary("equal", ops.equal)
logical_and = _binary("logical_and", lambda a, b: _truth(a) & _truth(b))
logical_or = _binary("logical_or", lambda a, b: _truth(a) | _truth(b))


def _real(x: Native) -> Native:
    return wide(x) if is_float(x.dtype) else ops.cast(x, "float32")


def detach_(t: Tensor) -> Tensor:
    """A view, through which no gradient flows."""
    alias = functools.partial(ops.identity, inplace=True)
    return view("detach_", ops.stop_gradient, lambda x: x, t, alias=alias, meta_shape=t.meta_shape)


def greater(input: Any, other: Any) -> Tensor:
    return each("greater", lambda a, b: ops.less(b, a), *alike(input, other))


def pow(t: Any, e: Any) -> Tensor:
    return each("pow", ops.pow, *alike(t, e))


def maximum(*ts: Any) -> Tensor:
    if not ts:
        raise ValueError("maximum needs at least one tensor")
    return each("maximum", lambda *xs: functools.reduce(ops.maximum, xs), *alike(*ts))


def where(condition: Any, lhs: Any, rhs: Any) -> Tensor:
    return each("where", ops.where, as_tensor(condition, dtypes.bool), *alike(lhs, rhs))


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    def function(x: Native) -> Native:
        bounds = [min, max]
        if t.dtype.is_int:
            # A bound beyond the type's range stands for that end of it.
            limits = np.iinfo(x.dtype)
            bounds = [sorted([limits.min, n, limits.max])[1] for n in bounds]
        with np.errstate(over="ignore"):
            given = [x.graph.constant(n, x.dtype) for n in bounds]
        return onnx("Clip", x, *given)

    return each("clip", function, t)


clamp = clip


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    wanted = dtypes.dtype.as_dtype(data_type)
    if wanted._is_float8:
        raise TypeError(f"cast cannot make {wanted.name}; use pow2scale_cast_to_fp8")
    return each("cast", lambda x: ops.cast(x, wanted._native), t)


def _increment(type: str, t: Tensor, increment: float, modulus: float) -> Tensor:
    return each(
        type, lambda x: graphcore("IncrementMod", x, increment=increment, modulus=modulus), t
    )


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    return _increment("increment_mod", t, increment, modulus)


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    return _increment("increment_mod_", t, increment, modulus)


def scaled_add(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    return formula("scaled_add", lambda x, y, a, b: a * x + b * y, [X, Y], [a, b])


def scaled_add_(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    return formula("scaled_add_", lambda x, y, a, b: a * x + b * y, [X, Y], [a, b], into=X)


def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    return compute("identity", ops.identity, t, name=output_name, elementwise=True)


rename = identity


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    with ipu(destination):
        return each("ipu_copy", ops.identity, t)


def io_tile_copy(t: Tensor) -> Tensor:
    return each("io_tile_copy", ops.identity, t)
