"""Pooling: a padded view, its windows, and a reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from benday import ops
from benday.errors import UnsupportedError
from benday.ir.dimensions import Dim, guard, nominal, pin, product
from benday.ir.graph import Tensor
from benday.ir.types import INT64, extreme
from benday.onnx_io.importer.registry import Node, lowers, sizes
from benday.onnx_io.lowerings.common import (
    along,
    check_choice,
    check_length,
    check_rank,
    check_shape,
    in_floats,
    magnitude_power,
    root,
)
from benday.onnx_io.lowerings.convolutions import Geometry, Ints, geometry
from benday.onnx_io.lowerings.qdq import keeps_bytes

_LARGEST_OVERHANG = 2**16
"""Padding takes no memory but is read, so nothing else would limit the time that it takes."""
_READS_WORTH_A_PASS = 3
"""What storing an element between two passes costs, in reads."""


def _pool_geometry(
    x: Tensor, *, ceil_mode: int = 0, auto_pad: str = "NOTSET", **attributes: Any
) -> tuple[Geometry, Geometry]:
    """The windows as declared, and with the further padding that `ceil_mode` amounts to."""
    check_rank(x, 3)
    declared = geometry(x.shape[2:], auto_pad=auto_pad, **attributes)
    for extent, span in zip(x.shape[2:], declared.spans):
        if not guard(span, "<=", extent + _LARGEST_OVERHANG):
            raise UnsupportedError(
                f"a window of {span} is over {_LARGEST_OVERHANG} longer than {x.describe()}",
                hint="use a window that is no longer than twice the input",
            )
    if not ceil_mode or auto_pad.startswith("SAME"):
        return declared, declared
    # No window may start in the padding behind the input.
    axes = zip(declared.pads, declared.strides, declared.spans)
    pads = [(low, min(pin(high) + stride - 1, span - 1)) for (low, high), stride, span in axes]
    return declared, declared._replace(pads=tuple(pads))


def _frames(x: Tensor, window: Geometry, filler: float) -> Tensor:
    """[..., *positions, *sizes]."""
    leading = [(0, 0)] * (x.rank - len(window.pads))
    low, high = zip(*leading, *window.pads)
    return ops.windows(ops.pad(x, low, high, filler), *window[:3])


def _line(window: Geometry, axis: int, trailing: int = 0) -> Geometry:
    """The windows of one axis, followed by `trailing` axes that are left as they are."""
    sizes, strides, dilations = ((part[axis], *[1] * trailing) for part in window[:3])
    return Geometry(sizes, strides, dilations, (window.pads[axis], *[(0, 0)] * trailing))


def _passes(x: Tensor, window: Geometry) -> list[Geometry]:
    """The window, or one for each axis where that reads less. Row by row, ties keep their order."""
    rank = len(window.sizes)
    extents = [nominal(extent) for extent in x.shape[-rank:]]
    passes, reads = [], 0
    for axis in reversed(range(rank)):
        padded = extents[axis] + sum(map(nominal, window.pads[axis]))
        extents[axis] = (padded - window.spans[axis]) // window.strides[axis] + 1
        reads += math.prod(extents) * (window.sizes[axis] + _READS_WORTH_A_PASS)
        passes.append(_line(window, axis, rank - axis - 1))
    return passes if reads < math.prod(extents) * math.prod(window.sizes) else [window]


def _window_sums(x: Tensor, window: Geometry) -> Tensor:
    for each in _passes(x, window):
        x = ops.reduce_sum(_frames(x, each, 0), range(-len(each.sizes), 0))
    return x


@lowers("MaxPool")
@keeps_bytes
def max_pool(x: Tensor, *, storage_order: int = 0, node: Node, **attributes: Any) -> list[Tensor]:
    check_choice("storage_order", storage_order, (0, 1))
    _, window = _pool_geometry(x, **attributes)
    lowest, peaks = extreme(x.dtype, highest=False), x
    for each in _passes(x, window):
        peaks = ops.window_maximum(_frames(peaks, each, lowest), len(each.sizes))
    if not any(node.outputs[1:]):
        return [peaks]
    nowhere, axes = extreme(INT64, highest=True), range(2 - x.rank, 0)
    framed = _frames(x, window, lowest)
    places = _frames(ops.reshape(ops.iota(x.graph, x.size), x.shape), window, nowhere)
    hit = ops.equal(framed, ops.unsqueeze(peaks, axes)) | ~ops.equal(framed, framed)
    first = ops.reduce_min(ops.where(hit, places, nowhere), axes)
    return [peaks, _column_major(first, x.shape[2:]) if storage_order else first]


def _column_major(flat: Tensor, extents: Sequence[Dim]) -> Tensor:
    """Flat indices with the order of the last axes reversed."""
    within = flat * 0
    for extent in reversed(extents):
        flat, within = flat / extent, within * extent + flat % extent
    return flat * product(extents) + within


@lowers("AveragePool")
@in_floats
def average_pool(x: Tensor, /, *, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    declared, window = _pool_geometry(x, **attributes)
    divisor: Tensor | int = 1
    for axis, extent in enumerate(x.shape[2:]):
        low, high = window.pads[axis]
        if count_include_pad:
            # What only `ceil_mode` added never counts.
            beyond = declared.pads[axis][1]
            extent, low, high = low + extent + beyond, 0, high - beyond
        line = _line(window, axis)._replace(pads=((low, high),))
        if low == high == 0:
            divisor = divisor * window.sizes[axis]
        else:
            ones = ops.broadcast(x.graph.constant(1, x.dtype), [extent])
            divisor = divisor * along(_window_sums(ones, line), 2 + axis, x.rank)
    return _window_sums(x, window) / divisor


@lowers("LpPool", since=2)
@in_floats
def norm_pool(x: Tensor, /, *, p: int = 2, **attributes: Any) -> Tensor:
    _, window = _pool_geometry(x, **attributes)
    return root(_window_sums(magnitude_power(x, p), window), p)


def _spatial_axes(x: Tensor) -> range:
    check_rank(x, 2)
    return range(2, x.rank)


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return ops.reduce_mean(x, _spatial_axes(x), keepdims=True)


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    axes = _spatial_axes(x)
    return ops.unsqueeze(ops.window_maximum(x, len(axes)), axes) if axes else ops.identity(x)


@lowers("GlobalLpPool", since=2)
@in_floats
def global_norm_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return root(ops.reduce_sum(magnitude_power(x, p), _spatial_axes(x), keepdims=True), p)


@lowers("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    check_rank(x, 3)
    check_shape("the indices", indices, x.shape)
    window = geometry(x.shape[2:], kernel_shape, strides, pads=pads)
    axes = zip(x.shape[2:], window.strides, window.sizes, window.pads)
    shape = [*x.shape[:2], *((n - 1) * stride + size - sum(ends) for n, stride, size, ends in axes)]
    if output_shape is not None:
        shape = sizes(output_shape)
        check_length("output_shape", shape, x.rank)
    return ops.reshape(ops.scatter(x.graph.zeros(x.dtype, [product(shape)]), x, [indices]), shape)
