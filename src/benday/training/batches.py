"""Cutting data into batches, and batches into the shares of the ranks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from benday.errors import InputError
from benday.ir.types import Array
from benday.runtime.dlpack import as_array

Feeds: TypeAlias = Mapping[str, Any]
Data: TypeAlias = Feeds | Iterable[Feeds]


class NoRows:
    """The share of a rank for which a batch has no row left."""


Share: TypeAlias = Feeds | NoRows


def rows_of(values: Mapping[str, Array]) -> int:
    """The length of the first array that has axes."""
    return next((len(array) for array in values.values() if array.ndim), 1)


def _table(feeds: Any) -> tuple[dict[str, Array], int]:
    """Arrays that are scalars or have a row for each example, and the number of rows."""
    if not isinstance(feeds, Mapping):
        raise InputError(
            f"a batch must be a dict of arrays by input name, not a {type(feeds).__name__}"
        )
    arrays = {}
    for name, value in feeds.items():
        try:
            arrays[name] = as_array(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the data for {name!r} is no array: {error}") from error
    lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
    if len(set(lengths.values())) != 1:
        raise InputError(
            f"the arrays must have one length, a row for each example, but have {lengths}",
            hint="for other data, give an iterable of feeds (with replicas, also shard=False)",
        )
    return arrays, next(iter(lengths.values()))


@dataclass
class Batches:
    """A rank's share of each batch."""

    data: Data
    size: int
    rank: int = 0
    ranks: int = 1
    whole: bool = False
    """Whether the model takes only batches of full size, so that the rest is left out."""

    def __post_init__(self) -> None:
        self.count: int | None
        if isinstance(self.data, Mapping):
            self._arrays, self._rows = _table(self.data)
            self.count = self._rows // self.size if self.whole else -(-self._rows // self.size)
        elif isinstance(self.data, Iterable) and not isinstance(self.data, str | np.ndarray):
            self.count = len(self.data) if isinstance(self.data, Sized) else None
        else:
            raise InputError(
                f"data must be a dict of arrays or an iterable of feeds, not a "
                f"{type(self.data).__name__}",
                hint='for example {"x": images, "labels": labels}',
            )

    def epoch(self, random: np.random.Generator | None = None) -> Iterator[Share]:
        if not isinstance(self.data, Mapping):
            for feeds in self.data:
                if self.ranks == 1:
                    yield feeds
                else:
                    arrays, rows = _table(feeds)
                    yield self._share(feeds, arrays, np.arange(rows))
            return
        order = np.arange(self._rows) if random is None else random.permutation(self._rows)
        for index in range(self.count or 0):
            chosen = order[index * self.size : (index + 1) * self.size]
            yield self._share(self.data, self._arrays, chosen)

    def _share(self, feeds: Feeds, arrays: Mapping[str, Array], rows: Array) -> Share:
        mine = np.array_split(rows, self.ranks)[self.rank]
        if not mine.size:
            return NoRows()
        picked = {name: array[mine] if array.ndim else array for name, array in arrays.items()}
        # A list takes its input's type, which an array does not.
        plain = (list, tuple, int, float)
        return {name: x.tolist() if type(feeds[name]) in plain else x for name, x in picked.items()}
