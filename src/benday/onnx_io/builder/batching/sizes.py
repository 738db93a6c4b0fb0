"""The nodes that state a size of the batch axis, or that act on that axis and keep rows apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx

from benday.errors import UnsupportedError
from benday.ir.dimensions import Dim, Shape, product
from benday.onnx_io.builder.batching import indexing
from benday.onnx_io.builder.batching.parallel_axes import listed, rank_of, sliced_axes
from benday.onnx_io.builder.batching.propagation import mixes_rows, propagate
from benday.onnx_io.builder.batching.rows import Batch, PerRow, Rows, Size, quotient
from benday.onnx_io.builder.editing import attribute, become, operand, set_attribute, set_operand

REWRITES: dict[str, Callable[[onnx.NodeProto, Batch], object]] = {
    "Gather": indexing.gather,
    "GatherND": indexing.gather,
    "ScatterND": indexing.scatter,
}
"""Each changes a node that reads rows, and records where its results hold them."""

Rewrite = Callable[[onnx.NodeProto, Batch], None]


def _rewrites(*operators: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(operators, rewrite))
        return rewrite

    return register


def _only_first(node: onnx.NodeProto, batch: Batch) -> Rows:
    if any(name in batch.rows for name in node.input[1:]):
        raise mixes_rows(node, batch)
    return batch.rows[node.input[0]]


def set_axes(node: onnx.NodeProto, batch: Batch, axes: list[int]) -> None:
    """Those of a Squeeze or an Unsqueeze."""
    if not axes:
        become(node, "Identity", node.input[0])
    elif batch.emitter.opset < 13:
        set_attribute(node, "axes", axes)
    else:
        set_operand(node, 1, batch.vector(axes))


@_rewrites("Shape", "Size")
def _measure(node: onnx.NodeProto, batch: Batch) -> None:
    """The file's own sizes, on which its other sizes and numbers rely."""
    add, (name,) = batch.emitter.add, node.input
    if (known := batch.lowered.constant(node.output[0])) is not None:
        become(node, "Identity", batch.emitter.constant(known))
        return
    shape, rows = batch.shape(name), batch.rows[name]
    measured = add(node.op_type, name)
    own: str | int | Dim = shape[rows.axis]
    if node.op_type == "Size" or not isinstance(own, int):
        own = add("Mul", add("Div", measured, batch.number(PerRow())), batch.size)
    if node.op_type == "Size":
        become(node, "Identity", str(own))
        return
    sizes = add("Where", np.arange(len(shape)) == rows.axis, own, measured)
    axes = range(name in batch.lifted, len(shape))
    chosen = axes[attribute(node, "start", 0) : attribute(node, "end", len(shape))]
    become(node, "Gather", sizes, batch.vector(chosen))


@_rewrites("CastLike")
def _cast_like(node: onnx.NodeProto, batch: Batch) -> None:
    if node.input[0] in batch.rows:
        propagate(node, batch, ignored=[1])


@_rewrites("SequenceAt", "ai.onnx.ml.ZipMap")
def _pass_on(node: onnx.NodeProto, batch: Batch) -> None:
    batch.rows[node.output[0]] = _only_first(node, batch)


def _after_reshape(rows: Rows, before: Shape, after: Shape, size: int) -> Rows | None:
    leading = product(before[: rows.axis]) * rows.outer
    places = [
        Rows(axis, outer)
        for axis, extent in enumerate(after)
        if (outer := quotient(leading, product(after[:axis]))) is not None
        if quotient(extent, outer * size) is not None
    ]
    alone = [each for each in places if after[each.axis] == size]
    if alone:
        same = [each for each in alone if each.axis == rows.axis and len(before) == len(after)]
        return replace((same or alone)[0], guessed=rows.guessed or len(alone) > 1)
    if not places:
        return None
    # Between two axes, the rows are merged with heads after them, but with no last axis.
    chosen = places[-1] if places[-1].axis < len(after) - 1 else places[0]
    # Optimizers write a Transpose that moves only axes of length 1 as a Reshape.
    return replace(chosen, guessed=size == 1 and (rows.guessed or len(places) > 1 or 1 in after))


