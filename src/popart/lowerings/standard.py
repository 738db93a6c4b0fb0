"""Standard operators to which PopART gives a meaning of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import benday
from benday import Tensor, ops
from popart.ids import HIDDEN
from popart.lowerings.table import expect, lowers, sizes
from popart.tensors import are_one_type

_OF_ONE_TYPE = "Add Sub Div Mod Equal Less Greater Max Min Sum Concat Where"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_AXES_AS_INPUT = 18
_AS_IN_PYTORCH = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_OTHER_END = {"NOTSET": "SAME_UPPER", "SAME_LOWER": "SAME_UPPER", "SAME_UPPER": "SAME_LOWER"}


def _narrowed(inputs: Sequence[Tensor]) -> list[Tensor]:
    narrow = [x.dtype for x in inputs if x.dtype.itemsize == 4]
    return [
        next((ops.cast(x, dtype) for dtype in narrow if are_one_type(x.dtype, dtype)), x)
        for x in inputs
    ]


def _narrowing(op_type: str) -> None:
    @lowers(op_type, domain="")
    def lowering(*inputs: Tensor, node: Any, **attributes: Any) -> Tensor:
        return benday.lower(op_type, _narrowed(inputs), attributes, node)[0]


def _with_narrow_indices(op_type: str) -> None:
    @lowers(op_type, domain="")
    def lowering(*inputs: Tensor, node: Any, **attributes: Any) -> list[Tensor]:
        *values, indices = benday.lower(op_type, inputs, attributes, node)
        return [*values, ops.cast(indices, "int32")]


def _logical(op_type: str) -> None:
    @lowers(op_type, domain="")
    def lowering(*inputs: Tensor, node: Any, **attributes: Any) -> Tensor:
        """Numbers count as true unless they are 0."""
        return benday.lower(op_type, [ops.cast(x, "bool") for x in inputs], attributes, node)[0]


def _reducing(op_type: str) -> None:
    @lowers(op_type, domain="")
    def lowering(x: Tensor, *others: Tensor, node: Any, **attributes: Any) -> Tensor:
        """An empty list of axes reduces none; only a missing one reduces all."""
        if attributes.get("axes") == []:
            return benday.lower(op_type, [x], {"noop_with_empty_axes": 1}, node, _AXES_AS_INPUT)[0]
        return benday.lower(op_type, [x, *others], attributes, node)[0]


def _over_rows(op_type: str) -> None:
    @lowers(op_type, domain="")
    def lowering(x: Tensor, *, node: Any, **attributes: Any) -> Tensor:
        """The axis may follow the last, as the default does for a vector: rows of one element."""
        if node.opset > 11 or attributes.get("axis", 1) != x.rank:
            return benday.lower(op_type, [x], attributes, node)[0]
        return ops.squeeze(benday.lower(op_type, [ops.unsqueeze(x, -1)], attributes, node)[0], -1)


@lowers("Mul", domain="")
def multiply(a: Tensor, b: Tensor, *, node: Any, **attributes: Any) -> Tensor:
    """A float16 tensor may have one float32 number as its factor."""
    for half, factor in ((a, b), (b, a)):
        if half.dtype == np.float16 and factor.dtype == np.float32 and factor.size == 1:
            operands = [ops.cast(a, "float32"), ops.cast(b, "float32")]
            return ops.cast(benday.lower("Mul", operands, attributes, node)[0], "float16")
    return benday.lower("Mul", _narrowed([a, b]), attributes, node)[0]


@lowers("Mean", domain="")
def mean(first: Tensor, *others: Tensor, node: Any) -> Tensor:
    for other in others if node.opset < 8 else ():
        expect(
            other.shape == first.shape,
            f"before opset 8 it does not broadcast {first.describe()} and {other.describe()}",
        )
    return benday.lower("Mean", [first, *others], {}, node)[0]


@lowers("Scatter", "ScatterElements", domain="")
def scatter(x: Tensor, indices: Tensor, updates: Tensor, *, node: Any, **attributes: Any) -> Tensor:
    """Of larger updates, only the block that has indices counts."""
    if updates.rank == indices.rank and updates.shape != indices.shape:
        updates = ops.slice(updates, [0] * updates.rank, sizes(indices))
    return benday.lower("Scatter", [x, indices, updates], attributes, node)[0]


@lowers("ConvTranspose", domain="")
def conv_transpose(*inputs: Tensor | None, node: Any, **attributes: Any) -> Tensor:
    """Of an odd surplus over `output_shape`, ONNX 1.6 crops more at the other end than today's."""
    if attributes.get("output_shape") and node.opset <= 11:
        padding = attributes.get("auto_pad", "NOTSET")
        expect(padding != "VALID", "auto_pad VALID crops nothing, so it excludes an output_shape")
        attributes |= {"auto_pad": _OTHER_END.get(padding, padding), "pads": None}
    return benday.lower("ConvTranspose", inputs, attributes, node)[0]


