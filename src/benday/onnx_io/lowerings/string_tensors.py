"""The general operators, where they are given strings. `by_positions` serves the rarer ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benday.errors import InputError, ModelError, ShapeError
from benday.ir.types import (
    BOOL,
    FLOAT64,
    INT64,
    STRING,
    Array,
    DType,
    extreme,
    is_float,
    largest_finite,
)
from benday.onnx_io.file.tensors import element_type
from benday.onnx_io.importer.registry import runs_on_text
from benday.onnx_io.lowerings.host import unique
from benday.onnx_io.objects import is_text, spelled, strings_at
from benday.ops.apply import normalize_axes, normalize_axis


def check_text(*tensors: Any) -> None:
    for x in tensors:
        if not is_text(x):
            given = x.dtype.name if isinstance(x, np.ndarray) else "a sequence or a map"
            raise ModelError(f"it needs strings here, not {given}", hint="cast the input first")


def broadcast(*tensors: Array) -> Sequence[Array]:
    try:
        return np.broadcast_arrays(*tensors)
    except ValueError:
        raise ShapeError(f"cannot broadcast {[list(x.shape) for x in tensors]} together") from None


def _integers(given: Array | Sequence[int]) -> list[int]:
    if isinstance(given, np.ndarray) and given.dtype.kind not in "iu":
        raise ModelError(f"sizes and axes must be integers, not {given.dtype.name}")
    return [int(number) for number in np.ravel(given)]


@runs_on_text("Constant", prepares=True)
def constant(**given: Any) -> Callable[[], Array]:
    (value,) = given.values()
    return functools.partial(np.asarray, np.array(value, STRING))


@runs_on_text("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], INT64)


@runs_on_text("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, INT64)


@runs_on_text("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    wanted = _integers(shape)
    try:
        if min(wanted, default=0) >= -1:
            return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(wanted)])
    except (IndexError, ValueError):
        pass
    raise ShapeError(f"cannot reshape strings of the shape {list(x.shape)} to {wanted}")


@runs_on_text("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@runs_on_text("Squeeze")
def squeeze(x: Array, given: Array | None = None, *, axes: Sequence[int] = ()) -> Array:
    if given is None and not axes:
        return x.squeeze()
    chosen = {normalize_axis(n, x.ndim) for n in _integers(axes if given is None else given)}
    if any(x.shape[axis] != 1 for axis in chosen):
        raise ShapeError(f"the axes {sorted(chosen)} of {list(x.shape)} must have size 1")
    return x.squeeze(tuple(chosen))


@runs_on_text("Unsqueeze")
def unsqueeze(x: Array, given: Array | None = None, *, axes: Sequence[int] = ()) -> Array:
    added = _integers(axes if given is None else given)
    return np.expand_dims(x, tuple(normalize_axes(added, x.ndim + len(added))))


@runs_on_text("Transpose")
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    if perm is not None and sorted(perm) != list(range(x.ndim)):
        raise ShapeError(f"perm {perm} does not order the axes of the shape {list(x.shape)}")
    return x.transpose(perm)


@runs_on_text("Concat")
def concat(*pieces: Array, axis: int) -> Array:
    check_text(*pieces)
    try:
        return np.concatenate(pieces, normalize_axis(axis, pieces[0].ndim))
    except ValueError:
        shapes = [list(x.shape) for x in pieces]
        raise ShapeError(f"cannot join the shapes {shapes} on axis {axis}") from None


@runs_on_text("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, x.ndim)
    check_indices(indices, -x.shape[axis], x.shape[axis])
    return np.asarray(x.take(indices, axis), STRING)


def check_indices(indices: Array, low: int, end: int) -> None:
    for index in _integers(indices):
        if not low <= index < end:
            raise InputError(f"index {index} is out of the range [{low}, {end - 1}]")


@runs_on_text("Equal")
def equal(left: Array, right: Array) -> Array:
    check_text(left, right)
    return np.asarray(np.equal(*broadcast(left, right)), BOOL)


@runs_on_text("Where")
def where(condition: Array, chosen: Array, other: Array) -> Array:
    check_text(chosen, other)
    if condition.dtype != BOOL:
        raise ModelError(f"the condition must be boolean, not {condition.dtype.name}")
    condition, chosen, other = broadcast(condition, chosen, other)
    return np.where(condition, chosen, other)


@runs_on_text("Unique")
def unique_strings(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    table, ranks = np.unique(x.ravel(), return_inverse=True)
    kept, *others = unique(ranks.reshape(x.shape), axis=axis, sorted=sorted)
    return strings_at(table, kept), *others


@runs_on_text("Cast")
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return converted(x, element_type(to), saturate)


@runs_on_text("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return converted(x, like.dtype, saturate)


def converted(x: Array, dtype: DType, saturate: int = 1) -> Array:
    """From strings or to them."""
    if x.dtype == dtype:
        return x
    if dtype == STRING:
        narrow = x.dtype.kind not in "biuf"
        return spelled(x.astype(FLOAT64 if is_float(x.dtype) else INT64) if narrow else x)
    check_text(x)
    numbers = [_parsed(text, dtype) for text in x.ravel().tolist()]
    if not is_float(dtype):
        return np.array(numbers, dtype).reshape(x.shape)
    wide = np.array(numbers, FLOAT64).reshape(x.shape)
    if saturate and dtype.name.startswith("float8"):
        wide = wide.clip(-largest_finite(dtype), largest_finite(dtype))
    return wide.astype(dtype)


def _parsed(text: str, dtype: DType) -> float:
    try:
        # Python alone reads underscores, and the digits of other scripts.
        if text.isascii() and "_" not in text:
            if is_float(dtype):
                return float(text)
            number = int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))
            low, high = (extreme(dtype, highest=end) for end in (False, True))
            if dtype == BOOL or low <= number <= high:
                return number
    except (ValueError, OverflowError):
        pass
    raise InputError(f"cannot read {text!r:.60} as {dtype.name}", hint="feed a decimal number")
