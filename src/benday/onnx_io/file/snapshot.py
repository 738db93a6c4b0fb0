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
import math
import os
import pickle
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benday import files
from benday.caching.entries import Entry
from benday.caching.stamps import Stamp, settled, stamp_of
from benday.errors import InputError, ModelError, NotOnnxError
from benday.ir.types import LARGEST_RANK, Array
from benday.onnx_io.file import text, wire
from benday.onnx_io.file.copies import LARGEST_IN_MEMORY, Copy
from benday.onnx_io.file.locations import data_path

MOST_NODES = 1_000_000

_LARGEST_MESSAGE = 2**31 - 1
_SMALLEST_SET_ASIDE = 16 << 10
_PIECE = 1 << 20
_DEEPEST_MESSAGE = 96

# The fields of each kind of message in onnx.proto that lead to tensors.
_HOLDS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_NODES = {"graph": 1, "function": 7}
_GRAPH, _INITIALIZER = 7, 5
_PLAIN_LISTS = (7, 8, 9)
"""An attribute's floats, ints and strings."""
_DIMS, _DATA_TYPE, _NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 9, 13, 14
# The bits of an element in a file, by its number in `TensorProto.DataType`.
_BITS = {
    **dict.fromkeys((25, 26), 2),
    **dict.fromkeys((21, 22, 23), 4),
    **dict.fromkeys((27, 28), 6),
    **dict.fromkeys((2, 3, 9, 17, 18, 19, 20, 24), 8),
    **dict.fromkeys((4, 5, 10, 16), 16),
    **dict.fromkeys((1, 6, 12), 32),
    **dict.fromkeys((7, 11, 13, 14), 64),
    15: 128,
}
# Formats that get mistaken for ONNX: where their mark lies, the mark, their name and the way out.
_OTHER_FORMATS = (
    (4, b"ORTM", "in ONNX Runtime's own .ort format", "use the .onnx file that it was made from"),
    (4, b"TFL3", "a TensorFlow Lite model", "convert it with tf2onnx"),
    (0, b"\x89HDF", "an HDF5 file", "if it is a Keras model, convert it with tf2onnx"),
    (0, b"GGUF", "a GGUF file", "export the source model to ONNX"),
    (8, b'{"', "a safetensors file of weights", "export the model itself to ONNX"),
    (0, b"\x1f\x8b", "compressed with gzip", "unpack it first"),
)
_EXPORT_AGAIN = "the file is damaged; export or download it again"
_LFS_POINTER = b"version https://git-lfs"
_PULL = "run `git lfs pull`, or download the file itself"
_DOWNLOAD_RAW = "download the raw file, not the page that shows it"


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
            self._take(_pieces_of_proto(source))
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

    def check_node_count(self, count: int) -> None:
        if count > MOST_NODES:
            raise ModelError(
                f"{self.label} has more than {MOST_NODES:,} nodes",
                hint="express repetition as a Loop",
            )

    def refusal(self) -> NotOnnxError:
        """Why these bytes are no model."""
        head = self.read(0, min(self._copy.size, 256)).tobytes()
        if not head:
            return NotOnnxError(f"{self.label} is empty", "export or download it again")
        for offset, mark, name, hint in _OTHER_FORMATS:
            if head.startswith(mark, offset):
                return NotOnnxError(f"{self.label} is {name}, not an ONNX model", hint)
        head = head.lstrip().lower()
        if head.startswith(_LFS_POINTER):
            return NotOnnxError(
                f"{self.label} is a Git LFS pointer, not the model that it points to", _PULL
            )
        if text.format_seen(head):
            return NotOnnxError(
                f"{self.label} is in one of ONNX's text formats",
                hint="give it as a file whose name ends in .onnxtxt, .json or .textproto",
            )
        if head.startswith(b"<"):
            return NotOnnxError(
                f"{self.label} is an HTML or XML page, not an ONNX model", _DOWNLOAD_RAW
            )
        if head.startswith((b"pk\3\4", b"\x80")):
            return NotOnnxError(
                f"{self.label} is a zip archive or a pickle, not an ONNX model",
                hint="if it is a PyTorch checkpoint, convert it with torch.onnx.export",
            )
        return NotOnnxError(
            f"{self.label} is truncated, damaged or not an ONNX model",
            hint="export or download it again",
        )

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
            self.from_file = self._status_of(path).st_nlink > 0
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
        self._copied: dict[tuple[Path, int, int], int] = {}
        self._start(pieces)
        if self._path is not None:
            self._translate_text(self._path)
        with self._copy.mapped() as data:
            try:
                skeleton = self._rewritten(data, 0, len(data), "model", 0)
            except wire.Malformed:
                raise self.refusal() from None
        self._data_bytes = self._copy.size
        # Where the data ends is part of what the model is.
        self._hash.update(hashlib.sha256(skeleton).digest())
        self.identity = self._hash.hexdigest()[:32]
        self._copy.append(skeleton)
        del self._hash, self._copied
        self._remember()

    def _remember(self) -> None:
        record = self._record if all(stamp for _, stamp in self._external.values()) else None
        if self._copy.finish(record and _copy_of(self.identity)) and record:
            record.write(pickle.dumps(_Record(self.identity, self._data_bytes, self._external)))

    def _start(self, pieces: Iterable[bytes]) -> None:
        self._copy = Copy(may_spill=self.from_file, for_cache=self._record is not None)
        self._append(pieces)

    def _append(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._hash.update(piece)
            self._copy.append(piece)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ModelError(f"cannot read {self.label}: {cause}", "check the path") from None

    def _status_of(self, path: Path) -> os.stat_result:
        """Of a file that can be a model."""
        if path.is_dir():
            inside = sorted(each.name for each in path.glob("*.onnx"))
            raise ModelError(
                f"{self.label} is a folder, not an ONNX file",
                hint=f"name a file in it, such as {(inside or ['model.onnx'])[0]!r}",
            )
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{self.label} is not a regular file", "pass its bytes instead")
        if status.st_size > _LARGEST_MESSAGE:
            raise ModelError(
                f"{self.label} is larger than the 2 GB that an ONNX file can hold",
                hint="if this is the external data, name the .onnx file beside it",
            )
        return status

    def _pieces_of_file(self, path: Path) -> Iterator[bytes]:
        with self._reading(), path.open("rb") as file:
            yield from iter(lambda: file.read(_PIECE), b"")

    def _translate_text(self, path: Path) -> None:
        """If what has been read is in a text format, put the binary form in its place."""
        with self._copy.mapped() as data:
            format = text.format_of(path, data[:1])
            if format is None:
                return
            if not data or _is_stand_in(data[:64]):
                raise self.refusal()
            try:
                model = text.parse(data[:], format)
            except ValueError as error:
                raise ModelError(
                    f"{self.label} is not an ONNX model in the {format} format: {error}",
                    hint="the name's extension chooses the format; a binary model has .onnx",
                ) from None
        self._start(_pieces_of_proto(model))

    def _rewritten(self, data: wire.Contents, start: int, end: int, kind: str, depth: int) -> bytes:
        if kind == "tensor":
            return self._tensor(data, start, end)
        if depth > _DEEPEST_MESSAGE:
            raise ModelError(f"{self.label} has subgraphs nested too deeply", "flatten the model")
        if kind in _NODES:
            # Counting is far quicker than the walk below, and takes none of parsing's memory.
            self.check_node_count(wire.count(data, start, end, _NODES[kind], MOST_NODES + 1))
        holds, pieces, kept = _HOLDS[kind], [], start
        for field in wire.fields(data, start, end):
            if field.is_message and field.number in holds and _may_hold_data(data, field):
                inner = self._rewritten(
                    data, field.value, field.end, holds[field.number], depth + 1
                )
                pieces += [data[kept : field.start], wire.message(field.number, inner)]
                kept = field.end
            elif kind == "attribute" and field.number in _PLAIN_LISTS:
                # It has one value, and a forest's lists have a field for each of a million nodes.
                break
        return b"".join([*pieces, data[kept:end]])

    def _tensor(self, data: wire.Contents, start: int, end: int) -> bytes:
        pieces = []
        entries: dict[str, str] = {}
        name, external, place = "", False, None
        for field in wire.fields(data, start, end):
            if field.number == _DATA_LOCATION:
                external = field.value == 1
            elif field.number == _RAW_DATA and field.is_message:
                place = field.value, field.end - field.value
            elif field.number == _EXTERNAL_DATA and field.is_message:
                entries.update([_entry(data, field)])
            else:
                name = _text(data, field) if field.number == _NAME else name
                pieces.append(data[field.start : field.end])
        if external:
            place = self._copy_external(name, entries, _length_by_type(data, start, end))
        if place is not None:
            pieces.append(wire.number(_DATA_LOCATION, 1))
            for key, value in zip((b"offset", b"length"), place):
                entry = wire.message(1, key) + wire.message(2, b"%d" % value)
                pieces.append(wire.message(_EXTERNAL_DATA, entry))
        return b"".join(pieces)

    def _copy_external(
        self, name: str, entries: dict[str, str], needed: int | None
    ) -> tuple[int, int]:
        location = entries.get("location", "")
        what = f"the external data {location!r} of tensor {name!r}"
        try:
            if location not in self._external:
                path = self._resolve(location, what)
                stamp = settled(path, stamp_of(path)) if self._record else None
                self._external[location] = path, stamp
            path, _ = self._external[location]
            size = path.stat().st_size
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", 0)) or (size - offset if needed is None else needed)
            if not 0 <= offset <= offset + length <= size:
                raise ModelError(
                    f"{what} is truncated: it has {size} bytes, not {length} from offset {offset}",
                    hint=_EXPORT_AGAIN,
                )
            if (path, offset, length) not in self._copied:
                self._copied[path, offset, length] = self._copy.size
                with path.open("rb") as file:
                    file.seek(offset)
                    sizes = (min(_PIECE, length - done) for done in range(0, length, _PIECE))
                    self._append(map(file.read, sizes))
                if self._copy.size - self._copied[path, offset, length] != length:
                    raise ModelError(f"{what} changed while it was read", "load the model again")
        except (OSError, ValueError) as error:
            raise ModelError(
                f"cannot read {what}: {getattr(error, 'strerror', None) or error}",
                hint="keep the data file beside the model, under that name",
            ) from None
        return self._copied[path, offset, length], length

    def _resolve(self, location: str, what: str) -> Path:
        if self._path is None:
            raise ModelError(
                f"{what} cannot be found, because the model was not given as a path",
                hint="pass the model's path, or load the data into the ModelProto first",
            )
        if (path := data_path(self._path, location)) is None:
            raise ModelError(
                f"{what} lies outside the model's folder",
                hint="move the data beside the model, and name it by a relative path",
            )
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"{what} is not a regular file", _EXPORT_AGAIN)
        with path.open("rb") as file:
            head = file.read(64)
        # Small tensors would fit in such a file, and take its text for their values.
        if head.startswith(_LFS_POINTER):
            raise ModelError(f"{what} is a Git LFS pointer, not the data that it points to", _PULL)
        if _is_stand_in(head):
            raise ModelError(f"{what} is an HTML page", _DOWNLOAD_RAW)
        return path


