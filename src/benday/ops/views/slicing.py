"""Views that take a part or make a larger whole, each the other's gradient: Slice, Concat, Pad."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import (
    Dim,
    Shape,
    ceiling_divide,
    guard,
    prove,
    running_totals,
)
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.strides import Strided
from benday.ir.types import Array, TensorType
from benday.ops.aliases import view
from benday.ops.apply import (
    apply,
    as_dims,
    as_whole,
    common_dtype,
    normalize_axes,
    normalize_axis,
    same_shape,
)
from benday.ops.sparse import Sliced
from benday.ops.views.identities import unchanged
from benday.ops.views.reshaping import check_shape, placed


@primitive("Slice", Kind.VIEW)
def SLICE(x: Tensor, *, starts: Shape, steps: tuple[int, ...], shape: Shape) -> TensorType:
    """Element i is x[starts + i * steps]. Whoever applies it keeps that inside `x`."""
    return TensorType(x.dtype, shape)


def numpy_slices(starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Any:
    ends = [start + n * step for start, step, n in zip(starts, steps, shape, strict=True)]
    return tuple(
        builtins.slice(start, end if end >= 0 else None, step) if n else builtins.slice(0)
        for start, end, step, n in zip(starts, ends, steps, shape, strict=True)
    )


SLICE.meaning(lambda x, *, starts, steps, shape: x[numpy_slices(starts, steps, shape)])


@SLICE.strides
def _(strided: Strided, x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Strided:
    offset = strided.offset + sum(a * b for a, b in zip(starts, strided.strides, strict=True))
    strides = (a * b for a, b in zip(steps, strided.strides, strict=True))
    return placed(strided.root, offset, strides, shape)


@SLICE.gradient
def _(
    gradient: Tensor, result: Tensor, x: Tensor, *, starts: Shape, steps: tuple[int, ...], **_: Any
) -> tuple[Sliced | None]:
    return (Sliced(gradient, starts, steps) if guard(result.size, ">", 0) else None,)


def slice(
    x: Tensor,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
    *,
    inplace: bool = False,
) -> Tensor:
    """A range on each of `axes`. Negative bounds count from the end, and all are clamped."""
    axes = normalize_axes(range(len(starts)) if axes is None else axes, x.rank)
    steps = [1] * len(axes) if steps is None else [as_whole("a step", step) for step in steps]
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ShapeError(
            f"cannot slice {x.describe()}: starts, ends, axes and steps must have one length, "
            "and no step may be 0"
        )
    first: list[Dim] = [0] * x.rank
    strides, shape = [1] * x.rank, list(x.shape)
    for start, end, axis, step in zip(as_dims(starts), as_dims(ends), axes, steps, strict=True):
        extent = x.shape[axis]
        if step > 0:
            start, end = _clamp(start, extent, 0, extent), _clamp(end, extent, 0, extent)
        else:
            start, end = _clamp(start, extent, 0, extent - 1), _clamp(end, extent, -1, extent - 1)
        span = (end - start) * (1 if step > 0 else -1)
        shape[axis] = ceiling_divide(span, abs(step)) if guard(span, ">=", 0) else 0
        first[axis] = start if shape[axis] != 0 else 0
        strides[axis] = step if shape[axis] not in (0, 1) else 1
    return view(
        SLICE, x, inplace=inplace, starts=tuple(first), steps=tuple(strides), shape=tuple(shape)
    )


def _clamp(position: Dim, extent: Dim, low: int, high: Dim) -> Dim:
    if prove(position, ">=", high) and prove(position, ">=", 0):
        return high
    if guard(position, "<", 0):
        position = position + extent if guard(position + extent, ">=", low) else low
    return position if guard(position, "<=", high) else high


def narrow(x: Tensor, axis: int, start: Dim, size: Dim) -> Tensor:
    """`size` elements from `start` on one axis. Unlike `slice`, it clamps nothing."""
    axis, (start, size) = normalize_axis(axis, x.rank), as_dims([start, size])
    if not all(guard(room, ">=", 0) for room in (start, size, x.shape[axis] - start - size)):
        raise ShapeError(f"axis {axis} of {x.describe()} has no {size} element(s) from {start} on")
    return _narrowed(x, axis, start, size)


def _narrowed(x: Tensor, axis: int, start: Dim, size: Dim) -> Tensor:
    starts = tuple(start if each == axis else 0 for each in range(x.rank))
    shape = tuple(size if each == axis else n for each, n in enumerate(x.shape))
    return apply(SLICE, x, starts=starts, steps=(1,) * x.rank, shape=shape)


def split(x: Tensor, sizes: Sequence[Dim], axis: int = 0) -> list[Tensor]:
    sizes, axis = as_dims(sizes), normalize_axis(axis, x.rank)
    *starts, total = running_totals(sizes)
    if not (guard(total, "==", x.shape[axis]) and all(guard(size, ">=", 0) for size in sizes)):
        raise ShapeError(f"cannot split axis {axis} of {x.describe()} into {list(sizes)}")
    return [_narrowed(x, axis, start, size) for start, size in zip(starts, sizes, strict=True)]


def flip(x: Tensor, axes: int | Sequence[int]) -> Tensor:
    flipped = normalize_axes(axes, x.rank)
    starts = tuple(n - 1 if axis in flipped and n != 0 else 0 for axis, n in enumerate(x.shape))
    steps = tuple(-1 if axis in flipped else 1 for axis in range(x.rank))
    return apply(SLICE, x, starts=starts, steps=steps, shape=x.shape)


@primitive("Concat", Kind.VIEW)
def CONCAT(*pieces: Tensor, axis: int) -> TensorType:
    head, tail = pieces[0].shape[:axis], pieces[0].shape[axis + 1 :]
    for piece in pieces:
        others = piece.shape[:axis] + piece.shape[axis + 1 :]
        if piece.rank != pieces[0].rank or not same_shape(others, head + tail):
            raise ShapeError(
                f"cannot join {pieces[0].describe()} and {piece.describe()} on axis {axis}",
                hint="all other axes must have equal sizes",
            )
    total = running_totals(piece.shape[axis] for piece in pieces)[-1]
    return TensorType(common_dtype(*pieces), (*head, total, *tail))


CONCAT.meaning(lambda *pieces, axis: np.concatenate(pieces, axis))


@CONCAT.gradient
def _(gradient: Tensor, result: Tensor, *pieces: Tensor, axis: int) -> list[Tensor]:
    return split(gradient, [piece.shape[axis] for piece in pieces], axis)


def concat(tensors: Sequence[Tensor], axis: int = 0, *, inplace: bool = False) -> Tensor:
    if not tensors:
        raise ShapeError("there is nothing to concatenate")
    return view(CONCAT, *tensors, inplace=inplace, axis=normalize_axis(axis, tensors[0].rank))


@primitive("Pad", Kind.VIEW)
def PAD(x: Tensor, *, low: Shape, shape: Shape, interior: Shape, value: Any) -> TensorType:
    """x[i] lies at low + i * (interior + 1), if that is inside `shape`. The rest is `value`."""
    check_shape(shape)
    return TensorType(x.dtype, shape)


@PAD.meaning
def _(x: Array, *, low: Any, shape: Any, interior: Any, value: Any) -> Array:
    result = np.full(shape, value).astype(x.dtype)
    places = [a + np.arange(n) * (b + 1) for a, b, n in zip(low, interior, x.shape, strict=True)]
    inside = [(place >= 0) & (place < n) for place, n in zip(places, shape, strict=True)]
    kept = [place[keep] for place, keep in zip(places, inside, strict=True)]
    result[np.ix_(*kept)] = x[np.ix_(*inside)]
    return result


@PAD.gradient
def _(
    gradient: Tensor, result: Tensor, x: Tensor, *, low: Shape, interior: Shape, **_: Any
) -> tuple[Tensor]:
    steps, zeros = tuple(gap + 1 for gap in interior), (0,) * x.rank
    spans = tuple(_span(n, gap) for n, gap in zip(x.shape, interior, strict=True))
    ends = zip(low, spans, result.shape, strict=True)
    if not all(prove(a, ">=", 0) and prove(a + span, "<=", n) for a, span, n in ends):
        back = tuple(-a for a in low)
        gradient, low = apply(PAD, gradient, low=back, shape=spans, interior=zeros, value=0), zeros
    return (apply(SLICE, gradient, starts=low, steps=steps, shape=x.shape),)


def _span(extent: Dim, gap: Dim) -> Dim:
    return extent if gap == 0 or guard(extent, "==", 0) else (extent - 1) * (gap + 1) + 1


def pad(
    x: Tensor,
    low: Sequence[Dim],
    high: Sequence[Dim],
    value: float = 0,
    *,
    interior: Sequence[int] | None = None,
) -> Tensor:
    """`x` with `value` before, after and between its elements. Negative amounts crop."""
    gaps = as_dims([0] * x.rank if interior is None else interior)
    if not len(low) == len(high) == len(gaps) == x.rank:
        raise ShapeError(f"padding {x.describe()} needs one amount for each axis and end")
    if not all(guard(gap, ">=", 0) for gap in gaps):
        raise ShapeError(f"the interior padding {list(gaps)} of {x.describe()} cannot be negative")
    if isinstance(value, Tensor):
        raise ModelError(
            f"cannot pad {x.describe()} with the tensor {value.describe()}",
            hint="give a number, or put the tensor in the padding with `where`",
        )
    low, high = as_dims(low), as_dims(high)
    if all(amount == 0 for amount in (*low, *high, *gaps)):
        return unchanged(x)
    amounts = zip(x.shape, low, high, gaps, strict=True)
    shape = tuple(_span(n, gap) + before + behind for n, before, behind, gap in amounts)
    return apply(PAD, x, low=low, shape=shape, interior=gaps, value=np.asarray(value).item())
