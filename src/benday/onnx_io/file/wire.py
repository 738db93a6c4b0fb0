"""Just enough of protobuf's wire format to find a model's tensors without parsing the model."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import NamedTuple

Contents = bytes | mmap.mmap

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Malformed(Exception):
    """The bytes are no protobuf message."""


class Field(NamedTuple):
    """The whole field is `[start:end]`. `value` is a number, or where a message's bytes begin."""

    number: int
    is_message: bool
    start: int
    value: int
    end: int


def _varint(data: Contents, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = data[position]
        value |= (byte & 127) << shift
        position += 1
        if byte < 128:
            return value, position
        shift += 7
    raise Malformed


def fields(data: Contents, position: int, end: int) -> Iterator[Field]:
    while position < end:
        start = position
        tag, position = _varint(data, position, end)
        kind, value = tag & 7, 0
        if kind == _VARINT:
            value, position = _varint(data, position, end)
        elif kind == _BYTES:
            length, value = _varint(data, position, end)
            position = value + length
        elif kind in _FIXED_SIZES:
            position += _FIXED_SIZES[kind]
        else:
            raise Malformed
        if position > end or tag < 8:
            raise Malformed
        yield Field(tag >> 3, kind == _BYTES, start, value, position)


def count(data: Contents, position: int, end: int, number: int, most: int) -> int:
    """How many messages the repeated field `number`, which is below 16, holds, up to `most`."""
    tag, found = number << 3 | _BYTES, 0
    while position + 1 < end and found < most:
        if data[position] != tag:
            position = next(fields(data, position, end)).end
            continue
        length, position = data[position + 1], position + 2
        if length > 127:
            length, position = _varint(data, position - 1, end)
        position, found = position + length, found + 1
    return found


def numbers(data: Contents, field: Field) -> Iterator[int]:
    """The numbers in a repeated field, which holds one, or any count of them packed."""
    if not field.is_message:
        yield field.value
        return
    position = field.value
    while position < field.end:
        value, position = _varint(data, position, field.end)
        yield value


def _encoded(value: int) -> bytes:
    digits = bytearray()
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])


def number(field: int, value: int) -> bytes:
    return _encoded(field << 3 | _VARINT) + _encoded(value)


def header(field: int, length: int) -> bytes:
    """What precedes a message or a string of `length` bytes."""
    return _encoded(field << 3 | _BYTES) + _encoded(length)


def message(field: int, content: bytes) -> bytes:
    return header(field, len(content)) + content