@lowers("Resize", domain="")
def resize(x: Tensor, *others: Tensor | None, node: Any, **attributes: Any) -> Tensor:
    """Opset 10 has the attributes of 11, but by default PyTorch's nearest element."""
    opset, nearest = max(node.opset, 11), attributes.get("mode", "nearest") == "nearest"
    if node.opset == 10:
        others = None, *others
        if nearest and "nearest_mode" not in attributes:
            attributes = _AS_IN_PYTORCH | attributes
    if attributes.get("nearest_mode") == "pytorch":
        attributes |= _AS_IN_PYTORCH if nearest else {"nearest_mode": "floor"}
    scales, lengths = (
        each if each is not None and each.size else None for each in (*others[1:], None, None)[:2]
    )
    expect(scales is None or lengths is None, "it takes scales or sizes, not both; leave one empty")
    (result,) = benday.lower("Resize", [x, *others], attributes, node, opset)
    aligned = attributes.get("coordinate_transformation_mode") == "align_corners"
    if scales is None or opset > 11 or not aligned:
        return result
    # ONNX 1.6 aligns with the length before it is rounded down, which crops the input's end.
    old, new = (node.graph.constant(sizes(each), "float32") for each in (x, result))
    span = old * ops.cast(scales, "float32") - 1
    ends = ops.where(span > new - 1, (new - 1) / span, 1)
    region = ops.pad(ops.where(new > 1, ends, 0), [x.rank], [0])
    attributes["coordinate_transformation_mode"] = "tf_crop_and_resize"
    return benday.lower("Resize", [x, region, scales], attributes, node, opset)[0]


@lowers("Clip", domain="")
def clip(x: Tensor, *bounds: Tensor | None, node: Any, **attributes: Any) -> Tensor:
    """The bounds are read as numbers, whatever their type."""
    alike = [None if bound is None else ops.cast(bound, x.dtype) for bound in bounds]
    return benday.lower("Clip", [x, *alike], attributes, node)[0]


@lowers(HIDDEN + "Scanned")
def scanned(x: Tensor, *, axis: int) -> Tensor:
    """The slices of a vector have one element."""
    return ops.unsqueeze(x, 0 if axis < 0 else 1) if x.rank == 1 else x


@lowers(HIDDEN + "Joined")
def joined(stack: Tensor, *, axis: int) -> Tensor:
    """The rows of `stack`, concatenated along one of their own axes. Scalars make a vector."""
    trips, *shape = sizes(stack)
    shape = shape or [1]
    expect(-len(shape) <= axis < len(shape), f"a scan output of shape {shape} has no axis {axis}")
    axis %= len(shape)
    shape[axis] *= trips
    return ops.reshape(ops.move_axis(stack, 0, axis), shape)


@lowers(HIDDEN + "AsWideAs")
def as_wide_as(new: Tensor, old: Tensor) -> Tensor:
    return ops.cast(new, old.dtype) if are_one_type(new.dtype, old.dtype) else new


@lowers(HIDDEN + "WhileGoing")
def while_going(going: Tensor, new: Tensor, old: Tensor | None = None) -> Tensor:
    """A result of a Loop's trip, or after the Loop has stopped the old value, or zeros."""
    if old is going:
        return going & ops.reshape(new, going.shape)
    otherwise = new.graph.zeros(*new.type) if old is None else old
    return ops.where(ops.reshape(going, []), new, otherwise)


for _op_type in ("And", "Or", "Xor", "Not"):
    _logical(_op_type)
for _op_type in ("Softmax", "LogSoftmax"):
    _over_rows(_op_type)
for _op_type in _REDUCTIONS.split():
    _reducing(f"Reduce{_op_type}")
for _op_type in _OF_ONE_TYPE.split():
    _narrowing(_op_type)
for _op_type in ("ArgMax", "ArgMin", "TopK"):
    _with_narrow_indices(_op_type)
