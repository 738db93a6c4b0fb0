"""Losses: each compares a tensor of the model with a target, which it adds as an input."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Literal

import numpy as np

from benday import ops
from benday.errors import InputError
from benday.ir.dimensions import Shape, example, guard
from benday.ir.graph import Tensor
from benday.ir.types import INT64, Array, DType, compute_dtype, is_float
from benday.ops.apply import normalize_axis, same_shape
from benday.ops.composed import below
from benday.ops.reductions import positions
from benday.training.graphs import row_mask
from benday.training.logits import before_sigmoid, before_softmax, is_from_softmax


@dataclass(frozen=True)
class Loss(abc.ABC):
    """Adds the ops from a prediction and its target to a scalar, and explains bad targets."""

    prediction: str
    """The name of a tensor of the model."""
    target: str
    """The name of the new input, or of a tensor that the model already has."""
    _: KW_ONLY
    reduction: Literal["mean", "sum"] = "mean"

    def __post_init__(self) -> None:
        if not (isinstance(self.prediction, str) and isinstance(self.target, str)):
            raise InputError(
                f"{type(self).__name__} takes the names of the prediction and the target",
                hint='for example ("logits", "labels")',
            )
        if self.reduction not in ("mean", "sum"):
            raise InputError(f"there is no reduction {self.reduction!r}", 'use "mean" or "sum"')

    def _target_type(self, prediction: Tensor) -> tuple[DType, Shape]:
        return prediction.dtype, prediction.shape

    def _count(self, target: Array) -> int:
        """The number of terms in the mean."""
        return target.size

    def _for_probabilities(self, prediction: Tensor) -> tuple[Loss, Tensor] | None:
        """The loss and the tensor to take, if the model has made probabilities of the logits."""
        return None

    def _misfit(self, shape: Sequence[int], target: Array) -> InputError | None:
        """Which value of `target` the loss refuses, for a prediction of this shape."""
        return None

    def _describe(self) -> str:
        """Without the defaults, so that a new keyword leaves older checkpoints valid."""
        given = ((x, getattr(self, x.name)) for x in fields(self))
        listed = ", ".join(f"{x.name}={value}" for x, value in given if value != x.default)
        return f"{type(self).__name__}({listed})"

    def _build(self, prediction: Tensor, target: Tensor, counted: Tensor | None) -> Tensor:
        """`counted` says which rows count, if not all do."""
        dtype = compute_dtype(prediction.dtype)
        target = self._shaped(target, prediction.shape, prediction)
        terms = self._terms(ops.cast(prediction, dtype), ops.cast(target, dtype))
        if (mask := row_mask(counted, terms)) is None:
            return ops.reduce_mean(terms) if self.reduction == "mean" else ops.reduce_sum(terms)
        return self._reduced(ops.where(mask, terms, 0), mask)

    def _reduced(self, terms: Tensor, counts: Tensor) -> Tensor:
        """The terms that do not count are 0."""
        total = ops.reduce_sum(terms)
        if self.reduction == "sum":
            return total
        count = ops.reduce_sum(ops.cast(counts, INT64))
        return total / ops.cast(ops.maximum(count, 1), total.dtype)

    @abc.abstractmethod
    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss of each element or, with axes of extent 1, of each group of them."""

    def _shaped(self, target: Tensor, shape: Shape, prediction: Tensor) -> Tensor:
        """Only axes of extent 1 may differ: to broadcast [n] against [n, 1] is a classic fault."""
        if target.rank == len(shape):
            fits = same_shape(target.shape, shape)
        else:
            long = ([n for n in each if not guard(n, "==", 1)] for each in (target.shape, shape))
            fits = same_shape(*long)
        if not fits:
            raise InputError(
                f"the target {self.target!r} has the shape {_sizes(target.shape)}, which does not "
                f"fit the prediction {self.prediction!r} of shape {_sizes(prediction.shape)}",
                hint=f"give it the shape {_sizes(shape)}",
            )
        return ops.reshape(target, shape)


def _sizes(shape: Shape) -> list[int]:
    return [example(extent) for extent in shape]


@dataclass(frozen=True)
class MeanSquaredError(Loss):
    """(prediction - target)²."""

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        error = prediction - target
        return error * error


@dataclass(frozen=True)
class L1(Loss):
    """|prediction - target|."""

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        return abs(prediction - target)


