"""`TrainingSession.fit` and `evaluate`."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar, cast

from benday.training.arguments import whole
from benday.training.data.dataset import Batching
from benday.training.data.forms import Data, dataset_of
from benday.training.data.padding import checked_pad
from benday.training.data.schema import Schema
from benday.training.fitting.callbacks import Callback
from benday.training.fitting.epochs import Epochs
from benday.training.fitting.evaluation import Evaluation
from benday.training.fitting.metrics import Metrics
from benday.training.fitting.starts import Arguments, Start
from benday.training.losses import CrossEntropy
from benday.training.runs import RunRecord

if TYPE_CHECKING:
    from benday.training.session import TrainingSession

Result = TypeVar("Result")


class Fitting:
    """The methods of `TrainingSession` that take whole data sets."""

    _fitted: RunRecord | None = None
    """The run that the last call of `fit` ended with. A loaded checkpoint's is another."""

    def fit(
        self,
        data: Data,
        epochs: int | None = None,
        batch_size: int | None = None,
        validation: Data | float | None = None,
        *,
        shuffle: bool | None = None,
        shard: bool = True,
        progress: bool = True,
        resume: bool = False,
        on_step: Callable[[], object] | None = None,
        pad: Mapping[str, float] | None = None,
        metrics: Metrics | None = None,
        patience: int | None = None,
        callbacks: Iterable[Callback] | Callback | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        log: str | os.PathLike[str] | None = None,
    ) -> list[dict[str, float]]:
        """Train on a dict of arrays, on rows or on batches. The result has a dict for each epoch.

        The default is one epoch, shuffled. `validation` is more data, or the share to hold out.
        `pad` has the value with which to fill each column whose rows differ in length.
        After `patience` epochs without a lower validation loss, the run ends with its best weights.
        Each of the `callbacks` gets every step's `step`, `epoch`, `loss`, `rate` and `stop()`.
        `checkpoint` is a folder to save to and resume from, and `log` a CSV file.
        `resume` goes on with the last run, such as a loaded checkpoint's, whose arguments are then
        the defaults. With replicas, each rank takes its rows of every batch, unless `shard` is off
        because each has data of its own.
        """
        session = cast("TrainingSession", self)
        builder = session._builder
        if not (builder.weights or builder.statistics):
            raise builder.usage.nothing_to_train(builder.patterns)
        arguments = Arguments(
            data=data,
            epochs=None if epochs is None else whole("epochs", epochs, 0),
            batch_size=batch_size,
            validation=validation,
            shuffle=shuffle,
            shard=bool(shard),
            resume=resume,
            on_step=on_step,
            pad=pad,
            metrics=metrics,
            patience=None if patience is None else whole("patience", patience, 0),
            callbacks=callbacks,
            checkpoint=checkpoint,
            log=log,
        )
        return Epochs(Start(session, arguments)).history(progress)

    def evaluate(
        self,
        data: Data,
        batch_size: int | None = None,
        metrics: Metrics | None = None,
        *,
        pad: Mapping[str, float] | None = None,
        shard: bool = True,
    ) -> dict[str, float]:
        """The loss and the metrics over every row, without dropout. Nothing changes.

        `metrics` holds names, or functions of all predictions and targets by name; the default is
        the accuracy of a `CrossEntropy`. `pad` is that of the session's last run, unless given.
        """
        session, prepared = cast("TrainingSession", self), []
        if pad is None and session._run and "pad" in session._run.settings:
            pad = json.loads(session._run.settings["pad"])

        def prepare() -> dict[str, object]:
            dataset = dataset_of(data, self._batching(batch_size, pad, shard))
            prepared.append((evaluation := Evaluation(session, metrics), dataset))
            shared = {"batches": dataset.count, "batch_size": batch_size} if shard else {}
            return {"metrics": evaluation.names, "shard": bool(shard), **shared}

        ranks = self._together("evaluate", prepare)
        if session._replicas:
            hint = "give every rank the same data and arguments, or set shard=False"
            session._replicas.require_equal([*ranks], hint)
        evaluation, dataset = prepared[0]
        return evaluation.figures(dataset)

    def _batching(
        self, batch_size: int | None, pad: Mapping[str, float] | None, shard: bool
    ) -> Batching:
        session = cast("TrainingSession", self)
        builder, replicas = session._builder, session._replicas
        rank, ranks = (replicas.rank, replicas.size) if replicas and shard else (0, 1)
        size = None if batch_size is None else whole("batch_size", batch_size, 1)
        values = None if pad is None else checked_pad(pad)
        _notice_counted_padding(builder.loss, values or {})
        return Batching(Schema.of(builder), size, values, rank, ranks, builder.fixed_rows)

    def _together(self, task: str, action: Callable[[], Result]) -> list[Result]:
        """Each rank's result. One rank's failure is every rank's."""
        replicas = cast("TrainingSession", self)._replicas
        return replicas.together(task, action) if replicas else [action()]


def _notice_counted_padding(loss: object, pad: Mapping[str, float]) -> None:
    if isinstance(loss, CrossEntropy) and not loss.soft:
        value = pad.get(loss.target, loss.ignore_index)
        if value != loss.ignore_index:
            message = (
                f"this pads {loss.target!r} with {value}, which the loss takes for a label; to "
                f"leave the padding out, pad the labels with {loss.ignore_index} (ignore_index)"
            )
            warnings.warn(message, UserWarning, stacklevel=2)
