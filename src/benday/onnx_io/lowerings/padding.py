"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Sequence

from benday import ops
from benday.errors import ShapeError
from benday.ir.dimensions import Dim, guard
from benday.ir.graph import Tensor
from benday.onnx_io.lowerings.common import (
    check_choice,
    check_length,
    integers,
    positions,
    scalar,
)
from benday.onnx_io.registry import lowers, sizes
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
        for axis, (before, behind) in amounts.items():
            x = _continue_axis(x, axis, before, behind, mode)
        return x
    low, high = ([amounts.get(axis, (0, 0))[end] for axis in range(x.rank)] for end in (0, 1))
    known = constant_value(filler := scalar(filler))
    if known is not None:
        return ops.pad(x, low, high, known.item())
    padded = ops.pad(x, low, high)
    for axis in chosen:
        source = positions(padded, axis) - low[axis]
        padded = ops.where((source >= 0) & (source < x.shape[axis]), padded, filler)
    return padded


def _continue_axis(x: Tensor, axis: int, before: Dim, behind: Dim, mode: str) -> Tensor:
    """Pad one axis with its own elements. Negative amounts crop first."""
    front, back = (-amount if guard(amount, "<", 0) else 0 for amount in (before, behind))
    before, behind, extent = before + front, behind + back, x.shape[axis] - front - back
    grows = before != 0 or behind != 0
    if not guard(extent, ">=", int(grows)):
        raise ShapeError(f"axis {axis} of {x.describe()} has nothing left to pad with")
    if extent != x.shape[axis]:
        x = ops.narrow(x, axis, front, extent)
    if not grows:
        return x
    skip = int(mode == "reflect")
    if mode == "edge" or all(guard(amount + skip, "<=", extent) for amount in (before, behind)):
        # As views, the original elements are still read a vector at a time.
        ends = _border(x, axis, before, mode, front=True), _border(x, axis, behind, mode)
        return ops.concat([piece for piece in (ends[0], x, ends[1]) if piece is not None], axis)
    source = ops.iota(x.graph, before + extent + behind) - before
    if mode == "reflect":
        # With one element the period is 0, and an integer modulo 0 is 0.
        source = ops.sub(extent - 1, abs(source % (2 * extent - 2) - (extent - 1)))
    else:
        source = source % extent
    return ops.take(x, source, axis, checked=False)


def _border(x: Tensor, axis: int, amount: Dim, mode: str, front: bool = False) -> Tensor | None:
    extent = x.shape[axis]
    if amount == 0:
        return None
    if mode == "wrap":
        return ops.narrow(x, axis, extent - amount if front else 0, amount)
    if mode == "reflect":
        return ops.flip(ops.narrow(x, axis, 1 if front else extent - 1 - amount, amount), axis)
    edge = ops.narrow(x, axis, 0 if front else extent - 1, 1)
    return ops.broadcast(edge, [*x.shape[:axis], amount, *x.shape[axis + 1 :]])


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
