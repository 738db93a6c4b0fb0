"""Gather, scatter and counting.

Gather and Scatter are each other's gradient and share one description. `follows` has an entry for
each axis of the data: the axis of the gathered tensor (or of the updates) that it runs along with,
or None if the next index tensor chooses its position. Index tensors broadcast against the gathered
tensor. Negative indices count from the end. An index out of range fails the run if `checked`, and
is otherwise clamped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from benday.errors import InputError, ModelError, ShapeError
from benday.ir.dimensions import Dim, Shape, guard, product
from benday.ir.graph import Graph, Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import INT64, Array, DType, TensorType, as_dtype, is_integer
from benday.ops import views
from benday.ops.aliases import written
from benday.ops.apply import (
    apply,
    apply_in,
    as_dims,
    broadcast_shapes,
    common_dtype,
    normalize_axis,
    same_shape,
)
from benday.ops.elementwise import bitcast, cast, equal, where
from benday.ops.folding import from_dims
from benday.ops.sparse import Gathered

Follows: TypeAlias = tuple[int | None, ...]
Combine: TypeAlias = Literal["none", "add", "mul", "max", "min"]

_COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scope(graph: Graph) -> Graph:
    return graph.ir._scopes[-1] if graph.ir._scopes else graph


@primitive("Iota", Kind.INDEXED, differentiable=False)
def IOTA(*, size: Dim, dtype: DType) -> TensorType:
    if not guard(size, ">=", 0):
        raise ShapeError(f"cannot count to {size}")
    return TensorType(dtype, (size,))


IOTA.meaning(lambda *, size, dtype: np.arange(size).astype(dtype))


def iota(graph: Graph, size: Dim, dtype: Any = INT64) -> Tensor:
    """0, 1, ... up to `size`."""
    attributes = {"size": as_dims([size])[0], "dtype": as_dtype(dtype)}
    return apply_in(_scope(graph), IOTA, [], attributes)[0]


def dimensions(graph: Graph, values: Dim | Sequence[Dim], dtype: Any = INT64) -> Tensor:
    """A scalar or a vector that holds dimensions, such as a tensor's shape."""
    return from_dims(_scope(graph), np.array(values, dtype=object), as_dtype(dtype))


def _check_indices(x: Tensor, indices: Sequence[Tensor], follows: Follows, shape: Shape) -> None:
    if len(follows) != x.rank or follows.count(None) != len(indices):
        raise ShapeError(f"{len(indices)} index tensors do not fit {x.describe()}")
    if not all(axis is None or 0 <= axis < len(shape) for axis in follows):
        raise ShapeError(f"follows={list(follows)} names an axis that {list(shape)} lacks")
    views.check_shape(shape)
    for index in indices:
        if not is_integer(index.dtype):
            raise ModelError(f"the indices {index.describe()} must be integers")
        if not same_shape(broadcast_shapes(index.shape, shape), shape):
            raise ShapeError(f"the indices {index.describe()} do not fit the shape {list(shape)}")
    for extent, axis in zip(x.shape, follows, strict=True):
        if axis is not None and not guard(shape[axis], "<=", extent):
            raise ShapeError(f"axis {axis} of {list(shape)} reaches beyond {x.describe()}")


def _positions(
    x: Array, indices: Sequence[Array], follows: Follows, shape: Sequence[int], checked: bool
) -> tuple[Array, ...]:
    grids, given, result = np.indices(shape, sparse=True), iter(indices), []
    for extent, axis in zip(x.shape, follows, strict=True):
        position = np.broadcast_to(next(given) if axis is None else grids[axis], shape)
        if axis is None:
            position = position.astype(np.int64)
            wrong = position[(position < -extent) | (position >= extent)]
            if wrong.size and (checked or not extent):
                raise InputError(f"index {wrong[0]} is out of the range [{-extent}, {extent - 1}]")
            position = np.clip(np.where(position < 0, position + extent, position), 0, extent - 1)
        result.append(position)
    return tuple(result)


@primitive("Gather", Kind.INDEXED)
def GATHER(
    x: Tensor, *indices: Tensor, follows: Follows, shape: Shape, checked: bool
) -> TensorType:
    _check_indices(x, indices, follows, shape)
    return TensorType(x.dtype, shape)


