"""What a model is to predict for each row, and by which loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import benday
from benday.tools.data.classes import (
    Labels,
    are_numbered,
    find_classes,
    name_classes,
    number_labels,
    spelled,
)
from benday.tools.data.numbers import narrowed, read_numbers
from benday.tools.data.reading import Reading, listed
from benday.tools.data.table import Table
from benday.tools.feeds import Array
from benday.tools.models import Model
from benday.tools.terminal import shape_text

CROSS_ENTROPY, BINARY = "CrossEntropy", "BinaryCrossEntropy"


class Targets(NamedTuple):
    loss: str
    values: list[Array]
    """For the data to train on, and for that to validate with."""
    width: int
    """Of the prediction that they call for."""
    classes: Sequence[str] = ()


def table_targets(
    tables: Sequence[Table],
    names: Sequence[str],
    loss: str | None,
    model: Model,
    new_head: bool,
    reading: Reading,
) -> Targets:
    if len(names) == 1 and loss in (None, CROSS_ENTROPY, BINARY):
        labels = [_labels(table, names[0]) for table in tables]
        is_classifier = not new_head and (model.width or 0) > 1 and are_numbered(labels[0])
        if loss == CROSS_ENTROPY or reading.classes or name_classes(labels[0]):
            return class_targets(labels, loss, model, new_head, reading)
        if is_classifier and loss is None:
            return class_targets(labels, loss, model, new_head, reading)
    if loss in (None, CROSS_ENTROPY):
        raise benday.InputError(
            f"cannot tell what to predict: {listed(names)} "
            + ("may hold quantities or classes" if len(names) == 1 else "are several targets"),
            hint="give --loss mse, l1 or binary-cross-entropy; or cross-entropy, for one column",
        )
    values = [_quantities(table, names, loss == BINARY, reading) for table in tables]
    _require_width(model, new_head, values[0].shape[1], f"the target is {listed(names)}")
    return Targets(str(loss), values, values[0].shape[1])


def _labels(table: Table, name: str) -> Labels:
    cells = table.column(name).tolist()
    for row, cell in enumerate(cells):
        if isinstance(cell, list | dict | bytes):
            raise table.fault(row, name, "which is no class", "for numbers, give --loss mse")
    return Labels(list(map(spelled, cells)), table.where)


def _quantities(table: Table, names: Sequence[str], are_shares: bool, reading: Reading) -> Array:
    columns = []
    for name, values in zip(names, read_numbers(table, names, reading.decimal)):
        values = values.reshape(len(values), -1)
        if are_shares and (outside := ((values < 0) | (values > 1)).any(1)).any():
            hint = "give probabilities, or list the two classes with --classes"
            raise table.fault(int(outside.argmax()), name, "which is not from 0 to 1", hint)
        columns.append(narrowed(table, name, values, np.dtype(np.float32)))
    return np.concatenate(columns, 1)


def class_targets(
    labels: Sequence[Labels], loss: str | None, model: Model, new_head: bool, reading: Reading
) -> Targets:
    width = None if new_head else model.width
    loss = loss or (BINARY if width == 1 else CROSS_ENTROPY)
    if loss not in (CROSS_ENTROPY, BINARY):
        raise benday.InputError(f"{loss} is no loss for classes", "leave --loss out")
    named = list(reading.classes) or ([] if new_head else model.classes())
    hint = "mend it; or list the classes in order with --classes; or add --new-head"
    if width and not named and are_numbered(labels[0]):
        classes = [str(number) for number in range(max(width, 2))]
    else:
        classes = named = named or find_classes(labels[0], reading.notes)
    if len(classes) < 2 or (loss == BINARY and len(classes) > 2):
        raise benday.InputError(
            f"{loss} cannot tell {len(classes)} class(es) apart: {listed(classes)}",
            hint="give labels of several classes; for more than two, --loss cross-entropy and a "
            "model with an output for each, as --new-head makes",
        )
    needed = 1 if loss == BINARY else len(classes)
    _require_width(model, new_head, needed, f"the classes are {listed(classes)}")
    if width == 1:
        hint += "; to predict a quantity, give --loss mse"
    hints = [hint, "mend it, or give the training data a row of that class"]
    values = [number_labels(each, classes, hint) for each, hint in zip(labels, hints)]
    if loss == BINARY:
        values = [each.astype(np.float32) for each in values]
    return Targets(loss, values, needed, named)


def _require_width(model: Model, new_head: bool, needed: int, reason: str) -> None:
    shape = model.predicted_shape
    is_per_position = len(shape) == 3 and model.width is None
    if not new_head and (model.width not in (None, needed) or is_per_position):
        raise benday.InputError(
            f"{reason}, but the model's {model.predictions[0]!r} is {shape_text(shape)}",
            hint=f"add --new-head, which makes it predict {needed} number(s) for a row",
        )
