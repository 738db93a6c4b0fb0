"""Classification losses."""

from __future__ import annotations

from typing import Any

from benday import ops
from benday.ir.graph import Tensor
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings.common import check_choice, check_rank, check_shape
from benday.ops.composed import below, log_normalizer
from benday.ops.elementwise import to_compute_type


def _loss(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    normalize: bool,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> Tensor:
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    check_rank(scores, 2)
    check_shape("the labels", labels, scores.shape[:1] + scores.shape[2:])
    wide, labels = to_compute_type(scores), ops.cast(labels, "int64")
    counted = (
        scores.graph.constant(True) if ignore_index is None else ~ops.equal(labels, ignore_index)
    )
    classes = ops.where(counted, labels, 0)
    classes = ops.require(classes, classes >= 0, "a label is negative, and is not ignore_index")
    chosen = ops.take_along_axis(wide, ops.unsqueeze(classes, 1), 1)
    if normalize:
        # Only the chosen class's probability is needed, so the others are never stored.
        peak = ops.stop_gradient(ops.reduce_max(wide, 1, keepdims=True))
        chosen = chosen - peak - log_normalizer(below(wide, peak), 1)
    losses = ops.where(counted, -ops.squeeze(chosen, 1), 0)
    shares = ops.broadcast(ops.cast(counted, wide.dtype), labels.shape)
    if weights is not None:
        check_shape("the weights", weights, scores.shape[1:2])
        shares = ops.where(counted, ops.take(to_compute_type(weights), classes), 0)
        losses = losses * shares
    if reduction != "none":
        losses = ops.reduce_sum(losses)
    return ops.cast(
        losses / ops.reduce_sum(shares) if reduction == "mean" else losses, scores.dtype
    )


@lowers("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    scores: Tensor, labels: Tensor, weights: Tensor | None = None, **attributes: Any
) -> Tensor:
    return _loss(scores, labels, weights, False, **attributes)


@lowers("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    scores: Tensor, labels: Tensor, weights: Tensor | None = None, **attributes: Any
) -> list[Tensor]:
    return [_loss(scores, labels, weights, True, **attributes), ops.log_softmax(scores, 1)]
