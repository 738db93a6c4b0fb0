"""Where a snapshot's bytes lie: in memory, in a temporary file, or in the disk cache."""

from __future__ import annotations

import contextlib
import io
import mmap
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from benday.caching import entries, space
from benday.errors import ModelError
from benday.ir.types import Bytes
from benday.onnx_io.file import wire

LARGEST_IN_MEMORY = 4 << 20
PIECE = 1 << 20
"""How much of a user's file is read at a time."""


class Copy:
    """Bytes that nobody else changes. They start in memory, and move to a file once they are many.

    That file is in the disk cache if they are `for_cache`. A folder that is full or read-only
    sends them on to the next place: from the cache to `TMPDIR`, and from there back to memory.
    """

    def __init__(self, *, may_spill: bool = False, for_cache: bool = False) -> None:
        self.size = 0
        self._memory = io.BytesIO()
        self._file: io.FileIO | None = None
        self._draft: entries.Draft | None = None
        self._places = [*[Copy._use_draft] * for_cache, Copy._use_temporary_file] * may_spill

    @staticmethod
    def in_entry(entry: entries.Entry) -> Copy | None:
        """Entries are replaced or deleted, never changed, so one that is open stays whole."""
        if (opened := entry.open()) is None:
            return None
        copy = Copy()
        copy._use(opened[0])
        copy.size = opened[1]
        return copy

    def append(self, piece: bytes) -> None:
        spills = self._places and self._file is None and self.size + len(piece) > LARGEST_IN_MEMORY
        if spills or not self._wrote(piece):
            with self.mapped() as earlier:
                self._move(earlier, piece)
        self.size += len(piece)

    def _wrote(self, piece: Any) -> bool:
        try:
            if self._draft is not None:
                self._draft.write(piece)
                self._draft.flush()
            elif self._file is not None:
                entries.write_fully(self._file, piece)
            else:
                self._memory.write(piece)
        except OSError as error:
            if self._draft is not None:
                space.warn_unwritable(error)
            return False
        return True

    def _move(self, *pieces: Any) -> None:
        """Start again in the next place that takes these."""
        while True:
            if self._file is not None:
                self._file.close()
            self._memory, self._file, self._draft = io.BytesIO(), None, None
            try:
                if self._places:
                    self._places.pop(0)(self)
            except OSError:
                continue
            if all(map(self._wrote, pieces)):
                return

    def _use_draft(self) -> None:
        self._draft = entries.Draft("programs")
        self._use(self._draft.file)

    def _use_temporary_file(self) -> None:
        import tempfile

        self._use(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115

    def _use(self, file: io.FileIO) -> None:
        self._file = file
        weakref.finalize(self, file.close).atexit = False

    def finish(self, entry: entries.Entry | None) -> bool:
        """Whether it has become that entry. Nothing can be appended any more."""
        draft, self._draft = self._draft, None
        if draft is None:
            return False
        try:
            if entry is not None:
                space.make_room(entry.path.parent, self.size, draft.path)
                draft.publish(entry)
        except OSError as error:
            space.warn_unwritable(error)
            return False
        finally:
            draft.unlink()
        return entry is not None

    def read(self, offset: int, length: int) -> Bytes:
        """A fresh array. Reading through a mapping would leave the file's pages resident too."""
        if self._file is None:
            return np.frombuffer(self._memory.getvalue(), np.uint8, length, offset).copy()
        room = np.empty(length, np.uint8)
        try:
            entries.read_fully(self._file, room, offset)
        except OSError as error:
            raise ModelError(
                f"cannot read the session's copy of the model: {error.strerror or error}",
                hint="open a new session",
            ) from None
        return room

    @contextlib.contextmanager
    def mapped(self) -> Iterator[wire.Contents]:
        """What has been appended so far."""
        if self._file is None:
            yield self._memory.getvalue()
        else:
            with mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ) as data:
                yield data
