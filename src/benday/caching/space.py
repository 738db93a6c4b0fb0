"""The cache's folder: where it is, who may enter it, and how much it may hold."""

from __future__ import annotations

import contextlib
import errno
import os
import random
import stat
import warnings
from pathlib import Path
from typing import NamedTuple

from benday.errors import InputError

_DEFAULT_BYTES = 4096 << 20
_LARGEST_ENTRIES = 4
"""By default there is room for this many: a model's copy and its weights, and another model's."""
_SHARES = {"kernels": 1 / 32, "programs": 31 / 32}
"""Each subfolder's part of the limit. Kernels are small, and their number must stay modest."""
_TRIMMED_TO = 15 / 16
_SUFFIXES = (".entry", ".partial")
_DISK_BLOCK = 4096

_chance = random.SystemRandom()
_warned: set[Path] = set()


def folder() -> Path:
    """Where the cache is: `BENDAY_CACHE_DIR`, or else the user's cache folder."""
    if chosen := os.environ.get("BENDAY_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("benday")


def _chosen_limit() -> int | None:
    given = os.environ.get("BENDAY_CACHE_MIB")
    if not given:
        return None
    if not (given.isascii() and given.isdigit() and len(given) < 16):
        raise InputError(f"BENDAY_CACHE_MIB is {given!r}", hint="set it to a whole number of MiB")
    return int(given) << 20


def _limit(largest_entry: int) -> int:
    """In bytes. Unless the user has chosen it, it grows with the models."""
    chosen = _chosen_limit()
    return max(_DEFAULT_BYTES, _LARGEST_ENTRIES * largest_entry) if chosen is None else chosen


class Usage(NamedTuple):
    entries: int
    bytes: int
    limit: int


def usage() -> Usage:
    """How many files the cache holds, their total size, and the bound on that size."""
    sizes = [file.size for part in _SHARES for file in _listing(folder() / part)]
    return Usage(len(sizes), sum(sizes), _limit(max(sizes, default=0)))


def clear() -> None:
    """Delete the cache's files, and no others. Running sessions are not disturbed."""
    for part in _SHARES:
        _trim(_listing(folder() / part), 0)


class _File(NamedTuple):
    last_use: int
    size: int
    path: str


def _listing(part: Path) -> list[_File]:
    found = []
    with contextlib.suppress(OSError), os.scandir(part) as files:
        for file in files:
            with contextlib.suppress(OSError):
                if file.name.endswith(_SUFFIXES):
                    status = file.stat()
                    size = max(status.st_size, _DISK_BLOCK)
                    found.append(_File(status.st_atime_ns, size, file.path))
    return found


def _trim(files: list[_File], room: float) -> None:
    for file in sorted(files, reverse=True):
        room -= file.size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(file.path)


def make_room(part: Path, size: int, draft: Path | None = None) -> None:
    """Evict what was used longest ago, or raise OSError if an entry of `size` bytes is too large.

    `draft` is that entry, if it has been written already.
    """
    size, share = max(size, _DISK_BLOCK), _SHARES[part.name] * _TRIMMED_TO
    room = _limit(size) * share
    if size > room / 2:
        raise OSError(errno.EFBIG, f"BENDAY_CACHE_MIB leaves no room for {size / 2**20:,.1f} MiB")
    # Listing the folder is slow, so it happens about once for each 1/256 of it written.
    if _chance.random() * room < size * 256:
        files = [file for file in _listing(part) if file.path != str(draft)]
        _trim(files, _limit(max([size, *(file.size for file in files)])) * share - size)


def make_private(part: Path) -> None:
    """Create a subfolder, or close it to others. In one that is not ours, this raises OSError."""
    root = part.parent
    root.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    part.mkdir(stat.S_IRWXU, exist_ok=True)
    part.chmod(stat.S_IRWXU)
    # BENDAY_CACHE_DIR may name a folder that has other uses, or other users.
    status = root.stat()
    is_ours = status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
    if is_ours and status.st_mode & 0o077 and set(os.listdir(root)) <= _SHARES.keys():
        root.chmod(stat.S_IRWXU)


def warn_unwritable(error: OSError) -> None:
    """Once for each folder, and never to a user who has asked for a cache that holds nothing."""
    where = folder()
    if where not in _warned and _chosen_limit() != 0:
        _warned.add(where)
        mend = (
            "raise BENDAY_CACHE_MIB"
            if error.errno == errno.EFBIG
            else "set BENDAY_CACHE_DIR to a folder of your own that has room"
        )
        warnings.warn(
            f"cannot write to the cache in {str(where)!r}: {error.strerror or error}. Later starts "
            f"will be as slow as this one; {mend}, or pass Options(cache=False)",
            RuntimeWarning,
            stacklevel=2,
        )
