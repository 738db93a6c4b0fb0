"""Reductions, running totals and sorting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import Dim, Shape, guard, maximum, product
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, Primitive, primitive
from benday.ir.types import (
    BOOL,
    INT32,
    INT64,
    Array,
    TensorType,
    compute_dtype,
    extreme,
    is_float,
    is_integer,
)
from benday.ops import elementwise, views
from benday.ops.apply import apply, normalize_axes, normalize_axis
from benday.ops.elementwise import cast, equal, where, widened
from benday.ops.indexing import iota

Axes: TypeAlias = int | Sequence[int] | None


class Reduction(Protocol):
    def __call__(self, x: Tensor, axes: Axes = None, *, keepdims: bool = False) -> Tensor: ...


def neutral(name: str, dtype: Any) -> float | int:
    """What the named reduction gives for no elements."""
    if name in ("ReduceSum", "ReduceProd"):
        return int(name == "ReduceProd")
    return extreme(dtype, highest=name == "ReduceMin")


def _numbers(name: str, x: Tensor) -> Tensor:
    if x.dtype == BOOL:
        raise ModelError(f"{name} takes numbers, not {x.describe()}", hint="cast it first")
    return x


def _define(name: str, function: np.ufunc) -> Primitive:
    def type_rule(x: Tensor, *, axes: tuple[int, ...], first: bool = False) -> TensorType:
        """The reduced axes stay, with extent 1. `first` gives a tie's gradient to one element."""
        if name in ("ReduceSum", "ReduceProd"):
            _numbers(name, x)
        return TensorType(x.dtype, tuple(1 if a in axes else n for a, n in enumerate(x.shape)))

    def meaning(x: Array, *, axes: tuple[int, ...], first: bool = False) -> Array:
        wide = x.astype(np.float64) if is_float(x.dtype) else widened(x)
        start = neutral(name, x.dtype)
        result = function.reduce(wide, axes, wide.dtype, keepdims=True, initial=start)
        return np.asarray(result).astype(x.dtype)

    defined = Primitive(name, Kind.REDUCTION, type_rule, differentiable=True)
    defined.meaning(meaning)
    return defined


REDUCE_SUM = _define("ReduceSum", np.add)
REDUCE_PROD = _define("ReduceProd", np.multiply)
REDUCE_MAX = _define("ReduceMax", np.maximum)
REDUCE_MIN = _define("ReduceMin", np.minimum)


