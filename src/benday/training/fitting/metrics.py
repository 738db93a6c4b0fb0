"""The figures that compare predictions with their targets."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benday.errors import InputError, suggestion
from benday.ir.types import FLOAT64, Array
from benday.runtime.dlpack import as_array
from benday.training.batches import NO_ARRAY

Function: TypeAlias = Callable[[Any, Any], Any]
Metrics: TypeAlias = str | Function | Mapping[str, str | Function] | list[Any] | tuple[Any, ...]

_TAKEN_NAMES = ("loss", "epoch", "seconds", "step", "rate")


class Summed(NamedTuple):
    """A figure of sums over the batches, so that no batch's predictions need to be kept."""

    sums: Function
    figure: Callable[[Array], float]


Metric: TypeAlias = Summed | Function
"""A function gets the predictions and targets of all rows at once."""


def _ratio(sums: Array) -> float:
    return float(sums[0] / sums[1]) if sums[1] else math.nan


def exponential(x: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(x))


def _mean(terms: Function, then: Callable[[float], float] = float) -> Summed:
    def sums(prediction: Array, target: Array) -> Array:
        found = terms(prediction, target)
        return np.array([found.sum(dtype=FLOAT64), found.size])

    return Summed(sums, lambda total: then(_ratio(total)))


def _classes(target: Array) -> Array:
    """A soft target stands for its likeliest class."""
    return np.asarray(target.argmax(1)) if target.ndim == 2 else target


def _is_right(scores: Array, target: Array) -> Any:
    return scores.argmax(1) == _classes(target)


def _is_among_five(scores: Array, target: Array) -> Any:
    """As with argmax, the earlier class wins a tie."""
    labels = _classes(target)[:, None]
    own, is_earlier = np.take_along_axis(scores, labels, 1), np.arange(scores.shape[1]) < labels
    return (~((scores < own) | ((scores == own) & ~is_earlier))).sum(1) < 5


def _log_probabilities(scores: Array) -> Array:
    shifted = scores - scores.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def _surprisal(scores: Array, target: Array) -> Any:
    logs = _log_probabilities(scores)
    if target.ndim == 2:
        return -(np.where(target == 0, 0, logs) * target).sum(1)
    return -np.take_along_axis(logs, target[:, None], 1)


def _by_class(ratio: Callable[[Array, Array, Array], tuple[Array, Array]]) -> Summed:
    """Of two classes, class 1's figure. Of more, the mean over those that are named or chosen."""

    def counts(scores: Array, target: Array) -> Array:
        chosen, labels = scores.argmax(1), _classes(target)
        parts = labels[chosen == labels], chosen, labels
        return np.stack([np.bincount(part, minlength=scores.shape[1]) for part in parts])

    def figure(total: Array) -> float:
        above, below = ratio(*(total[:, 1:] if total.shape[1] == 2 else total[:, total.any(0)]))
        return float(np.mean(above / np.maximum(below, 1)))

    return Summed(counts, figure)


def _area_under_curve(scores: Array, target: Array) -> float:
    """The chance that a positive example scores above a negative one. A tie counts half."""
    if scores.shape[1] != 2:
        raise InputError(f"auc is for two classes, but there are {scores.shape[1]}")
    margins, is_positive = scores[:, 1] - scores[:, 0], _classes(target) == 1
    positives, negatives = margins[is_positive], np.sort(margins[~is_positive])
    below, not_above = (negatives.searchsorted(positives, side).sum() for side in ("left", "right"))
    return _ratio(np.array([below + not_above, 2 * positives.size * negatives.size]))


def _error(prediction: Array, target: Array) -> Array:
    return np.asarray(prediction.astype(FLOAT64) - target)


OF_CLASSES: dict[str, Metric] = {
    "accuracy": _mean(_is_right),
    "top5_accuracy": _mean(_is_among_five),
    "perplexity": _mean(_surprisal, exponential),
    "precision": _by_class(lambda right, chosen, named: (right, chosen)),
    "recall": _by_class(lambda right, chosen, named: (right, named)),
    "f1": _by_class(lambda right, chosen, named: (2 * right, chosen + named)),
    "auc": _area_under_curve,
}
"""They take logits of the shape [labels, classes]."""

OF_NUMBERS: dict[str, Metric] = {
    "mae": _mean(lambda *pair: abs(_error(*pair))),
    "mse": _mean(lambda *pair: _error(*pair) ** 2),
    "rmse": _mean(lambda *pair: _error(*pair) ** 2, math.sqrt),
}


def by_name(metrics: Any) -> dict[str, str | Function]:
    """For each figure's name: a built-in metric's name, or the user's function."""
    chosen: dict[str, Any] = {}
    for each in metrics if isinstance(metrics, list | tuple) else [metrics]:
        if isinstance(each, Mapping):
            chosen |= each
        elif isinstance(each, str):
            chosen[each] = each
        elif callable(each) and getattr(each, "__name__", "").isidentifier():
            chosen[each.__name__] = each
        else:
            raise InputError(
                f"a metric cannot be {each!r}",
                hint='give a name such as "accuracy", or {"NAME": function(prediction, target)}',
            )
    known = [*OF_CLASSES, *OF_NUMBERS]
    for name, metric in chosen.items():
        if not (callable(metric) or (isinstance(metric, str) and metric in known)):
            raise InputError(f"there is no metric {metric!r}", suggestion(metric, known))
        if not isinstance(name, str) or name in _TAKEN_NAMES:
            raise InputError(f"a metric cannot be named {name!r}", "choose another name")
    return chosen


def as_figure(name: str, result: Any) -> float:
    """A function may give a value for each row."""
    try:
        return float(as_array(result).mean())
    except NO_ARRAY:
        raise InputError(
            f"the metric {name!r} returned {result!r:.60}", hint="return a number"
        ) from None
