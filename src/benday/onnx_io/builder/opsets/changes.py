"""The changes of form or meaning between an operator's versions, and how a node follows each.

A version that only adds types, or attributes whose defaults change nothing, needs no entry.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from benday.errors import ModelError
from benday.onnx_io.builder.editing import (
    Emitter,
    attribute,
    become,
    operand,
    set_attribute,
    set_operand,
)
from benday.onnx_io.builder.opsets.facts import Facts, constant_tensor


@dataclass
class Conversion:
    """Of one node. What `emitter` is given comes before the node, and is of the new opset."""

    node: onnx.NodeProto
    facts: Facts
    emitter: Emitter
    after: list[Callable[[], object]] = field(default_factory=list)

    def take(self, name: str, default: Any = None) -> Any:
        value = attribute(self.node, name, default)
        set_attribute(self.node, name, None)
        return value

    def then(self, op_type: str, *inputs: object, position: int = 0, **attributes: Any) -> None:
        """Put a result through one more node."""
        result = self.node.output[position]
        earlier = self.node.output[position] = self.emitter.fresh(f"{result}_converted")
        add = self.emitter.add
        self.after.append(lambda: add(op_type, earlier, *inputs, output=result, **attributes))


Change = Callable[[Conversion], None]
UPWARD: dict[tuple[str, int], Change] = {}
"""By the operator and the version that brought the change."""
DOWNWARD: dict[tuple[str, int], Change] = {}


def _change(
    table: dict[tuple[str, int], Change], version: int, operators: str | Iterable[str]
) -> Callable[[Change], Change]:
    def register(change: Change) -> Change:
        listed = operators.split() if isinstance(operators, str) else operators
        table.update({(operator, version): change for operator in listed})
        return change

    return register


def _became_inputs(version: int, operators: str, *names: str, first: int = 1) -> None:
    """Attributes of whole numbers, which are inputs from this version on."""

    @_change(UPWARD, version, operators)
    def _(conversion: Conversion) -> None:
        for position, name in enumerate(names, first):
            if (value := conversion.take(name)) not in (None, []):
                set_operand(conversion.node, position, conversion.emitter.constant(np.ravel(value)))

    @_change(DOWNWARD, version, operators)
    def _(conversion: Conversion) -> None:
        node = conversion.node
        for name, given in zip(names, node.input[first:]):
            if given and (value := conversion.facts.value(given)).size:
                set_attribute(node, name, value.ravel().tolist())
                set_attribute(node, "noop_with_empty_axes", None)
        del node.input[first:]


_became_inputs(10, "Slice", "starts", "ends", "axes")
_became_inputs(10, "TopK", "k")
_became_inputs(13, "Squeeze Unsqueeze ReduceSum", "axes")
_became_inputs(13, "Split", "split")
_became_inputs(18, "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare", "axes")
_became_inputs(18, "ReduceMax ReduceMean ReduceMin ReduceProd", "axes")


def _refused(table: dict[tuple[str, int], Change], version: int, operator: str, why: str) -> None:
    @_change(table, version, operator)
    def _(conversion: Conversion) -> None:
        raise ModelError(f"opset {version} {why}")


_refused(UPWARD, 9, "Scan", "took away its batch axis")
_refused(UPWARD, 9, "MeanVarianceNormalization", "gave it another meaning")


def _added_choices(version: int, operators: str, name: str, *choices: str) -> None:
    @_change(DOWNWARD, version, operators)
    def _(conversion: Conversion) -> None:
        if (choice := attribute(conversion.node, name)) in choices:
            raise ModelError(f"{name}={choice!r} came with opset {version}")


_added_choices(18, "ScatterElements ScatterND", "reduction", "max", "min")
_added_choices(19, "Pad", "mode", "wrap")
_added_choices(19, "Resize", "coordinate_transformation_mode", "half_pixel_symmetric")


@_change(UPWARD, 7, "Add Sub Mul Div Pow And Or Xor Equal Less Greater PRelu")
def _broadcast_from_the_right(conversion: Conversion) -> None:
    node, facts = conversion.node, conversion.facts
    axis = conversion.take("axis")
    is_aligned = conversion.take("broadcast") and axis is not None
    if node.op_type == "PRelu":
        axis, is_aligned = 1, facts.rank(node.input[1]) == 1
    if is_aligned:
        left, right = map(facts.rank, node.input)
        if (trailing := left - axis % left - right) > 0:
            shape = [0] * right + [1] * trailing
            node.input[1] = conversion.emitter.add("Reshape", node.input[1], shape)


@_change(UPWARD, 7, "Gemm BatchNormalization Dropout")
def _drop_switches(conversion: Conversion) -> None:
    conversion.take("broadcast")
    if conversion.take("is_test") and conversion.node.op_type == "BatchNormalization":
        del conversion.node.output[1:]


@_change(UPWARD, 9, "Upsample")
def _scales_as_input(conversion: Conversion) -> None:
    scales = np.array(conversion.take("scales"), np.float32)
    conversion.node.input.append(conversion.emitter.constant(scales))


@_change(UPWARD, 10, "Upsample")
def _upsample_as_resize(conversion: Conversion) -> None:
    conversion.node.op_type = "Resize"


@_change(UPWARD, 11, "Scatter")
def _scatter_as_scatter_elements(conversion: Conversion) -> None:
    conversion.node.op_type = "ScatterElements"


@_change(UPWARD, 10, "Dropout")
def _mask_as_floats(conversion: Conversion) -> None:
    node = conversion.node
    if any(node.output[1:]):
        conversion.then("Cast", position=1, to=conversion.facts.dtype(node.input[0]))


@_change(UPWARD, 11, "Resize")
def _state_old_resizing(conversion: Conversion) -> None:
    node = conversion.node
    x, scales = node.input
    set_attribute(node, "coordinate_transformation_mode", "asymmetric")
    if attribute(node, "mode", "nearest") == "nearest":
        # Runtimes round down where they enlarge, and up where they shrink.
        known = conversion.facts.stored(scales)
        shrinks = known is not None and (known < 1).any()
        if known is not None and shrinks and (known > 1).any():
            raise ModelError("it enlarges one axis and shrinks another, which round apart")
        set_attribute(node, "nearest_mode", "ceil" if shrinks else "floor")
    node.input[:] = x, conversion.emitter.constant(np.zeros(0, np.float32)), scales


@_change(UPWARD, 13, "Resize")
def _leave_out_empty_scales(conversion: Conversion) -> None:
    node = conversion.node
    if attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise ModelError("opset 13 took away the mode tf_half_pixel_for_nn")
    if operand(node, 3):
        node.input[2] = ""


@_change(DOWNWARD, 13, "Resize")
def _give_empty_scales(conversion: Conversion) -> None:
    for position in (1, 2):
        if not operand(conversion.node, position):
            empty = conversion.emitter.constant(np.zeros(0, np.float32))
            set_operand(conversion.node, position, empty)


@_change(UPWARD, 11, "Clip Pad")
def _numbers_as_inputs(conversion: Conversion) -> None:
    node, constant = conversion.node, conversion.emitter.constant
    if node.op_type == "Pad":
        node.input.append(constant(conversion.take("pads")))
    for name, position in {"min": 1, "max": 2, "value": 2}.items():
        if (value := conversion.take(name)) is not None:
            with np.errstate(over="ignore"):
                number = np.array(value).astype(conversion.facts.dtype(node.input[0]))
            set_operand(node, position, constant(number))


@_change(DOWNWARD, 12, "Constant")
def _constant_as_tensor(conversion: Conversion) -> None:
    if attribute(conversion.node, "value") is None and (tensor := constant_tensor(conversion.node)):
        become(conversion.node, "Constant", value=tensor)


@_change(UPWARD, 12, "Dropout")
def _ratio_as_input(conversion: Conversion) -> None:
    ratio = np.array(conversion.take("ratio", 0.5), np.float32)
    conversion.node.input.append(conversion.emitter.constant(ratio))


@_change(DOWNWARD, 12, "Dropout")
def _ratio_as_attribute(conversion: Conversion) -> None:
    node, facts = conversion.node, conversion.facts
    if operand(node, 2) and facts.value(node.input[2]):
        raise ModelError("its training mode came with opset 12")
    ratio = float(facts.value(node.input[1])) if operand(node, 1) else 0.5
    become(node, "Dropout", node.input[0], ratio=ratio)


@_change(UPWARD, 13, "Softmax LogSoftmax Hardmax")
def _normalize_trailing_axes(conversion: Conversion) -> None:
    node, add = conversion.node, conversion.emitter.add
    (x,), axis = node.input, attribute(node, "axis", 1)
    if axis != -1 and axis + 1 != len(conversion.facts.shape(x) or ()):
        node.input[0] = add("Flatten", x, axis=axis)
        conversion.then("Reshape", add("Shape", x))
    set_attribute(node, "axis", -1)


@_change(DOWNWARD, 13, "Softmax LogSoftmax Hardmax")
def _normalize_one_axis(conversion: Conversion) -> None:
    node, axis = conversion.node, attribute(conversion.node, "axis", -1)
    order = list(range(0 if axis == -1 else conversion.facts.rank(node.input[0])))
    if order and order[axis] != order[-1]:
        order[axis], order[-1] = order[-1], order[axis]
        node.input[0] = conversion.emitter.add("Transpose", node.input[0], perm=order)
        conversion.then("Transpose", perm=order)
    set_attribute(node, "axis", -1)


@_change(DOWNWARD, 13, "QuantizeLinear DequantizeLinear")
def _require_one_scale(conversion: Conversion) -> None:
    if conversion.facts.shape(conversion.node.input[1]) not in ((), (1,)):
        raise ModelError("a scale for each channel came with opset 13")
    conversion.take("axis")


@_change(UPWARD, 14, "BatchNormalization")
def _require_inference(conversion: Conversion) -> None:
    if any(conversion.node.output[1:]):
        raise ModelError("opset 14 changed the statistics that it gives in training")
    del conversion.node.output[1:]


@_change(DOWNWARD, 14, "Reshape")
def _forbid_zeros(conversion: Conversion) -> None:
    """PyTorch allows zeros in every Reshape, though only an empty tensor has any."""
    known = conversion.facts.stored(conversion.node.input[1])
    if known is None or known.all():
        conversion.take("allowzero")


@_change(DOWNWARD, 15, "Shape")
def _slice_shape(conversion: Conversion) -> None:
    start, end = conversion.take("start", 0), conversion.take("end")
    if start or end is not None:
        conversion.then("Slice", [start], [np.iinfo(np.int64).max if end is None else end])


@_change(UPWARD, 16, "RoiAlign")
def _state_old_alignment(conversion: Conversion) -> None:
    set_attribute(conversion.node, "coordinate_transformation_mode", "output_half_pixel")


@_change(DOWNWARD, 16, "RoiAlign")
def _require_old_alignment(conversion: Conversion) -> None:
    if conversion.take("coordinate_transformation_mode") != "output_half_pixel":
        raise ModelError("its alignment by half pixels came with opset 16")


@_change(UPWARD, 18, "Split")
def _count_outputs(conversion: Conversion) -> None:
    if not operand(conversion.node, 1):
        del conversion.node.input[1:]
        set_attribute(conversion.node, "num_outputs", len(conversion.node.output))


@_change(DOWNWARD, 18, "Split")
def _list_uneven_parts(conversion: Conversion) -> None:
    """Where the length is open, a Split into equal parts fails rather than give other ones."""
    node, count = conversion.node, len(conversion.node.output)
    shape = conversion.facts.shape(node.input[0]) if conversion.take("num_outputs") else None
    if shape and isinstance(length := shape[attribute(node, "axis", 0)], int) and length % count:
        parts = [-(-length // count)] * (count - 1)
        parts.append(length - sum(parts))
        if conversion.emitter.opset < 13:
            set_attribute(node, "split", parts)
        else:
            set_operand(node, 1, conversion.emitter.constant(parts))


@_change(UPWARD, 20, "DFT")
def _axis_as_input(conversion: Conversion) -> None:
    set_operand(conversion.node, 2, conversion.emitter.constant(conversion.take("axis", 1)))


@_change(DOWNWARD, 20, "DFT")
def _axis_as_attribute(conversion: Conversion) -> None:
    node, facts = conversion.node, conversion.facts
    axis = int(facts.value(node.input[2])) if operand(node, 2) else -2
    set_attribute(node, "axis", axis % facts.rank(node.input[0]))
    del node.input[2:]


@_change(UPWARD, 20, "GridSample")
def _name_modes_for_any_rank(conversion: Conversion) -> None:
    mode = attribute(conversion.node, "mode", "bilinear")
    set_attribute(conversion.node, "mode", mode.removeprefix("bi"))


@_change(DOWNWARD, 20, "GridSample")
def _name_modes_for_images(conversion: Conversion) -> None:
    node, mode = conversion.node, attribute(conversion.node, "mode", "linear")
    if conversion.facts.rank(node.input[0]) != 4:
        raise ModelError("before opset 20 it samples only images")
    set_attribute(node, "mode", mode if mode == "nearest" else f"bi{mode}")


@_change(UPWARD, 21, "GroupNormalization")
def _scale_each_channel(conversion: Conversion) -> None:
    node, add = conversion.node, conversion.emitter.add
    channels = add("Shape", node.input[0], start=1, end=2)
    repeats = add("Div", channels, attribute(node, "num_groups"))
    for position in (1, 2):
        column = add("Reshape", node.input[position], [-1, 1])
        node.input[position] = add("Reshape", add("Expand", column, repeats), [-1])


_OLD_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}


@_change(UPWARD, 29, "HammingWindow")
def _state_old_coefficients(conversion: Conversion) -> None:
    for name, value in _OLD_HAMMING.items():
        set_attribute(conversion.node, name, value)


@_change(DOWNWARD, 29, "HammingWindow")
def _require_old_coefficients(conversion: Conversion) -> None:
    if any(conversion.take(name) != np.float32(value) for name, value in _OLD_HAMMING.items()):
        raise ModelError("its coefficients came with opset 29")