@GATHER.meaning
def _(x: Array, *indices: Array, follows: Follows, shape: Any, checked: bool) -> Array:
    picked = x[_positions(x, indices, follows, shape, checked)]
    return np.broadcast_to(np.asarray(picked, dtype=x.dtype), shape)


@GATHER.gradient
def _(
    gradient: Tensor, result: Tensor, x: Tensor, *indices: Tensor, follows: Follows, **_: Any
) -> list[Gathered | None]:
    return [Gathered(gradient, indices, follows), *[None] * len(indices)]


def gather(
    x: Tensor,
    indices: Sequence[Tensor],
    follows: Sequence[int | None],
    shape: Sequence[Dim],
    *,
    checked: bool = True,
) -> Tensor:
    dims = as_dims(shape)
    settled = [views.aligned_to(index, dims) for index in indices]
    return apply(GATHER, x, *settled, follows=tuple(follows), shape=dims, checked=checked)


def _whole_slices(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, Follows, Shape]:
    axis = normalize_axis(axis, x.rank)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    follows = (*range(axis), None, *range(axis + indices.rank, len(shape)))
    trailing = (1,) * (x.rank - axis - 1) if indices.rank else ()
    spread = views.reshape(indices, indices.shape + trailing) if trailing else indices
    return spread, follows, shape


def take(x: Tensor, indices: Tensor, axis: int = 0, *, checked: bool = True) -> Tensor:
    """Whole slices of `x` at `indices` on one axis, as `numpy.take`."""
    spread, follows, shape = _whole_slices(x, indices, axis)
    return gather(x, [spread], follows, shape, checked=checked)


def take_along_axis(x: Tensor, indices: Tensor, axis: int, *, checked: bool = True) -> Tensor:
    if indices.rank != x.rank:
        raise ShapeError(f"{indices.describe()} must have the rank of {x.describe()}")
    axis = normalize_axis(axis, x.rank)
    follows = [None if each == axis else each for each in range(x.rank)]
    return gather(x, [indices], follows, indices.shape, checked=checked)


@primitive("Scatter", Kind.UPDATE)
def SCATTER(
    x: Tensor, updates: Tensor, *indices: Tensor, follows: Follows, reduction: str, checked: bool
) -> TensorType:
    """Updates that meet at one element are combined in the order of their indices."""
    if reduction != "none" and reduction not in _COMBINE:
        raise ModelError(f"unknown reduction {reduction!r}", hint="use none, add, mul, max or min")
    _check_indices(x, indices, follows, updates.shape)
    return TensorType(common_dtype(x, updates), x.shape)


@SCATTER.meaning
def _(
    x: Array, updates: Array, *indices: Array, follows: Follows, reduction: str, checked: bool
) -> Array:
    result = x.flatten()
    places = _positions(x, indices, follows, updates.shape, checked)
    flat = np.zeros(updates.shape, np.int64)
    for place, extent in zip(places, x.shape, strict=True):
        flat = flat * extent + place
    if reduction == "none":
        result[np.ravel(flat)] = updates.ravel()
    else:
        _COMBINE[reduction].at(result, np.ravel(flat), updates.ravel())
    return result.reshape(x.shape)


