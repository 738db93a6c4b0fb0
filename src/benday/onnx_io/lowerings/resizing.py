"""Resize and Upsample, as weighted gathers along one axis after another."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from benday import ops
from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import Dim, ceiling_divide, guard, prove
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array, DType, is_float
from benday.onnx_io.importer.registry import Node, fixed, lowers, sizes
from benday.onnx_io.lowerings.common import along, check_choice, check_length, check_shape, clamp
from benday.onnx_io.lowerings.shapes import repeat
from benday.ops.apply import normalize_axes
from benday.ops.views import straight_through

_HALF_PIXEL = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_TRANSFORMS = (
    *_HALF_PIXEL,
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_TIE = 1e-6
"""A place this near the middle of two elements is a tie that a rounded scale has moved."""
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda place: _up_if(place, place - ops.floor(place) > 0.5 + _TIE),
    "round_prefer_ceil": lambda place: _up_if(place, place - ops.floor(place) >= 0.5 - _TIE),
    "floor": ops.floor,
    "ceil": ops.ceil,
}


def _up_if(place: Tensor, condition: Tensor) -> Tensor:
    return ops.where(condition, ops.ceil(place), ops.floor(place))


class _Axis(NamedTuple):
    """An axis that becomes `length` long. Its scale is `stretched / original`."""

    axis: int
    length: Dim
    stretched: Dim
    original: Dim
    region: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class _Method:
    """The attributes that say how to interpolate, under the spec's names."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    antialias: int = 0

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, ("nearest", "linear", "cubic"))
        check_choice("nearest_mode", self.nearest_mode, _ROUNDINGS)
        check_choice(
            "coordinate_transformation_mode", self.coordinate_transformation_mode, _TRANSFORMS
        )

    def weight(self, distance: Tensor) -> Tensor:
        if self.mode == "linear":
            return clamp(1 - distance, 0)
        a = self.cubic_coeff_a
        near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * a
        return ops.where(distance <= 1, near, ops.where(distance < 2, far, 0))


@lowers("Upsample", since=1)
def upsample_1(x: Tensor, *, height_scale: float, width_scale: float, **mode: str) -> Tensor:
    return upsample_7(x, scales=[1, 1, height_scale, width_scale], **mode)


