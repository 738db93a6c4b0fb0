"""Structures of int64 words, as generated code reads them and as Python writes the constant ones.

A text or a list lies apart, and its field holds the distance to it, so nothing needs relocating.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from benday.cpu.codegen.values import Value
from benday.cpu.driver.atomics import Words


class Record:
    """A subclass lists its fields. An instance is such a structure at an address."""

    fields: ClassVar[dict[str, Field]] = {}
    words: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        own = {name: x for name, x in vars(cls).items() if isinstance(x, Field)}
        cls.fields = cls.fields | own
        for field in own.values():
            field.position, cls.words = cls.words, cls.words + field.words

    def __init__(self, address: Value) -> None:
        self.address = address


Kind = TypeVar("Kind", bound=Record)


class Field:
    position, words = 0, 1

    def place(self, record: Record) -> Value:
        return Words(record.address).at(self.position)

    def target(self, record: Record) -> Value:
        return self.place(record) + Words(self.place(record))[0]

    def encode(self, value: Any, words: list[int], place: int) -> None:
        """Enter a value at that place, and append whatever lies apart."""
        words[place] = int(value)


class Word(Field):
    def __get__(self, record: Record, owner: object = None) -> Value:
        return Words(self.place(record))[0]

    def __set__(self, record: Record, value: Value | int) -> None:
        Words(self.place(record))[0] = value


class Room(Field):
    """Several words within the record."""

    def __init__(self, words: int) -> None:
        self.words = words

    def __get__(self, record: Record, owner: object = None) -> Words:
        return Words(self.place(record))


class Text(Field):
    def __get__(self, record: Record, owner: object = None) -> Value:
        return self.target(record)

    def encode(self, value: str, words: list[int], place: int) -> None:
        text = value.encode(errors="backslashreplace").replace(b"\0", b"\\0")
        words[place] = 8 * (len(words) - place)
        words += np.frombuffer(text + bytes(8 - len(text) % 8), "<i8").tolist()


class Counted(Words):
    """Words that follow their count."""

    def __init__(self, start: Value) -> None:
        super().__init__(start + 8)
        self.count = Words(start)[0]

    @contextlib.contextmanager
    def each(self) -> Iterator[tuple[Value, Value]]:
        """A loop over the positions and the words."""
        code = self.address.code
        with code.loop(self.count) as turn:
            yield code.index(turn), self[code.index(turn)]


class Numbers(Field):
    def __get__(self, record: Record, owner: object = None) -> Counted:
        return Counted(self.target(record))

    def encode(self, value: Sequence[int], words: list[int], place: int) -> None:
        words[place] = 8 * (len(words) - place)
        words += [len(value), *map(int, value)]


class Items(Generic[Kind]):
    """Records that follow their count."""

    def __init__(self, kind: type[Kind], start: Value) -> None:
        self._kind, self._counted = kind, Counted(start)
        self.count = self._counted.count

    def __getitem__(self, position: Value | int) -> Kind:
        return self._kind(self._counted.at(position * self._kind.words))

    @contextlib.contextmanager
    def each(self) -> Iterator[tuple[Value, Kind]]:
        code = self.count.code
        with code.loop(self.count) as turn:
            yield code.index(turn), self[code.index(turn)]


class Records(Field, Generic[Kind]):
    def __init__(self, kind: type[Kind]) -> None:
        self.kind = kind

    def __get__(self, record: Record, owner: object = None) -> Items[Kind]:
        return Items(self.kind, self.target(record))

    def encode(self, value: Sequence[Mapping[str, Any]], words: list[int], place: int) -> None:
        words[place] = 8 * (len(words) - place)
        words.append(len(value))
        _append(self.kind, value, words)


def _append(kind: type[Record], records: Sequence[Mapping[str, Any]], words: list[int]) -> None:
    start = len(words)
    words += [0] * (kind.words * len(records))
    for number, values in enumerate(records):
        for name, field in kind.fields.items():
            field.encode(values[name], words, start + number * kind.words + field.position)


def encoded(kind: type[Record], values: Mapping[str, Any]) -> bytes:
    """The record, by its fields' names, and after it all that it refers to."""
    words: list[int] = []
    _append(kind, [values], words)
    return np.array(words, "<i8").tobytes()
