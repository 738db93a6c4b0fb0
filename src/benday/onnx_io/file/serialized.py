"""A model's bytes, taken apart and put together by the field numbers of onnx.proto."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benday.errors import ModelError
from benday.ir.types import LARGEST_RANK
from benday.onnx_io.file import wire

MOST_NODES = 1_000_000

_SMALLEST_SET_ASIDE = 16 << 10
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


ExternalPlace = Callable[[str, dict[str, str], int | None], tuple[int, int]]
"""An offset and a length, from a tensor's name, its `external_data` and the bytes that it needs."""


def check_node_count(label: str, count: int) -> None:
    if count > MOST_NODES:
        raise ModelError(
            f"{label} has more than {MOST_NODES:,} nodes",
            hint="express repetition as a Loop",
        )


def skeleton_of(label: str, data: wire.Contents, external_place: ExternalPlace) -> bytes:
    """The model with an offset and a length in place of each large or external tensor's data."""
    return _Rewriter(label, data, external_place).message(0, len(data), "model", 0)


class _Rewriter(NamedTuple):
    label: str
    data: wire.Contents
    external_place: ExternalPlace

    def message(self, start: int, end: int, kind: str, depth: int) -> bytes:
        if kind == "tensor":
            return self._tensor(start, end)
        if depth > _DEEPEST_MESSAGE:
            raise ModelError(f"{self.label} has subgraphs nested too deeply", "flatten the model")
        data = self.data
        if kind in _NODES:
            # Counting is far quicker than the walk below, and takes none of parsing's memory.
            check_node_count(self.label, wire.count(data, start, end, _NODES[kind], MOST_NODES + 1))
        holds, pieces, kept = _HOLDS[kind], [], start
        for field in wire.fields(data, start, end):
            if field.is_message and field.number in holds and _may_hold_data(data, field):
                inner = self.message(field.value, field.end, holds[field.number], depth + 1)
                pieces += [data[kept : field.start], wire.message(field.number, inner)]
                kept = field.end
            elif kind == "attribute" and field.number in _PLAIN_LISTS:
                # It has one value, and a forest's lists have a field for each of a million nodes.
                break
        return b"".join([*pieces, data[kept:end]])

    def _tensor(self, start: int, end: int) -> bytes:
        data, pieces = self.data, []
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
            place = self.external_place(name, entries, _length_by_type(data, start, end))
        if place is not None:
            pieces.append(wire.number(_DATA_LOCATION, 1))
            for key, value in zip((b"offset", b"length"), place):
                entry = wire.message(1, key) + wire.message(2, b"%d" % value)
                pieces.append(wire.message(_EXTERNAL_DATA, entry))
        return b"".join(pieces)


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


def pieces_of_proto(model: Any) -> Iterator[bytes]:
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
