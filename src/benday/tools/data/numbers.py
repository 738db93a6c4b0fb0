"""Columns as numbers, whichever decimal mark they are written with."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import benday
from benday.tools.data.reading import Decimal
from benday.tools.data.table import Table
from benday.tools.feeds import Array

_TRUTHS = {"true": 1.0, "false": 0.0}
_MARKS = {Decimal.POINT: ".", Decimal.COMMA: ","}
_SPACES = " '\u2019\u00a0\u2009\u202f"
"""What may stand between groups of digits, besides the mark that is not the decimal one."""


def _notation(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{other}{_SPACES}]\d{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?")


_NOTATIONS = {Decimal.POINT: _notation(".", ","), Decimal.COMMA: _notation(",", ".")}
_PLAIN = {
    Decimal.POINT: str.maketrans("", "", "," + _SPACES),
    Decimal.COMMA: str.maketrans(",", ".", "." + _SPACES),
}


def parsed(text: str, decimal: Decimal) -> float | None:
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if _NOTATIONS[decimal].fullmatch(text):
        return float(text.translate(_PLAIN[decimal]))
    return _TRUTHS.get(text)


def is_number(text: str) -> bool:
    return any(parsed(text, decimal) is not None for decimal in Decimal)


def read_numbers(table: Table, names: Sequence[str], decimal: Decimal | None) -> Iterator[Array]:
    """Each column, as finite float64s. A cell that holds a list gives further axes."""
    decimal = decimal or _decimal_mark(table, names)
    for name in names:
        values = _converted(table, name, decimal)
        if not (finite := np.isfinite(values).reshape(len(values), -1).all(1)).all():
            raise table.fault(
                int(finite.argmin()),
                name,
                f"which is no finite number with a decimal {decimal}",
                hint="write a plain number; or empty the cell, and add --skip-incomplete; or "
                "choose other columns with --features",
            )
        yield values


def _strings(cells: Array) -> Array:
    if cells.dtype.kind == "T":
        return cells
    return np.array([x if isinstance(x, str) else "" for x in cells], np.dtypes.StringDType())


def _decimal_mark(table: Table, names: Sequence[str]) -> Decimal:
    """The first number that can be read in one way only decides, as 0,5 does and 1,500 does not."""
    columns = {x: _strings(cells) for x in names if (cells := table.column(x)).dtype.kind in "TO"}
    has_commas = any((np.strings.find(cells, ",") >= 0).any() for cells in columns.values())
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    if not has_commas and table.delimiter != ";":
        return Decimal.POINT
    doubt = None
    for name, cells in columns.items():
        marked = (np.strings.find(cells, ",") >= 0) | (np.strings.find(cells, ".") >= 0)
        for row in np.flatnonzero(marked):
            fitting = [each for each in Decimal if parsed(cells[row], each) is not None]
            if len(fitting) == 1:
                return fitting[0]
            if fitting and doubt is None:
                doubt = int(row), name
    if doubt:
        raise table.fault(
            *doubt,
            "in which the mark may stand before decimals or between thousands",
            hint="add --decimal point or --decimal comma",
        )
    return Decimal.POINT


def _converted(table: Table, name: str, decimal: Decimal) -> Array:
    """With NaN for what is no number."""
    cells = table.column(name)
    if cells.dtype.kind not in "TO":
        return cells.astype(np.float64)
    if cells.dtype.kind == "T":
        (other,) = (mark for each, mark in _MARKS.items() if each != decimal)
        if not (np.strings.find(cells, other) >= 0).any():
            plain = cells if other == "," else np.strings.replace(cells, ",", ".")
            with contextlib.suppress(ValueError), np.errstate(over="ignore"):
                return plain.astype(np.float64)
    values = [_value(cell, decimal) for cell in cells]
    for row, value in enumerate(values):
        if np.shape(value) != np.shape(values[0]):
            cause = f"whose shape is not the first row's, {list(np.shape(values[0]))}"
            raise table.fault(row, name, cause, "give each row as many numbers")
    return np.array(values, np.float64)


def _value(cell: Any, decimal: Decimal) -> Any:
    if isinstance(cell, str):
        return np.nan if (value := parsed(cell, decimal)) is None else value
    try:
        return np.array(cell, np.float64) if isinstance(cell, list) else float(cell)
    except (TypeError, ValueError, OverflowError):
        return np.nan


def narrowed(table: Table, name: str, values: Array, dtype: np.dtype[Any]) -> Array:
    """Floats may round. Nothing else may change."""
    if dtype.kind == "O":
        raise benday.UnsupportedError(
            f"{name!r} would be an input of strings", "train a model that takes numbers"
        )
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    kept = np.isfinite(result) if "float" in dtype.name else result == values
    if not (rows := kept.reshape(len(values), -1).all(1)).all():
        cause = f"which the model's {dtype.name} cannot hold"
        raise table.fault(int(rows.argmin()), name, cause, "give values of that type")
    return result
