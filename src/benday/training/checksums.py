"""The CRC-32 of an array's elements."""

from __future__ import annotations

import zlib

import numpy as np

from benday.ir.types import Array

_PIECE_BYTES = 1 << 24


def checksum(array: Array, start: int = 0) -> int:
    """The same for any strides. A large array that is not dense is never copied whole."""
    if array.flags.c_contiguous or array.nbytes <= _PIECE_BYTES or len(array) == 1:
        return zlib.crc32(dense_bytes(array), start)
    first, second = np.array_split(array, 2)
    return checksum(second, checksum(first, start))


def dense_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
