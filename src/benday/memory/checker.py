"""A proof that no two live buffers overlap. It shares no code with the placement."""

from __future__ import annotations

import bisect
from collections.abc import Sequence


def check_placement(
    lifetimes: Sequence[tuple[int, int]], sizes: Sequence[int], offsets: Sequence[int], total: int
) -> None:
    """Raise `AssertionError`, since it is Benday's own fault, if the placement is unsound."""
    events = []
    for buffer, ((first, last), size, offset) in enumerate(zip(lifetimes, sizes, offsets)):
        if not (0 <= first <= last and 0 <= offset <= offset + size <= total):
            raise AssertionError(f"buffer {buffer} lies outside the arena or is never live")
        if size:
            extent = offset, offset + size, buffer
            events += [(first, True, extent), (last + 1, False, extent)]
    live: list[tuple[int, int, int]] = []
    for step, begins, extent in sorted(events):
        position = bisect.bisect_left(live, extent)
        if not begins:
            del live[position]
            continue
        for start, end, other in live[max(position - 1, 0) : position + 1]:
            if start < extent[1] and extent[0] < end:
                raise AssertionError(f"buffers {other} and {extent[2]} overlap at step {step}")
        live.insert(position, extent)
