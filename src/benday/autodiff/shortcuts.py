"""Gradients of several ops at once, where that stores less than going op by op."""

from __future__ import annotations

from collections.abc import Container

from benday import ops
from benday.ir.graph import Op, Tensor
from benday.ops.folding import constant_value
from benday.ops.reductions import REDUCE_SUM


def shortcut(op: Op, gradient: Tensor, wrt: Container[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The terms that replace the op's own, if any. They skip no tensor of `wrt`."""
    return _softmax(op, gradient, wrt)


def _made_by(tensor: Tensor, name: str) -> Op | None:
    return tensor.producer if tensor.producer and tensor.producer.primitive.name == name else None


def _is_one(tensor: Tensor) -> bool:
    value = constant_value(tensor) if tensor.size == 1 else None
    return value is not None and bool(value == 1)


def _softmax(op: Op, gradient: Tensor, wrt: Container[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """exp(x) over its sum needs only its result, not the exponentials too."""
    if op.primitive.name not in ("Mul", "Div"):
        return []
    weights, factor = op.inputs
    total = factor
    if op.primitive.name == "Mul":
        inverse = _made_by(factor, "Div")
        if inverse is None or not _is_one(inverse.inputs[0]):
            return []
        total = inverse.inputs[1]
    exponential, summed = _made_by(weights, "Exp"), total.produced_by(REDUCE_SUM)
    if not exponential or not summed or summed.inputs[0] is not weights:
        return []
    if op.result.shape != weights.shape or any(x in wrt for x in (weights, factor, total)):
        return []
    mean = ops.reduce_sum(gradient * op.result, summed.attributes["axes"], keepdims=True)
    return [(exponential.inputs[0], (gradient - mean) * op.result)]
