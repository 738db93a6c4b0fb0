"""Standard operators to which PopART gives a meaning of its own."""

from __future__ import annotations

from typing import Any

import benday
from benday import Tensor, ops
from popart.ids import HIDDEN
from popart.lowerings.table import lowers, sizes
from popart.tensors import are_one_type

_OF_ONE_TYPE = "Add Sub Mul Div Mod Equal Less Greater Max Min Sum Concat Where"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_AXES_AS_INPUT = 18
_AS_IN_PYTORCH = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def _narrowing(op_type: str) -> None:
    @lowers(op_type, domain="")
    def lowering(*inputs: Tensor, node: Any, **attributes: Any) -> Tensor:
        narrow = [x.dtype for x in inputs if x.dtype.itemsize == 4]
        operands = [
            next((ops.cast(x, dtype) for dtype in narrow if are_one_type(x.dtype, dtype)), x)
            for x in inputs
        ]
        return benday.lower(op_type, operands, attributes, node)[0]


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


@lowers("Resize", domain="")
def resize(x: Tensor, *others: Tensor | None, node: Any, **attributes: Any) -> Tensor:
    """PyTorch's nearest element is that of opset 10, and a `nearest_mode` in opset 11."""
    mode = attributes.get("mode", "nearest")
    if node.opset == 10 and mode == "nearest":
        return benday.lower("Resize", [x, None, *others], _AS_IN_PYTORCH, node, 11)[0]
    if attributes.get("nearest_mode") == "pytorch":
        attributes |= _AS_IN_PYTORCH if mode == "nearest" else {"nearest_mode": "floor"}
    (result,) = benday.lower("Resize", [x, *others], attributes, node)
    aligned = attributes.get("coordinate_transformation_mode") == "align_corners"
    scales = others[1] if node.opset == 11 and aligned and len(others) == 2 else None
    if scales is None:
        return result
    # ONNX 1.6 aligns with the length before it is rounded down, which crops the input's end.
    old, new = (node.graph.constant(sizes(each), "float32") for each in (x, result))
    span = old * ops.cast(scales, "float32") - 1
    ends = ops.where(span > new - 1, (new - 1) / span, 1)
    region = ops.pad(ops.where(new > 1, ends, 0), [x.rank], [0])
    attributes["coordinate_transformation_mode"] = "tf_crop_and_resize"
    return benday.lower("Resize", [x, region, scales], attributes, node)[0]


@lowers("Clip", domain="")
def clip(x: Tensor, *bounds: Tensor | None, node: Any, **attributes: Any) -> Tensor:
    """The bounds are read as numbers, whatever their type."""
    alike = [None if bound is None else ops.cast(bound, x.dtype) for bound in bounds]
    return benday.lower("Clip", [x, *alike], attributes, node)[0]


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