@dataclass(frozen=True)
class BinaryCrossEntropy(Loss):
    """For logits, or with `from_logits=False` for probabilities, and targets from 0 to 1."""

    _: KW_ONLY
    from_logits: bool = True

    def _for_probabilities(self, prediction: Tensor) -> tuple[Loss, Tensor] | None:
        if not self.from_logits:
            return None
        if (logits := before_sigmoid(prediction)) is not None:
            return self, logits
        # A softmax's input is not the log-odds of a class, so its probabilities are taken.
        return (
            (replace(self, from_logits=False), prediction) if is_from_softmax(prediction) else None
        )

    def _misfit(self, shape: Sequence[int], target: Array) -> InputError | None:
        wrong = target[~((target >= 0) & (target <= 1))]
        if not wrong.size:
            return None
        return InputError(
            f"{self.target!r} holds a target, {float(wrong[0]):g}, that is not from 0 to 1",
            hint="divide a mask of 0 and 255 by 255, and turn labels of -1 into 0",
        )

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        message = f"{self.target!r} holds a target that is not from 0 to 1"
        target = ops.require(target, (target >= 0) & (target <= 1), message)
        if self.from_logits:
            # One selection for both parts keeps the slope right at exactly 0.
            positive = prediction > 0
            tail = ops.log1p(ops.exp(ops.where(positive, -prediction, prediction)))
            return ops.where(positive, prediction, 0) - prediction * target + tail
        inside = (prediction >= 0) & (prediction <= 1)
        message = f"{self.prediction!r} holds a value that is no probability"
        chance = ops.require(prediction, inside, message)
        # As in PyTorch, the value and the slope are bounded apart, so that a certain and wrong
        # prediction still has a gradient.
        fixed = ops.stop_gradient(chance)
        yes, no = (ops.maximum(log, -100) for log in (ops.log(fixed), ops.log1p(-fixed)))
        slope = (fixed - target) / ops.maximum(fixed * (1 - fixed), 1e-12)
        return (chance - fixed) * slope - (target * yes + (1 - target) * no)


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """For logits with classes on `axis`, and integer labels that lack that axis."""

    _: KW_ONLY
    axis: int = -1
    ignore_index: int = -100
    """Labels of this value count in neither the sum nor the mean's divisor."""
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.label_smoothing <= 1:
            raise InputError(f"label_smoothing must be from 0 to 1, not {self.label_smoothing}")

    def _target_type(self, prediction: Tensor) -> tuple[DType, Shape]:
        axis = normalize_axis(self.axis, prediction.rank)
        return INT64, prediction.shape[:axis] + prediction.shape[axis + 1 :]

    def _count(self, target: Array) -> int:
        return int(np.count_nonzero(target != self.ignore_index))

    def _for_probabilities(self, prediction: Tensor) -> tuple[Loss, Tensor] | None:
        logits = before_softmax(prediction, normalize_axis(self.axis, prediction.rank))
        return None if logits is None else (self, logits)

    def _misfit(self, shape: Sequence[int], target: Array) -> InputError | None:
        classes = shape[self.axis]
        wrong = target[(target != self.ignore_index) & ((target < 0) | (target >= classes))]
        if not wrong.size:
            return None
        return InputError(
            f"{self.target!r} holds a label, {wrong[0]}, but {self.prediction!r} has {classes} "
            f"classes on axis {self.axis}",
            hint=f"number the classes from 0 to {classes - 1}, and give {self.ignore_index} "
            "(ignore_index) where there is no label",
        )

    def _not_integers(self, dtype: DType) -> InputError:
        return InputError(
            f"the labels {self.target!r} must be integers, not {dtype.name}",
            hint="give each example's class by its number; CrossEntropy takes no probabilities "
            "or one-hot rows, but has label_smoothing",
        )

    def _build(self, prediction: Tensor, target: Tensor, counted: Tensor | None) -> Tensor:
        if is_float(target.dtype):
            raise self._not_integers(target.dtype)
        labels = self._shaped(target, self._target_type(prediction)[1], prediction)
        labels = ops.unsqueeze(ops.cast(labels, INT64), self.axis)
        if (mask := row_mask(counted, labels)) is not None:
            labels = ops.where(mask, labels, self.ignore_index)
        logits = ops.cast(prediction, compute_dtype(prediction.dtype))
        return self._reduced(self._terms(logits, labels), ~ops.equal(labels, self.ignore_index))

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        axis = normalize_axis(self.axis, prediction.rank)
        ignored = ops.equal(target, self.ignore_index)
        known = ignored | (target >= 0) & (target < prediction.shape[axis])
        message = (
            f"{self.target!r} holds a label that is neither one of the classes on axis {axis} of "
            f"{self.prediction!r} nor ignore_index, {self.ignore_index}"
        )
        label = ops.cast(ops.require(target, known, message), "int32")
        # A selection in place of a Gather keeps the loss, and its gradient, to one row kernel.
        shifted = below(prediction, ops.reduce_max(prediction, axis, keepdims=True))
        chosen = ops.where(ops.equal(positions(prediction, [axis]), label), shifted, 0)
        score = ops.reduce_sum(chosen, axis, keepdims=True)
        if self.label_smoothing:
            mean = ops.reduce_mean(shifted, axis, keepdims=True)
            score = score * (1 - self.label_smoothing) + mean * self.label_smoothing
        total = ops.log(ops.reduce_sum(ops.exp(shifted), axis, keepdims=True))
        return ops.where(ignored, 0, total - score)
