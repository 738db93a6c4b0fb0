"""The files of the on-disk cache. Whatever goes wrong with them only makes a lookup miss.

An entry is one file: a header, then its contents. The header holds the format's version, the
contents' length, and a checksum of the contents and of the entry's name. Names are digests that
include the identity of the code and of the processor, so an entry is never stale, only unused.
Entries hold weights and code that will run, so only their owner may read or write them.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import random
import stat
import struct
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata, resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from benday.errors import InputError

HEADER_BYTES = 64

_MAGIC = b"benday cache 2\n\0"
_HEADER = struct.Struct("<16sQ16s24x")
_DEFAULT_MEBIBYTES = 4096
_SHARES = {"kernels": 1 / 32, "programs": 31 / 32}
"""Each subfolder's part of the limit. Kernels are small, and their number must stay modest."""
_SUFFIXES = (".entry", ".partial")
_PIECE, _DISK_BLOCK = 1 << 20, 4096
_chance = random.SystemRandom()


def folder() -> Path:
    """Where the cache is: `BENDAY_CACHE_DIR`, or else the user's cache folder."""
    if chosen := os.environ.get("BENDAY_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("benday")


def limit() -> int:
    """In bytes."""
    given = os.environ.get("BENDAY_CACHE_MIB") or str(_DEFAULT_MEBIBYTES)
    if not (given.isascii() and given.isdigit() and len(given) < 16):
        raise InputError(f"BENDAY_CACHE_MIB is {given!r}", hint="set it to a whole number of MiB")
    return int(given) << 20


class Usage(NamedTuple):
    entries: int
    bytes: int
    limit: int


def usage() -> Usage:
    """How many files the cache holds, their total size, and the bound on that size."""
    sizes = [size for part in _SHARES for _, size, _ in _listing(folder() / part)]
    return Usage(len(sizes), sum(sizes), limit())


def clear() -> None:
    """Delete the cache's files, and no others. Running sessions are not disturbed."""
    for part in _SHARES:
        _trim(folder() / part, 0)


def _listing(part: Path) -> list[tuple[int, int, str]]:
    """The time of last use, the size on disk and the path of each file."""
    found = []
    with contextlib.suppress(OSError), os.scandir(part) as files:
        for file in files:
            with contextlib.suppress(OSError):
                if file.name.endswith(_SUFFIXES):
                    status = file.stat()
                    found.append((status.st_mtime_ns, max(status.st_size, _DISK_BLOCK), file.path))
    return found


def _trim(part: Path, room: float) -> None:
    for _, size, path in sorted(_listing(part), reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _make_private(part: Path) -> None:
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


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, stat.S_IRUSR | stat.S_IWUSR)


@functools.cache
def code_identity() -> str:
    """A digest of all that decides what a model compiles to, but for the model and the target."""
    # Importing these two would take longer than all the rest of a start from the cache.
    onnx, ml_dtypes = _versions("onnx", "onnx-weekly"), _versions("ml_dtypes")
    sources = list(_sources(resources.files("benday")))
    if not (onnx and ml_dtypes and sources):
        # Nothing tells one version of a frozen application from the next.
        return os.urandom(32).hex()
    versions = sys.version, np.__version__, onnx, ml_dtypes
    return hashlib.sha256(repr(versions).encode() + b"".join(sources)).hexdigest()


def _versions(*names: str) -> list[str]:
    return [each.version for name in names for each in metadata.distributions(name=name)]


def _sources(package: Traversable) -> Iterator[bytes]:
    """The names and contents of the modules, from a folder or an archive."""
    for entry in sorted(package.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _sources(entry)
        elif entry.name.endswith((".py", ".pyc")):
            yield entry.name.encode() + entry.read_bytes()


def _checksum(name: str, pieces: Iterable[Any]) -> bytes:
    total = xxhash.xxh3_128(name.encode())
    for piece in pieces:
        total.update(piece)
    return total.digest()


class Entry:
    """The file for `key`, which is anything whose `repr` is the same in every process."""

    def __init__(self, part: str, *key: object) -> None:
        self._name = hashlib.sha256(repr((code_identity(), key)).encode()).hexdigest()[:40]
        self._part, self.path = part, folder() / part / f"{self._name}.entry"

    def open(self) -> tuple[BinaryIO, int] | None:
        """The file at the start of its contents, and their length, if it is there and whole."""
        with contextlib.suppress(OSError, struct.error), contextlib.ExitStack() as stack:
            file = stack.enter_context(open(self.path, "rb", opener=_open_privately))
            magic, length, checksum = _HEADER.unpack(file.read(HEADER_BYTES))
            status = os.fstat(file.fileno())
            # An entry is code that will run, so none that another user can write is believed.
            shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            trusted = status.st_uid in (os.geteuid(), 0) and not shared
            if not trusted or (magic, length) != (_MAGIC, status.st_size - HEADER_BYTES):
                return None
            if checksum == _checksum(self._name, iter(lambda: file.read(_PIECE), b"")):
                with contextlib.suppress(OSError):
                    os.utime(self.path)
                file.seek(HEADER_BYTES)
                stack.pop_all()
                return file, length
        return None

    def read(self) -> bytes | None:
        if opened := self.open():
            with contextlib.suppress(OSError), opened[0] as file:
                return file.read()
        return None

    def write(self, *parts: Any) -> bool:
        """Store these bytes. There is no fsync: after a crash, the checksum tells."""
        length, room = sum(map(len, parts)), limit() * _SHARES[self._part]
        size = max(HEADER_BYTES + length, _DISK_BLOCK)
        if size > room / 2:
            return False
        draft = self.path.with_name(f"{os.urandom(16).hex()}.partial")
        try:
            _make_private(self.path.parent)
            # Listing the folder is slow, so it happens about once for each 1/256 of it written.
            if _chance.random() * room < size * 256:
                _trim(self.path.parent, room * 15 / 16 - size)
            with open(draft, "xb", opener=_open_privately) as file:
                file.write(_HEADER.pack(_MAGIC, length, _checksum(self._name, parts)))
                file.writelines(parts)
            draft.replace(self.path)
        except OSError:
            return False
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        return True
