"""Gathers and scatters whose indices are known."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from benday.ir.dimensions import Dim, Symbolic, prove
from benday.ir.graph import Op, Tensor
from benday.ops.apply import apply
from benday.ops.folding import constant_value
from benday.ops.indexing import GATHER, IOTA, SCATTER, UPDATE_SLICE
from benday.ops.views import BROADCAST, RESHAPE, SLICE
from benday.passes.rewrites.table import padded_shape, remake, reshaped, rewrites, transposed

Range = tuple[Dim, Dim]


def _unviewed(index: Tensor) -> Tensor:
    for primitive in (BROADCAST, RESHAPE):
        view = index.produced_by(primitive)
        index = view.inputs[0] if view else index
    return index


def known_range(index: Tensor) -> Range | None:
    """The least and the greatest element."""
    index = _unviewed(index)
    value = constant_value(index)
    if value is not None and value.size:
        return int(value.min()), int(value.max())
    if index.dims is not None and index.dims.size == 1:
        return index.dims.item(), index.dims.item()
    counts = index.produced_by(IOTA) and index.dtype.itemsize >= 4
    return (0, index.size - 1) if counts else None


def stays_in_range(op: Op, range_of: Callable[[Tensor], Range | None]) -> bool:
    """Whether a Gather or a Scatter cannot fail its check."""
    pairs = zip(op.inputs[0].shape, op.attributes["follows"])
    extents = [extent for extent, axis in pairs if axis is None]
    for extent, index in zip(extents, op.inputs[1 if op.primitive is GATHER else 2 :]):
        ends = range_of(index)
        if ends is None or not (prove(ends[0], ">=", -extent) and prove(ends[1], "<", extent)):
            return False
    return True


@rewrites(GATHER, SCATTER)
def unchecked_indices(op: Op) -> Tensor | None:
    if op.attributes["checked"] and stays_in_range(op, known_range):
        return remake(op, op.inputs, checked=False)
    return None


def _progression(index: Tensor, extent: Dim) -> tuple[Dim, int] | None:
    """The start and step of indices that are evenly spaced and lie in range."""
    ends = known_range(index)
    if ends is None or not (prove(ends[0], ">=", -extent) and prove(ends[1], "<", extent)):
        return None
    source = _unviewed(index)
    value = constant_value(source)
    if source.size != index.size:
        return None
    if value is None:
        return (ends[0], 1) if prove(ends[0], ">=", 0) else None
    places = value.astype(np.int64).ravel()
    if not isinstance(extent, Symbolic):
        places = np.where(places < 0, places + extent, places)
    step = int(places[1] - places[0]) if places.size > 1 else 1
    if step == 0 or (np.diff(places) != step).any() or places.min() < 0 <= places.max():
        return None
    return int(places[0]) + (extent if places[0] < 0 else 0), step


@rewrites(GATHER)
def gather_as_slice(op: Op) -> Tensor | None:
    """Evenly spaced indices are a slice, which is not copied."""
    x, shape, indices = op.inputs[0], op.result.shape, iter(op.inputs[1:])
    cuts: list[tuple[Dim, int, Dim]] = []
    goes_to: list[int] = []
    for extent, axis in zip(x.shape, op.attributes["follows"]):
        if axis is not None:
            cuts.append((0, 1, shape[axis]))
            goes_to.append(axis if shape[axis] != 1 else -1)
            continue
        index = next(indices)
        varying = [axis for axis, n in enumerate(padded_shape(index, len(shape))) if n != 1]
        spaced = _progression(index, extent) if len(varying) <= 1 else None
        if spaced is None:
            return None
        cuts.append((*spaced, index.size))
        goes_to.append(varying[0] if varying else -1)
    if sorted(axis for axis in goes_to if axis >= 0) != [a for a, n in enumerate(shape) if n != 1]:
        return None
    starts, steps, extents = (tuple(cut[part] for cut in cuts) for part in range(3))
    part = apply(SLICE, x, starts=starts, steps=steps, shape=extents)
    return reshaped(transposed(part, sorted(range(x.rank), key=goes_to.__getitem__)), shape)


@rewrites(UPDATE_SLICE)
def whole_updates(op: Op) -> Tensor | None:
    """An update of every element, or one that puts back what is there."""
    x, update = op.inputs
    starts, steps = op.attributes["starts"], op.attributes["steps"]
    if update.shape == x.shape and all(step == 1 for step in steps):
        return update
    read = update.produced_by(SLICE)
    if read is None or read.inputs[0] is not x:
        return None
    return x if (read.attributes["starts"], read.attributes["steps"]) == (starts, steps) else None


@rewrites(SLICE)
def read_back_update(op: Op) -> Tensor | None:
    """A slice that has just been written holds what was written."""
    write = op.inputs[0].produced_by(UPDATE_SLICE)
    if write is None or write.inputs[1].shape != op.result.shape:
        return None
    same = all(op.attributes[name] == write.attributes[name] for name in ("starts", "steps"))
    return write.inputs[1] if same else None
