"""A sequence that never changes, and whose edited copies share nearly all of it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

_WIDEST = 32


class Rope:
    """A tree with all its elements at one depth. An edit copies only the path to its element.

    Positions lie inside the rope and are not negative. An element is never a `Rope`.
    """

    __slots__ = ("_is_leaf", "_parts", "_starts")

    def __init__(self, parts: Sequence[Any]) -> None:
        """`parts` are a few elements, or a few ropes of one depth that are not empty."""
        self._parts = parts
        self._is_leaf = not parts or not isinstance(parts[0], Rope)
        self._starts: Sequence[int] = (
            range(len(parts) + 1)
            if self._is_leaf
            else list(itertools.accumulate([part._starts[-1] for part in parts], initial=0))
        )

    @staticmethod
    def of(elements: Rope | list[Any]) -> Rope:
        if isinstance(elements, Rope):
            return elements
        level = list(elements)
        while len(level) > _WIDEST:
            level = [Rope(level[n : n + _WIDEST]) for n in range(0, len(level), _WIDEST)]
        return Rope(level)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts) if self._is_leaf else itertools.chain.from_iterable(self._parts)

    def __getitem__(self, position: int) -> Any:
        if self._is_leaf:
            return self._parts[position]
        part, within = self._find(position)
        return self._parts[part][within]

    def inserted(self, position: int, element: Any) -> Rope:
        """`position` may also be the length."""
        return _root(self._spliced(position, 0, [element]))

    def erased(self, position: int) -> Rope:
        return _root(self._spliced(position, 1, []))

    def _find(self, position: int) -> tuple[int, int]:
        part = bisect.bisect_right(self._starts, position, hi=len(self._parts)) - 1
        return part, position - self._starts[part]

    def _spliced(self, position: int, removed: int, added: list[Any]) -> list[Rope]:
        """What takes this rope's place: nothing if it is left empty, and two if it is too wide."""
        if not self._is_leaf:
            position, within = self._find(position)
            removed, added = 1, self._parts[position]._spliced(within, removed, added)
        parts = [*self._parts[:position], *added, *self._parts[position + removed :]]
        if len(parts) > _WIDEST:
            return [Rope(parts[: _WIDEST // 2]), Rope(parts[_WIDEST // 2 :])]
        return [Rope(parts)] if parts else []


def _root(ropes: list[Rope]) -> Rope:
    return ropes[0] if len(ropes) == 1 else Rope(ropes)


def listed(value: Any) -> Any:
    """A rope as a list, and anything else as it is."""
    return list(value) if isinstance(value, Rope) else value
