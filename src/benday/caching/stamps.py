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
    """A hash of a few places, for read-only images whose dates and numbers are made up."""


def stamp_of(path: Path) -> Stamp:
    """Of a regular file. This raises OSError."""
    # Opening it has a network file system ask its server for the dates.
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        places = range(0, status.st_size, max(status.st_size // _SAMPLES, _SAMPLE_BYTES))
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, place) for place in places)
    numbers = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return Stamp(*numbers, xxhash.xxh3_64_intdigest(samples))


def settled_stamp(path: Path) -> Stamp | None:
    """A stamp that any later change to the file will change. Take it before reading the file.

    There is none if the file is so fresh that another write could get the same date.
    """
    # A write through a memory map moves the date only if its page has been written back before.
    with path.open("rb", buffering=0) as file, contextlib.suppress(OSError):
        os.fsync(file.fileno())
    now, stamp = time.time_ns(), stamp_of(path)
    tick = _FINE_TICK if stamp.changed % _SECOND else _COARSE_TICK
    return stamp if stamp.changed + tick < now else None
