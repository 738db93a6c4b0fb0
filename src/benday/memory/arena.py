"""Offsets for buffers that share one block of memory.

Buffers are placed greedily under a few orderings. What is kept of the best placement is only which
buffer lies on which, so that the offsets for any other sizes follow in one pass.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

GUARD_BYTES = 64
"""With `Options.poison`, each buffer is followed by a guard zone of this size."""
DEAD_BYTE, GUARD_BYTE = 0xFF, 0xFE
"""What fills dead storage, as NaNs, and guard zones."""
ALIGNMENT = 64
"""A cache line, so that threads that write neighbouring buffers do not share one."""

Lifetime: TypeAlias = tuple[int, int]
"""The first and the last step at which a buffer is live."""
Stacking: TypeAlias = list[tuple[int, tuple[int, ...]]]
"""Each buffer, from the bottom up, with those that it lies directly on."""

_CLOSE_ENOUGH = 1.01
_MOST_ATTEMPTS = 40
_PLACEMENTS_FOR_RETRIES = 6000


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def live_bytes(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> list[int]:
    """The total size of the live buffers at each step."""
    changes = [0] * (max((last for _, last in lifetimes), default=0) + 2)
    for (first, last), size in zip(lifetimes, sizes, strict=True):
        changes[first] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes))


def lower_bound(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> int:
    return max(live_bytes(lifetimes, sizes))


def offsets(stacking: Stacking, sizes: Sequence[int]) -> tuple[int, list[int]]:
    """The arena's size, and each buffer's offset."""
    offsets, ends = [0] * len(sizes), [0] * len(sizes)
    for buffer, below in stacking:
        offset = 0
        for other in below:
            if ends[other] > offset:
                offset = ends[other]
        offsets[buffer], ends[buffer] = offset, offset + sizes[buffer]
    return max(ends, default=0), offsets


def stack(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> Stacking:
    """A stacking that is right for all sizes, and tight for these."""
    sizes = [max(size, 1) for size in sizes]
    live = live_bytes(lifetimes, sizes)
    goal = max(live) * _CLOSE_ENOUGH
    tried: list[tuple[int, list[int], list[int]]] = []

    def attempt(order: list[int]) -> bool:
        offsets = _first_fit(order, lifetimes, sizes)
        tried.append((max(map(sum, zip(offsets, sizes)), default=0), offsets, order))
        return tried[-1][0] <= goal

    if not any(map(attempt, _orderings(lifetimes, sizes, live))):
        tried[:] = [min(tried)]
        for _ in range(min(_MOST_ATTEMPTS, _PLACEMENTS_FOR_RETRIES // len(sizes))):
            # What sticks out came too late to find a gap, so it goes first next time.
            _, offsets, order = tried[-1]
            if attempt(sorted(order, key=lambda each: offsets[each] + sizes[each] <= goal)):
                break
    return _stacking(lifetimes, min(tried)[1])


def _orderings(
    lifetimes: Sequence[Lifetime], sizes: Sequence[int], live: list[int]
) -> Iterator[list[int]]:
    buffers = range(len(sizes))
    lengths = [last - first + 1 for first, last in lifetimes]
    yield sorted(buffers, key=lambda each: (-sizes[each], lifetimes[each]))
    # Lifetimes that nest, as those of a forward and a backward pass do, stack without gaps.
    yield sorted(buffers, key=lambda each: (-lengths[each], -sizes[each]))
    crowding = [max(live[first], live[last]) for first, last in lifetimes]
    yield sorted(buffers, key=lambda each: (-crowding[each], -lengths[each], -sizes[each]))
    yield sorted(buffers, key=lambda each: -lengths[each] * sizes[each])


def _first_fit(order: list[int], lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> list[int]:
    """Give each buffer in turn the lowest offset that is free throughout its lifetime.

    A segment tree over the steps holds, for each of its spans, the merged address ranges that are
    taken during the whole span and those that are taken during some of it.
    """
    leaves = 1 << max((last for _, last in lifetimes), default=0).bit_length()
    always: defaultdict[int, list[int]] = defaultdict(list)
    sometimes: defaultdict[int, list[int]] = defaultdict(list)
    offsets = [0] * len(sizes)
    for buffer in order:
        first, last = lifetimes[buffer]
        inside, around = _spans(first + leaves, last + leaves)
        taken = [sometimes[span] for span in inside] + [always[span] for span in around]
        ranges = sorted(pair for ends in taken if ends for pair in zip(ends[::2], ends[1::2]))
        offset, size = 0, sizes[buffer]
        for start, end in ranges:
            if start >= offset + size:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for span in inside:
            _merge(always[span], offset, offset + size)
        for span in (*inside, *around):
            _merge(sometimes[span], offset, offset + size)
    return offsets


def _spans(first: int, last: int) -> tuple[list[int], set[int]]:
    """The tree's nodes that tile the leaves `first` to `last`, and the nodes above those."""
    inside, around, low, high = [], set(), first, last + 1
    while low < high:
        if low & 1:
            inside.append(low)
        if high & 1:
            inside.append(high - 1)
        low, high = (low + 1) >> 1, high >> 1
    for span in inside:
        while (span := span >> 1) and span not in around:
            around.add(span)
    return inside, around


def _merge(ends: list[int], start: int, end: int) -> None:
    """Add a range to a sorted list of starts and ends in turn."""
    low, high = bisect.bisect_left(ends, start), bisect.bisect_right(ends, end)
    ends[low:high] = (start, end)[low & 1 : 2 - (high & 1)]


def _stacking(lifetimes: Sequence[Lifetime], offsets: list[int]) -> Stacking:
    """Paint the buffers over the steps from the bottom up, noting what each one covers."""
    starts, tops, stacking = [0], [-1], []
    for buffer in sorted(range(len(offsets)), key=offsets.__getitem__):
        first, last = lifetimes[buffer]
        low, high = bisect.bisect_right(starts, first) - 1, bisect.bisect_right(starts, last)
        stacking.append((buffer, tuple(sorted(set(tops[low:high]) - {-1}))))
        painted = [(first, buffer)]
        if high == len(starts) or starts[high] > last + 1:
            painted.append((last + 1, tops[high - 1]))
        low += starts[low] < first
        starts[low:high], tops[low:high] = zip(*painted)
    return stacking
