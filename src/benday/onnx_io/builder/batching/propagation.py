"""Carrying the rows through a node along one of its parallel axes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import onnx

from benday.errors import UnsupportedError
from benday.ir.dimensions import Dim
from benday.onnx_io.builder.batching.parallel_axes import RULES, Parallel
from benday.onnx_io.builder.batching.rows import EXPORT_AGAIN, Batch, Rows
from benday.onnx_io.builder.editing import operand, qualified


def mixes_rows(node: onnx.NodeProto, batch: Batch) -> UnsupportedError:
    places = [
        f"axis {batch.rows[name].axis} of {name!r} {list(batch.shape(name))}"
        for name in dict.fromkeys(node.input)
        if name in batch.rows and batch.has_shape(name)
    ]
    return UnsupportedError(
        f"it may mix the rows of the batch, which lie on {' and '.join(places)}", EXPORT_AGAIN
    )


def propagate(node: onnx.NodeProto, batch: Batch, ignored: Iterable[int] = ()) -> Rows:
    """Bring all operands' rows onto one axis, and record the results'. Gives the first result's."""
    held = {i: batch.rows[name] for i, name in enumerate(node.input) if name in batch.rows}
    held = {position: rows for position, rows in held.items() if position not in ignored}
    choices = [
        (cost, parallel, extent)
        for parallel in RULES[qualified(node)](node, batch)
        if (extent := _extent(node, batch, parallel)) is not None
        if (cost := _cost(node, batch, held, parallel, extent)) is not None
    ]
    if not choices:
        raise mixes_rows(node, batch)
    _, parallel, extent = min(choices, key=lambda choice: choice[0])
    rows = _leader(node, batch, held, parallel, extent) or Rows(0, guessed=True)
    for position, axis in parallel.inputs.items():
        if name := operand(node, position):
            node.input[position] = batch.conformed(name, axis, rows, extent)
    for position, name in enumerate(node.output):
        if name:
            batch.rows[name] = replace(rows, axis=_output_axis(parallel, position))
    return replace(rows, axis=_output_axis(parallel, 0))


def _output_axis(parallel: Parallel, position: int) -> int:
    return parallel.outputs if isinstance(parallel.outputs, int) else parallel.outputs[position]


def _size(batch: Batch, name: str, axis: int) -> Dim:
    shape = batch.shape(name)
    return shape[axis] if -len(shape) <= axis < len(shape) else 1


def _extent(node: onnx.NodeProto, batch: Batch, parallel: Parallel) -> Dim | None:
    """The length of the axis, unless the operands disagree on it."""
    sizes = {
        size
        for position, axis in parallel.inputs.items()
        if operand(node, position)
        if (size := _size(batch, node.input[position], axis)) != 1 or axis >= 0
    }
    if batch.has_shape(node.output[0]):
        sizes.add(_size(batch, node.output[0], _output_axis(parallel, 0)))
    return sizes.pop() if len(sizes) == 1 else None


def _is_on(node: onnx.NodeProto, batch: Batch, position: int, parallel: Parallel) -> bool:
    name, axis = node.input[position], parallel.inputs[position]
    return batch.rows[name].axis in (axis, axis + len(batch.shape(name)))


def _leader(
    node: onnx.NodeProto, batch: Batch, held: dict[int, Rows], parallel: Parallel, extent: Dim
) -> Rows | None:
    """The rows of an operand that already has them on the whole axis, and best for certain."""
    fitting = [
        rows
        for position, rows in held.items()
        if _is_on(node, batch, position, parallel)
        if batch.shape(node.input[position])[rows.axis] == extent
    ]
    return min(fitting, key=lambda rows: rows.guessed, default=None)


def _cost(
    node: onnx.NodeProto, batch: Batch, held: dict[int, Rows], parallel: Parallel, extent: Dim
) -> tuple[int, bool] | None:
    """The number of moves, and whether the rows share the axis. None if they cannot lie there."""
    if extent == 0 or not held.keys() <= parallel.inputs.keys():
        return None
    leader, moves = _leader(node, batch, held, parallel, extent), 0
    for position, rows in held.items():
        is_narrow = batch.shape(node.input[position])[rows.axis] != extent
        is_on = _is_on(node, batch, position, parallel)
        if is_on and leader and (is_narrow or rows.outer == leader.outer):
            continue
        if not rows.guessed:
            return None
        moves += 1
    return moves, extent != batch.size
