"""Gathers and scatters whose indices are known."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benday.ir.dimensions import Dim, Shape, Symbolic, prove
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import BOOL, INT32, INT64, DType
from benday.ops.apply import apply
from benday.ops.elementwise import CAST
from benday.ops.folding import constant_value, known_dims
from benday.ops.indexing import GATHER, IOTA, SCATTER, UPDATE_SLICE, take
from benday.ops.views import BROADCAST, RESHAPE, SLICE, flip
from benday.passes.rewrites.arithmetic import ADD, SUB
from benday.passes.rewrites.table import padded_shape, remake, reshaped, rewrites, transposed

Range = tuple[Dim, Dim]

_LONGEST_LINE = 6
_MOST_WRITES = 64


def _unviewed(index: Tensor) -> Tensor:
    for primitive in (BROADCAST, RESHAPE):
        view = index.produced_by(primitive)
        index = view.inputs[0] if view else index
    return index


def _is_within(ends: Range, limit: Dim) -> bool:
    """Whether it lies in [-limit, limit), as an index on an axis of that extent must."""
    return prove(ends[0], ">=", -limit) and prove(ends[1], "<", limit)


def fits_type(ends: Range, signed: DType) -> bool:
    return _is_within(ends, 1 << 8 * signed.itemsize - 1)


def _line(index: Tensor, depth: int = _LONGEST_LINE) -> tuple[Dim, int] | None:
    """(start, step) if the elements count evenly, as arithmetic on the trips' numbers does."""
    op, known = index.producer, known_dims(index) if index.size == 1 else None
    if index.dtype not in (INT32, INT64):
        return None
    if known is not None:
        return known.item(), 0
    if op is None or not depth:
        return None
    if op.primitive is IOTA:
        return 0, 1
    if op.primitive not in (RESHAPE, CAST, ADD, SUB):
        return None
    lines = [
        _line(x, depth - 1) if x.size == 1 or x.size == index.size else None for x in op.inputs
    ]
    if lines[0] is None or lines[-1] is None:
        return None
    (start, step), sign = lines[0], {ADD: 1, SUB: -1}.get(op.primitive, 0)
    start, step = start + sign * lines[-1][0], step + sign * lines[-1][1]
    ends = start, start + step * (index.size - 1)
    fits = all(fits_type((end, end), index.dtype) for end in ends)
    return (start, step) if fits else None


def known_range(index: Tensor) -> Range | None:
    """The least and the greatest element."""
    index = _unviewed(index)
    value = constant_value(index)
    if value is not None and value.size:
        return int(value.min()), int(value.max())
    if index.dims is not None and index.dims.size == 1:
        return index.dims.item(), index.dims.item()
    line = _line(index)
    if line is None:
        return None
    start, last = line[0], line[0] + line[1] * (index.size - 1)
    return (start, last) if line[1] >= 0 else (last, start)


def stays_in_range(op: Op, range_of: Callable[[Tensor], Range | None]) -> bool:
    """Whether a Gather or a Scatter cannot fail its check."""
    pairs = zip(op.inputs[0].shape, op.attributes["follows"])
    extents = [extent for extent, axis in pairs if axis is None]
    for extent, index in zip(extents, op.inputs[1 if op.primitive is GATHER else 2 :]):
        ends = range_of(index)
        if ends is None or not _is_within(ends, extent):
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
    if ends is None or not _is_within(ends, extent):
        return None
    source = _unviewed(index)
    value = constant_value(source)
    if source.size != index.size:
        return None
    if value is None:
        line = _line(source)
        if line is None or not prove(ends[0], ">=", 0) or (line[1] == 0 and source.size != 1):
            return None
        return line[0], line[1] or 1
    places = value.astype(np.int64).ravel()
    if not isinstance(extent, Symbolic):
        places = np.where(places < 0, places + extent, places)
    step = int(places[1] - places[0]) if places.size > 1 else 1
    if step == 0 or (np.diff(places) != step).any() or places.min() < 0 <= places.max():
        return None
    return int(places[0]) + (extent if places[0] < 0 else 0), step


class _Region(NamedTuple):
    """A Slice, and the order of its axes in the gathered tensor."""

    starts: Shape
    steps: tuple[int, ...]
    shape: Shape
    order: list[int]


def _region(op: Op) -> _Region | None:
    """What a Gather reads or a Scatter writes, if its indices are evenly spaced."""
    gathers = op.primitive is GATHER
    x, shape = op.inputs[0], (op.result if gathers else op.inputs[1]).shape
    indices = iter(op.inputs[1 if gathers else 2 :])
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
    starts, steps, extents = zip(*cuts, strict=True) if cuts else ((), (), ())
    return _Region(starts, steps, extents, sorted(range(x.rank), key=goes_to.__getitem__))


@rewrites(GATHER)
def gather_as_slice(op: Op) -> Tensor | None:
    """Evenly spaced indices are a slice, which is not copied."""
    region = _region(op)
    if region is None:
        return None
    part = apply(SLICE, op.inputs[0], starts=region.starts, steps=region.steps, shape=region.shape)
    return reshaped(transposed(part, region.order), op.result.shape)


@rewrites(SCATTER)
def scatter_as_sum(op: Op) -> Tensor | None:
    """Adding once to every element, as the gradient of a scanned input does."""
    x, updates = op.inputs[:2]
    adds = op.attributes["reduction"] == "add" and x.dtype != BOOL
    region = _region(op) if adds and updates.size == x.size else None
    if region is None:
        return None
    ordered = reshaped(updates, tuple(x.shape[axis] for axis in region.order))
    placed = transposed(ordered, [region.order.index(axis) for axis in range(x.rank)])
    return x + flip(placed, [axis for axis, step in enumerate(region.steps) if step < 0])


@rewrites(SLICE)
def slice_before_gather(op: Op) -> Tensor | None:
    """Each part of a row, such as a gate, is gathered in the kernel that reads it."""
    inner, given = op.inputs[0].produced_by(GATHER), op.attributes
    if inner is None or any(index.size != 1 for index in inner.inputs[1:]):
        return None
    x, follows = inner.inputs[0], inner.attributes["follows"]
    if any(n != 1 and follows.count(axis) != 1 for axis, n in enumerate(inner.result.shape)):
        return None
    cuts = [
        (0, 1, n) if a is None else (given["starts"][a], given["steps"][a], op.result.shape[a])
        for a, n in zip(follows, x.shape)
    ]
    starts, steps, shape = zip(*cuts, strict=True)
    part = apply(SLICE, x, starts=starts, steps=steps, shape=shape)
    return remake(inner, [part, *inner.inputs[1:]], shape=op.result.shape)


@rewrites(SCATTER)
def check_before_writing(op: Op) -> Tensor | None:
    """A write that cannot fail may go straight into a variable, which needs no copy then."""
    x, updates, *indices = op.inputs
    if not (op.attributes["checked"] and prove(updates.size, ">", 0) and _is_variable(x)):
        return None
    extents = [n for n, axis in zip(x.shape, op.attributes["follows"]) if axis is None]
    # Gathering from zeros fails with the same message, and leaves the indices as they are.
    checked = [i + take(x.graph.zeros(i.dtype, [n]), i) for i, n in zip(indices, extents)]
    return remake(op, [x, updates, *checked], checked=False)


def _is_variable(x: Tensor) -> bool:
    for _ in range(_MOST_WRITES):
        if x.producer is None or x.producer.kind is not Kind.UPDATE:
            break
        x = x.producer.inputs[0]
    return x.role == "variable" and x.name in x.graph.updates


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
