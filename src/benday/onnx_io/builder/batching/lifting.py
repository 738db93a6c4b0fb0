"""Nodes that read a tensor whose batch axis the file squeezes, and the opened model keeps."""

from __future__ import annotations

import onnx

from benday.onnx_io.builder.batching.parallel_axes import (
    ELEMENTWISE,
    REDUCTIONS,
    listed,
    sliced_axes,
)
from benday.onnx_io.builder.batching.propagation import mixes_rows
from benday.onnx_io.builder.batching.rows import Batch, Rows
from benday.onnx_io.builder.batching.sizes import set_axes
from benday.onnx_io.builder.editing import attribute, operand, qualified, set_attribute, set_operand

_UNCHANGED = {"Reshape", "Flatten", "Shape", "Size"}
_DEFAULT_AXIS = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "LayerNormalization", "LpNormalization", "TopK"], -1),
    **dict.fromkeys(["ArgMax", "ArgMin", "Concat", "Gather", "Split"], 0),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], 1),
}


def adapt(node: onnx.NodeProto, batch: Batch) -> None:
    """Make the node take the further axis, or else merge that axis with the next."""
    if qualified(node) in _UNCHANGED or _lift(node, batch):
        return
    for position, name in enumerate(node.input):
        if name in batch.lifted:
            if len(batch.shape(name)) == 1:
                raise mixes_rows(node, batch)
            shape, rows = batch.shape(name)[1:], Rows(0, guessed=True)
            merged = batch.reshaped(rows_first(name, batch), batch.opened_shape(shape, rows))
            node.input[position] = batch.holding(merged, shape, rows)


def rows_first(name: str, batch: Batch) -> str:
    return batch.moved(name, Rows(0, guessed=True)) if batch.rows[name].axis else name


def _lift(node: onnx.NodeProto, batch: Batch) -> bool:
    operator, given = qualified(node), [name for name in node.input if name]
    ranks = [len(batch.shape(name)) for name in given if name in batch.lifted]
    if operator in (*ELEMENTWISE, "Expand", "CastLike"):
        is_lifted = max(ranks) > len(batch.shape(node.output[0]))
        is_lifted &= operator != "CastLike" or given[0] in batch.lifted
    elif operator == "MatMul":
        left, right = (len(batch.shape(name)) for name in given)
        is_vector = [name in batch.lifted and len(batch.shape(name)) == 2 for name in given]
        if is_vector[1] or (is_vector[0] and (right > 2 or given[1] in batch.rows)):
            return False
        rank = max(left, right, 2) - (left == 1) - (right == 1)
        is_lifted = rank > len(batch.shape(node.output[0]))
    elif given[0] not in batch.lifted or len(ranks) != (len(given) if operator == "Concat" else 1):
        return False
    elif operator == "Unsqueeze":
        rank = len(batch.shape(node.output[0]))
        axes = [axis % rank for axis in listed(node, batch, "axes", 1) or ()]
        # A new first axis is the one that was kept.
        is_lifted = 0 not in axes
        set_axes(node, batch, [axis + is_lifted for axis in axes if axis])
    elif not (is_lifted := _shift_axes(node, batch, ranks[0] - 1)):
        return False
    if is_lifted:
        batch.lifted.update(filter(None, node.output))
    return True


def _shift_axes(node: onnx.NodeProto, batch: Batch, rank: int) -> bool:
    """Count the node's axes after the further one. `rank` is that of the file's operand."""
    operator = qualified(node)
    if operator in _DEFAULT_AXIS:
        is_old_softmax = operator.endswith("Softmax") and batch.emitter.opset < 13
        axis = attribute(node, "axis", 1 if is_old_softmax else _DEFAULT_AXIS[operator])
        if batch.emitter.opset >= 13 or not operator.endswith("Linear"):
            set_attribute(node, "axis", axis % max(rank, 1) + 1)
    elif operator == "Transpose":
        order = attribute(node, "perm", range(rank)[::-1])
        set_attribute(node, "perm", [0, *(axis + 1 for axis in order)])
    elif operator in (*REDUCTIONS, "Squeeze", "Slice"):
        position = 3 if operator == "Slice" else 1
        axes = listed(node, batch, "axes", position)
        axes = sliced_axes(node, batch) if operator == "Slice" and axes is None else axes
        if not axes:
            # A reduction of everything would have taken in the whole batch.
            return operator == "Squeeze"
        shifted = [axis % rank + 1 for axis in axes]
        if attribute(node, "axes") is None and operand(node, 1):
            dtype = batch.lowered.dtype(node.input[1])
            set_operand(node, position, batch.constant(shifted, dtype))
        else:
            set_attribute(node, "axes", shifted)
    else:
        return False
    return True
