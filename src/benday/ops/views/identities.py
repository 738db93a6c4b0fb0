"""Views that leave every element in its place, and differ in their gradient or their timing."""

from __future__ import annotations

from benday.errors import ShapeError
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import TensorType
from benday.ops.aliases import view
from benday.ops.apply import (
    apply,
    same_shape,
)


@primitive("Identity", Kind.VIEW)
def IDENTITY(x: Tensor) -> TensorType:
    return x.type


@primitive("StopGradient", Kind.VIEW)
def STOP_GRADIENT(x: Tensor, surrogate: Tensor | None = None) -> TensorType:
    """`x`, whose gradient goes to `surrogate`, or nowhere. The compiler computes no surrogate."""
    if surrogate is not None and not same_shape(surrogate.shape, x.shape):
        raise ShapeError(f"{surrogate.describe()} cannot take the gradient of {x.describe()}")
    return x.type


@primitive("After", Kind.VIEW)
def AFTER(x: Tensor, dependency: Tensor) -> TensorType:
    """`x`, for readers that run after `dependency` exists and share no work with other readers."""
    return x.type


for _same in (IDENTITY, STOP_GRADIENT, AFTER):
    _same.meaning(lambda x, *_: x)
    _same.strides(lambda strided, x: strided)
IDENTITY.gradient(lambda gradient, result, x: (gradient,))
STOP_GRADIENT.gradient(lambda gradient, result, x, surrogate: (None, gradient))
AFTER.gradient(lambda gradient, result, x, dependency: (gradient, None))


def identity(x: Tensor, *, inplace: bool = False) -> Tensor:
    return view(IDENTITY, x, inplace=inplace)


def unchanged(x: Tensor) -> Tensor:
    """The result of an op with nothing to do. Where users write in place, it cannot be `x`."""
    return x if x.graph.ir.folding else identity(x)


def without_identities(x: Tensor) -> Tensor:
    while same := x.produced_by(IDENTITY):
        x = same.inputs[0]
    return x


def stop_gradient(x: Tensor) -> Tensor:
    """The value of `x`, through which no gradient flows."""
    return apply(STOP_GRADIENT, x)


def straight_through(x: Tensor, surrogate: Tensor) -> Tensor:
    """The value of `x`, with the gradient of `surrogate`. This lets integers carry gradients."""
    return x if surrogate.role == "constant" else apply(STOP_GRADIENT, x, surrogate)


def after(x: Tensor, dependency: Tensor) -> Tensor:
    return apply(AFTER, x, dependency)


def sources(op: Op) -> list[Tensor]:
    """The operands whose elements the op reads."""
    return op.inputs[:1] if op.primitive in (AFTER, STOP_GRADIENT) else op.inputs
