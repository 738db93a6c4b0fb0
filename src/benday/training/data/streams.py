"""Data that is read in its own order: an iterable of rows or batches, or a function for one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from benday.errors import InputError
from benday.runtime.dlpack import as_array
from benday.training.batches import Batch, Feeds, checksum_of
from benday.training.data.dataset import Batching, Dataset
from benday.training.data.schema import rank_of
from benday.training.data.tables import Columns, Rows


class Stream(Dataset):
    """It starts no pass but to use it: a loader's shuffling draws on random numbers at each."""

    def __init__(self, data: Any, batching: Batching) -> None:
        self._data, self._batching = data, batching
        self._begun: Iterator[Any] | None = None
        """A pass of which only `_columns` has seen the first item."""
        self.is_stream = not isinstance(data, list | tuple)

    @property
    def holds_rows(self) -> bool:
        return self._columns is not None

    @property
    def count(self) -> int | None:
        # PyTorch's loader has __len__ even where its data set has none, and then raises this.
        with contextlib.suppress(TypeError):
            if isinstance(self._data, Sized):
                length = len(self._data)
                return self._batching.batches_for(length) if self.holds_rows else length
        return None

    def fingerprint(self) -> dict[str, str]:
        text = "an iterable" + f" of {self.count} batches" * (self.count is not None)
        if not self.is_stream:
            total = 0
            for number, item in enumerate(self._data):
                total = checksum_of(self._named(item, f"batch {number}"), total)
            text += f" of CRC-32 {total:08x}"
        return {"the data": text}

    def epoch(self, random: np.random.Generator | None = None, skip: int = 0) -> Iterator[Batch]:
        names, batching = self._columns, self._batching
        items, self._begun = self._begun or self._items(), None
        if names is None:
            for number, item in enumerate(items):
                feeds = self._named(item, f"batch {number}")
                yield self._given(feeds, number)._replace(whole=feeds)
            return
        number = 0
        while chunk := list(itertools.islice(items, batching.size)):
            rows = [self._named(item, f"row {n}") for n, item in enumerate(chunk, number)]
            batch = Rows(rows, names, batching, number).as_batch()
            yield batch._replace(whole={x: [row.get(x) for row in rows] for x in names})
            number += len(rows)

    @functools.cached_property
    def _columns(self) -> list[str] | None:
        """Those that are read from each row, or None if the items are batches."""
        items, batching = self._items(), self._batching
        first = list(itertools.islice(items, 1))
        self._begun = itertools.chain(first, items)
        if not first:
            return None
        item = self._named(first[0], "the data's first item")
        if batching.schema.is_row(item, batching.batch_size is not None, batching.pad is not None):
            return batching.schema.columns(item)
        self._notice_single_rows(item)
        return None

    def _notice_single_rows(self, batch: Feeds) -> None:
        """A tokenizer gives one text's arrays a batch's axis, if it is asked for tensors."""
        batching = self._batching
        inputs = {x: batch[x] for x in batch if batching.schema.shape(x)}
        if (batching.batch_size or 1) == 1 or not inputs:
            return
        if all(rank_of(x) and len(x) == 1 for x in inputs.values()):
            problem = (
                f"the data's first item is a batch of one row, so batch_size="
                f"{batching.batch_size} has no effect"
            )
            hint = "to have rows batched, take their first axis away; else leave batch_size out"
            if batching.pad:
                raise InputError(problem, hint)
            warnings.warn(f"{problem}; {hint}", UserWarning, stacklevel=2)

    def _items(self) -> Iterator[Any]:
        data = self._data
        if isinstance(data, Iterable):
            return iter(data)
        if isinstance(data, Sized) and hasattr(data, "__getitem__"):
            return (data[index] for index in range(len(data)))
        made = data()
        if not isinstance(made, Iterable) or hasattr(made, "keys"):
            raise InputError(
                f"the function that gives the data returned a {type(made).__name__}",
                hint="return an iterable of rows or of batches, or yield them",
            )
        return iter(made)

    def _named(self, item: Any, what: str) -> Feeds:
        feeds = self._batching.schema.named(item, what)
        collate = getattr(self._data, "collate_fn", None)
        if getattr(collate, "__name__", None) != "default_collate":
            return feeds
        return {x: _rows_first(y).tolist() if _is_collated(y) else y for x, y in feeds.items()}

    def _given(self, feeds: Feeds, number: int) -> Batch:
        batching = self._batching
        may_be_ragged = any(isinstance(value, list | tuple) for value in feeds.values())
        if batching.ranks == 1 and (
            any(map(batching.schema.is_sequence, feeds))
            or not (batching.fixed or batching.pad or may_be_ragged)
        ):
            return Batch(feeds)
        try:
            table = Columns(feeds, batching)
        except InputError:
            if batching.ranks > 1:
                raise
            return Batch(feeds)
        try:
            return table.as_batch()
        except InputError as error:
            raise InputError(f"in batch {number}: {error.message}", error.hint) from None


def _is_collated(value: Any) -> bool:
    """Of rows that hold lists, PyTorch's loader makes a list with a tensor for each position."""
    if not (isinstance(value, list | tuple) and value):
        return False
    return hasattr(value[0], "__dlpack__") or _is_collated(value[0])


def _rows_first(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return np.stack([_rows_first(each) for each in value], axis=1)
    return as_array(value)
