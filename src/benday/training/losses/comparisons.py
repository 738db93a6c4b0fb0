"""Losses that compare a tensor of the model with a target, and those that do so by element."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Literal, NamedTuple

from benday import ops
from benday.errors import InputError
from benday.ir.dimensions import Shape, example, guard
from benday.ir.graph import Tensor
from benday.ir.types import INT64, Array, DType, compute_dtype
from benday.ops.apply import same_shape
from benday.training.graphs import row_mask
from benday.training.losses.logits import before_sigmoid, is_from_softmax


class Given(NamedTuple):
    """What a loss gets beside its prediction."""

    targets: Mapping[str, Tensor]
    counted: Tensor | None
    """Which rows count, if not all do."""
    wanted: Collection[Tensor]
    """Tensors whose own gradients are asked for, so that the loss must not pass them by."""


@dataclass(frozen=True)
class Comparison(abc.ABC):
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

    @property
    def _targets(self) -> list[str]:
        """What it reads beside the prediction."""
        return [self.target]

    @property
    def _has_labels(self) -> bool:
        """Whether the targets are integers."""
        return False

    def _target_type(self, name: str, prediction: Tensor) -> tuple[DType, Shape]:
        return prediction.dtype, prediction.shape

    def _count(self, target: Array) -> float:
        """The divisor of the mean."""
        return target.size

    def _for_probabilities(self, prediction: Tensor) -> tuple[Comparison, Tensor] | None:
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

    @abc.abstractmethod
    def _build(self, prediction: Tensor, given: Given) -> Tensor:
        """The loss, as a scalar."""

    def _reduced(self, total: Tensor, counts: Tensor) -> Tensor:
        """`counts` has the weight of each term in a mean, or whether it counts."""
        if self.reduction == "sum":
            return total
        count = ops.reduce_sum(ops.cast(counts, INT64) if counts.dtype == bool else counts)
        return total / ops.cast(ops.where(count > 0, count, 1), total.dtype)

    def _of_rows(self, terms: Tensor, counted: Tensor | None) -> Tensor:
        """The mean or the sum of those terms that belong to rows which count."""
        if (mask := row_mask(counted, terms)) is None:
            return ops.reduce_mean(terms) if self.reduction == "mean" else ops.reduce_sum(terms)
        return self._reduced(ops.reduce_sum(ops.where(mask, terms, 0)), mask)

    def _shaped(self, target: Tensor, shape: Shape, prediction: Tensor) -> Tensor:
        """Only axes of extent 1 may differ: to broadcast [n] against [n, 1] is a classic fault."""
        if target.rank == len(shape):
            fits = same_shape(target.shape, shape)
        else:
            long = ([n for n in each if not guard(n, "==", 1)] for each in (target.shape, shape))
            fits = same_shape(*long)
        if not fits:
            raise InputError(
                f"the target {self.target!r} has the shape {sizes_of(target.shape)}, which does "
                f"not fit the prediction {self.prediction!r} of shape {sizes_of(prediction.shape)}",
                hint=f"give it the shape {sizes_of(shape)}",
            )
        return ops.reshape(target, shape)


def sizes_of(shape: Shape) -> list[int]:
    return [example(extent) for extent in shape]


class _Elementwise(Comparison):
    def _build(self, prediction: Tensor, given: Given) -> Tensor:
        dtype = compute_dtype(prediction.dtype)
        target = self._shaped(given.targets[self.target], prediction.shape, prediction)
        terms = self._terms(ops.cast(prediction, dtype), ops.cast(target, dtype))
        return self._of_rows(terms, given.counted)

    @abc.abstractmethod
    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss of each element."""


@dataclass(frozen=True)
class MeanSquaredError(_Elementwise):
    """(prediction - target)²."""

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        error = prediction - target
        return error * error


@dataclass(frozen=True)
class L1(_Elementwise):
    """|prediction - target|."""

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        return abs(prediction - target)


@dataclass(frozen=True)
class BinaryCrossEntropy(_Elementwise):
    """For logits, or with `from_logits=False` for probabilities, and targets from 0 to 1."""

    _: KW_ONLY
    from_logits: bool = True

    def _for_probabilities(self, prediction: Tensor) -> tuple[Comparison, Tensor] | None:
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