def _record_of(path: Path, stamp: Stamp) -> Entry:
    """The path counts too: its extension chooses the format, and its folder holds the data."""
    return Entry("programs", "file", os.path.abspath(path), stamp)


def _copy_of(identity: str) -> Entry:
    return Entry("programs", "copy", identity)


def locations_in(data: wire.Contents) -> set[str]:
    """The external data that a serialized model names."""
    found, pending = set(), [("model", 0, len(data))]
    for kind, start, end in pending:
        for field in wire.fields(data, start, end):
            if not field.is_message:
                continue
            if kind == "tensor":
                if field.number == _EXTERNAL_DATA:
                    found.add(_entry(data, field))
            elif field.number in _HOLDS[kind] and _may_hold_data(data, field):
                pending.append((_HOLDS[kind][field.number], field.value, field.end))
    return {value for key, value in found if key == "location"}


def _entry(data: wire.Contents, field: wire.Field) -> tuple[str, str]:
    pair = {x.number: _text(data, x) for x in wire.fields(data, field.value, field.end)}
    return pair.get(1, ""), pair.get(2, "")


def _is_stand_in(head: bytes) -> bool:
    """Whether a download gave a pointer or a page in place of the file that starts so."""
    return head.lstrip().lower().startswith((_LFS_POINTER, b"<!doctype html", b"<html"))


