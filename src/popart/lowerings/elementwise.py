"""Operators that work element by element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from benday import Tensor, ops
from popart.enums import DataType
from popart.errors import ABORTED
from popart.ids import HIDDEN
from popart.lowerings.table import expect, expect_shape, lowers, sizes, wide
from popart.tensors import is_float, numpy_type

lowers("Log1p")(lambda x: ops.log1p(x))
lowers("Expm1")(lambda x: ops.expm1(x))
lowers("Atan2")(lambda y, x: ops.atan2(y, x))
lowers("Fmod")(lambda a, b: ops.fmod(a, b))
lowers("Remainder")(lambda a, b: ops.mod(a, b))
lowers("NearbyInt")(lambda x: ops.round(x))
lowers("BitwiseAnd")(lambda a, b: a & b)
lowers("BitwiseOr")(lambda a, b: a | b)
lowers("BitwiseXor")(lambda a, b: a ^ b)
lowers("BitwiseXnor")(lambda a, b: ~(a ^ b))
lowers("BitwiseNot")(lambda x: ~x)
lowers("Detach")(lambda x: ops.stop_gradient(x))
lowers("Nop", "TensorRemap")(lambda x: ops.identity(x))


@lowers("Scale")
def scale(x: Tensor, *, scale: float) -> Tensor:
    if is_float(x.dtype):
        return ops.scale(x, scale)
    return ops.cast(ops.cast(x, "float64") * scale, x.dtype)


@lowers("ScaledAdd")
def scaled_add(
    a: Tensor,
    b: Tensor,
    first: Tensor | None = None,
    second: Tensor | None = None,
    *,
    scale0: float = 1.0,
    scale1: float = 1.0,
) -> Tensor:
    left, right = (
        wide(x) * (number if factor is None else ops.cast(factor, wide(x).dtype))
        for x, factor, number in ((a, first, scale0), (b, second, scale1))
    )
    return ops.cast(left + right, a.dtype)


@lowers("Gelu")
def gelu(x: Tensor) -> Tensor:
    # (1 + tanh u) / 2 is the sigmoid of 2u, which does not cancel where u is far below 0.
    u = wide(x)
    doubled = (u + u * u * u * 0.044715) * (2 * math.sqrt(2 / math.pi))
    return ops.cast(u * ops.sigmoid(doubled), x.dtype)


@lowers("GeluErf")
def gelu_erf(x: Tensor) -> Tensor:
    u = wide(x)
    return ops.cast(u * 0.5 * (ops.erf(u * math.sqrt(0.5)) + 1), x.dtype)


@lowers("Swish")
def swish(x: Tensor) -> Tensor:
    u = wide(x)
    return ops.cast(u * ops.sigmoid(u), x.dtype)


@lowers("Round")
def round_away_from_zero(x: Tensor) -> Tensor:
    whole = ops.floor(abs(x))
    return ops.where(abs(x) - whole >= 0.5, whole + 1, whole) * ops.sign(x)


@lowers("IncrementMod")
def increment_mod(x: Tensor, *, increment: float, modulus: float) -> Tensor:
    return ops.cast(ops.mod(wide(x) + increment, modulus), x.dtype)


@lowers("NormalizeImage")
def normalize_image(
    image: Tensor, offsets: Tensor, scales: Tensor, *, scale: float = 1.0
) -> Tensor:
    """Three channels come last, and a fourth of zeros joins them."""
    expect(sizes(image)[-1:] == [3], f"{image.describe()} must end with three channels")
    pixels = ops.cast(image, "float32") * scale - ops.cast(offsets, "float32")
    result = ops.cast(pixels * ops.cast(scales, "float32"), scales.dtype)
    return ops.pad(result, [0] * image.rank, [0] * (image.rank - 1) + [1])


@lowers("Init")
def init(*, shape: Sequence[int], data_type: int, node: Any) -> Tensor:
    return ops.broadcast(node.graph.constant(0, numpy_type(DataType(data_type))), shape)


@lowers(HIDDEN + "Varying")
def varying(x: Tensor) -> Tensor:
    """`x` times a variable 1, since what follows from a constant is folded and has no gradient."""
    main, name = x.graph.ir.main, f"{HIDDEN}one_{x.dtype.name}"
    return x * (main[name] if name in main else main.variable(name, np.ones((), x.dtype)))


@lowers("CopyVarUpdate")
def copy_variable(variable: Tensor, value: Tensor) -> Tensor:
    """The session assigns the result to the variable."""
    expect_shape(value, sizes(variable))
    return ops.stop_gradient(ops.cast(value, variable.dtype))


lowers(HIDDEN + "Keep")(lambda slot, value: ops.stop_gradient(value))


@lowers("Abort")
def abort(x: Tensor | None = None, *, node: Any) -> Tensor:
    return abort_after(node.graph.constant(True), x)


@lowers(HIDDEN + "Abort")
def abort_after(earlier: Tensor, x: Tensor | None = None, *going: Tensor) -> Tensor:
    """True, unless the run ends. That takes all the Loops around the node to be still `going`."""
    harmless = earlier.graph.constant(False)
    if x is not None:
        harmless = ops.equal(ops.reduce_sum(ops.cast(~ops.equal(x, 0), "int64")), 0)
    for condition in going:
        harmless = harmless | ~ops.reshape(condition, [])
    return ops.require(earlier, harmless, ABORTED)
