"""Operators that read or write at positions that a tensor gives."""

from __future__ import annotations

import typing

from benday import ops
from benday.errors import ShapeError
from benday.ir.dimensions import Shape, guard, pin
from benday.ir.graph import Tensor
from benday.ir.types import INT64, compute_dtype, is_float, is_integer
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings.common import (
    along,
    check_choice,
    check_rank,
    check_shape,
    positions,
    scalar,
)
from benday.ops.apply import common_dtype, normalize_axes, normalize_axis
from benday.ops.caches import cache_of
from benday.ops.folding import known_dims
from benday.ops.indexing import Combine, Follows

ScatterMode = Combine | typing.Literal["mean"]


@lowers("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    known = known_dims(indices) if indices.size == 1 and is_integer(indices.dtype) else None
    if known is not None:
        # One known position is a view.
        index, extent = known.flat[0], x.shape[axis]
        index = index + extent if guard(index, "<", 0) else index
        if guard(index, ">=", 0) and guard(index, "<", extent):
            shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
            return ops.reshape(ops.narrow(x, axis, index, 1), shape)
    return ops.take(x, indices, axis)


@lowers("GatherElements", since=11)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return ops.take_along_axis(x, indices, axis)


def _tuples(x: Tensor, indices: Tensor, batch: int) -> tuple[list[Tensor], Follows, Shape]:
    """How the tuples on the last axis of `indices` choose slices of `x`."""
    check_rank(indices, 1)
    depth, leading = pin(indices.shape[-1]), indices.shape[:-1]
    if not 0 <= batch < indices.rank or batch + depth > x.rank:
        raise ShapeError(f"{indices.describe()} cannot index {x.describe()} from axis {batch} on")
    check_shape("the indices", indices, x.shape[:batch] + indices.shape[batch:])
    rest = x.shape[batch + depth :]
    columns = ops.split(indices, [1] * depth, -1)
    spread = [ops.reshape(column, leading + (1,) * len(rest)) for column in columns]
    follows = (*range(batch), *[None] * depth, *range(len(leading), len(leading) + len(rest)))
    return spread, follows, leading + rest


@lowers("GatherND", since=11)
def gather_tuples(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return ops.gather(x, *_tuples(x, indices, batch_dims))


def _scatter(
    x: Tensor, updates: Tensor, indices: list[Tensor], follows: Follows, reduction: ScatterMode
) -> Tensor:
    check_choice("reduction", reduction, (*typing.get_args(Combine), "mean"))
    if reduction != "mean":
        return ops.scatter(x, updates, indices, follows, reduction=reduction)
    dtype = common_dtype(x, updates)
    wide = compute_dtype(dtype) if is_float(dtype) or dtype.itemsize == 8 else INT64
    own, given = ops.cast(x, wide), ops.cast(updates, wide)
    ones = [ops.broadcast(x.graph.constant(1, wide), each.shape) for each in (own, given)]
    total = ops.scatter(own, given, indices, follows, reduction="add")
    count = ops.scatter(ones[0], ones[1], indices, follows, reduction="add", checked=False)
    # Integers round down here, not toward zero.
    return ops.cast((total if is_float(dtype) else total - total % count) / count, dtype)


@lowers("ScatterND", since=11)
def scatter_tuples(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: ScatterMode = "none"
) -> Tensor:
    spread, follows, shape = _tuples(x, indices, 0)
    check_shape("the updates", updates, shape)
    return _scatter(x, updates, spread, follows, reduction)


@lowers("Scatter", since=9)
@lowers("ScatterElements", since=11)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: ScatterMode = "none"
) -> Tensor:
    check_rank(indices, x.rank, x.rank)
    check_shape("the updates", updates, indices.shape)
    axis = normalize_axis(axis, x.rank)
    follows = [None if each == axis else each for each in range(x.rank)]
    return _scatter(x, updates, [indices], tuple(follows), reduction)


@lowers("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    check_choice("mode", mode, ("linear", "circular"))
    check_rank(update, cache.rank, cache.rank)
    axis = normalize_axis(axis, cache.rank)
    if axis == 0:
        raise ShapeError("the sequence axis cannot be 0, which is the batch")
    wanted = (*cache.shape[:axis], update.shape[axis], *cache.shape[axis + 1 :])
    check_shape("the update", update, wanted)
    places = positions(update, axis)
    if starts is not None:
        check_shape("the write indices", starts, cache.shape[:1])
        places = places + along(starts, 0, cache.rank)
    held = cache_of(cache)
    if held and held.axis == axis and mode == "linear":
        starts = cache.graph.constant([0]) if starts is None else starts
        return held.written(update, starts).first_rows(cache.shape[axis], cache.dtype)
    if mode == "circular":
        places = places % cache.shape[axis]
    else:
        places = ops.require(places, places >= 0, "a write index is negative")
    follows = [None if each == axis else each for each in range(cache.rank)]
    return ops.scatter(cache, update, [places], follows)


@lowers("ReverseSequence", since=10)
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    batch_axis, time_axis = normalize_axes([batch_axis, time_axis], x.rank)
    length = along(checked_lengths(lengths, x, batch_axis, time_axis), batch_axis, x.rank)
    time = positions(x, time_axis)
    source = ops.where(time < length, length - 1 - time, time)
    follows = [None if axis == time_axis else axis for axis in range(x.rank)]
    return ops.gather(x, [source], follows, x.shape, checked=False)


def checked_lengths(lengths: Tensor, x: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """The length of each sequence of `x`, as int64."""
    check_shape("the sequence lengths", lengths, [x.shape[batch_axis]])
    lengths = ops.cast(lengths, INT64)
    inside = (lengths >= 0) & (lengths <= x.shape[time_axis])
    return ops.require(lengths, inside, "a sequence length is negative or beyond the time axis")


@lowers("Trilu", since=14)
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    check_rank(x, 2)
    diagonal, limit = positions(x, -1) - positions(x, -2), 0 if k is None else scalar(k)
    return ops.where(diagonal >= limit if upper else diagonal <= limit, x, 0)