def _may_hold_data(data: wire.Contents, field: wire.Field) -> bool:
    large = field.end - field.value >= _SMALLEST_SET_ASIDE
    return large or data.find(b"location", field.value, field.end) >= 0


def _length_by_type(data: wire.Contents, start: int, end: int) -> int | None:
    """The bytes that a tensor's shape and type call for, unless either is unknown or absurd."""
    shape: list[int] = []
    bits = None
    for field in wire.fields(data, start, end):
        if field.number == _DIMS:
            shape += wire.numbers(data, field)
        elif field.number == _DATA_TYPE:
            bits = _BITS.get(field.value)
    return None if bits is None or len(shape) > LARGEST_RANK else (math.prod(shape) * bits + 7) // 8


def _text(data: wire.Contents, field: wire.Field) -> str:
    return data[field.value : field.end].decode(errors="replace") if field.is_message else ""


def _pieces_of_proto(model: Any) -> Iterator[bytes]:
    """Repeated messages merge when parsed, so a model over 2 GB can be written tensor by tensor."""
    if not model.HasField("graph"):
        yield model.SerializeToString()
        return
    yield _without(model, "graph") + wire.message(_GRAPH, _without(model.graph, "initializer"))
    for tensor in model.graph.initializer:
        content = tensor.SerializeToString()
        inner = wire.header(_INITIALIZER, len(content))
        yield wire.header(_GRAPH, len(inner) + len(content)) + inner
        yield content


def _without(proto: Any, name: str) -> bytes:
    kept = {field.name: value for field, value in proto.ListFields() if field.name != name}
    serialized: bytes = type(proto)(**kept).SerializeToString()
    return serialized
