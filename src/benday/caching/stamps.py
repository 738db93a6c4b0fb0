"""Telling that a file is as it was, without reading it."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import xxhash

_SAMPLES, _SAMPLE_BYTES = 16, 1024
_SECOND = 10**9
_FINE_TICK, _COARSE_TICK = _SECOND // 10, 3 * _SECOND
"""Longer than a step of a file system's clock, if it records parts of a second and if not."""


class Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    changed: int
    """The date that every write moves, and that no user can set."""
    samples: int
    """A hash of a few places or of all, for read-only images whose dates are made up."""


def stamp_of(path: Path, hashed_up_to: int = 0) -> Stamp:
    """Of a regular file, which is hashed whole if it is that small. This raises OSError."""
    # Opening it has a network file system ask its server for the dates.
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_size <= hashed_up_to:
            samples = file.readall()
        else:
            places = range(0, status.st_size, max(status.st_size // _SAMPLES, _SAMPLE_BYTES))
            samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, place) for place in places)
    numbers = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return Stamp(*numbers, xxhash.xxh3_64_intdigest(samples))


def settled(path: Path, stamp: Stamp, hashed_up_to: int = 0) -> Stamp | None:
    """The file's present stamp, if any change from now on will change it. Ask before reading.

    That is not so if the file is so fresh that another write could get the same date.
    """
    tick = _FINE_TICK if stamp.changed % _SECOND else _COARSE_TICK
    if stamp.changed + tick >= time.time_ns():
        return None
    if stamp.size > hashed_up_to:
        # A write through a memory map moves the date only if its page has been written back.
        with path.open("rb", buffering=0) as file, contextlib.suppress(OSError):
            os.fsync(file.fileno())
    return stamp
