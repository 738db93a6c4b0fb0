"""A rank's share of a batch."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from benday.ir.types import Array
from benday.runtime.dlpack import as_array
from benday.training.checksums import checksum

Feeds: TypeAlias = Mapping[str, Any]

NO_ARRAY = (BufferError, RuntimeError, TypeError, ValueError)
"""What `as_array` may raise."""


class Batch(NamedTuple):
    """A rank's share of a batch."""

    feeds: Feeds
    rows: int | None = None
    """How many rows count, if not all: the later ones only fill a batch of fixed size."""
    whole: Feeds | None = None
    """The batch as an iterable gave it."""
    unpadded: Mapping[str, list[tuple[int, ...]]] = {}
    """For each column that `pad` names, the shapes that its rows had."""


NO_ROWS = Batch({}, 0)


def rows_of(values: Mapping[str, Array]) -> int:
    """The length of the first array that has axes."""
    return next((array.shape[0] for array in values.values() if array.ndim), 1)


def checksum_of(feeds: Any, start: int) -> int:
    """What is no feed is left for the step to refuse."""
    for name in sorted(feeds, key=str) if isinstance(feeds, Mapping) else ():
        start = _checksum(name, feeds[name], start)
    return start


def _checksum(name: str, value: Any, start: int) -> int:
    try:
        array = as_array(value)
        return checksum(array, zlib.crc32(f"{name!a}{array.shape}".encode(), start))
    except NO_ARRAY:
        for row in value if isinstance(value, list | tuple) else ():
            start = _checksum(name, row, start)
        return start
