"""Indices into the batch axis, as `x[arange(batch), positions]` has them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx

from benday.ir.dimensions import example
from benday.ir.types import INT64, Array
from benday.onnx_io.builder.batching.propagation import mixes_rows, propagate
from benday.onnx_io.builder.batching.rows import Batch, PerRow, Rows, quotient
from benday.onnx_io.builder.editing import attribute, qualified

_INDEXED = ("Gather", "GatherND", "ScatterND")
_KEEPING_STEPS = ("Identity", "Reshape", "Unsqueeze", "Expand")


def gather(node: onnx.NodeProto, batch: Batch) -> None:
    data, indices = node.input
    rank, is_nested = len(batch.shape(data)), node.op_type == "GatherND"
    first = 0 if is_nested else attribute(node, "axis", 0) % rank
    depth = int(batch.shape(indices)[-1]) if is_nested else 1
    own = batch.rows.get(data)
    is_indexed = own is not None and first <= own.axis < first + depth
    can_move = own is not None and own.guessed and depth < rank and indices not in batch.rows
    if not is_indexed or can_move or attribute(node, "batch_dims", 0):
        _propagate_plain_indices(node, batch)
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
        _propagate_plain_indices(node, batch)
        return
    leading = written if written and written.axis < len(places) else None
    rows = _point_at_own_rows(node, batch, batch.rows.get(indices) or leading)
    if written and (written.axis, written.outer) != (rows.axis, rows.outer) and batch.size > 1:
        raise mixes_rows(node, batch)
    node.input[2] = batch.conformed(updates, rows.axis, rows, places[rows.axis])
    batch.rows[node.output[0]] = own


def _propagate_plain_indices(node: onnx.NodeProto, batch: Batch) -> None:
    if node.input[1] in batch.steps:
        raise batch.differing(node.input[1])
    propagate(node, batch)


def _point_at_own_rows(node: onnx.NodeProto, batch: Batch, rows: Rows | None) -> Rows:
    """Give each row its own indices, into its own part of the data. Returns where they lie."""
    data, indices = node.input[:2]
    shape, is_nested = batch.shape(indices), node.op_type != "Gather"
    places, inner = shape[: len(shape) - is_nested], batch.inner(data)
    is_batch = np.arange(int(shape[-1])) == batch.rows[data].axis if is_nested else np.True_
    if batch.size > 1:
        stride = np.ravel(example(inner) * is_batch)
        if indices not in batch.rows:
            rows = _counting_axis(batch, indices, len(places), stride)
        elif batch.steps.get(indices) != tuple(stride):
            rows = None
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


def _counting_axis(batch: Batch, indices: str, rank: int, step: Array) -> Rows | None:
    """The axis along which constant indices grow by `step` from each row to the next."""
    value = batch.lowered.example(indices)
    for axis, extent in enumerate(batch.shape(indices)[:rank]):
        if value is not None and quotient(extent, batch.size) is not None:
            by_row = batch.by_row(value, Rows(axis)).reshape(batch.size, -1, step.size)
            starts_first = (by_row[0][:, step != 0] // step.max() % batch.size == 0).all()
            if starts_first and (np.diff(by_row, axis=0) == step).all():
                return Rows(axis)
    return None


def note_steps(node: onnx.NodeProto, batch: Batch) -> None:
    """Follow an `arange(batch)` that is added to, or joined with, each row's own indices."""
    if batch.size == 1:
        return
    operator, result = qualified(node), node.output[0]
    if operator in ("Add", "Concat") and result in batch.lowered:
        _spread_counters(node, batch)
    stepped = [name for name in node.input if name in batch.steps]
    is_index = operator in _INDEXED and stepped == node.input[1:2]
    if not stepped or is_index or operator in ("Shape", "Size"):
        return
    steps = [batch.steps.get(name, (0,)) for name in node.input]
    is_uniform = all(len(step) == 1 for step in steps)
    if operator == "Add" and is_uniform:
        batch.steps[result] = (sum(step for (step,) in steps),)
    elif operator in _KEEPING_STEPS and is_uniform and stepped == node.input[:1]:
        batch.steps[result] = steps[0]
    elif operator == "Concat" and all(batch.shape(name)[-1] == 1 for name in node.input):
        if batch.shape(result)[-1] != len(steps):
            raise batch.differing(stepped[0])
        batch.steps[result] = tuple(step for (step,) in steps)
    else:
        raise batch.differing(stepped[0])


def _spread_counters(node: onnx.NodeProto, batch: Batch) -> None:
    if batch.lowered.dtype(node.output[0]) != INT64:
        return
    leader = next(name for name in node.input if name in batch.rows)
    for position, name in enumerate(node.input):
        axis = batch.rows[leader].axis + len(batch.shape(name)) - len(batch.shape(leader))
        is_shared = name not in batch.rows and axis >= 0 and batch.shape(name)[axis] == batch.size
        if is_shared and (value := batch.lowered.example(name)) is not None:
            steps = np.unique(np.diff(value, axis=axis)).tolist()
            if len(steps) == 1 and steps != [0] and not value.take(0, axis).any():
                node.input[position] = batch.spread(name, Rows(axis))
                batch.steps[node.input[position]] = tuple(steps)
