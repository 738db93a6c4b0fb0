"""Gradients of several ops at once, where that stores less than going op by op."""

from __future__ import annotations

from collections.abc import Container

from benday import ops
from benday.autodiff.sums import Terms
from benday.ir.graph import Op, Tensor
from benday.ops.elementwise import to_compute_type
from benday.ops.folding import constant_value
from benday.ops.products import MATMUL, swap_last
from benday.ops.reductions import REDUCE_SUM


def shortcut(op: Op, gradient: Tensor, wrt: Container[Tensor]) -> Terms:
    """The terms that replace the op's own, if any. They skip no tensor of `wrt`."""
    return _softmax(op, gradient, wrt) or _transposed_product(op, gradient)


def _transposed_product(op: Op, gradient: Tensor) -> Terms:
    """Compute a product the other way round, if that makes its rows the operand's rows."""
    product = gradient.produced_by(MATMUL)
    if op.primitive.name != "Transpose" or product is None:
        return []
    *outer, rows, columns = op.attributes["order"]
    if rows != gradient.rank - 1:
        return []
    left, right = product.inputs
    turned, order = swap_last(right) @ swap_last(left), [*outer, columns, rows]
    if order != sorted(order):
        turned = ops.transpose(turned, [order.index(axis) for axis in sorted(order)])
    return [(op.inputs[0], turned)]


def _made_by(tensor: Tensor, name: str) -> Op | None:
    return tensor.producer if tensor.producer and tensor.producer.primitive.name == name else None


def _is_one(tensor: Tensor) -> bool:
    value = constant_value(tensor) if tensor.size == 1 else None
    return value is not None and bool(value == 1)


def _softmax(op: Op, gradient: Tensor, wrt: Container[Tensor]) -> Terms:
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
    result = to_compute_type(op.result)
    mean = ops.reduce_sum(gradient * result, summed.attributes["axes"], keepdims=True)
    return [(exponential.inputs[0], (gradient - mean) * result)]
