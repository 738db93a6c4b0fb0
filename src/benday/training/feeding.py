"""A training session's feeds: their checks, and how much a batch counts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from benday.errors import InputError
from benday.ir.types import FLOAT64, INT64, Array, is_float
from benday.runtime.feeds import Interface, Port, require_fed
from benday.training import decoders, graphs
from benday.training.batches import Batch, Feeds, rows_of
from benday.training.losses import CrossEntropy, Loss
from benday.training.step_builder import StepBuilder

Prepared: TypeAlias = tuple[dict[str, Array] | None, float]
"""A rank's checked feeds, or None if it has no rows, and their weight in the mean."""


def classifies(builder: StepBuilder) -> bool:
    """Whether the loss has class labels that are fed."""
    loss, inputs = builder.loss, builder.source.interface.ports
    return isinstance(loss, CrossEntropy) and bool(builder.new_input or loss.target in inputs)


def interface_of(builder: StepBuilder) -> Interface:
    own, target = builder.source.interface, builder.new_input
    added = [Port(target, INT64 if classifies(builder) else None, None)] if target else []
    return Interface([*own.inputs, *added], own.outputs, own.overridable)


def checked(
    builder: StepBuilder, interface: Interface, feeds: Feeds, complete: bool = False
) -> dict[str, Array]:
    loss, target = builder.loss, builder.new_input
    if isinstance(loss, CrossEntropy) and isinstance(feeds, Mapping) and target in feeds:
        _require_labels(loss, feeds[loss.target])
    values = interface.checked(feeds, complete=False)
    if complete and target:
        require_fed([target], values)
        if not (classifies(builder) or is_float(values[target].dtype)):
            values[target] = values[target].astype(FLOAT64)
    for name in (port.name for port in interface.overridable if port.name in values):
        if name in builder.weights or name in builder.ties:
            raise InputError(f"{name!r} is trained, so it cannot be fed", "use set_weights")
    return values | decoders.left_out(interface, values)


def _require_labels(loss: CrossEntropy, labels: Any) -> None:
    """The feeds' usual hint, to cast, would turn soft labels into zeros."""
    given = Port(loss.target, None, None).converted(labels)
    if is_float(given.dtype) and not (isinstance(labels, list | tuple) and (given % 1 == 0).all()):
        raise loss._not_integers(given.dtype)


def prepared(builder: StepBuilder, interface: Interface, batch: Batch, by_rows: bool) -> Prepared:
    """Without `by_rows`, a loss that is given by name weighs every batch alike."""
    if batch.rows == 0:
        return None, 0
    values, loss = checked(builder, interface, batch.feeds, complete=True), builder.loss
    counted = without_fillers(values, batch)
    if batch.rows is not None:
        values[graphs.COUNTED] = np.arange(rows_of(values)) < batch.rows
    if isinstance(loss, Loss) and loss.reduction == "sum":
        return values, 1
    if isinstance(loss, Loss) and loss.target in counted:
        return values, loss._count(counted[loss.target])
    return values, rows_of(counted) if by_rows or isinstance(loss, Loss) else 1


def without_fillers(values: Mapping[str, Array], batch: Batch) -> dict[str, Array]:
    return {name: x[: batch.rows] if x.ndim else x for name, x in values.items()}


def right_labels(loss: CrossEntropy, scores: Array, labels: Array) -> int:
    """`labels` are those of the leading rows of `scores`."""
    labels = labels.ravel()
    chosen = scores.argmax(loss.axis).ravel()[: labels.size]
    return int(((chosen == labels) & (labels != loss.ignore_index)).sum())
