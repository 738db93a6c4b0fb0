"""From labels to the numbers of classes."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import benday
from benday.tools.data.numbers import parsed
from benday.tools.data.reading import Decimal, folded, listed
from benday.tools.feeds import Array

_NO_VALUE = ("na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "?", "-")


class Labels(NamedTuple):
    """As they are written."""

    texts: Sequence[str]
    where: Callable[[int], str]
    exact: bool = False
    """Whether each spelling is a class of its own, as the name of a folder is."""

    def fault(self, text: str, cause: str, hint: str) -> benday.Error:
        place = self.where(self.texts.index(text))
        return benday.InputError(f"{place}: the label {text!r:.80} {cause}", hint)


def spelled(cell: Any) -> str:
    return " ".join(str(cell).split())


def _number(text: str) -> float | None:
    """True and false are names here."""
    found = (parsed(text, decimal) for decimal in Decimal if not text.isalpha())
    return next((number for number in found if number is not None), None)


def _whole(text: str) -> int | None:
    number = _number(text)
    # Beyond this, two numbers can round to one float.
    is_exact = number is not None and number.is_integer() and abs(number) < 2**53
    return int(number or 0) if is_exact else None


def _key(text: str) -> tuple[bool, int, str]:
    """Equal for two spellings of a class. Numbers sort by their values."""
    number = _whole(text)
    return (True, 0, folded(text).removesuffix(".")) if number is None else (False, number, "")


def name_classes(labels: Labels) -> bool:
    """Whether they are names, or all the numbers from 0 to some other, and so no quantities."""
    counts = collections.Counter(labels.texts)
    if 2 * sum(n for text, n in counts.items() if _number(text) is None) >= counts.total():
        return True
    values = set(map(_whole, counts))
    return values == set(range(len(values)))


def are_numbered(labels: Labels) -> bool:
    return all(_whole(text) is not None for text in set(labels.texts))


def find_classes(labels: Labels, notes: list[str]) -> list[str]:
    """In the order of their names, each in its most frequent spelling."""
    counts = collections.Counter(labels.texts)
    if labels.exact:
        return sorted(counts, key=lambda text: (_key(text)[:2], text))
    _require_one_kind(labels, counts)
    spellings: dict[tuple[bool, int, str], list[str]] = {}
    for text, _ in counts.most_common():
        spellings.setdefault(_key(text), []).append(text)
    for (is_name, _, name), alike in spellings.items():
        if is_name and len(alike) > 1:
            notes.append(f"{listed(alike)} are one class; --classes can tell them apart")
        if name in _NO_VALUE:
            place = labels.where(labels.texts.index(alike[0]))
            notes.append(f"{place}: {alike[0]!r} is a class; if it means no label, empty the cell")
    if lone := [text for text, *others in spellings.values() if counts[text] == 1 and not others]:
        place = labels.where(labels.texts.index(lone[0]))
        notes.append(f"only one row has each of the classes {listed(lone)}, first {place}")
    return [alike[0] if key[0] else str(key[1]) for key, alike in sorted(spellings.items())]


def _require_one_kind(labels: Labels, counts: Mapping[str, int]) -> None:
    """A word among numbers, or the reverse, is more often a slip than a class."""
    numbers = [text for text in counts if _whole(text) is not None]
    words = [text for text in counts if _whole(text) is None]
    if words and all(_number(text) is not None for text in words):
        raise labels.fault(words[0], "is no whole number", "to predict a quantity, add --loss mse")
    if numbers and words:
        fewer, more = sorted([numbers, words], key=lambda kind: sum(counts[x] for x in kind))
        raise labels.fault(
            fewer[0],
            f"is unlike the others, such as {more[0]!r:.60}",
            hint="mend it; or empty it, and add --skip-incomplete; or list all with --classes",
        )


def number_labels(labels: Labels, classes: Sequence[str], hint: str) -> Array:
    """Labels are the classes' names or, if no class is named by a number, all their numbers."""
    exact = {name: number for number, name in enumerate(classes)}
    alike: dict[tuple[bool, int, str], list[int]] = {}
    for number, name in enumerate(classes):
        alike.setdefault(_key(name), []).append(number)
    if all(key[0] for key in alike) and are_numbered(labels):
        alike = {_key(str(number)): [number] for number in range(len(classes))}
    numbers = {}
    for text in dict.fromkeys(labels.texts):
        found = [exact[text]] if text in exact else alike.get(_key(text), [])
        if len(found) != 1:
            raise labels.fault(text, f"is not one of the classes {listed(classes)}", hint)
        numbers[text] = found[0]
    return np.array([numbers[text] for text in labels.texts], np.int64)
