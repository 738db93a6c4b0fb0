"""Operators that read an image at computed places."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benday import ops
from benday.errors import ShapeError
from benday.ir.dimensions import Dim, guard, maximum, product
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, INT32, INT64
from benday.onnx_io.importer.registry import Node, lowers, sizes
from benday.onnx_io.lowerings.common import (
    along,
    check_choice,
    check_length,
    check_rank,
    check_shape,
    clamp,
    in_floats,
)
from benday.onnx_io.lowerings.convolutions import Ints, geometry

_MOST_SAMPLES_IN_A_BIN = 2**20


class _Tap(NamedTuple):
    """One neighbour of a place, on one axis."""

    position: Tensor
    weight: Tensor | None = None
    inside: Tensor | None = None


def _taps(place: Tensor, mode: str) -> list[_Tap]:
    if mode == "nearest":
        return [_Tap(ops.cast(ops.round(place), INT32))]
    below = ops.floor(place)
    part = place - below
    weights = {0: 1 - part, 1: part}
    if mode == "cubic":
        # Keys' kernel, with a = -3/4.
        near = {
            step: (1.25 * (1 - w) - 2.25) * (1 - w) * (1 - w) + 1 for step, w in weights.items()
        }
        far = -0.75 * part * (1 - part)
        weights = {-1: far * (1 - part), **near, 2: far * part}
    return [_Tap(ops.cast(below + step, INT32), weight) for step, weight in weights.items()]


def _padded(tap: _Tap, extent: Dim, padding: str, align_corners: int = 0) -> _Tap:
    """The tap moved inside the image. Gather itself holds back those that are too far on."""
    if padding == "reflection":
        period = maximum(2 * (extent - align_corners), 1)
        phase = tap.position % period
        return tap._replace(position=ops.minimum(phase, ops.sub(period - 1 + align_corners, phase)))
    inside = (tap.position >= 0) & (tap.position < extent) if padding == "zeros" else None
    return _Tap(ops.maximum(tap.position, 0), tap.weight, inside)


def _corners(
    x: Tensor, taps: Sequence[Sequence[_Tap]], shape: Sequence[Dim], images: Tensor | None = None
) -> list[Tensor]:
    """The weighted neighbours on the last axes of `x`. `images` chooses on the first."""
    chosen = [] if images is None else [images]
    follows = [*[None] * len(chosen), *range(len(chosen), x.rank - len(taps)), *[None] * len(taps)]
    terms = []
    for corner in itertools.product(*taps):
        indices = [*chosen, *(tap.position for tap in corner)]
        term = ops.gather(x, indices, follows, shape, checked=False)
        if weights := [tap.weight for tap in corner if tap.weight is not None]:
            term = term * functools.reduce(operator.mul, weights)
        if insides := [tap.inside for tap in corner if tap.inside is not None]:
            term = ops.where(functools.reduce(operator.and_, insides), term, 0)
        terms.append(term)
    return terms


def _total(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(ops.add, terms)


@lowers("GridSample", since=16)
@lowers("GridSample", domain="com.microsoft")
@in_floats
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode, aligned = mode.removeprefix("bi"), int(bool(align_corners))
    check_choice("mode", mode, ("linear", "nearest", "cubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    check_rank(x, 3, 7)
    check_rank(grid, x.rank, x.rank)
    check_shape("the grid", grid, [x.shape[0], *grid.shape[1:-1], x.rank - 2])
    coordinates = ops.split(ops.move_axis(ops.cast(grid, x.dtype), -1, 1), [1] * (x.rank - 2), 1)
    taps = []
    for unit, extent in zip(reversed(coordinates), x.shape[2:], strict=True):
        place = (unit + 1) / 2 * (extent - 1) if aligned else ((unit + 1) * extent - 1) / 2
        taps.append([_padded(tap, extent, padding_mode, aligned) for tap in _taps(place, mode)])
    return _total(_corners(x, taps, [*x.shape[:2], *grid.shape[1:-1]]))


@lowers("AffineGrid", since=20)
@in_floats
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    check_rank(theta, 3, 3)
    check_shape("size", size, [theta.shape[1] + 2])
    batch, _, *extents = sizes(size)
    rank = len(extents)
    check_shape("theta", theta, [batch, rank, rank + 1])
    *factors, result = (
        ops.reshape(column, [batch, *[1] * rank, rank])
        for column in ops.split(theta, [1] * (rank + 1), 2)
    )
    for axis, (extent, factor) in enumerate(zip(extents, reversed(factors), strict=True), 1):
        doubled = ops.iota(theta.graph, extent, theta.dtype) * 2
        unit = doubled / maximum(extent - 1, 1) if align_corners else (doubled + 1) / extent
        result = result + along(unit - 1, axis, rank + 2) * factor
    return result


def _over_samples(
    node: Node,
    start: Tensor,
    counts: Sequence[Tensor],
    update: Callable[[Tensor, list[Tensor]], Tensor],
    trips: int | None = None,
) -> Tensor:
    """Fold `update(held, [row, column])` over each bin's samples, of which it has `counts`."""
    rows, columns = (ops.maximum(ops.reduce_max(ops.cast(n, INT64)), 1) for n in counts)
    few = ops.cast(rows, "float64") * ops.cast(columns, "float64") <= _MOST_SAMPLES_IN_A_BIN
    message = f"a region needs more than {_MOST_SAMPLES_IN_A_BIN} samples for one of its bins"
    columns = ops.require(columns, few, message)
    with node.graph.ir.create_graph(f"{node.name} sample") as body:
        trip, going = body.input(None, INT64, ()), body.input(None, BOOL, ())
        held = body.input(None, start.dtype, start.shape)
        steps = [ops.cast(step, start.dtype) for step in (trip / columns, trip % columns)]
        wanted = (steps[0] < counts[0]) & (steps[1] < counts[1])
        body.outputs = [going, ops.where(wanted, update(held, steps), held)]
    return ops.loop(body, [start], rows * columns if trips is None else trips)[0]