def _function(defined: Primitive) -> Reduction:
    def function(x: Tensor, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        reduced = tuple(sorted(normalize_axes(axes, x.rank)))
        if not reduced:
            return views.unchanged(x)
        result = apply(defined, x, axes=reduced)
        return result if keepdims else views.squeeze(result, reduced)

    return function


reduce_sum = _function(REDUCE_SUM)
reduce_prod = _function(REDUCE_PROD)
reduce_max = _function(REDUCE_MAX)
reduce_min = _function(REDUCE_MIN)

REDUCE_SUM.gradient(lambda gradient, result, x, *, axes: (views.broadcast(gradient, x.shape),))


@REDUCE_PROD.gradient
def _(gradient: Tensor, result: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> tuple[Tensor]:
    zero = equal(x, 0)
    safe = where(zero, 1, x)
    zeros = reduce_sum(cast(zero, INT32), axes, keepdims=True)
    others = reduce_prod(safe, axes, keepdims=True) / safe
    return (where(equal(zeros, cast(zero, INT32)), gradient * others, 0),)


@REDUCE_MAX.gradient
@REDUCE_MIN.gradient
def _(
    gradient: Tensor, result: Tensor, x: Tensor, *, axes: tuple[int, ...], first: bool = False
) -> tuple[Tensor]:
    if first:
        return (where(equal(positions(x, axes), first_position(x, result, axes)), gradient, 0),)
    hit = equal(x, result)
    count = reduce_sum(cast(hit, compute_dtype(x.dtype)), axes, keepdims=True)
    return (where(hit, gradient / cast(count, x.dtype), 0),)


def positions(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The flat position of each element among `axes`, as int32 that broadcasts against `x`."""
    shape = [extent if axis in axes else 1 for axis, extent in enumerate(x.shape)]
    return views.reshape(iota(x.graph, product(shape), INT32), shape)


def first_position(x: Tensor, value: Tensor, axes: Sequence[int]) -> Tensor:
    """The first of `positions` at which `x` holds `value`, or NaN, with the axes kept."""
    hit = equal(x, value) | ~equal(x, x) if is_float(x.dtype) else equal(x, value)
    beyond = extreme(INT32, highest=True)
    return reduce_min(where(hit, positions(x, axes), beyond), axes, keepdims=True)


def reduce_mean(x: Tensor, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
    reduced = normalize_axes(axes, x.rank)
    count = product(x.shape[axis] for axis in reduced)
    # Integers have no NaN for the mean of nothing, so it is 0.
    count = maximum(count, 1) if is_integer(x.dtype) else count
    if is_integer(x.dtype) and x.dtype.itemsize == 8 and x.dims is None:
        mean = _mean_of_long_integers(x, reduced, count)
    else:
        wide = cast(x, INT64 if is_integer(x.dtype) else compute_dtype(x.dtype))
        total = reduce_sum(wide, reduced, keepdims=True)
        mean = elementwise.retype(elementwise.div(total, count), x.dtype)
    return mean if keepdims else views.squeeze(mean, reduced)


def _mean_of_long_integers(x: Tensor, axes: Sequence[int], count: Dim) -> Tensor:
    """Long division of a sum in two digits of 32 bits, as no type holds the sum itself."""
    high, low = (reduce_sum(digit, axes, keepdims=True) for digit in (x >> 32, x & 0xFFFFFFFF))
    carried = high % count
    rest = (cast(carried, "uint64") << 32) + cast(low, "uint64")
    floor = ((high - carried) / count << 32) + cast(rest / count, x.dtype)
    return floor + cast((floor < 0) & ~equal(rest % count, 0), x.dtype)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from `shape` by summing."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.rank - len(shape)) + shape
    axes = [axis for axis, extent in enumerate(padded) if extent == 1 and x.shape[axis] != 1]
    total = reduce_sum(x, axes, keepdims=True) if axes else x
    return total if total.shape == shape else views.reshape(total, shape)


@primitive("CumSum", Kind.OPAQUE)
def CUMULATIVE_SUM(x: Tensor, *, axis: int) -> TensorType:
    return _numbers("CumSum", x).type


@primitive("CumProd", Kind.OPAQUE)
def CUMULATIVE_PRODUCT(x: Tensor, *, axis: int) -> TensorType:
    return _numbers("CumProd", x).type


CUMULATIVE_SUM.meaning(lambda x, *, axis: np.cumsum(widened(x), axis).astype(x.dtype))
CUMULATIVE_PRODUCT.meaning(lambda x, *, axis: np.cumprod(widened(x), axis).astype(x.dtype))


def cumsum(x: Tensor, axis: int = 0) -> Tensor:
    return apply(CUMULATIVE_SUM, x, axis=normalize_axis(axis, x.rank))


def cumprod(x: Tensor, axis: int = 0) -> Tensor:
    return apply(CUMULATIVE_PRODUCT, x, axis=normalize_axis(axis, x.rank))


def _sum_of_rest(x: Tensor, axis: int) -> Tensor:
    return views.flip(cumsum(views.flip(x, axis), axis), axis)


CUMULATIVE_SUM.gradient(lambda gradient, result, x, *, axis: (_sum_of_rest(gradient, axis),))


@CUMULATIVE_PRODUCT.gradient
def _(gradient: Tensor, result: Tensor, x: Tensor, *, axis: int) -> tuple[Tensor]:
    # Past the first zero nothing has an effect; the zero itself is treated as a one.
    zero = equal(x, 0)
    first = zero & equal(cumsum(cast(zero, INT32), axis), 1)
    at_zero = _sum_of_rest(gradient * cumprod(where(first, 1, x), axis), axis)
    return (where(first, at_zero, _sum_of_rest(gradient * result, axis) / where(zero, 1, x)),)


@primitive("TopIndices", Kind.OPAQUE, differentiable=False)
def TOP_INDICES(x: Tensor, *, count: Dim, largest: bool) -> TensorType:
    """Positions of the best elements of each row, best first. NaN is largest; ties keep order."""
    if x.rank == 0 or not (guard(count, ">=", 0) and guard(count, "<=", x.shape[-1])):
        raise ShapeError(f"cannot take the top {count} of {x.describe()}")
    return TensorType(INT64, (*x.shape[:-1], count))


@TOP_INDICES.meaning
def _(x: Array, *, count: int, largest: bool) -> Array:
    if not largest:
        return np.argsort(widened(x), kind="stable")[..., :count]
    backwards = np.argsort(widened(x)[..., ::-1], kind="stable")[..., ::-1]
    return np.asarray(x.shape[-1] - 1 - backwards[..., :count])


def top_indices(x: Tensor, count: Dim, axis: int = -1, *, largest: bool = True) -> Tensor:
    rows = views.move_axis(x, axis, -1)
    return views.move_axis(apply(TOP_INDICES, rows, count=count, largest=largest), -1, axis)