@_rewrites("Reshape", "Flatten")
def _reshape(node: onnx.NodeProto, batch: Batch) -> None:
    source, result, own = node.input[0], node.output[0], _only_first(node, batch)
    if not batch.shape(result):
        batch.lifted.add(result)
        batch.rows[result] = Rows(0, guessed=True)
        become(node, "Reshape", source, batch.vector([-1]))
        return
    after = batch.shape(result)
    if node.op_type == "Flatten" and source not in batch.lifted:
        cut, before = attribute(node, "axis", 1), batch.shape(source)
        cut += len(before) * (cut < 0)
        outer = product(before[0 if own.axis < cut else cut : own.axis]) * own.outer
        batch.rows[result] = replace(own, axis=int(own.axis >= cut), outer=outer)
        return
    rows = _after_reshape(own, batch.shape(source), after, batch.size)
    if rows is None:
        raise mixes_rows(node, batch)
    batch.rows[result] = rows
    opened = batch.opened_shape(after, rows)
    if node.op_type == "Flatten" or batch.lowered.is_static:
        become(
            node, "Reshape", source, batch.shape_operand(opened), allowzero=_allows(opened, batch)
        )
        return
    stated = batch.lowered.sizes(node.input[1]) or []
    sizes: dict[int, Size] = {}
    if 0 in stated and not attribute(node, "allowzero", 0):
        # A 0 copies a size of the operand, which may now be another.
        copies = [axis for axis, size in enumerate(stated) if size == 0]
        sizes = {x: opened[x] for x in copies if x == own.axis or source in batch.lifted}
    if stated[rows.axis] != -1:
        sizes[rows.axis] = opened[rows.axis] if -1 in stated or 0 in after else -1
    if sizes:
        node.input[1] = batch.patched(node.input[1], sizes)


def _allows(sizes: list[Size], batch: Batch) -> int | None:
    return 1 if 0 in sizes and batch.emitter.opset >= 14 else None


@_rewrites("Squeeze")
def _squeeze(node: onnx.NodeProto, batch: Batch) -> None:
    source, result, rows = node.input[0], node.output[0], _only_first(node, batch)
    shape, is_lifted = batch.shape(source), source in batch.lifted
    stated = listed(node, batch, "axes", 1)
    units = [axis for axis, size in enumerate(shape) if size == 1 and axis >= is_lifted]
    axes = sorted({axis % len(shape) for axis in stated}) if stated else units
    if rows.axis in axes and (is_lifted or (rows.guessed and set(units) - set(axes))):
        rows = Rows(0 if is_lifted else min(set(units) - set(axes)), guessed=True)
        node.input[0] = batch.moved(source, rows)
    elif rows.axis in axes:
        if any(axis not in axes for axis in range(rows.axis)):
            node.input[0] = batch.transposed(source, len(shape), rows.axis, 0)
            axes = [0, *(axis + (axis < rows.axis) for axis in axes if axis != rows.axis)]
            rows = Rows(0)
        axes.remove(rows.axis)
        batch.lifted.add(result)
        rows = replace(rows, guessed=True)
    set_axes(node, batch, axes)
    batch.rows[result] = replace(rows, axis=rows.axis - sum(axis < rows.axis for axis in axes))


@_rewrites("Expand")
def _expand(node: onnx.NodeProto, batch: Batch) -> None:
    rows, count = propagate(node, batch), int(batch.shape(node.input[1])[0])
    place = rows.axis - len(batch.shape(node.output[0])) + count
    if place >= 0:
        node.input[1] = batch.patched(node.input[1], {place: 1})


@_rewrites("Tile")
def _tile(node: onnx.NodeProto, batch: Batch) -> None:
    rows = _only_first(node, batch)
    repeats = (batch.lowered.sizes(node.input[1]) or [])[rows.axis]
    if repeats == 0:
        raise mixes_rows(node, batch)
    batch.rows[node.output[0]] = replace(rows, outer=rows.outer * repeats)


@_rewrites("Resize")
def _resize(node: onnx.NodeProto, batch: Batch) -> None:
    rows, shape = propagate(node, batch), batch.shape(node.output[0])
    axes = [axis % len(shape) for axis in attribute(node, "axes", range(len(shape)))]
    if operand(node, 3) and batch.shape(node.input[3]) != (0,) and rows.axis in axes:
        size = batch.opened_shape(shape, rows)[rows.axis]
        node.input[3] = batch.patched(node.input[3], {axes.index(rows.axis): size})