def _columns(regions: Tensor, count: int) -> list[Tensor]:
    check_shape("the regions", regions, [regions.shape[0], count])
    return ops.split(ops.reshape(regions, [*regions.shape, 1, 1]), [1] * count, 1)


def _images(x: Tensor, indices: Tensor) -> Tensor:
    exists = (indices >= 0) & (indices < x.shape[0])
    return ops.require(indices, exists, "a region's batch index is out of range")


@lowers("RoiAlign", since=16)
@in_floats
def region_align_16(
    x: Tensor,
    regions: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    modes = ("half_pixel", "output_half_pixel")
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, modes)
    check_choice("mode", mode, ("avg", "max"))
    check_rank(x, 4, 4)
    check_shape("the batch indices", batch_indices, regions.shape[:1])
    shifted = coordinate_transformation_mode == "half_pixel"
    scaled = ops.cast(regions, x.dtype) * spatial_scale - 0.5 * shifted
    left, top, right, bottom = _columns(scaled, 4)
    images = _images(x, along(batch_indices, 0, 4))
    shape = (regions.shape[0], x.shape[1], output_height, output_width)
    starts, widths, counts = [], [], []
    for axis, low, high in ((2, top, bottom), (3, left, right)):
        width = (high - low if shifted else ops.maximum(high - low, 1)) / shape[axis]
        starts.append(low + along(ops.iota(x.graph, shape[axis], x.dtype), axis, 4) * width)
        widths.append(width)
        stated = x.graph.constant(sampling_ratio, x.dtype)
        counts.append(stated if sampling_ratio > 0 else ops.maximum(ops.ceil(width), 0))

    def update(held: Tensor, steps: list[Tensor]) -> Tensor:
        taps = []
        for start, width, count, step, extent in zip(starts, widths, counts, steps, x.shape[2:]):
            place = start + (step + 0.5) * width / ops.maximum(count, 1)
            inside = (place >= -1) & (place <= extent)
            near = _taps(clamp(place, 0, extent - 1), "linear")
            taps.append([tap._replace(inside=inside) for tap in near])
        terms = _corners(x, taps, shape, images)
        # The maximum is over the weighted neighbours, not over their sums.
        return functools.reduce(ops.add if mode == "avg" else ops.maximum, terms, held)

    start = ops.broadcast(x.graph.constant(0 if mode == "avg" else -math.inf, x.dtype), shape)
    trips = sampling_ratio**2 if sampling_ratio > 0 else None
    result, count = _over_samples(node, start, counts, update, trips), counts[0] * counts[1]
    return result / ops.maximum(count, 1) if mode == "avg" else ops.where(count > 0, result, 0)


