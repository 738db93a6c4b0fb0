"""Views that do nothing, or that undo or repeat another."""

from __future__ import annotations

from benday.ir.dimensions import Dim, abbreviated, maximum, minimum, prove, running_totals
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ops.apply import apply
from benday.ops.folding import is_symbolic
from benday.ops.indexing import GATHER
from benday.ops.reductions import neutral
from benday.ops.views import BROADCAST, CONCAT, IDENTITY, PAD, RESHAPE, SLICE, TRANSPOSE
from benday.passes.rewrites.table import (
    filled,
    padded_shape,
    remake,
    reshaped,
    rewrites,
    sole,
    spread,
    transposed,
)

_MOST_MERGED_PIECES = 64
"""Keeps a long chain of concatenations from being rebuilt at ever greater widths."""
_HUGE = 1 << 24
"""Elements. A smaller Concat may as well be made whole for the sake of a part."""


@rewrites(IDENTITY)
def remove_identity(op: Op) -> Tensor:
    """The rewriter spares an Identity that is an output of its graph."""
    return op.inputs[0]


@rewrites(*(kind for kind in Kind if kind is not Kind.CONTROL))
def empty_tensors(op: Op) -> Tensor | None:
    """An op with no elements to write, or none to read, needs no kernel."""
    if len(op.outputs) != 1:
        return None
    if 0 in op.result.shape:
        done = op.primitive is BROADCAST and op.inputs[0].role == "constant"
        return None if done else filled(op.result, 0)
    if not any(0 in tensor.shape for tensor in op.inputs):
        return None
    if op.primitive is CONCAT:
        return remake(op, [piece for piece in op.inputs if 0 not in piece.shape])
    if op.primitive is PAD:
        return filled(op.result, op.attributes["value"])
    if op.kind is Kind.REDUCTION:
        return filled(op.result, neutral(op.primitive.name, op.result.dtype))
    if op.kind is Kind.UPDATE and 0 in op.inputs[1].shape:
        return op.inputs[0]
    sums = op.kind in (Kind.PRODUCT, Kind.INDEXED) and op.primitive is not GATHER
    # A ByteConv still sums the padding around an empty image.
    pads = op.attributes.get("padding") and 0 not in op.inputs[1].shape
    return filled(op.result, 0) if sums and not pads else None


@rewrites(RESHAPE, TRANSPOSE, SLICE, BROADCAST, PAD, CONCAT)
def idle_views(op: Op) -> Tensor | None:
    """A view that leaves every element where it is, or only moves axes of extent 1."""
    x, shape, given = op.inputs[0], op.result.shape, op.attributes
    if op.primitive is TRANSPOSE:
        moved = [axis for axis in given["order"] if x.shape[axis] != 1]
        return reshaped(x, shape) if moved == sorted(moved) else None
    if op.primitive is BROADCAST:
        return reshaped(x, shape) if padded_shape(x, len(shape)) == shape else None
    if x.shape != shape or len(op.inputs) > 1:
        return None
    if op.primitive is SLICE:
        forwards = all(step == 1 or n == 1 for step, n in zip(given["steps"], shape))
        return x if forwards and all(start == 0 for start in given["starts"]) else None
    if op.primitive is PAD:
        return x if all(amount == 0 for amount in (*given["low"], *given["interior"])) else None
    return x


@rewrites(RESHAPE)
def merge_reshapes(op: Op) -> Tensor | None:
    inner = op.inputs[0].produced_by(RESHAPE)
    return reshaped(inner.inputs[0], op.result.shape) if inner else None


@rewrites(TRANSPOSE)
def merge_transposes(op: Op) -> Tensor | None:
    inner = op.inputs[0].produced_by(TRANSPOSE)
    if inner is None:
        return None
    first = inner.attributes["order"]
    return transposed(inner.inputs[0], [first[axis] for axis in op.attributes["order"]])


@rewrites(BROADCAST, RESHAPE, TRANSPOSE, SLICE)
def broadcast_last(op: Op) -> Tensor | None:
    """A view of a broadcast is a broadcast of a smaller view, which its readers can then drop."""
    inner = op.inputs[0].produced_by(BROADCAST)
    if inner is None:
        return None
    x, shape, given = inner.inputs[0], op.result.shape, op.attributes
    if op.primitive is BROADCAST:
        return spread(x, shape)
    if x.size == 1:
        return spread(reshaped(x, ()), shape)
    small = padded_shape(x, inner.result.rank)
    if op.primitive is TRANSPOSE:
        return spread(transposed(reshaped(x, small), given["order"]), shape)
    if op.primitive is SLICE:
        starts = tuple(0 if n == 1 else start for n, start in zip(small, given["starts"]))
        kept = tuple(1 if n == 1 else extent for n, extent in zip(small, shape))
        return spread(remake(op, [reshaped(x, small)], starts=starts, shape=kept), shape)
    pairs = [(n, full) for n, full in zip(small, inner.result.shape) if full != 1]
    if [full for _, full in pairs] != [n for n in shape if n != 1]:
        return None
    extents = (n for n, _ in pairs)
    return spread(reshaped(x, tuple(1 if n == 1 else next(extents) for n in shape)), shape)


