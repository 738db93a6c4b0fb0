"""Operators that NumPy computes between two segments. Most have shapes that depend on data."""

from __future__ import annotations

import numpy as np

from benday import ops
from benday.errors import InputError, ModelError, ShapeError
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT64, INT64, Array, is_float
from benday.onnx_io.importer.registry import NeedsPython, lowers, runs_on_host
from benday.ops import views
from benday.ops.apply import normalize_axis
from benday.ops.elementwise import CAST, widened
from benday.ops.folding import constant_value, evaluate


@runs_on_host("NonZero", shape=(0, None))
def non_zero(x: Array) -> Array:
    if not x.ndim:
        return np.zeros((0, int(x != 0)), INT64)
    return np.array(x.nonzero(), INT64)


@lowers("NonZero")
def known_non_zero(x: Tensor) -> Tensor:
    """Before opset 11, PyTorch writes `arange` as the NonZero of a ConstantOfShape."""
    if not isinstance(x, Tensor):
        raise ModelError("it takes a tensor, not a sequence or an absent optional")
    if (value := constant_value(x)) is not None:
        return x.graph.constant(non_zero(value))
    filler = _filler(x)
    if filler is None or not x.rank:
        raise NeedsPython("NumPy computes it between two native programs")
    if filler == 0:
        return x.graph.zeros(INT64, (x.rank, 0))
    rest, rows = ops.reshape(ops.iota(x.graph, x.size), (1, x.size)), []
    for extent in reversed(x.shape[1:]):
        rows.append(rest % extent)
        rest = rest / extent
    return ops.concat([rest, *reversed(rows)], 0)


def _filler(x: Tensor) -> Array | None:
    """The number that all of `x` repeats, if it is known to."""
    casts = []
    while op := x.produced_by(CAST, views.BROADCAST, views.IDENTITY, views.RESHAPE):
        casts += [op] * (op.primitive is CAST)
        x = op.inputs[0]
    value = constant_value(x) if x.size == 1 else None
    if value is None:
        return None
    for cast in reversed(casts):
        value = evaluate(CAST, [value], cast.attributes)
    return value.reshape(())


@runs_on_host("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.ndim != 1:
        raise ShapeError(f"the condition must be a vector, but has the shape {condition.shape}")
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = normalize_axis(axis, x.ndim)
    return x.take(np.flatnonzero(condition[: x.shape[axis]]), axis)


@runs_on_host("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = normalize_axis(axis, x.ndim)
    _, first, inverse, counts = np.unique(
        widened(x), True, True, True, axis=axis if x.ndim > 1 else None
    )
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), *(
        each.astype(INT64).reshape(-1) for each in (first, inverse, counts)
    )


def check_square(x: Array) -> None:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or not is_float(x.dtype):
        raise ShapeError(f"it takes square matrices of floats, not {x.dtype.name}{list(x.shape)}")


@runs_on_host("Det")
def determinant(x: Array) -> Array:
    check_square(x)
    return np.asarray(np.linalg.det(x.astype(FLOAT64))).astype(x.dtype)


def _setting(value: Array | None, default: float) -> float:
    if value is not None and value.size > 1:
        raise ShapeError(f"a limit must be one number, but has the shape {list(value.shape)}")
    return default if value is None or not value.size else value.item()


@runs_on_host("NonMaxSuppression", shape=(None, 3))
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ShapeError(f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}")
    if center_point_box not in (0, 1):
        raise ModelError(f"center_point_box cannot be {center_point_box}", hint="use 0 or 1")
    limit, overlap = _setting(most, 0), _setting(iou_threshold, 0)
    if not 0 <= overlap <= 1:
        raise InputError(f"the IoU threshold is {overlap}, but must be from 0 to 1")
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    floor = _setting(score_threshold, np.nan)
    eligible = np.ones(scores.shape, bool) if np.isnan(floor) else scores > floor
    selected = []
    for batch, category in np.argwhere(eligible.any(axis=2)).tolist():
        candidates = np.flatnonzero(eligible[batch, category])
        order = candidates[np.argsort(-scores[batch, category, candidates], kind="stable")]
        kept = _survivors(low[batch, order], high[batch, order], limit, overlap)
        selected += [(batch, category, box) for box in order[kept].tolist()]
    return np.array(selected, INT64).reshape(-1, 3)


def _survivors(low: Array, high: Array, limit: float, overlap: float) -> list[int]:
    """The boxes, given best first, that no better survivor overlaps too much."""
    areas = (high - low).prod(axis=1)
    kept: list[int] = []
    rest = np.arange(len(areas))
    while rest.size and len(kept) < limit:
        best, rest = rest[0], rest[1:]
        kept.append(int(best))
        sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
        shared = np.maximum(sides, 0).prod(axis=1)
        rest = rest[~(shared / (areas[best] + areas[rest] - shared) > overlap)]
    return kept
