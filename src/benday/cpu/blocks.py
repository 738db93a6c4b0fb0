"""Blocks of the host's memory: where they come from, and their reuse."""

from __future__ import annotations

import collections
import contextlib
import mmap
import weakref
from typing import Any

import numpy as np

from benday.errors import InputError
from benday.ir.types import Bytes
from benday.memory.arena import ALIGNMENT

LARGE = 1 << 17
"""From this size on, the C library may hand out fresh pages each time, which fault when touched."""

_HUGE_PAGE = 1 << 21
_SPARE_BLOCKS = 64
_SPARE_BYTES = 1 << 28


class HostBlock:
    """The CPU's `device.Block`."""

    __slots__ = ("address", "data", "size")

    def __init__(self, data: Bytes) -> None:
        self.data, self.size, self.address = data, data.size, data.ctypes.data

    def part(self, start: int, size: int) -> HostBlock:
        return HostBlock(self.data[start : start + size])


def allocate(size: int) -> Bytes:
    """Aligned bytes with no particular contents. Large ones go back to the system when freed."""
    if size < LARGE:
        room = np.empty(size + ALIGNMENT, np.uint8)
        return room[-room.ctypes.data % ALIGNMENT :][:size]
    slack = _HUGE_PAGE if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE") else 0
    try:
        pages = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise InputError(
            f"the system refused {size >> 20:,} MiB of memory: {error.strerror}",
            hint="use smaller inputs, or free some memory",
        ) from None
    room = np.frombuffer(pages, np.uint8)
    start = -room.ctypes.data % _HUGE_PAGE if slack else 0
    if slack:
        # A kernel without huge pages refuses the advice.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return room[start : start + size]


class Recycler:
    """Arrays whose memory is used again once nothing refers to it any more."""

    def __init__(self) -> None:
        self._spare: collections.deque[Bytes] = collections.deque(maxlen=_SPARE_BLOCKS)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Any:
        block = self._take(size)
        # Through a memoryview, so that every view of the result has `lease` itself as its base.
        lease = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(lease, Recycler._keep, weakref.ref(self), block).atexit = False
        return lease.view(dtype).reshape(shape)

    def _take(self, size: int) -> Bytes:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._spare)):
                block = self._spare.pop()
                if size <= block.size <= 2 * size:
                    return block
                self._spare.appendleft(block)
            # Sizes have moved on, so one block makes way for the new one.
            self._spare.popleft()
        # Pages that nobody touches are free, and a growing output finds room next time.
        return allocate(size + size // 4)

    @staticmethod
    def _keep(reference: weakref.ref[Recycler], block: Bytes) -> None:
        self = reference()
        if self is not None and sum(x.size for x in list(self._spare)) < _SPARE_BYTES:
            self._spare.append(block)