@rewrites(SLICE)
def merge_slices(op: Op) -> Tensor | None:
    """Strides compose for nothing, so slices merge only where that may lead further."""
    inner = op.inputs[0].produced_by(SLICE)
    if inner is None:
        return None
    x = inner.inputs[0]
    if x.shape != op.result.shape and not x.produced_by(CONCAT, PAD):
        return None
    first, second = inner.attributes, op.attributes
    offsets = zip(first["starts"], first["steps"], second["starts"])
    starts = tuple(start + step * further for start, step, further in offsets)
    steps = tuple(a * b for a, b in zip(first["steps"], second["steps"]))
    return remake(op, [x], starts=starts, steps=steps)


def _lies_within(start: Dim, step: int, count: Dim, extent: Dim) -> bool:
    last = start + (count - 1) * step
    low, high = (start, last) if step > 0 else (last, start)
    return prove(low, ">=", 0) and prove(high, "<", extent)


@rewrites(SLICE)
def slice_of_pieces(op: Op) -> Tensor | None:
    """A slice that lies in one piece of a Concat, or clear of a Pad's filling, reads the source."""
    inner = op.inputs[0].produced_by(CONCAT, PAD)
    if inner is None:
        return None
    starts, steps, shape = list(op.attributes["starts"]), op.attributes["steps"], op.result.shape
    if inner.primitive is PAD:
        starts = [start - low for start, low in zip(starts, inner.attributes["low"])]
        dense = all(gap == 0 for gap in inner.attributes["interior"])
        inside = dense and all(map(_lies_within, starts, steps, shape, inner.inputs[0].shape))
        return remake(op, inner.inputs, starts=tuple(starts)) if inside else None
    axis = inner.attributes["axis"]
    for piece in inner.inputs[:_MOST_MERGED_PIECES]:
        if _lies_within(starts[axis], steps[axis], shape[axis], piece.shape[axis]):
            return remake(op, [piece], starts=tuple(starts))
        starts[axis] -= piece.shape[axis]
    size = inner.result.size
    spares = prove(size, ">=", _HUGE) and prove(size, ">=", 2 * op.result.size)
    return _sliced_pieces(op, inner) if spares and sole(op.inputs[0], CONCAT) else None


def _sliced_pieces(op: Op, concat: Op) -> Tensor | None:
    """A slice that reaches over several pieces, as a Concat of its part of each."""
    axis, starts, shape = concat.attributes["axis"], op.attributes["starts"], op.result.shape
    first, edges = starts[axis], running_totals(piece.shape[axis] for piece in concat.inputs)
    if op.attributes["steps"][axis] != 1 or is_symbolic((first, shape[axis], edges[-1])):
        return None
    parts = []
    for piece, low, high in zip(concat.inputs, edges, edges[1:]):
        start, end = maximum(first, low), minimum(first + shape[axis], high)
        if prove(start, "<", end):
            own = (*starts[:axis], start - low, *starts[axis + 1 :])
            kept = (*shape[:axis], end - start, *shape[axis + 1 :])
            parts.append(remake(op, [piece], starts=own, shape=kept))
    return remake(concat, parts) if parts else None


@rewrites(CONCAT)
def merge_concats(op: Op) -> Tensor | None:
    pieces = []
    for piece in op.inputs:
        inner = sole(piece, CONCAT)
        same_axis = inner is not None and inner.attributes == op.attributes
        pieces += inner.inputs if inner is not None and same_axis else [piece]
    return remake(op, pieces) if len(op.inputs) < len(pieces) <= _MOST_MERGED_PIECES else None


@rewrites(CONCAT)
def rejoin_slices(op: Op) -> Tensor | None:
    """Neighbouring slices of one tensor, joined in their order, are one slice."""
    first, axis = op.inputs[0].produced_by(SLICE), op.attributes["axis"]
    if first is None or first.attributes["steps"][axis] != 1:
        return None
    starts = list(first.attributes["starts"])
    for piece in op.inputs:
        cut = piece.produced_by(SLICE)
        if cut is None or cut.inputs != first.inputs or cut.attributes["starts"] != tuple(starts):
            return None
        if cut.attributes["steps"] != first.attributes["steps"]:
            return None
        starts[axis] = abbreviated(starts[axis] + piece.shape[axis])
    return remake(first, first.inputs, shape=op.result.shape)


@rewrites(PAD)
def merge_pads(op: Op) -> Tensor | None:
    inner = op.inputs[0].produced_by(PAD)
    if inner is None or repr(inner.attributes["value"]) != repr(op.attributes["value"]):
        return None
    x, first, second = inner.inputs[0], inner.attributes, op.attributes
    if any(gap != 0 for gap in (*first["interior"], *second["interior"])):
        return None
    # What the inner one crops must not come back.
    for low, extent, grown in zip(first["low"], x.shape, inner.result.shape):
        if not (prove(low, ">=", 0) and prove(low + extent, "<=", grown)):
            return None
    low = tuple(a + b for a, b in zip(first["low"], second["low"]))
    return apply(PAD, x, **{**second, "low": low})
