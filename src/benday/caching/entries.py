"""The files of the on-disk cache. Whatever goes wrong with them only makes a lookup miss.

An entry is one file: its contents, then a trailer. The trailer holds the format's version, the
contents' length, and a checksum of the contents and of the entry's name. Names are digests that
include the identity of the code and of the processor, so an entry is never stale, only unused.
Entries hold weights and code that will run, so only their owner may read or write them.

A large entry is not read to be checked while it is *sealed*: its date of modification is one that
only its checksum and the machine's present boot give. Any write moves that date, and a crash that
loses some of the contents ends the boot.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import stat
import struct
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from benday.caching import space
from benday.caching.identity import code_identity

_MAGIC = b"benday cache 3\n\0"
_TRAILER = struct.Struct("<16sQ16s")
_HUGE_PAGE = 1 << 21
_SMALLEST_SEALED = 1 << 20


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, stat.S_IRUSR | stat.S_IWUSR)


@functools.cache
def _boot() -> bytes:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return os.urandom(16)


def _seal(checksum: bytes) -> int:
    """In nanoseconds: an even second of the 1990s, which any file system can record."""
    return (10**9 - 2 * (xxhash.xxh3_64_intdigest(checksum + _boot()) % 2**27)) * 10**9


def _mark_used(file: io.FileIO, checksum: bytes) -> None:
    """Seal an entry that is known to be whole. Its date of access is that of its last use."""
    with contextlib.suppress(OSError):
        os.utime(file.fileno(), ns=(time.time_ns(), _seal(checksum)))


class Entry:
    """The file for `key`, which is anything whose `repr` is the same in every process."""

    def __init__(self, part: str, *key: object) -> None:
        self._name = hashlib.sha256(repr((code_identity(), key)).encode()).hexdigest()[:40]
        self._part, self.path = part, space.folder() / part / f"{self._name}.entry"

    def _checksum(self, contents: xxhash.xxh3_128) -> bytes:
        return xxhash.xxh3_128_digest(self._name.encode() + contents.digest())

    def open(self) -> tuple[io.FileIO, int] | None:
        """The file and the length of its contents, if it is there and whole."""
        with contextlib.suppress(OSError, struct.error), contextlib.ExitStack() as stack:
            file = stack.enter_context(io.FileIO(self.path, opener=_open_privately))
            status = os.fstat(file.fileno())
            end = status.st_size - _TRAILER.size
            magic, length, checksum = _TRAILER.unpack(os.pread(file.fileno(), _TRAILER.size, end))
            # An entry is code that will run, so none that another user can write is believed.
            shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            trusted = status.st_uid in (os.geteuid(), 0) and not shared
            if not trusted or (magic, length) != (_MAGIC, end):
                return None
            sealed = length >= _SMALLEST_SEALED and status.st_mtime_ns == _seal(checksum)
            if sealed or checksum == self._checksum(_hashed(file, length)):
                _mark_used(file, checksum)
                stack.pop_all()
                return file, length
        return None

    def exists(self) -> bool:
        if opened := self.open():
            opened[0].close()
        return opened is not None

    def read(self) -> bytes | None:
        if opened := self.open():
            with contextlib.suppress(OSError), io.BufferedReader(opened[0]) as file:
                return file.read(opened[1])
        return None

    def write(self, *pieces: Any) -> bool:
        """Store these bytes, or warn that they cannot be."""
        return self.write_all(pieces, sum(map(len, pieces)))

    def write_all(self, pieces: Iterable[Any], length: int) -> bool:
        """As `write`, for pieces that are made one at a time and have this `length` together."""
        try:
            space.make_room(self.path.parent, length)
            with contextlib.closing(Draft(self._part)) as draft:
                for piece in pieces:
                    draft.write(piece)
                draft.publish(self)
        except OSError as error:
            space.warn_unwritable(error)
            return False
        return True


def _hashed(file: io.FileIO, length: int) -> xxhash.xxh3_128:
    total = xxhash.xxh3_128()
    for start in range(0, length, _HUGE_PAGE):
        total.update(os.pread(file.fileno(), min(_HUGE_PAGE, length - start), start))
    return total


class Draft:
    """A file in the cache that may become an entry. Its methods raise OSError.

    It is written in whole huge pages, which lets Linux keep it, and later map it, in such pages.
    """

    def __init__(self, part: str) -> None:
        self.path = space.folder() / part / f"{os.urandom(16).hex()}.partial"
        space.make_private(self.path.parent)
        self.file = io.FileIO(self.path, "x+", opener=_open_privately)
        self.unlink = weakref.finalize(self, _unlink, self.path)
        self._hash, self._length, self._pending = xxhash.xxh3_128(), 0, bytearray()

    def write(self, piece: Any) -> None:
        rest = memoryview(piece)
        self._hash.update(rest)
        while rest:
            wanted = _HUGE_PAGE - self._length % _HUGE_PAGE
            head, rest = rest[:wanted], rest[wanted:]
            self._length += len(head)
            if len(head) == _HUGE_PAGE:
                write_fully(self.file, head)
                continue
            self._pending += head
            if len(head) == wanted:
                self.flush()

    def flush(self) -> None:
        write_fully(self.file, self._pending)
        self._pending = bytearray()

    def publish(self, entry: Entry) -> None:
        """There is no fsync: after a crash, the checksum tells. `file` stays open."""
        checksum = entry._checksum(self._hash)
        self._pending += _TRAILER.pack(_MAGIC, self._length, checksum)
        self.flush()
        _mark_used(self.file, checksum)
        # Another process may have cleared the cache meanwhile.
        with contextlib.suppress(FileNotFoundError):
            self.path.replace(entry.path)

    def close(self) -> None:
        self.unlink()
        self.file.close()


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def write_fully(file: io.RawIOBase, piece: Any) -> None:
    rest = memoryview(piece)
    while rest:
        rest = rest[file.write(rest) :]


def read_fully(file: io.RawIOBase, room: Any, offset: int) -> None:
    """Fill `room` from `offset` on. The file's position is not used, so threads may share it."""
    rest = memoryview(room)
    while rest:
        count = os.preadv(file.fileno(), [rest], offset)
        if not count:
            raise OSError("the file has been cut short")
        rest, offset = rest[count:], offset + count
