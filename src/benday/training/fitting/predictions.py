"""A batch's predictions beside their targets, without all that only pads or fills the batch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from benday.errors import InputError
from benday.ir.types import FLOAT64, Array, compute_dtype
from benday.onnx_io.importer.registry import Unmeasured
from benday.training import feeding, graphs
from benday.training.batches import Batch, rows_of
from benday.training.data.padding import corner, unpadded_elements
from benday.training.fitting import metrics
from benday.training.losses import (
    CTC,
    L1,
    BinaryCrossEntropy,
    Comparison,
    CrossEntropy,
    MeanSquaredError,
)

if TYPE_CHECKING:
    from benday.training.session import TrainingSession

Pair: TypeAlias = tuple[Any, Any]
"""Each is an array, a list of rows, a dict of those, or None."""
Shapes: TypeAlias = Sequence[tuple[int, ...]]

_BY_ELEMENT = (BinaryCrossEntropy, MeanSquaredError, L1)


class Predictions:
    """A loss that names no prediction has the model's first output for one."""

    def __init__(self, session: TrainingSession) -> None:
        self._builder = builder = session._builder
        self._loss: Any = builder.loss
        if isinstance(self._loss, Comparison):
            self._prediction, self._targets = self._loss.prediction, [self._loss.target]
        else:
            self._prediction = builder.source.interface.outputs[0].name
            self._targets = feeding.targets(builder)
        self._has_probabilities: bool | None = None

    @property
    def names(self) -> list[str]:
        """The tensors to fetch."""
        source = self._builder.source
        computed = [x for x in self._targets if x in source.names]
        return [self._prediction, *(x for x in computed if x not in source.interface.ports)]

    @property
    def is_surprisal(self) -> bool:
        """Whether each term of the loss is just the negative log-likelihood of a label."""
        loss = self._loss
        return isinstance(loss, CrossEntropy) and not (loss.label_smoothing or loss.weight)

    def metric(self, kind: str) -> metrics.Metric:
        """A built-in one, if it suits the loss."""
        has_classes = isinstance(self._loss, CrossEntropy | BinaryCrossEntropy)
        suited = metrics.OF_CLASSES if has_classes else metrics.OF_NUMBERS
        if kind in suited and isinstance(self._loss, (CrossEntropy, *_BY_ELEMENT)):
            return suited[kind]
        losses = "MeanSquaredError or L1"
        losses = "CrossEntropy or BinaryCrossEntropy" if kind in metrics.OF_CLASSES else losses
        raise InputError(
            f"the metric {kind!r} is for a session whose loss is {losses}",
            hint=f"give a function of your own, as {{{kind!r}: function(prediction, target)}}",
        )

    def pair(self, tensors: Mapping[str, Array], batch: Batch) -> Pair:
        """`tensors` are the batch's feeds and those of `names`."""
        prediction = _widened(tensors[self._prediction])
        if isinstance(self._loss, CrossEntropy):
            return self._by_label(prediction, tensors, batch)
        if isinstance(self._loss, _BY_ELEMENT):
            target = _widened(tensors[self._loss.target]).reshape(prediction.shape)
            counts = self._counted(tensors, batch).reshape(prediction.shape)
            if self._loss.target in batch.unpadded:
                return prediction[counts], target[counts]
            rows = len(np.atleast_1d(prediction)) * counts.sum() // max(counts.size, 1)
            return np.atleast_1d(prediction)[:rows], np.atleast_1d(target)[:rows]
        is_time_first = isinstance(self._loss, CTC) and (
            self._loss.batch_first is False or len(prediction) != len(tensors[self._loss.target])
        )
        prediction = prediction.swapaxes(0, 1) if is_time_first else prediction
        lengths = self._lengths(tensors, batch, 0 if is_time_first else 1)
        targets = {x: _rows(tensors[x], batch.unpadded.get(x), batch) for x in self._targets}
        lone = next(iter(targets.values()), None)
        return _rows(prediction, lengths, batch), targets if len(targets) > 1 else lone

    def standardized(self, pair: Pair, values: Mapping[str, Array]) -> Pair:
        """As the built-in metrics take it: classes have logits, and a yes or no is two classes."""
        prediction, target = pair
        if isinstance(self._loss, CrossEntropy):
            if self._are_probabilities(prediction, values):
                with np.errstate(divide="ignore"):
                    return np.log(prediction), target
        elif isinstance(self._loss, BinaryCrossEntropy):
            yes = prediction.ravel().astype(FLOAT64)
            no, soft = np.zeros_like(yes), np.stack([1 - target.ravel(), target.ravel()], 1)
            if not self._loss.from_logits or self._are_probabilities(prediction, values):
                with np.errstate(divide="ignore"):
                    no, yes = np.log1p(-yes), np.log(yes)
            return np.stack([no, yes], 1), soft
        return pair

    def _by_label(self, prediction: Array, tensors: Mapping[str, Array], batch: Batch) -> Pair:
        loss, counts = self._loss, self._counted(tensors, batch)
        scores, target = np.moveaxis(prediction, loss.axis, -1), tensors[loss.target]
        if loss.soft:
            target = np.moveaxis(_widened(target).reshape(prediction.shape), loss.axis, -1)
            counts = counts.reshape(prediction.shape).any(loss.axis)
        else:
            target = target.reshape(scores.shape[:-1])
            counts = counts.reshape(target.shape) & (target != loss.ignore_index)
        if shift := loss.shift:
            leading = (slice(None),) * (counts.ndim - 1)
            earlier, later = (*leading, slice(-shift)), (*leading, slice(shift, None))
            scores, target, counts = scores[earlier], target[later], counts[later]
        return scores[counts], target[counts]

    def _counted(self, tensors: Mapping[str, Array], batch: Batch) -> Array:
        """Which of the target's elements neither pad a row nor fill the batch."""
        target, shapes = tensors[self._loss.target], batch.unpadded.get(self._loss.target)
        counts = unpadded_elements(shapes, target.shape) if shapes else np.ones(target.shape, bool)
        if batch.rows is not None:
            # A target may have merged its rows with a later axis.
            counts.reshape(rows_of(tensors), -1)[batch.rows :] = False
        return counts

    def _lengths(self, tensors: Mapping[str, Array], batch: Batch, axis: int) -> Shapes | None:
        """Each row's extent on this axis of the prediction, if the loss or the model tells it."""
        stated = self._loss.input_lengths if isinstance(self._loss, CTC) else None
        if stated is not None and stated in tensors:
            return [(n,) for n in tensors[stated].ravel().tolist()]
        interface = self._builder.source.interface
        own = next((x.shape for x in interface.outputs if x.name == self._prediction), None) or ()
        for name, shapes in batch.unpadded.items():
            other = (interface.ports[name].shape if name in interface.ports else None) or ()
            if len(own) > 1 and isinstance(own[axis], str) and other[1:2] == (own[axis],):
                return [shape[:1] for shape in shapes]
        return None

    def _are_probabilities(self, prediction: Array, values: Mapping[str, Array]) -> bool:
        """Whether the model ends in the Softmax or Sigmoid that the loss looks behind."""
        if not (prediction.size and prediction.min() >= 0 and prediction.max() <= 1):
            return False
        if self._has_probabilities is None:
            source, key = self._builder.source, functools.partial(graphs.evaluation_key, rank=0)
            name = source.unquantized(self._prediction) or self._prediction
            try:
                (tensor,) = source.lower([name], values, set(), random_key=key).main.outputs
                self._has_probabilities = self._loss._for_probabilities(tensor) is not None
            except Unmeasured:
                # There is no graph without a run of the model, so the values' range decides.
                self._has_probabilities = True
        return self._has_probabilities


def joined(pairs: Sequence[Pair]) -> Pair:
    """The pairs of several batches as one."""
    return _joined([x for x, _ in pairs]), _joined([x for _, x in pairs])


def _joined(parts: list[Any]) -> Any:
    if parts[0] is None:
        return None
    if isinstance(parts[0], dict):
        return {name: _joined([part[name] for part in parts]) for name in parts[0]}
    if all(isinstance(x, np.ndarray) and x.shape[1:] == parts[0].shape[1:] for x in parts):
        return np.concatenate(parts)
    rows = [row for part in parts for row in part]
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else rows


def _rows(array: Array, shapes: Shapes | None, batch: Batch) -> Any:
    rows = np.atleast_1d(array)[: batch.rows]
    return [row[corner(x)] for row, x in zip(rows, shapes)] if shapes else rows


def _widened(array: Array) -> Array:
    return array.astype(compute_dtype(array.dtype), copy=False)
