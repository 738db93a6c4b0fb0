"""Stacking rows into a batch's arrays, and padding those of unequal length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from benday.errors import InputError
from benday.ir.types import Array, is_float
from benday.runtime.dlpack import as_array
from benday.training.batches import NO_ARRAY
from benday.training.data.schema import Schema

Pad: TypeAlias = Mapping[str, float]
Shape: TypeAlias = tuple[int, ...]


def checked_pad(pad: Any) -> dict[str, float]:
    hint = 'give a number for each column, such as pad={"input_ids": 0, "labels": -100}'
    if not isinstance(pad, Mapping):
        raise InputError(f"pad cannot be {pad!r}", hint)
    numbers = {name: x.item() if isinstance(x, np.generic) else x for name, x in pad.items()}
    for name, number in numbers.items():
        if not (isinstance(name, str) and isinstance(number, int | float)):
            raise InputError(f"cannot pad {name!r} with {number!r}", hint)
    return numbers


def row_array(name: str, value: Any, number: int) -> Array:
    try:
        array = as_array(value)
    except NO_ARRAY as error:
        raise InputError(
            f"{name!r} in row {number} is no array: {error}", "give numbers, or lists of one length"
        ) from error
    if array.dtype.hasobject:
        raise InputError(
            f"{name!r} in row {number} is {value!r:.60}, which is no array of numbers",
            hint="mend that row, or leave it out",
        )
    return array


def stacked(
    columns: Mapping[str, list[Array]], numbers: Sequence[int], pad: Pad, schema: Schema
) -> dict[str, Array]:
    """An array for each column. `numbers` are the rows' places in the data, for messages."""
    shapes = {name: _longest(name, rows, numbers, name in pad) for name, rows in columns.items()}
    for name in [x for x in columns if x in pad and shapes[x]]:
        shapes[name] = _as_declared(name, columns[name], numbers, shapes[name], schema)
    # The model declares nothing for a target, so one with a value at each position of an input
    # gets that input's length.
    lengths = {x: [len(row) for row in columns[x]] for x in columns if x in pad and shapes[x]}
    for target in lengths.keys() & schema.targets:
        length = max(shapes[name][0] for name in lengths if lengths[name] == lengths[target])
        shapes[target] = (length, *shapes[target][1:])
    return {x: _filled(x, rows, numbers, shapes[x], pad.get(x)) for x, rows in columns.items()}


def corner(shape: Shape) -> tuple[slice, ...]:
    """Where a row of this shape lies in its padded form."""
    return tuple(map(slice, shape))


def unpadded_elements(shapes: Sequence[Shape], padded: Shape) -> Array:
    """True where an array of the shape `padded` holds the elements of rows of these `shapes`."""
    mask = np.zeros(padded, bool)
    for number, shape in enumerate(shapes[: len(mask)]):
        mask[number, ...][corner(shape)] = True
    return mask


def _longest(name: str, rows: list[Array], numbers: Sequence[int], pads: bool) -> Shape:
    first = rows[0].shape
    if pads:
        # An empty list does not show the axes that its elements would have.
        first = max((row.shape for row in rows if row.shape != (0,)), key=len, default=first)
    for number, row in zip(numbers, rows, strict=True):
        if row.shape == first or (pads and first and (row.ndim == len(first) or row.shape == (0,))):
            continue
        other = next(n for n, each in zip(numbers, rows, strict=True) if each.shape == first)
        raise InputError(
            f"{name!r} has the shape {list(row.shape)} in row {number}, but {list(first)} in "
            f"row {other}",
            hint=f"give pad={{{name!r}: VALUE}}, such as 0 for tokens and -100 for their labels"
            if row.ndim == len(first)
            else "give all its rows the same number of axes",
        )
    return tuple(map(max, zip(*(row.shape for row in rows if row.ndim == len(first)))))


def _as_declared(
    name: str, rows: list[Array], numbers: Sequence[int], longest: Shape, schema: Schema
) -> Shape:
    """A model that was exported for one length needs that length in every batch."""
    declared = (schema.shape(name) or ())[1:]
    if len(declared) != len(longest):
        return longest
    shape = tuple(n if isinstance(n, int) else most for n, most in zip(declared, longest))
    for number, row in zip(numbers, rows, strict=True):
        if any(extent > most for extent, most in zip(row.shape, shape)):
            raise InputError(
                f"{name!r} has the shape {list(row.shape)} in row {number}, but the model was "
                f"exported for {list(declared)}",
                hint="shorten that row, or export the model with an open length",
            )
    return shape


def _filled(
    name: str, rows: list[Array], numbers: Sequence[int], shape: Shape, value: float | None
) -> Array:
    is_text = [row.dtype.kind in "SU" for row in rows]
    if any(is_text) and not all(is_text):
        raise InputError(
            f"{name!r} holds text in row {numbers[is_text.index(True)]}, but numbers in row "
            f"{numbers[is_text.index(False)]}",
            hint="mend that row, or leave it out",
        )
    # NumPy takes an empty list for floats.
    dtype = np.result_type(*({row.dtype for row in rows if row.size} or {rows[0].dtype}))
    if value is not None and not is_float(dtype):
        with np.errstate(invalid="ignore"):
            if np.array(value).astype(dtype) != value:
                dtype = np.result_type(dtype, np.array(value).dtype)
    batch = np.empty((len(rows), *shape), dtype)
    if value is not None:
        batch[...] = np.array(value).astype(dtype)
    for place, row in enumerate(rows):
        if row.size:
            batch[place, ...][corner(row.shape)] = row
    return batch
