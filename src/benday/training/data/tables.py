"""Data whose rows can be read in any order: a dict of columns, and a data set of rows."""

from __future__ import annotations

import abc
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from benday.errors import InputError
from benday.ir.types import Array
from benday.runtime.dlpack import as_array
from benday.training.batches import NO_ARRAY, NO_ROWS, Batch, Feeds, checksum_of
from benday.training.checksums import checksum
from benday.training.data.dataset import Batching, Dataset
from benday.training.data.padding import row_array, stacked

_PYTHON_TYPES = (list, tuple, range, bool, int, float)
"""Their values take their input's type, which an array does not."""
_SAMPLED_ROWS = 8


class _Taken(NamedTuple):
    """Some rows of one column."""

    values: Array | list[Array]
    """A list if they have yet to be stacked."""
    is_python: bool


class Table(Dataset):
    is_table = True

    def __init__(self, batching: Batching, length: int, first_number: int = 0) -> None:
        self._batching, self._rows, self._first_number = batching, np.arange(length), first_number

    @abc.abstractmethod
    def _take(self, rows: Array) -> dict[str, _Taken]: ...

    @property
    def holds_rows(self) -> bool:
        return True

    @property
    def count(self) -> int:
        return self._batching.batches_for(len(self._rows))

    def split(self, share: float, seed: int) -> tuple[Dataset, Dataset]:
        rows = len(self._rows)
        if not (0 < share < 1 and 0 < round(share * rows) < rows):
            raise InputError(f"cannot hold out {share} of {rows} examples", "give one such as 0.1")
        order = np.random.default_rng(seed).permutation(rows)
        kept, held_out = copy.copy(self), copy.copy(self)
        held_out._rows, kept._rows = np.split(order, [round(share * rows)])
        return kept, held_out

    def epoch(self, random: np.random.Generator | None = None, skip: int = 0) -> Iterator[Batch]:
        order = self._rows if random is None else self._rows[random.permutation(len(self._rows))]
        size = self._batching.size
        for number, start in enumerate(range(0, len(order), size)):
            yield NO_ROWS if number < skip else self._share(order[start : start + size], order)

    def as_batch(self) -> Batch:
        return self._share(self._rows, self._rows)

    def _share(self, rows: Array, fillers: Array) -> Batch:
        ranks, fixed = self._batching.ranks, self._batching.fixed
        mine, counted = np.array_split(rows, ranks)[self._batching.rank], None
        if not mine.size:
            return NO_ROWS
        if fixed and len(rows) > (most := fixed * ranks):
            raise InputError(
                f"a batch has {len(rows)} rows, but the model was exported for {fixed}"
                + f" on each of {ranks} ranks" * (ranks > 1),
                hint=f"use a batch size of {most}, with accumulate for larger updates; or export "
                "the model with an open batch size",
            )
        if fixed and mine.size < fixed:
            # Real rows, unlike zeros, keep a batch's statistics and its gradients finite.
            more = np.resize(fillers[:fixed], fixed - mine.size)
            mine, counted = np.concatenate([mine, more]), mine.size
        # Every rank pads to the whole batch's longest row, so that their number changes no result.
        others = np.setdiff1d(rows, mine) if self._batching.pad and ranks > 1 else rows[:0]
        return self._collated(np.concatenate([mine, others]), len(mine))._replace(rows=counted)

    def _collated(self, rows: Array, kept: int) -> Batch:
        schema, pad, taken = self._batching.schema, self._batching.pad or {}, self._take(rows)
        apart = {name: x.values for name, x in taken.items() if isinstance(x.values, list)}
        arrays = stacked(apart, (rows + self._first_number).tolist(), pad, schema)
        feeds = {}
        for name, (values, is_python) in taken.items():
            array = arrays[name] if isinstance(values, list) else values
            array = array[:kept] if array.ndim else array
            is_typed = name in schema.ports and schema.ports[name].dtype is array.dtype
            feeds[name] = array.tolist() if is_python and not is_typed else array
        shapes = {x: [row.shape for row in apart[x][:kept]] for x in apart if x in pad}
        return Batch(feeds, unpadded=shapes)


