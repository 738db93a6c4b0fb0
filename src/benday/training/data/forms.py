"""Telling which form of data a user has given."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sized
from typing import Any, Protocol, TypeAlias

from benday.errors import InputError
from benday.training.batches import Feeds
from benday.training.data.dataset import Batching, Dataset
from benday.training.data.streams import Stream
from benday.training.data.tables import Columns, Rows


class Indexed(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


Data: TypeAlias = Feeds | Indexed | Iterable[Any] | Callable[[], Iterable[Any]]


def dataset_of(data: Any, batching: Batching) -> Dataset:
    # As for `dict`, that is what makes a mapping. A pandas DataFrame is one.
    if hasattr(data, "keys") and hasattr(data, "__getitem__"):
        return Columns(dict(data), batching)
    is_indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if (
        isinstance(data, str | bytes | os.PathLike)
        or hasattr(data, "__array__")
        or not (is_indexed or isinstance(data, Iterable) or callable(data))
    ):
        raise InputError(
            "data must be a dict of arrays, a data set of rows, or an iterable of rows or "
            f"batches, not a {type(data).__name__}",
            hint='for example {"x": images, "labels": labels}',
        )
    for item in _first(data) if is_indexed else ():
        schema = batching.schema
        row = schema.named(item, "the data's first item")
        if schema.is_row(row, batching.batch_size is not None, batching.pad is not None):
            return Rows(data, schema.columns(row), batching)
    return Stream(data, batching)


def _first(data: Indexed) -> list[Any]:
    try:
        return [data[0]] if len(data) else []
    except NotImplementedError:
        # PyTorch's IterableDataset inherits a __getitem__ that raises this.
        return []
