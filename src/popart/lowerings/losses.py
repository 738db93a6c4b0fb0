"""Losses."""

from __future__ import annotations

import math
from typing import Any

from benday import Tensor, ops
from popart.lowerings.table import expect, expect_shape, lowers, sizes, wide
from popart.tensors import numpy_type

_IMPOSSIBLE = -1e30
"""The logarithm of 0, but finite, so that no gradient meets infinity minus infinity."""


def _reduced(x: Tensor, reduction: str) -> Tensor:
    expect(reduction in ("Sum", "Mean", "None"), f"unknown reduction {reduction!r}")
    if reduction == "None":
        return ops.identity(x)
    return ops.reduce_sum(x) if reduction == "Sum" else ops.reduce_mean(x)


def _with_gradient_of(surrogate: Tensor, value: Tensor) -> Tensor:
    return ops.stop_gradient(value) + (surrogate - ops.stop_gradient(surrogate))


@lowers("IdentityLoss")
def identity_loss(x: Tensor, *, reduction: str = "Mean") -> Tensor:
    return _reduced(x, reduction)


@lowers("L1")
def l1(x: Tensor, *, reduction: str = "Mean", **attributes: Any) -> Tensor:
    expect(x.rank, f"L1 needs at least one axis, and {x.describe()} has none")
    return ops.cast(_reduced(abs(wide(x)) * attributes["lambda"], reduction), x.dtype)


@lowers("Nll")
def negative_log_likelihood(
    probabilities: Tensor,
    labels: Tensor,
    logits: Tensor | None = None,
    *,
    reduction: str = "Mean",
    ignoreIndex: int | None = None,
    inputIsLogProbability: int = 0,
    softmax_axis: int = -1,
    node: Any,
) -> Tensor:
    """Given the `logits` whose Softmax the probabilities are, the gradient goes straight there."""
    expect(probabilities.rank, f"{probabilities.describe()} needs an axis of classes")
    expect_shape(labels, sizes(probabilities)[:-1])
    expect(labels.dtype.kind in "iu", f"the labels {labels.describe()} must be integers")
    # An unsigned label of all ones is the usual ignoreIndex, -1.
    labels = ops.cast(labels, "int32")
    kept = node.graph.constant(True) if ignoreIndex is None else ~ops.equal(labels, ignoreIndex)
    labels = ops.where(kept, labels, 0)
    valid = (labels >= 0) & (labels < probabilities.shape[-1])
    chosen = ops.unsqueeze(ops.require(labels, valid, "a label is no class, nor ignoreIndex"), -1)

    def at_labels(x: Tensor) -> Tensor:
        return ops.squeeze(ops.take_along_axis(x, chosen, -1, checked=False), -1)

    picked = at_labels(wide(probabilities))
    if inputIsLogProbability:
        losses = -picked
    else:
        floor = 6.104e-5 if probabilities.dtype.itemsize == 2 else 1e-7
        surrogate = picked * ops.stop_gradient(-1 / ops.maximum(picked, 1e-10))
        if logits is not None and softmax_axis in (-1, logits.rank - 1):
            surrogate = -ops.maximum(at_labels(ops.log_softmax(wide(logits))), _IMPOSSIBLE)
        losses = _with_gradient_of(surrogate, -ops.log(ops.maximum(picked, floor)))
    if ignoreIndex is None:
        return ops.cast(_reduced(losses, reduction), probabilities.dtype)
    losses = ops.where(kept, losses, 0)
    if reduction == "Mean":
        count = ops.maximum(ops.reduce_sum(ops.cast(kept, losses.dtype)), 1)
        return ops.cast(ops.reduce_sum(losses) / count, probabilities.dtype)
    return ops.cast(_reduced(losses, reduction), probabilities.dtype)


@lowers("Ctc")
def connectionist_temporal_classification(
    log_probabilities: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    *,
    reduction: str = "Mean",
    blank: int = 0,
    outDataType: str = "UNDEFINED",
    zeroInfinity: int = 0,
) -> list[Tensor]:
    """The second output is internal: the last states of the forward algorithm."""
    # At the top of the file, it would make `import popart` load the importer and autodiff.
    from benday.training.losses.ctc import NEVER, log_likelihood

    expect(log_probabilities.rank == 3 and targets.rank == 2, "Ctc takes [T, N, C] and [N, S]")
    (_, batch, classes), longest = sizes(log_probabilities), sizes(targets)[1]
    expect(0 <= blank < classes, f"blank {blank} is not one of the {classes} classes")
    expect_shape(targets, [batch, longest])
    expect_shape(input_lengths, [batch])
    expect_shape(target_lengths, [batch])
    durations, lengths = (
        ops.unsqueeze(ops.cast(each, "int64"), 1) for each in (input_lengths, target_lengths)
    )
    inside = ops.iota(targets.graph, longest) < lengths
    labels = ops.where(inside, ops.cast(targets, "int64"), blank)
    labels = ops.require(labels, (labels >= 0) & (labels < classes), "a target is no class")
    likelihood, final = log_likelihood(wide(log_probabilities), labels, durations, lengths, blank)
    losses = ops.where(likelihood < NEVER / 2, 0 if zeroInfinity else math.inf, -likelihood)
    if reduction == "Mean":
        losses = losses / ops.cast(ops.maximum(lengths, 1), losses.dtype)
    dtype = log_probabilities.dtype if outDataType == "UNDEFINED" else numpy_type(outDataType)
    return [ops.cast(_reduced(ops.squeeze(losses, 1), reduction), dtype), final]