class Columns(Table):
    """Each is a scalar, or has a row for each example. The rows may differ in length."""

    def __init__(self, columns: Feeds, batching: Batching) -> None:
        self._columns = {name: _column(name, values) for name, values in columns.items()}
        self._python = {name for name in columns if type(columns[name]) in _PYTHON_TYPES}
        lengths = {name: len(x) for name, x in self._columns.items() if not _is_scalar(x)}
        if len(set(lengths.values())) != 1:
            raise InputError(
                f"the arrays must have one length, a row for each example, but have {lengths}",
                hint="for other data, give an iterable of feeds (with replicas, also shard=False)",
            )
        for name, column in self._columns.items():
            if isinstance(column, list) and all(type(row) in _PYTHON_TYPES for row in column):
                self._python.add(name)
        super().__init__(batching, next(iter(lengths.values())))

    def fingerprint(self) -> dict[str, str]:
        return {f"the array {name!r}": _described(name, x) for name, x in self._columns.items()}

    def _take(self, rows: Array) -> dict[str, _Taken]:
        taken = {}
        for name, column in self._columns.items():
            values = column
            if isinstance(column, list) or (name in (self._batching.pad or ()) and column.ndim):
                values = [row_array(name, column[row], row) for row in rows.tolist()]
            elif column.ndim:
                values = column[rows]
            taken[name] = _Taken(values, name in self._python)
        return taken


def _column(name: str, values: Any) -> Array | list[Any]:
    """One array, or else the rows."""
    try:
        array = as_array(values)
    except NO_ARRAY as error:
        if isinstance(values, Sequence):
            return list(values)
        raise InputError(f"the data for {name!r} is no array: {error}") from error
    if array.dtype.hasobject and not array.ndim:
        raise InputError(f"the data for {name!r} is no array: it holds objects, not numbers")
    return list(array) if array.dtype.hasobject else array


def _is_scalar(column: Array | list[Any]) -> bool:
    return not (isinstance(column, list) or column.ndim)


def _described(name: str, column: Array | list[Any]) -> str:
    if not isinstance(column, list):
        return f"{column.dtype.name}{list(column.shape)} of CRC-32 {checksum(column):08x}"
    total = 0
    for number, row in enumerate(column):
        total = checksum_of({name: row_array(name, row, number)}, total)
    return f"{len(column)} rows of CRC-32 {total:08x}"


class Rows(Table):
    """Anything with a length and an item for each index. A row is read when a batch needs it."""

    def __init__(
        self, data: Any, names: list[str], batching: Batching, first_number: int = 0
    ) -> None:
        super().__init__(batching, len(data), first_number)
        self._data, self._names = data, names

    def fingerprint(self) -> dict[str, str]:
        text = f"{len(self._data)} rows of {sorted(self._names)}"
        if isinstance(self._data, list | tuple):
            total = 0
            for index in range(len(self._data)):
                total = checksum_of(self._arrays(index), total)
            text += f" of CRC-32 {total:08x}"
        return {"the data": text}

    def sample(self) -> list[int]:
        if isinstance(self._data, list | tuple):
            return []
        indices = np.unique(np.linspace(0, len(self._data) - 1, _SAMPLED_ROWS).astype(int))
        return [checksum_of(self._arrays(index), 0) for index in indices.tolist()]

    def _arrays(self, index: int) -> dict[str, Array]:
        return {name: row_array(name, x, index) for name, x in self._row(index).items()}

    def _row(self, index: int) -> dict[str, Any]:
        schema, number = self._batching.schema, index + self._first_number
        row = schema.named(self._data[index], f"row {number}")
        for name in [*self._names, *filter(schema.knows, row)]:
            if (name in row) != (name in self._names):
                has, lacks = (number, 0) if name in row else (0, number)
                raise InputError(
                    f"row {lacks} lacks {name!r}, which row {has} has",
                    hint="give all rows the same columns",
                )
        return {name: row[name] for name in self._names}

    def _take(self, rows: Array) -> dict[str, _Taken]:
        found: list[tuple[int, Mapping[str, Any]]] = [
            (index + self._first_number, self._row(index)) for index in rows.tolist()
        ]
        return {
            name: _Taken(
                [row_array(name, row[name], number) for number, row in found],
                all(type(row[name]) in _PYTHON_TYPES for _, row in found),
            )
            for name in self._names
        }
