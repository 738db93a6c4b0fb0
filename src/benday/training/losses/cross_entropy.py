"""`CrossEntropy`."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from benday import ops
from benday.errors import InputError
from benday.ir.dimensions import Shape, example, guard
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT64, INT32, INT64, Array, DType, compute_dtype, is_float
from benday.ops.apply import normalize_axis
from benday.ops.composed import below
from benday.ops.elementwise import to_compute_type
from benday.ops.reductions import first_position, positions
from benday.runtime.dlpack import as_array
from benday.training.arguments import integer, unwrapped, whole
from benday.training.graphs import row_mask
from benday.training.losses import pieces
from benday.training.losses.comparisons import Comparison, Given, sizes_of
from benday.training.losses.logits import before_softmax


@dataclass(frozen=True)
class CrossEntropy(Comparison):
    """For logits with classes on `axis`, and integer labels that lack that axis."""

    _: KW_ONLY
    axis: int = -1
    ignore_index: int = -100
    """Labels of this value count in neither the sum nor the mean's divisor."""
    label_smoothing: float = 0.0
    shift: int = 0
    """Position t predicts the label at t + shift, along the last axis beside the classes."""
    weight: Sequence[float] | None = None
    """For each class."""
    soft: bool = False
    """Whether the target holds a probability for each class, in place of a label."""

    def __post_init__(self) -> None:
        super().__post_init__()
        smoothing: Any = unwrapped(self.label_smoothing)
        if not (isinstance(smoothing, numbers.Real) and 0 <= float(smoothing) <= 1):
            raise InputError(f"label_smoothing must be from 0 to 1, not {smoothing!r}")
        vars(self).update(
            axis=integer("axis", self.axis),
            ignore_index=integer("ignore_index", self.ignore_index),
            label_smoothing=smoothing,
            shift=whole("shift", self.shift, 0),
            weight=None if self.weight is None else _class_weights(self.weight),
            soft=bool(self.soft),
        )

    @property
    def _has_labels(self) -> bool:
        return not self.soft

    def _target_type(self, name: str, prediction: Tensor) -> tuple[DType, Shape]:
        if self.soft:
            return prediction.dtype, prediction.shape
        axis = normalize_axis(self.axis, prediction.rank)
        return INT64, prediction.shape[:axis] + prediction.shape[axis + 1 :]

    def _counted_labels(self, target: Array) -> Array:
        labels = np.atleast_1d(target)[..., self.shift :]
        counted: Array = labels[labels != self.ignore_index]
        return counted

    def _count(self, target: Array) -> float:
        if self.soft:
            # A target of the wrong shape is refused when the graph is built.
            if not -target.ndim <= self.axis < target.ndim:
                return 0
            rows = np.atleast_1d(np.moveaxis(target, self.axis, 0)[:1].sum(0))
            return rows[..., self.shift :].size
        labels = self._counted_labels(target)
        if self.weight is None:
            return labels.size
        return float(np.take(self.weight, labels, mode="clip").sum())

    def _for_probabilities(self, prediction: Tensor) -> tuple[Comparison, Tensor] | None:
        logits = before_softmax(prediction, normalize_axis(self.axis, prediction.rank))
        return None if logits is None else (self, logits)

    def _misfit(self, shape: Sequence[int], target: Array) -> InputError | None:
        classes, labels = shape[self.axis], self._counted_labels(target)
        wrong = labels[(labels < 0) | (labels >= classes)]
        if self.soft or not wrong.size:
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
            hint="give each example's class by its number; for probabilities or one-hot rows, "
            "give CrossEntropy soft=True",
        )

    def _build(self, prediction: Tensor, given: Given) -> Tensor:
        axis, target = normalize_axis(self.axis, prediction.rank), given.targets[self.target]
        if self.weight is not None and not guard(prediction.shape[axis], "==", len(self.weight)):
            raise InputError(
                f"weight has {len(self.weight)} numbers, but {self.prediction!r} has "
                f"{example(prediction.shape[axis])} classes on axis {self.axis}",
                hint="give one for each class",
            )
        if self.soft:
            return self._of_rows(self._soft_terms(prediction, target, axis), given.counted)
        labels = self._labels(prediction, target, given.counted)
        total = pieces.summed(self._terms, prediction, labels, axis, given.wanted)
        counts = ~ops.equal(labels, self.ignore_index)
        if self.weight is not None:
            counts = ops.where(counts, self._weights_of(labels, total.dtype), 0)
        return self._reduced(total, counts)

    def _right(self, prediction: Tensor, given: Given) -> Tensor:
        """How many of the labels that count have the highest score."""

        def hits(logits: Tensor, labels: Tensor, axis: int) -> Tensor:
            best = first_position(logits, ops.reduce_max(logits, axis, keepdims=True), [axis])
            is_hit = ops.equal(ops.cast(best, INT64), labels)
            return ops.cast(is_hit & ~ops.equal(labels, self.ignore_index), logits.dtype)

        labels = self._labels(prediction, given.targets[self.target], given.counted)
        return pieces.summed(hits, prediction, labels, normalize_axis(self.axis, prediction.rank))

    def _labels(self, prediction: Tensor, target: Tensor, counted: Tensor | None) -> Tensor:
        """The label of each row of logits, with an axis of extent 1 for the classes."""
        if is_float(target.dtype):
            raise self._not_integers(target.dtype)
        shape = self._target_type(self.target, prediction)[1]
        labels = ops.cast(self._shaped(target, shape, prediction), INT64)
        if self.shift:
            self._require_positions(target, shape)
            # The logits stay whole, so that they can be computed in pieces.
            none = [0] * labels.rank
            filled = ops.pad(labels, none, [*none[1:], self.shift], self.ignore_index)
            labels = ops.narrow(filled, -1, self.shift, shape[-1])
        labels = ops.unsqueeze(labels, self.axis)
        mask = row_mask(counted, labels)
        return labels if mask is None else ops.where(mask, labels, self.ignore_index)

    def _require_positions(self, target: Tensor, shape: Shape) -> None:
        if target.rank != len(shape) or len(shape) <= self.soft:
            raise InputError(
                f"shift cannot tell the positions of the target {self.target!r} of shape "
                f"{sizes_of(target.shape)}",
                hint=f"give it the shape {sizes_of(shape)}, with an axis for the positions",
            )

    def _weights_of(self, labels: Tensor, dtype: DType) -> Tensor:
        """An ignored label gets that of any class."""
        weights = labels.graph.constant(self.weight, dtype)
        inside = ops.minimum(ops.maximum(labels, 0), weights.size - 1)
        return ops.take(weights, inside, checked=False)

    def _weighted(self, x: Tensor, axis: int) -> Tensor:
        if self.weight is None:
            return x
        others = [each for each in range(x.rank) if each != axis]
        return x * ops.unsqueeze(x.graph.constant(self.weight, x.dtype), others)

    def _terms(self, logits: Tensor, labels: Tensor, axis: int) -> Tensor:
        ignored = ops.equal(labels, self.ignore_index)
        known = ignored | (labels >= 0) & (labels < logits.shape[axis])
        message = (
            f"{self.target!r} holds a label that is neither one of the classes of "
            f"{self.prediction!r} nor ignore_index, {self.ignore_index}"
        )
        label = ops.cast(ops.require(labels, known, message), INT32)
        # A selection in place of a Gather keeps the loss, and its gradient, to one row kernel.
        shifted = below(logits, ops.reduce_max(logits, axis, keepdims=True))
        chosen = ops.where(ops.equal(positions(logits, [axis]), label), shifted, 0)
        score = ops.reduce_sum(chosen, axis, keepdims=True)
        total = ops.log(ops.reduce_sum(ops.exp(shifted), axis, keepdims=True))
        terms = total - score
        if self.weight is not None:
            terms = terms * self._weights_of(labels, logits.dtype)
        if self.label_smoothing:
            mean = ops.reduce_mean(self._weighted(shifted, axis), axis, keepdims=True)
            uniform = total * float(np.mean(self.weight or 1)) - mean
            terms = terms * (1 - self.label_smoothing) + uniform * self.label_smoothing
        return ops.where(ignored, 0, terms)

    def _soft_terms(self, prediction: Tensor, target: Tensor, axis: int) -> Tensor:
        if target.rank != prediction.rank:
            raise InputError(
                f"the soft target {self.target!r} has the shape {sizes_of(target.shape)}",
                hint=f"give it the shape of {self.prediction!r}, {sizes_of(prediction.shape)}; "
                "for labels, leave soft out",
            )
        wanted = self._shaped(target, prediction.shape, prediction)
        logits = to_compute_type(prediction)
        wanted = ops.cast(wanted, compute_dtype(prediction.dtype))
        if self.shift:
            self._require_positions(target, prediction.shape)
            along = logits.rank - 1 - (axis == logits.rank - 1)
            wanted = ops.slice(wanted, [self.shift], [wanted.shape[along]], [along])
            logits = ops.narrow(logits, along, 0, wanted.shape[along])
        if self.label_smoothing:
            classes = ops.dimensions(logits.graph, logits.shape[axis])
            share = self.label_smoothing / ops.cast(classes, logits.dtype)
            wanted = wanted * (1 - self.label_smoothing) + share
        # A class that is masked by minus infinity, and not wanted, adds nothing.
        logs = ops.where(ops.equal(wanted, 0), 0, ops.log_softmax(logits, axis))
        return -ops.reduce_sum(self._weighted(wanted, axis) * logs, axis, keepdims=True)


def _class_weights(given: Any) -> tuple[float, ...]:
    try:
        weights = as_array(given).astype(FLOAT64)
    except (TypeError, ValueError):
        weights = np.empty(0)
    if weights.ndim != 1 or not weights.size or not ((weights >= 0) & (weights < np.inf)).all():
        raise InputError(
            f"weight cannot be {given!r:.80}", "give a finite number of at least 0 for each class"
        )
    return tuple(weights.tolist())
