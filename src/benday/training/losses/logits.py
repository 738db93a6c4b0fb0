"""The logits behind a model's probabilities.

Many files end in a Softmax or a Sigmoid. A loss that expects logits would apply it a second time.
"""

from __future__ import annotations

from collections.abc import Sequence

from benday.ir.dimensions import guard, product
from benday.ir.graph import Op, Tensor
from benday.ir.types import is_float
from benday.ops.apply import apply

_SAME_PLACES = ("Identity", "Cast")
_VIEWS = ("Reshape", "Transpose", "Slice")


def before_sigmoid(prediction: Tensor) -> Tensor | None:
    source, views = _viewed(prediction)
    logits = _operands(source, "Sigmoid")
    return _replayed(views, logits[0]) if logits else None


def before_softmax(prediction: Tensor, axis: int) -> Tensor | None:
    """The logits, up to a shift, if `prediction` is a softmax over exactly this axis."""
    source, views = _viewed(prediction)
    for view in views:
        if (earlier := _axis_before(view, axis)) is None:
            return None
        axis = earlier
    if (found := _softmax(source)) is None:
        return None
    logits, summed = found
    others = [logits.shape[each] for each in summed if each != axis]
    if axis in summed and all(guard(extent, "==", 1) for extent in others):
        return _replayed(views, logits)
    return None


def is_from_softmax(prediction: Tensor) -> bool:
    """Whether these are some or all of a softmax's results."""
    return _softmax(_viewed(prediction)[0]) is not None


def _softmax(source: Tensor) -> tuple[Tensor, Sequence[int]] | None:
    """The logits and the axes, if this is a softmax."""
    if operands := _operands(source, "Div"):
        weights, total = operands
    elif (operands := _operands(source, "Mul")) and (divisor := _reciprocal(operands[1])):
        weights, total = operands[0], divisor
    else:
        return None
    weights, total = _same(weights), _same(total)
    logits, terms = _operands(weights, "Exp"), _operands(total, "ReduceSum")
    if not (logits and terms and _same(terms[0]) is weights and total.rank == weights.rank):
        return None
    assert total.producer is not None
    return logits[0], total.producer.attributes["axes"]


def _operands(tensor: Tensor, *names: str) -> Sequence[Tensor]:
    op = tensor.producer
    return op.inputs if op is not None and op.primitive.name in names else ()


def _same(tensor: Tensor) -> Tensor:
    while (operands := _operands(tensor, *_SAME_PLACES)) and is_float(operands[0].dtype):
        tensor = operands[0]
    return tensor


def _reciprocal(tensor: Tensor) -> Tensor | None:
    operands = _operands(_same(tensor), "Div")
    one = _viewed(operands[0])[0].data if operands else None
    return operands[1] if one is not None and (one.read() == 1).all() else None


def _viewed(tensor: Tensor) -> tuple[Tensor, list[Op]]:
    """The tensor whose elements these are, and the views that lead back to it."""
    views = []
    while operands := _operands(tensor := _same(tensor), *_VIEWS):
        assert tensor.producer is not None
        views.append(tensor.producer)
        tensor = operands[0]
    return tensor, views


def _replayed(views: Sequence[Op], tensor: Tensor) -> Tensor:
    for view in reversed(views):
        tensor = apply(view.primitive, tensor, **view.attributes)
    return tensor


def _axis_before(view: Op, axis: int) -> int | None:
    """The operand's axis that becomes this one, whole."""
    before, after = view.inputs[0].shape, view.result.shape
    if view.primitive.name == "Transpose":
        return int(view.attributes["order"][axis])
    if view.primitive.name == "Slice":
        return axis if guard(before[axis], "==", after[axis]) else None
    for each, extent in enumerate(before):
        inner = product(before[each + 1 :]), product(after[axis + 1 :])
        if guard(extent, "==", after[axis]) and guard(inner[0], "==", inner[1]):
            return each
    return None
