"""Indices into the batch axis, as `x[arange(batch), positions]` has them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx

from benday.ir.dimensions import Dim, example
from benday.ir.types import INT64
from benday.onnx_io.builder.batching.propagation import mixes_rows, propagate
from benday.onnx_io.builder.batching.rows import Batch, PerRow, Rows, quotient
from benday.onnx_io.builder.editing import attribute


def gather(node: onnx.NodeProto, batch: Batch) -> None:
    data, indices = node.input
    rank, is_nested = len(batch.shape(data)), node.op_type == "GatherND"
    first = 0 if is_nested else attribute(node, "axis", 0) % rank
    depth = int(batch.shape(indices)[-1]) if is_nested else 1
    own = batch.rows.get(data)
    is_indexed = own is not None and first <= own.axis < first + depth
    can_move = own is not None and own.guessed and depth < rank and indices not in batch.rows
    if not is_indexed or can_move or attribute(node, "batch_dims", 0):
        propagate(node, batch)
        return
    rows = _point_at_own_rows(node, batch, batch.rows.get(indices))
    batch.rows[node.output[0]] = replace(rows, axis=first + rows.axis)


def scatter(node: onnx.NodeProto, batch: Batch) -> None:
    data, indices, updates = node.input
    *places, depth = batch.shape(indices)
    own, written = batch.rows.get(data), batch.rows.get(updates)
    if own is None and (indices in batch.rows or (written and written.axis < len(places))):
        sizes = batch.shape(data)[: int(depth)]
        if batch.size not in sizes:
            raise mixes_rows(node, batch)
        own = Rows(sizes.index(batch.size), guessed=batch.size == 1 and sizes.count(1) > 1)
        node.input[0] = batch.conformed(data, own.axis, own, batch.size)
    if own is None or own.axis >= int(depth):
        propagate(node, batch)
        return
    leading = written if written and written.axis < len(places) else None
    rows = _point_at_own_rows(node, batch, batch.rows.get(indices) or leading)
    if written and (written.axis, written.outer) != (rows.axis, rows.outer) and batch.size > 1:
        raise mixes_rows(node, batch)
    node.input[2] = batch.conformed(updates, rows.axis, rows, places[rows.axis])
    batch.rows[node.output[0]] = own


def _point_at_own_rows(node: onnx.NodeProto, batch: Batch, rows: Rows | None) -> Rows:
    """Give each row its own indices, into its own part of the data. Returns where they lie."""
    data, indices = node.input[:2]
    shape, is_nested = batch.shape(indices), node.op_type != "Gather"
    places, inner = shape[: len(shape) - is_nested], batch.inner(data)
    is_batch = np.arange(int(shape[-1])) == batch.rows[data].axis if is_nested else np.True_
    if batch.size > 1:
        rows = _counting_axis(batch, indices, len(places), is_batch, inner)
    elif rows is None and places:
        units = [axis for axis, size in enumerate(places) if size == 1]
        rows = Rows(units[0] if units else 0, guessed=len(units) != 1)
    if rows is None or rows.axis >= len(places):
        raise mixes_rows(node, batch)

    add, dtype = batch.emitter.add, batch.lowered.dtype(indices)
    first = batch.cast(
        indices if indices in batch.rows else batch.spread(indices, rows), dtype, INT64
    )
    # In the first row, an index is batch * inner * j + k. For the row n of N, that becomes
    # (N * j + n) * inner + k, which is negative or out of range if the index was.
    step = batch.number(inner)
    blocks = add("Div", add("Sub", first, add("Mod", first, step)), batch.size)
    skipped = add("Mul", blocks, add("Sub", batch.number(PerRow()), batch.size))
    numbers = batch.row_numbers(len(shape), rows, shape[rows.axis])
    shift = add("Add", skipped, add("Mul", numbers, step))
    shift = add("Mul", shift, is_batch.astype(INT64)) if is_nested else shift
    node.input[1] = add("Add", first, shift)
    return rows


def _counting_axis(
    batch: Batch, indices: str, rank: int, is_batch: np.ndarray | np.bool_, inner: Dim
) -> Rows | None:
    """The axis along which constant indices go from one row to the same place in the next."""
    value = None if indices in batch.rows else batch.lowered.example(indices)
    if value is None:
        return None
    step = example(inner) * is_batch
    for axis, extent in enumerate(batch.shape(indices)[:rank]):
        if quotient(extent, batch.size) is not None:
            first, *others = batch.by_row(value, Rows(axis))
            first_indices = first.reshape(-1, np.size(is_batch))[:, np.ravel(is_batch)]
            starts_first = (first_indices // example(inner) % batch.size == 0).all()
            steps = ((row - first).reshape(-1, np.size(is_batch)) for row in others)
            if starts_first and all((x == n * step).all() for n, x in enumerate(steps, 1)):
                return Rows(axis)
    return None
