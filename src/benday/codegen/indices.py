"""Index arithmetic: from an element of a view to the element that it shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from benday.ir.dimensions import Dim, Shape, product
from benday.ir.graph import Op, Tensor
from benday.ops import views
from benday.ops.sliding import WINDOWS

Index: TypeAlias = Sequence[Dim]


class Limits(NamedTuple):
    """What must hold for an index to name an element."""

    inside: list[tuple[Dim, Dim]]
    """Pairs for which 0 <= position < extent."""
    zeros: list[Dim]


def unravel(position: Dim, shape: Sequence[Dim]) -> list[Dim]:
    """The index of a flat position. Where strides are dense, the divisions cancel again."""
    index = []
    for axis in reversed(range(len(shape))):
        outermost = all(extent == 1 for extent in shape[:axis])
        rest = 0 if outermost else position // shape[axis]
        index.append(0 if shape[axis] == 1 else position - rest * shape[axis])
        position = position if shape[axis] == 1 else rest
    return index[::-1]


def dot(index: Index, strides: Shape) -> Dim:
    return sum(i * stride for i, stride in zip(index, strides, strict=True) if stride != 0)


def broadcast_index(index: Index, tensor: Tensor) -> list[Dim]:
    own = index[len(index) - tensor.rank :]
    return [0 if extent == 1 else i for i, extent in zip(own, tensor.shape, strict=True)]


def sliced_index(op: Op, index: Index) -> list[Dim]:
    """The element of the whole that a Slice shows here, or an UpdateSlice replaces."""
    steps = zip(op.attributes["starts"], index, op.attributes["steps"])
    return [start + i * step for start, i, step in steps]


def source_index(view: Op, index: Index) -> Index:
    """Where a view, other than Concat and Pad, finds this element in its operand."""
    x, given, primitive = view.inputs[0], view.attributes, view.primitive
    if primitive is views.RESHAPE:
        return _reshaped(index, view.result.shape, x.shape)
    if primitive is views.TRANSPOSE:
        return [index[given["order"].index(axis)] for axis in range(x.rank)]
    if primitive is views.SLICE:
        return sliced_index(view, index)
    if primitive is views.BROADCAST:
        return broadcast_index(index, x)
    if primitive is WINDOWS:
        lead = x.rank - len(given["sizes"])
        places = zip(index[lead:], given["strides"], index[x.rank :], given["dilations"])
        return [*index[:lead], *(i * a + tap * b for i, a, tap, b in places)]
    return index


def unpadded_index(pad: Op, index: Index) -> tuple[Index, Limits]:
    """Where a Pad finds this element in its operand. Beyond the limits it is the filler."""
    x, given = pad.inputs[0], pad.attributes
    inner, limits = [], Limits([], [])
    for axis, (low, gap) in enumerate(zip(given["low"], given["interior"], strict=True)):
        position = index[axis] - low
        inner.append(position // (gap + 1))
        if (low, gap, x.shape[axis]) != (0, 0, pad.result.shape[axis]):
            limits.inside.append((inner[-1], x.shape[axis]))
        if gap:
            limits.zeros.append(position % (gap + 1))
    return inner, limits


def overlapping_index(overlap_add: Op, index: Index, taps: Index) -> tuple[Index, Limits]:
    """The operand's element that adds to this one from these taps of its window."""
    x, given = overlap_add.inputs[0], overlap_add.attributes
    lead, windows, limits = x.rank - 2 * len(taps), [], Limits([], [])
    for axis, (tap, stride) in enumerate(zip(taps, given["strides"], strict=True)):
        start = index[lead + axis] - tap * given["dilations"][axis]
        windows.append(start // stride)
        limits.inside.append((windows[-1], x.shape[lead + axis]))
        if stride > 1:
            limits.zeros.append(start % stride)
    return [*index[:lead], *windows, *taps], limits


def _reshaped(index: Index, shape: Shape, wanted: Shape) -> list[Dim]:
    """The same element's index in another shape, a run of axes of equal size at a time."""
    result: list[Dim] = []
    taken = 0
    position: Dim = 0
    for axis, (i, extent) in enumerate(zip(index, shape, strict=True)):
        position = position * extent + i
        size = product(shape[: axis + 1])
        ends = (n for n in range(taken + 1, len(wanted) + 1) if product(wanted[:n]) == size)
        end = len(wanted) if axis == len(shape) - 1 else next(ends, None)
        if end is not None:
            result += unravel(position, wanted[taken:end])
            taken, position = end, 0
    return result + [0] * (len(wanted) - taken)