@lowers("Upsample", since=7)
def upsample_7(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return _upsample(x, _ratios(np.array(scales)).tolist(), mode)


def _upsample(x: Tensor, ratios: Sequence[Dim], mode: str) -> Tensor:
    for change in _by_ratios(x, range(x.rank), ratios):
        # The spec is silent on rounding here. This is what runtimes settled on.
        rounding = "floor" if guard(change.stretched, ">=", change.original) else "ceil"
        x = _resize(x, [change], _Method(mode.removeprefix("bi"), "asymmetric", rounding))
    return x


@lowers("Upsample", since=9)
@lowers("Resize", since=10)
def resize_10(x: Tensor, scales: Tensor, *, node: Node, mode: str = "nearest") -> Tensor:
    return _upsample(x, _ratios_of(scales, node), mode)


@lowers("Resize", since=11)
def resize_11(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    node: Node,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Tensor:
    method, chosen = _Method(**attributes), normalize_axes(axes or None, x.rank)
    # Opset 11 has no way to leave an input out but an empty tensor.
    if lengths is not None and lengths.size != 0:
        changes = _by_sizes(x, chosen, sizes(lengths), keep_aspect_ratio_policy)
    elif scales is not None and scales.size != 0:
        changes = _by_ratios(x, chosen, _ratios_of(scales, node))
    else:
        raise ModelError("it needs either scales or sizes")
    if method.coordinate_transformation_mode == "tf_crop_and_resize":
        if roi is None:
            raise ModelError("tf_crop_and_resize needs the input roi")
        check_shape("roi", roi, [2 * len(chosen)])
        ends = ops.split(ops.stop_gradient(roi), [1] * 2 * len(chosen))
        regions = zip(ends, ends[len(chosen) :])
        changes = [change._replace(region=region) for change, region in zip(changes, regions)]
    return _resize(x, changes, method)


def _by_ratios(x: Tensor, axes: Sequence[int], ratios: Sequence[Dim]) -> list[_Axis]:
    """`ratios` holds the numerator and then the denominator of each scale."""
    check_length("scales", ratios[::2], len(axes))
    triples = zip(axes, ratios[::2], ratios[1::2])
    return [_Axis(axis, x.shape[axis] * a // b, a, b) for axis, a, b in triples]


def _ratios_of(scales: Tensor, node: Node) -> list[Dim]:
    return node.measure(_ratios, scales) if node.measure else list(map(int, _ratios(fixed(scales))))


def _ratios(scales: Array) -> Array:
    listed = scales.ravel().tolist()
    if not all(0 < scale < math.inf for scale in listed):
        raise ModelError(f"the scales {listed} must be positive and finite")
    pairs = [_simplest_fraction(scale).as_integer_ratio() for scale in listed]
    if any(max(pair) >= 2**63 for pair in pairs):
        raise ModelError(f"the scales {listed} are too large or too small")
    return np.array(pairs, INT64).ravel()


def _simplest_fraction(scale: float) -> Fraction:
    """The fraction that was meant by a float32, so that lengths are exact and can stay symbolic."""
    nearby = (Fraction(scale).limit_denominator(2**bits) for bits in range(25))
    return next((each for each in nearby if np.float32(each) == np.float32(scale)), Fraction(scale))


def _by_sizes(x: Tensor, axes: Sequence[int], lengths: Sequence[Dim], policy: str) -> list[_Axis]:
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    check_length("sizes", lengths, len(axes))
    changes = [_Axis(axis, n, n, x.shape[axis]) for axis, n in zip(axes, lengths)]
    if policy == "stretch":
        return changes
    _, _, a, b, _ = changes[0]
    for change in changes[1:]:
        if guard(change.stretched * b, "<", a * change.original) == (policy == "not_larger"):
            a, b = change.stretched, change.original
    return [_Axis(axis, (2 * x.shape[axis] * a + b) // (2 * b), a, b) for axis in axes]


def _resize(x: Tensor, changes: Sequence[_Axis], method: _Method) -> Tensor:
    dtype, outside = x.dtype, []
    real = FLOAT64 if dtype == FLOAT64 or (not is_float(dtype) and dtype.itemsize > 2) else FLOAT32
    # The last axis goes first, while the tensor is small: its gather is the one that is no vector.
    for change in sorted(changes, key=lambda change: -change.axis):
        axis, extent = change.axis, x.shape[change.axis]
        if _is_unchanged(change, method):
            continue
        if guard(extent, "==", 0) and guard(change.length, "!=", 0):
            raise ShapeError(f"axis {axis} of {x.describe()} has no element to resize")
        if _repeats(change, method):
            counts = [change.length // extent if each == axis else 1 for each in range(x.rank)]
            x = repeat(x, counts, whole=False)
            continue
        places = _source_places(x, change, method, FLOAT32 if method.mode == "nearest" else real)
        if change.region:
            outside.append(along(~((places >= 0) & (places <= extent - 1)), axis, x.rank))
        if method.mode == "nearest":
            x = _take(x, _ROUNDINGS[method.nearest_mode](places), axis)
        else:
            x = _interpolate(ops.cast(x, real), places, change, method)
    if outside:
        filler = ops.cast(x.graph.constant(method.extrapolation_value), x.dtype)
        x = ops.where(functools.reduce(operator.or_, outside), filler, x)
    if is_float(dtype) or x.dtype == dtype:
        return ops.cast(x, dtype)
    return straight_through(ops.cast(ops.round(x), dtype), x)


def _is_unchanged(change: _Axis, method: _Method) -> bool:
    if change.region:
        return False
    # Batch and channels all but never change, so asking costs no second program.
    shifts = method.coordinate_transformation_mode == "tf_half_pixel_for_nn"
    ask = guard if change.axis < 2 or shifts else prove
    return ask(change.stretched, "==", change.original)


def _repeats(change: _Axis, method: _Method) -> bool:
    """Whether each element is merely repeated, which is a view."""
    factor = change.stretched // change.original
    if method.mode != "nearest" or factor * change.original != change.stretched:
        return False
    if method.coordinate_transformation_mode in ("asymmetric", "tf_half_pixel_for_nn"):
        return method.nearest_mode == "floor"
    return method.coordinate_transformation_mode in _HALF_PIXEL and "round" in method.nearest_mode


def _source_places(x: Tensor, change: _Axis, method: _Method, dtype: DType) -> Tensor:
    """For each position of the result, the place in `x` that it samples."""
    transform = method.coordinate_transformation_mode
    place = ops.iota(x.graph, change.length, dtype)
    extent, length, stretched, original = (
        ops.dimensions(x.graph, size, dtype) for size in (x.shape[change.axis], *change[1:4])
    )
    scale, gaps = stretched / original, ops.maximum(length - 1, 1)
    if change.region:
        start, end = (ops.cast(bound, dtype) for bound in change.region)
        spread = start * (extent - 1) + place * (end - start) * (extent - 1) / gaps
        return ops.where(length > 1, spread, (start + end) * 0.5 * (extent - 1))
    if transform == "align_corners":
        return place * (extent - 1) / gaps
    if transform == "asymmetric":
        return place / scale
    if transform == "tf_half_pixel_for_nn":
        return (place + 0.5) / scale
    centred = (place + 0.5) / scale - 0.5
    if transform == "half_pixel_symmetric":
        return centred + extent * 0.5 * (1 - length / (scale * extent))
    # A single position samples the first element. A comparison with 1 would guard.
    return centred * ops.minimum(length - 1, 1) if transform == "pytorch_half_pixel" else centred


def _take(x: Tensor, places: Tensor, axis: int) -> Tensor:
    """An unchecked gather clamps indices beyond the end, but counts negative ones from there."""
    return ops.take(x, ops.maximum(ops.cast(places, INT32), 0), axis, checked=False)


def _interpolate(x: Tensor, places: Tensor, change: _Axis, method: _Method) -> Tensor:
    axis, radius = change.axis, 1 if method.mode == "linear" else 2
    base = ops.floor(places)

    def weighed(taps: Tensor, distance: Tensor) -> Tensor:
        weight = method.weight(abs(distance))
        inside = (taps >= 0) & (taps < x.shape[axis])
        return ops.where(inside, weight, 0) if method.exclude_outside else weight

    if method.antialias and guard(change.stretched, "<", change.original):
        reach = ceiling_divide(radius * change.original, change.stretched)
        offsets = ops.cast(ops.iota(x.graph, 2 * reach) - (reach - 1), x.dtype)
        taps = ops.unsqueeze(base, 1) + offsets
        distance = (taps - ops.unsqueeze(places, 1)) * change.stretched / change.original
        weights = weighed(taps, distance)
        weights = weights / ops.reduce_sum(weights, 1, keepdims=True)
        spread = ops.reshape(weights, [*weights.shape, *[1] * (x.rank - axis - 1)])
        return ops.reduce_sum(_take(x, taps, axis) * spread, axis + 1)
    neighbours = [base + offset for offset in range(1 - radius, 1 + radius)]
    shares = [weighed(taps, taps - places) for taps in neighbours]
    if method.exclude_outside:
        total = functools.reduce(operator.add, shares)
        shares = [share / total for share in shares]
    terms = [_take(x, taps, axis) * along(w, axis, x.rank) for taps, w in zip(neighbours, shares)]
    return functools.reduce(ops.add, terms)
