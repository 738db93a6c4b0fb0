"""A private copy of a model's bytes, made without importing `onnx`.

Weights are read long after loading, whenever a program needs them in a new layout. Holding them in
memory would double their size, and reading the user's file again would go wrong once that is
overwritten. So they wait in a file of Benday's own. A model that came from memory stays there,
since it may have been decrypted.

The disk cache keeps the copy of a large model, with the stamps of the files that it was made from.
While those files keep their stamps, a session opens that copy and reads none of them.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import os
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benday import files
from benday.caching.entries import Entry
from benday.caching.stamps import Stamp, settled, stamp_of
from benday.errors import InputError, ModelError, NotOnnxError
from benday.ir.types import Array
from benday.onnx_io.file import serialized, text, wire, wrong_files
from benday.onnx_io.file.copies import LARGEST_IN_MEMORY, PIECE, Copy
from benday.onnx_io.file.external_data import ExternalData
from benday.onnx_io.file.locations import data_path


class _Record(NamedTuple):
    """What the disk cache knows of a model's file."""

    identity: str
    data_bytes: int
    external: dict[str, tuple[Path, Stamp | None]]


class Snapshot:
    """`source` is a path, serialized bytes or an `onnx.ModelProto`.

    Equal `identity` means an equal model. Unless the model came `from_file`, none of it may be
    written anywhere unasked. If it did, `cached` lets the disk cache keep and give the copy.
    """

    def __init__(self, source: Any, *, cached: bool = False) -> None:
        self.label = "the model"
        self.own_paths: frozenset[Path] = frozenset()
        self.from_file = False
        self._path: Path | None = None
        self._record: Entry | None = None
        """Where the disk cache would have its `_Record`, if the file has a stamp."""
        self._external: dict[str, tuple[Path, Stamp | None]] = {}
        """By location."""
        self._edited: bytes | None = None
        if isinstance(source, str | os.PathLike):
            self._open(Path(os.fsdecode(source)), cached)
        elif isinstance(source, bytes | bytearray | memoryview):
            self._take([bytes(source)])
        elif type(source).__name__ == "ModelProto":
            self._take(serialized.pieces_of_proto(source))
        else:
            raise InputError(
                f"a {type(source).__name__} is no model",
                hint="pass a path, serialized bytes or an onnx.ModelProto",
            )

    @property
    def skeleton(self) -> bytes:
        """The serialized model, whose large and external tensors name a place for `read`."""
        size = self._copy.size - self._data_bytes
        return self._edited or self.read(self._data_bytes, size).tobytes()

    @property
    def path(self) -> Path | None:
        return self._path

    def with_skeleton(self, skeleton: bytes) -> Snapshot:
        """Another model over the same data."""
        other = copy.copy(self)
        other._edited = skeleton
        other.identity = hashlib.sha256(self.identity.encode() + skeleton).hexdigest()[:32]
        return other

    def __copy__(self) -> Snapshot:
        other = object.__new__(Snapshot)
        vars(other).update(vars(self))
        return other

    @property
    def data_paths(self) -> frozenset[Path]:
        return frozenset(path for path, _ in self._external.values())

    def place(self, name: str, offset: str, length: str) -> tuple[int, int]:
        """The numbers in a tensor of the skeleton, which a crafted file could have put there."""
        digits = all(isinstance(x, str) and x.isascii() and x.isdigit() for x in (offset, length))
        if not digits or len(offset + length) > 40 or int(offset) + int(length) > self._data_bytes:
            raise ModelError(f"tensor {name!r} has external data, but does not say where")
        return int(offset), int(length)

    def read(self, offset: int, length: int) -> Array:
        """A fresh array of bytes."""
        return self._copy.read(offset, length)

    def refusal(self) -> NotOnnxError:
        """Why these bytes are no model."""
        return wrong_files.refusal(self.label, self.read(0, min(self._copy.size, 256)).tobytes())

    def __getstate__(self) -> dict[str, Any]:
        with self._copy.mapped() as data:
            return {**vars(self), "_copy": data[:], "_record": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._copy = Copy(may_spill=self.from_file)
        self._copy.append(state["_copy"])

    def _open(self, path: Path, cached: bool) -> None:
        self._path, self.label = path, repr(str(path))
        with self._reading():
            # A path such as /proc/self/fd/3 can lead to memory, or to a file that was deleted.
            self.from_file = wrong_files.status_of(self.label, path).st_nlink > 0
            self.own_paths = frozenset([files.entry(path), path.resolve()])
            if cached and self.from_file:
                stamp = stamp_of(path, LARGEST_IN_MEMORY)
                record = _record_of(path, stamp)
                if self._recall(path, record):
                    return
                self._record = record if settled(path, stamp, LARGEST_IN_MEMORY) else None
        self._take(self._pieces_of_file(path))

    def _recall(self, model: Path, entry: Entry) -> bool:
        """Take the disk cache's copy, if no file that it was made from has changed."""
        if (contents := entry.read()) is None:
            return False
        record: _Record = pickle.loads(contents)
        try:
            for location, (path, stamp) in record.external.items():
                if data_path(model, location) != path or not path.is_file():
                    return False
                if stamp_of(path) != stamp:
                    return False
        except OSError:
            return False
        if (kept := Copy.in_entry(_copy_of(record.identity))) is None:
            return False
        self._copy, (self.identity, self._data_bytes, self._external) = kept, record
        return True

    def _take(self, pieces: Iterable[bytes]) -> None:
        """Copy the model, then its external data, and end the copy with the skeleton."""
        self._hash = hashlib.sha256()
        self._start(pieces)
        if self._path is not None:
            self._translate_text(self._path)
        external = ExternalData(self._path, self._append, stamped=self._record is not None)
        with self._copy.mapped() as data:
            try:
                skeleton = serialized.skeleton_of(self.label, data, external.place)
            except wire.Malformed:
                raise self.refusal() from None
        self._data_bytes, self._external = self._copy.size, external.files
        # Where the data ends is part of what the model is.
        self._hash.update(hashlib.sha256(skeleton).digest())
        self.identity = self._hash.hexdigest()[:32]
        self._copy.append(skeleton)
        del self._hash
        self._remember()

    def _remember(self) -> None:
        record = self._record if all(stamp for _, stamp in self._external.values()) else None
        if self._copy.finish(record and _copy_of(self.identity)) and record:
            record.write(pickle.dumps(_Record(self.identity, self._data_bytes, self._external)))

    def _start(self, pieces: Iterable[bytes]) -> None:
        self._copy = Copy(may_spill=self.from_file, for_cache=self._record is not None)
        self._append(pieces)

    def _append(self, pieces: Iterable[bytes]) -> tuple[int, int]:
        """Gives their offset and length."""
        start = self._copy.size
        for piece in pieces:
            self._hash.update(piece)
            self._copy.append(piece)
        return start, self._copy.size - start

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ModelError(f"cannot read {self.label}: {cause}", "check the path") from None

    def _pieces_of_file(self, path: Path) -> Iterator[bytes]:
        with self._reading(), path.open("rb") as file:
            yield from iter(lambda: file.read(PIECE), b"")

    def _translate_text(self, path: Path) -> None:
        """If what has been read is in a text format, put the binary form in its place."""
        with self._copy.mapped() as data:
            format = text.format_of(path, data[:1])
            if format is None:
                return
            if not data or wrong_files.is_stand_in(data[:64]):
                raise self.refusal()
            try:
                model = text.parse(data[:], format)
            except ValueError as error:
                raise ModelError(
                    f"{self.label} is not an ONNX model in the {format} format: {error}",
                    hint="the name's extension chooses the format; a binary model has .onnx",
                ) from None
        self._start(serialized.pieces_of_proto(model))


def _record_of(path: Path, stamp: Stamp) -> Entry:
    """The path counts too: its extension chooses the format, and its folder holds the data."""
    return Entry("programs", "file", os.path.abspath(path), stamp)


def _copy_of(identity: str) -> Entry:
    return Entry("programs", "copy", identity)
