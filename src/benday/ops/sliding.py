"""Sliding windows over the last axes, from which pooling and depthwise convolution are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from benday.errors import ShapeError
from benday.ir.dimensions import Dim, Shape, guard
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.strides import Strided
from benday.ir.types import Array, TensorType
from benday.ops import views
from benday.ops.apply import apply, as_dims
from benday.ops.elementwise import widened
from benday.ops.reductions import REDUCE_MAX

Steps = tuple[int, ...]


def window_count(extent: Dim, size: Dim, stride: int, dilation: int) -> Dim:
    """How many whole windows fit."""
    if stride < 1 or dilation < 1 or not guard(size, ">=", 1):
        raise ShapeError("window sizes, strides and dilations must be positive")
    count = (extent - (size - 1) * dilation - 1) // stride + 1
    if not guard(count, ">=", 0):
        raise ShapeError(
            f"a window of {size} with dilation {dilation} does not fit a padded size of {extent}",
            hint="use a larger input, or more padding",
        )
    return count


@primitive("Windows", Kind.VIEW)
def WINDOWS(x: Tensor, *, sizes: Shape, strides: Steps, dilations: Steps) -> TensorType:
    """[..., *extents] as [..., *positions, *sizes]."""
    lead = x.rank - len(sizes)
    if lead < 0 or not len(sizes) == len(strides) == len(dilations):
        raise ShapeError(f"windows of {list(sizes)} do not fit {x.describe()}")
    counts = map(window_count, x.shape[lead:], sizes, strides, dilations)
    return TensorType(x.dtype, (*x.shape[:lead], *counts, *sizes))


def _places(shape: Sequence[int], strides: Steps, dilations: Steps) -> tuple[Any, ...]:
    """For windows of this shape, the NumPy index of each element in their source."""
    rank = len(strides)
    grids = np.indices(shape[len(shape) - 2 * rank :], sparse=True)
    return (..., *(grids[a] * strides[a] + grids[rank + a] * dilations[a] for a in range(rank)))


@WINDOWS.meaning
def window_array(x: Array, *, sizes: Steps, strides: Steps, dilations: Steps) -> Array:
    extents = x.shape[x.ndim - len(sizes) :]
    counts = [int(count) for count in map(window_count, extents, sizes, strides, dilations)]
    return np.asarray(x[_places([*counts, *sizes], strides, dilations)])


@WINDOWS.strides
def _(strided: Strided, x: Tensor, *, sizes: Shape, strides: Steps, dilations: Steps) -> Strided:
    lead = x.rank - len(sizes)
    spatial = strided.strides[lead:]
    counts = map(window_count, x.shape[lead:], sizes, strides, dilations)
    outer = [0 if n == 1 else a * b for n, a, b in zip(counts, spatial, strides, strict=True)]
    inner = [0 if n == 1 else a * b for n, a, b in zip(sizes, spatial, dilations, strict=True)]
    return Strided(strided.root, strided.offset, (*strided.strides[:lead], *outer, *inner))


@WINDOWS.gradient
def _(gradient: Tensor, result: Tensor, x: Tensor, *, sizes: Shape, **steps: Any) -> tuple[Tensor]:
    return (apply(OVERLAP_ADD, gradient, extents=x.shape[x.rank - len(sizes) :], **steps),)


def windows(
    x: Tensor, sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    sizes, lead = as_dims(sizes), x.rank - len(sizes)
    attributes = {"sizes": sizes, "strides": as_dims(strides), "dilations": as_dims(dilations)}
    if sizes != attributes["strides"] or any(dilation != 1 for dilation in dilations):
        return apply(WINDOWS, x, **attributes)
    # Windows that tile their source are a reshape, whose gradient is a view too.
    typed = WINDOWS.type_rule(x, **attributes)
    assert isinstance(typed, TensorType)
    pairs = list(zip(typed.shape[lead : x.rank], sizes, strict=True))
    for axis, (count, size) in enumerate(pairs, lead):
        if count * size != x.shape[axis]:
            x = views.narrow(x, axis, 0, count * size)
    tiled = views.reshape(x, [*x.shape[:lead], *(extent for pair in pairs for extent in pair)])
    order = [*range(lead), *range(lead, tiled.rank, 2), *range(lead + 1, tiled.rank, 2)]
    return views.transpose(tiled, order)


@primitive("OverlapAdd", Kind.INDEXED)
def OVERLAP_ADD(x: Tensor, *, extents: Shape, strides: Steps, dilations: Steps) -> TensorType:
    """The windows `x` laid back over a source of `extents`, and summed where they overlap."""
    return TensorType(x.dtype, (*x.shape[: x.rank - 2 * len(extents)], *extents))


@OVERLAP_ADD.meaning
def _(x: Array, *, extents: Steps, strides: Steps, dilations: Steps) -> Array:
    wide = widened(x)
    result = np.zeros((*x.shape[: x.ndim - 2 * len(extents)], *extents), wide.dtype)
    np.add.at(result, _places(x.shape, strides, dilations), wide)
    return result.astype(x.dtype)


@OVERLAP_ADD.gradient
def _(
    gradient: Tensor, result: Tensor, x: Tensor, *, extents: Shape, **steps: Any
) -> tuple[Tensor]:
    return (apply(WINDOWS, gradient, sizes=x.shape[x.rank - len(extents) :], **steps),)


def window_maximum(framed: Tensor, rank: int) -> Tensor:
    """The largest element of each window. Of equal ones, the first gets the gradient."""
    axes = tuple(range(framed.rank - rank, framed.rank))
    return views.squeeze(apply(REDUCE_MAX, framed, axes=axes, first=True), axes)
