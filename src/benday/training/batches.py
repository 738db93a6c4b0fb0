"""Cutting data into batches, and batches into the shares of the ranks."""

from __future__ import annotations

import contextlib
import copy
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benday.errors import InputError
from benday.ir.types import Array
from benday.runtime.dlpack import as_array
from benday.training.checksums import checksum

Feeds: TypeAlias = Mapping[str, Any]
Data: TypeAlias = Feeds | Iterable[Feeds]

_NO_ARRAY = (BufferError, RuntimeError, TypeError, ValueError)


class Batch(NamedTuple):
    """A rank's share of a batch."""

    feeds: Feeds
    rows: int | None = None
    """How many rows count, if not all: the later ones only fill a batch of fixed size."""
    whole: Feeds | None = None
    """The batch as an iterable gave it."""


NO_ROWS = Batch({}, 0)


def rows_of(values: Mapping[str, Array]) -> int:
    """The length of the first array that has axes."""
    return next((len(array) for array in values.values() if array.ndim), 1)


def checksum_of(feeds: Any, start: int) -> int:
    """What is no feed is left for the step to refuse."""
    for name in sorted(feeds, key=str) if isinstance(feeds, Mapping) else ():
        with contextlib.suppress(*_NO_ARRAY):
            array = as_array(feeds[name])
            start = checksum(array, zlib.crc32(f"{name!a}{array.shape}".encode(), start))
    return start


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
            if arrays[name].dtype.hasobject:
                raise TypeError("it holds objects, not numbers")
        except _NO_ARRAY as error:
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
    fixed: int | None = None
    """The only number of rows that the model takes."""

    def __post_init__(self) -> None:
        if isinstance(self.data, Mapping):
            self._arrays, rows = _table(self.data)
            self._lists, self._rows = _lists(self.data), np.arange(rows)
        elif not isinstance(self.data, Iterable) or isinstance(self.data, str | np.ndarray):
            raise InputError(
                f"data must be a dict of arrays or an iterable of feeds, not a "
                f"{type(self.data).__name__}",
                hint='for example {"x": images, "labels": labels}',
            )

    @property
    def is_table(self) -> bool:
        return isinstance(self.data, Mapping)

    @property
    def is_stream(self) -> bool:
        """Whether only a pass over the data shows what it holds."""
        return not isinstance(self.data, Mapping | list | tuple)

    @property
    def count(self) -> int | None:
        if self.is_table:
            return -(-len(self._rows) // self.size)
        # PyTorch's loader has __len__ even where its data set has none, and then raises this.
        with contextlib.suppress(TypeError):
            return len(self.data) if isinstance(self.data, Sized) else None
        return None

    def fingerprint(self) -> dict[str, str]:
        """What tells this data from other data, in words for a message."""
        if self.is_table:
            return {
                f"the array {name!r}": f"{x.dtype.name}{list(x.shape)} of CRC-32 {checksum(x):08x}"
                for name, x in self._arrays.items()
            }
        text = "an iterable" + f" of {self.count} batches" * (self.count is not None)
        if not self.is_stream:
            total = 0
            for feeds in self.data:
                total = checksum_of(feeds, total)
            text += f" of CRC-32 {total:08x}"
        return {"the data": text}

    def split(self, share: float, seed: int) -> tuple[Batches, Batches]:
        """The rows to train on, and the share that is held out."""
        if not self.is_table:
            raise InputError(
                "a share of an iterable cannot be held out", "give data of its own as validation"
            )
        rows = len(self._rows)
        if not (0 < share < 1 and 0 < round(share * rows) < rows):
            raise InputError(f"cannot hold out {share} of {rows} examples", "give one such as 0.1")
        order = np.random.default_rng(seed).permutation(rows)
        kept, held_out = copy.copy(self), copy.copy(self)
        held_out._rows, kept._rows = np.split(order, [round(share * rows)])
        return kept, held_out

    def epoch(self, random: np.random.Generator | None = None) -> Iterator[Batch]:
        if not isinstance(self.data, Mapping):
            yield from (self._given(feeds)._replace(whole=feeds) for feeds in self.data)
            return
        order = self._rows if random is None else self._rows[random.permutation(len(self._rows))]
        for start in range(0, len(order), self.size):
            yield self._share(self._arrays, self._lists, order[start : start + self.size], order)

    def _given(self, feeds: Feeds) -> Batch:
        if self.ranks == 1 and not self.fixed:
            return Batch(feeds)
        try:
            arrays, rows = _table(feeds)
        except InputError:
            if self.ranks > 1:
                raise
            return Batch(feeds)
        return self._share(arrays, _lists(feeds), np.arange(rows), np.arange(rows))

    def _share(
        self, arrays: Mapping[str, Array], lists: set[str], rows: Array, fillers: Array
    ) -> Batch:
        mine, counted = np.array_split(rows, self.ranks)[self.rank], None
        if not mine.size:
            return NO_ROWS
        if self.fixed and len(rows) > (most := self.fixed * self.ranks):
            raise InputError(
                f"a batch has {len(rows)} rows, but the model was exported for {self.fixed}"
                + f" on each of {self.ranks} ranks" * (self.ranks > 1),
                hint=f"use a batch size of {most}, with accumulate for larger updates; or export "
                "the model with an open batch size",
            )
        if self.fixed and mine.size < self.fixed:
            # Real rows, unlike zeros, keep a batch's statistics and its gradients finite.
            more = np.resize(fillers[: self.fixed], self.fixed - mine.size)
            mine, counted = np.concatenate([mine, more]), mine.size
        picked = {name: array[mine] if array.ndim else array for name, array in arrays.items()}
        return Batch(
            {name: x.tolist() if name in lists else x for name, x in picked.items()}, counted
        )


def _lists(feeds: Feeds) -> set[str]:
    """A list takes its input's type, which an array does not."""
    return {name for name in feeds if type(feeds[name]) in (list, tuple, int, float)}
