"""Values that are known at compile time."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable, Mapping

import numpy as np

from benday.ir.types import Array, DType

SMALL = 1024
"""Constants of up to this many elements are computed at once and identified by content."""


class Constant:
    """An array that is computed only when somebody reads it.

    Equal keys mean equal contents, so programs can share a packed weight without building or
    hashing it again. Nobody writes to the array that `read` returns.
    """

    __slots__ = ("key", "origins", "read")

    def __init__(self, key: str, read: Callable[[], Array]) -> None:
        self.key, self.read = key, read
        self.origins: Mapping[str, int] = {}
        """If it was folded from no more elements than it has: the sizes of its sources, by key."""

    @staticmethod
    def of(array: Array, key: str | None = None) -> Constant:
        """Wrap `array` without copying it. A large array with no `key` equals no other."""
        stored = array[tuple(slice(0, 1 if step == 0 else None) for step in array.strides)]
        if np.size(stored) <= SMALL:
            key = digest(array.dtype.name, array.shape, np.shape(stored), stored.tobytes())
        return Constant(key or uuid.uuid4().hex, lambda: array)


class Unrounded(Constant):
    """A small float that was folded from others. Ops read it in float32, as `wide`."""

    __slots__ = ("dtype", "wide")

    def __init__(self, wide: Constant, dtype: DType) -> None:
        def rounded() -> Array:
            with np.errstate(over="ignore"):
                return wide.read().astype(dtype)

        super().__init__(digest(wide.key, dtype.name), rounded)
        self.wide, self.dtype, self.origins = wide, dtype, wide.origins


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
