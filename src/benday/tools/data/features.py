"""A table's numbers as a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import benday
from benday.tools.data.numbers import narrowed, read_numbers
from benday.tools.data.reading import Reading, listed
from benday.tools.data.table import Table
from benday.tools.feeds import Array, element_type
from benday.tools.models import FEATURES, Model
from benday.tools.terminal import shape_text


def feature_columns(
    table: Table, targets: Sequence[str], model: Model, reading: Reading
) -> dict[str, list[str]]:
    """The columns that make up each input."""
    if not reading.features and all(name in table for name in model.inputs):
        lone = len(model.inputs) == 1 and _row_size(*model.inputs.values()) != 1
        # A column named x is one of several features, unless it holds a whole row of the input x.
        if not lone or isinstance(table.column(*model.inputs)[0], list):
            return {name: [name] for name in model.inputs}
    if len(model.inputs) != 1:
        raise benday.InputError(
            f"the model has the inputs {listed(list(model.inputs))}, and {str(table.path)!r} the "
            f"columns {listed(table.names)}",
            hint="give each input a column of its name",
        )
    recorded = list(map(str, model.recorded(FEATURES, list)))
    columns = list(reading.features or recorded or table.others(targets))
    if leaked := set(map(table.position, columns)) & set(map(table.position, targets)):
        raise benday.InputError(
            f"{table.names[min(leaked)]!r} is both a feature and a target", "choose with --features"
        )
    if not columns:
        raise benday.InputError(f"{str(table.path)!r} has only the target", "add the features")
    return dict.fromkeys(model.inputs, columns)


def _row_size(port: Any) -> int | None:
    is_known = port.shape and all(isinstance(extent, int) for extent in port.shape[1:])
    return math.prod(port.shape[1:]) if is_known else None


def feature_array(table: Table, columns: Sequence[str], port: Any, reading: Reading) -> Array:
    dtype, size = element_type(port) or np.dtype(object), _row_size(port)
    found = sum(np.size(table.column(name)[0]) for name in columns)
    if size not in (None, found):
        raise benday.InputError(
            f"the input {port.name!r} {shape_text(port.shape)} takes {size} number(s) from a row, "
            f"but {str(table.path)!r} has {found}, in {listed(columns)}",
            hint="choose the columns with --features, or a text's with --text",
        )
    numbers = zip(columns, read_numbers(table, columns, reading.decimal))
    parts = [narrowed(table, name, values, dtype) for name, values in numbers]
    if size is None and len(parts) == 1 and parts[0].ndim > 1:
        return parts[0]
    joined = np.concatenate([part.reshape(len(table), -1) for part in parts], 1)
    return joined if size is None else joined.reshape(len(table), *port.shape[1:])