@lowers("RoiAlign", since=10)
def region_align_10(*inputs: Tensor, node: Node, **attributes: Any) -> Tensor:
    attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")
    return region_align_16(*inputs, node=node, **attributes)


@lowers("MaxRoiPool")
@in_floats
def region_pool(
    x: Tensor,
    regions: Tensor,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    check_rank(x, 4, 4)
    check_length("pooled_shape", pooled_shape, 2)
    index, *edges = _columns(ops.cast(regions, x.dtype), 5)
    images = _images(x, ops.cast(index, INT64))
    # Halves round away from zero.
    left, top, right, bottom = (
        ops.sign(e) * ops.floor(abs(e * spatial_scale) + 0.5) for e in edges
    )
    shape = (regions.shape[0], x.shape[1], *pooled_shape)
    starts, counts = [], []
    for axis, low, high in ((2, top, bottom), (3, left, right)):
        width = ops.maximum(high - low + 1, 1) / shape[axis]
        bins = along(ops.iota(x.graph, shape[axis], x.dtype), axis, 4)
        starts.append(clamp(ops.floor(bins * width) + low, 0, x.shape[axis]))
        counts.append(clamp(ops.ceil((bins + 1) * width) + low, 0, x.shape[axis]) - starts[-1])

    def update(held: Tensor, steps: list[Tensor]) -> Tensor:
        taps = [_taps(start + step, "nearest") for start, step in zip(starts, steps)]
        return ops.maximum(held, _corners(x, taps, shape, images)[0])

    start = ops.broadcast(x.graph.constant(-math.inf, x.dtype), shape)
    result = _over_samples(node, start, counts, update)
    return ops.where((counts[0] > 0) & (counts[1] > 0), result, 0)


@lowers("DeformConv", since=19)
@in_floats
def deformable_conv(
    x: Tensor,
    filters: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    check_rank(x, 3, 7)
    (batch, channels, *extents), outputs, rank = x.shape, filters.shape[0], x.rank - 2
    window = geometry(extents, kernel_shape or filters.shape[2:], strides, dilations, pads)
    shares = ((channels, group), (outputs, group), (channels, offset_group))
    if not all(parts > 0 and guard(whole % parts, "==", 0) for whole, parts in shares):
        raise ShapeError(f"the groups do not divide {x.describe()} and {filters.describe()}")
    check_shape("the filters", filters, [outputs, channels // group, *window.sizes])
    counts, area = window.counts(extents), product(window.sizes)
    check_shape("the offsets", offsets, [batch, offset_group * area * rank, *counts])
    # Samples are [batch, offset group, channel, *window, *positions].
    shape = [batch, offset_group, channels // offset_group, *window.sizes, *counts]
    spread = [*shape[:2], 1, *shape[3:]]
    by_axis = ops.reshape(ops.cast(offsets, x.dtype), [batch, offset_group * area, rank, *counts])
    taps = []
    for axis, moves in enumerate(ops.split(by_axis, [1] * rank, 2)):
        within, origin = (
            along(ops.iota(x.graph, shape[at], x.dtype), at, len(shape))
            for at in (3 + axis, 3 + rank + axis)
        )
        regular = within * window.dilations[axis] + origin * window.strides[axis]
        place = regular - window.pads[axis][0] + ops.reshape(moves, spread)
        taps.append([_padded(tap, extents[axis], "zeros") for tap in _taps(place, "linear")])
    samples = _total(_corners(ops.reshape(x, [*shape[:3], *extents]), taps, shape))
    if mask is not None:
        check_shape("the mask", mask, [batch, offset_group * area, *counts])
        samples = samples * ops.reshape(ops.cast(mask, x.dtype), spread)
    depth = channels // group * area
    rows = ops.reshape(ops.cast(filters, x.dtype), [group, outputs // group, depth])
    result = rows @ ops.reshape(samples, [batch, group, depth, product(counts)])
    result = ops.reshape(result, [batch, outputs, *counts])
    return result if bias is None else ops.add_bias(result, ops.cast(bias, x.dtype))
