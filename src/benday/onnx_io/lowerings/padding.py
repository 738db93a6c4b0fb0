"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Sequence

from benday import ops
from benday.errors import ShapeError
from benday.ir.dimensions import Dim, guard, maximum
from benday.ir.graph import Tensor
from benday.ir.types import INT32
from benday.onnx_io.importer.registry import lowers, sizes
from benday.onnx_io.lowerings.common import (
    along,
    check_choice,
    check_length,
    clamp,
    integers,
    positions,
    scalar,
)
from benday.ops.apply import normalize_axes
from benday.ops.folding import constant_value


@lowers("Pad", since=2)
def pad_2(x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    return _pad(x, pads, None, mode, x.graph.constant(value, x.dtype))


@lowers("Pad", since=11)
def pad_11(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    filler = x.graph.constant(0, x.dtype) if value is None or value.size == 0 else value
    return _pad(x, sizes(pads), None if axes is None else integers(axes), mode, filler)


def _pad(
    x: Tensor, pads: Sequence[Dim], axes: Sequence[int] | None, mode: str, filler: Tensor
) -> Tensor:
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    chosen = normalize_axes(axes, x.rank)
    check_length("pads", pads, 2 * len(chosen))
    amounts = dict(zip(chosen, zip(pads, pads[len(chosen) :])))
    if mode != "constant":
        changed = sorted(axis for axis in chosen if amounts[axis] != (0, 0))
        sources = {axis: _sources(x, axis, *amounts[axis], mode) for axis in changed}
        shape = [sources[a].shape[0] if a in sources else n for a, n in enumerate(x.shape)]
        follows = [None if axis in sources else axis for axis in range(x.rank)]
        return ops.gather(x, list(sources.values()), follows, shape, checked=False)
    low, high = ([amounts.get(axis, (0, 0))[end] for axis in range(x.rank)] for end in (0, 1))
    known = constant_value(filler := scalar(filler))
    if known is not None:
        return ops.pad(x, low, high, known.item())
    padded = ops.pad(x, low, high)
    for axis in chosen:
        source = positions(padded, axis) - low[axis]
        padded = ops.where((source >= 0) & (source < x.shape[axis]), padded, filler)
    return padded


def _sources(x: Tensor, axis: int, before: Dim, behind: Dim, mode: str) -> Tensor:
    """The position in `x` of each element of a padded axis. Negative amounts crop first."""
    front, back = (-amount if guard(amount, "<", 0) else 0 for amount in (before, behind))
    extent, length = x.shape[axis] - front - back, x.shape[axis] + before + behind
    if not guard(extent, ">=", 0) or (guard(extent, "==", 0) and guard(length, ">", 0)):
        raise ShapeError(f"axis {axis} of {x.describe()} has nothing left to pad with")
    place, last = ops.iota(x.graph, length, INT32) - (before + front), extent - 1
    if mode == "edge":
        place = clamp(place, 0, last)
    elif mode == "wrap":
        place = place % extent
    else:
        place = abs(place)
        if not (guard(before, "<=", last) and guard(behind, "<=", last)):
            # One element is its own mirror image.
            place = place % maximum(2 * last, 1)
        place = ops.sub(last, abs(place - last))
    return along(place + front, axis, x.rank)


@lowers("CenterCropPad", since=18)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen, wanted = normalize_axes(axes, x.rank), sizes(shape)
    check_length("shape", wanted, len(chosen))
    low: list[Dim] = [0] * x.rank
    high = low.copy()
    for axis, extent in zip(chosen, wanted):
        change = extent - x.shape[axis]
        low[axis] = change // 2 if guard(change, ">=", 0) else -(-change // 2)
        high[axis] = change - low[axis]
    return ops.pad(x, low, high)