@_rewrites("AffineGrid")
def _affine_grid(node: onnx.NodeProto, batch: Batch) -> None:
    rows = batch.rows[node.output[0]] = _only_first(node, batch)
    if rows.axis:
        raise mixes_rows(node, batch)
    size = batch.opened_shape(batch.shape(node.input[0]), rows)[0]
    node.input[1] = batch.patched(node.input[1], {0: size})


@_rewrites("Concat")
def _concat(node: onnx.NodeProto, batch: Batch) -> None:
    """Batches that are joined stay apart, one after the other."""
    # Exporters join empty tensors whose other sizes do not fit.
    empty = [name for name in node.input if batch.shape(name) == (0,)]
    node.input[:] = [name for name in node.input if name not in empty] or empty
    axis = attribute(node, "axis") % rank_of(node, batch)
    pieces = [batch.rows[name] for name in node.input if name in batch.rows]
    is_along = len(pieces) == len(node.input) and all(rows.axis == axis for rows in pieces)
    if is_along and len({batch.inner(name) for name in node.input}) == 1:
        outer = sum(rows.outer for rows in pieces)
        batch.rows[node.output[0]] = Rows(axis, outer, all(rows.guessed for rows in pieces))
    else:
        propagate(node, batch)


def _batches_in(size: Dim, name: str, batch: Batch) -> Dim | None:
    """How many whole batches so many elements of the tensor's batch axis are."""
    return quotient(size, batch.size * batch.inner(name))


def _require_opset(batch: Batch, opset: int) -> None:
    if batch.emitter.opset < opset:
        raise UnsupportedError(
            f"its sizes must follow the batch, and before opset {opset} they are attributes",
            hint="convert the model first, with Builder(model, opset=21)",
        )


@_rewrites("Split")
def _split(node: onnx.NodeProto, batch: Batch) -> None:
    source, rows = node.input[0], _only_first(node, batch)
    sizes = [batch.shape(name)[rows.axis] for name in node.output]
    counts = [count for size in sizes if (count := _batches_in(size, source, batch))]
    if attribute(node, "axis", 0) % rank_of(node, batch) != rows.axis or len(counts) < len(sizes):
        propagate(node, batch)
        return
    set_attribute(node, "split", None)
    if len(set(sizes)) > 1 or operand(node, 1):
        _require_opset(batch, 13)
        set_attribute(node, "num_outputs", None)
        set_operand(node, 1, batch.vector([PerRow(size // batch.size) for size in sizes]))
    batch.rows.update({name: replace(rows, outer=n) for name, n in zip(node.output, counts)})


@_rewrites("Slice")
def _slice(node: onnx.NodeProto, batch: Batch) -> None:
    source, result, rows = node.input[0], node.output[0], _only_first(node, batch)
    axes = sliced_axes(node, batch)
    place = axes.index(rows.axis) if rows.axis in axes else None
    start = None if place is None else _start_of_batches(node, batch, place)
    if place is None or start is None:
        propagate(node, batch)
        return
    length = batch.shape(result)[rows.axis]
    bounds: list[Size] = [PerRow(x // batch.size) if x != 0 else 0 for x in (start, start + length)]
    if start + length == batch.shape(source)[rows.axis]:
        bounds[1] = np.iinfo(np.int32).max
    for position, (name, bound) in enumerate(zip(("starts", "ends"), bounds), 1):
        if (stated := attribute(node, name)) is None:
            node.input[position] = batch.patched(node.input[position], {place: bound})
        else:
            _require_opset(batch, 10 * isinstance(bound, PerRow))
            set_attribute(node, name, [*stated[:place], bound, *stated[place + 1 :]])
    batch.rows[result] = replace(rows, outer=length // (batch.size * batch.inner(source)))


def _start_of_batches(node: onnx.NodeProto, batch: Batch, place: int) -> Dim | None:
    """Where a Slice of the batch axis starts, if it takes whole batches."""
    source, axis = node.input[0], batch.rows[node.input[0]].axis
    extent, length = batch.shape(source)[axis], batch.shape(node.output[0])[axis]
    steps = listed(node, batch, "steps", 4)
    starts = attribute(node, "starts") or batch.lowered.sizes(node.input[1])
    if (steps and steps[place] != 1) or starts is None or not _batches_in(length, source, batch):
        return None
    start: Dim = starts[place]
    if not isinstance(start, int) or not isinstance(extent, int):
        return 0 if start == 0 and length == extent else None
    start = max(start + extent, 0) if start < 0 else start
    return None if _batches_in(start, source, batch) is None else start