@SCATTER.gradient
def _(
    gradient: Tensor, result: Tensor, x: Tensor, updates: Tensor, *indices: Tensor, **given: Any
) -> list[Tensor | None]:
    graph, follows, reduction = gradient.graph, given["follows"], given["reduction"]

    def at_updates(tensor: Tensor) -> Tensor:
        return gather(tensor, indices, follows, updates.shape, checked=False)

    def merged(base: Tensor, values: Tensor, how: Combine) -> Tensor:
        return scatter(base, values, indices, follows, reduction=how, checked=False)

    if reduction == "add":
        pair = gradient, at_updates(gradient)
    elif reduction == "none":
        reaching, meeting = at_updates(gradient), [*updates.shape]
        for axis in follows:
            if axis is not None:
                meeting[axis] = 1
        if any(extent != 1 for extent in meeting):
            # Of several updates to one element, only the last has an effect. To find it, each
            # leaves its number in the gradient, in the places that are about to be cleared.
            counting = np.dtype(f"int{8 * gradient.dtype.itemsize}")
            turn = views.reshape(iota(graph, product(meeting), counting), meeting)
            marks = views.broadcast(bitcast(turn, gradient.dtype), updates.shape)
            gradient = merged(gradient, marks, "none")
            last = equal(bitcast(at_updates(gradient), counting), turn)
            reaching = where(last, views.after(reaching, gradient), 0)
        pair = merged(gradient, graph.zeros(x.dtype, updates.shape), "none"), reaching
    elif reduction == "mul":
        zero = equal(updates, 0)
        safe, counted = where(zero, 1, updates), cast(zero, INT64)
        alone = equal(at_updates(merged(graph.zeros(INT64, x.shape), counted, "add")), counted)
        others = at_updates(gradient * merged(x, safe, "mul")) / safe
        pair = merged(gradient, updates, "mul"), where(alone, others, 0)
    else:
        own = cast(equal(x, result), x.dtype)
        won = cast(equal(updates, at_updates(result)), x.dtype)
        share = gradient / merged(own, won, "add")
        pair = own * share, won * at_updates(share)
    return [*pair, *[None] * len(indices)]


def scatter(
    x: Tensor,
    updates: Tensor,
    indices: Sequence[Tensor],
    follows: Sequence[int | None] | None = None,
    *,
    reduction: Combine = "none",
    checked: bool = True,
    inplace: bool = False,
) -> Tensor:
    """`x` with `updates` put at `indices`. By default there is one index tensor for each axis."""
    settled = [views.aligned_to(index, updates.shape) for index in indices]
    axes = (None,) * x.rank if follows is None else tuple(follows)
    new = apply(SCATTER, x, updates, *settled, follows=axes, reduction=reduction, checked=checked)
    # An empty result gets no kernel, so no run would report this.
    if checked and 0 in x.shape and guard(updates.size, ">", 0):
        raise InputError(
            f"every index is out of range, since {x.describe()} is empty",
            hint=f"give it room for the updates, {updates.describe()}, or give no indices",
        )
    return written(x, new, inplace)


def put(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    *,
    reduction: Combine = "none",
    checked: bool = True,
    inplace: bool = False,
) -> Tensor:
    """`x` with `updates` in the slices that `take(x, indices, axis)` would read."""
    spread, follows, shape = _whole_slices(x, indices, axis)
    full = updates if updates.shape == shape else views.broadcast(updates, shape)
    return scatter(
        x, full, [spread], follows, reduction=reduction, checked=checked, inplace=inplace
    )


@primitive("UpdateSlice", Kind.UPDATE)
def UPDATE_SLICE(x: Tensor, update: Tensor, *, starts: Shape, steps: Shape) -> TensorType:
    """`x` with `update` in the place of a Slice, which whoever applies it keeps inside `x`."""
    return TensorType(common_dtype(x, update), x.shape)


@UPDATE_SLICE.meaning
def _(x: Array, update: Array, *, starts: Any, steps: Any) -> Array:
    result = x.copy()
    result[views.numpy_slices(starts, steps, update.shape)] = update
    return result


@UPDATE_SLICE.gradient
def _(
    gradient: Tensor, result: Tensor, x: Tensor, update: Tensor, *, starts: Shape, steps: Shape
) -> tuple[Tensor, Tensor]:
    kept = update_slice(gradient, gradient.graph.zeros(x.dtype, update.shape), starts, steps)
    return kept, apply(views.SLICE, gradient, starts=starts, steps=steps, shape=update.shape)


def update_slice(x: Tensor, update: Tensor, starts: Shape, steps: Shape) -> Tensor:
    return apply(UPDATE_SLICE, x, update, starts=starts, steps=steps)


@primitive("FirstEqual", Kind.OPAQUE, differentiable=False)
def FIRST_EQUAL(x: Tensor) -> TensorType:
    """For each element of a vector of int64, the first position that holds the same number."""
    if x.rank != 1 or x.dtype != INT64:
        raise ShapeError(f"{x.describe()} is no vector of int64")
    return x.type


@FIRST_EQUAL.meaning
def _(x: Array) -> Array:
    _, first, groups = np.unique(x, return_index=True, return_inverse=True)
    return np.asarray(first[groups], np.int64)
