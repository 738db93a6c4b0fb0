"""Leftmost longest matches in linear time, by an automaton whose states are made as needed."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from benday.errors import ModelError
from benday.onnx_io.patterns.syntax import Anchor, Characters, Choice, Repeat, Series, Tree, parse

_MOST_PARTS = 100_000
_MOST_MOVES = 100_000
"""When so many are remembered, all are forgotten."""
_LONG_DETOUR = 16
_ACCEPT = 0


def _kind(character: str) -> str:
    """All that an anchor asks of a character, as one of its kind. "" is an end of the text."""
    if character in ("", "\n"):
        return character
    return "a" if character.isascii() and (character.isalnum() or character == "_") else " "


def _holds(anchor: str, before: str, after: str) -> bool:
    if anchor in "bB":
        return ((before == "a") != (after == "a")) == (anchor == "b")
    side = before if anchor in "A^" else after
    return side == "" or (side == "\n" and anchor in "^$")


def _as_run(tree: Tree) -> re.Pattern[str] | None:
    """Python's faster engine serves `[ranges]+`, which is scikit-learn's pattern of a word."""
    while isinstance(tree, Choice | Series) and len(tree.parts) == 1:
        tree = tree.parts[0]
    if not isinstance(tree, Repeat) or (tree.least, tree.most) != (1, None):
        return None
    if not isinstance(whole := tree.part, Characters):
        return None
    parts = whole.parts or (dataclasses.replace(whole, negated=False),)
    if any(x.negated or x.any_case or not x.ranges for x in parts):
        return None
    ends = [f"\\U{ord(end):08x}" for part in parts for end in part.ranges]
    ranges = "".join(f"{first}-{last}" for first, last in zip(ends[::2], ends[1::2]))
    return re.compile(f"[{'^' * whole.negated}{ranges}]+")


class _State(dict[str, "tuple[bool, _State | None]"]):
    """By the next character: whether a match ends before it, and the state after it."""

    def __init__(self, pattern: Pattern, steps: frozenset[int], before: str) -> None:
        self._pattern, self._steps, self._before = pattern, steps, before

    def __missing__(self, character: str) -> tuple[bool, _State | None]:
        move = self[character] = self._pattern.move(self._steps, self._before, character)
        return move


class Pattern:
    """Threads may share one: a race only makes a state twice."""

    def __init__(self, text: str) -> None:
        self._text, self._parts = text, 0
        self._steps: list[tuple[Characters | Anchor | None, list[int]]] = [(None, [])]
        """What each tests, and the steps that may follow it."""
        tree = parse(text)
        self._first, self._run = frozenset([self._add(tree, _ACCEPT)]), _as_run(tree)
        self._forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self._text,)

    def _forget(self) -> None:
        self._states: dict[tuple[frozenset[int], str], _State] = {}
        self._starts: dict[str, _State] = {}
        self._moves = 0

    def _step(self, test: Characters | Anchor | None, following: list[int]) -> int:
        self._steps.append((test, following))
        return len(self._steps) - 1

    def _add(self, tree: Tree, after: int) -> int:
        """The first step of `tree`, which goes on to the step `after`."""
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise ModelError(f"the pattern {self._text!r:.80} is too large", "repeat less in it")
        if isinstance(tree, Characters | Anchor):
            return self._step(tree, [after])
        if isinstance(tree, Choice):
            return self._step(None, [self._add(part, after) for part in tree.parts])
        if isinstance(tree, Series):
            for part in reversed(tree.parts):
                after = self._add(part, after)
            return after
        first = after
        if tree.most is None:
            first = self._step(None, [after])
            self._steps[first][1].append(self._add(tree.part, first))
        for _ in range((tree.most or 0) - tree.least):
            first = self._step(None, [self._add(tree.part, first), after])
        for _ in range(tree.least):
            first = self._add(tree.part, first)
        return first

    def _state(self, steps: frozenset[int], before: str) -> _State:
        return self._states.setdefault((steps, before), _State(self, steps, before))

    def move(
        self, steps: frozenset[int], before: str, character: str
    ) -> tuple[bool, _State | None]:
        self._moves += 1
        if self._moves > _MOST_MOVES:
            self._forget()
        reached, pending, after = set(steps), list(steps), _kind(character)
        later: set[int] = set()
        for step in pending:
            test, following = self._steps[step]
            if isinstance(test, Characters):
                if character and character in test:
                    later.update(following)
            elif test is None or _holds(test.kind, before, after):
                pending += [each for each in following if each not in reached]
                reached.update(following)
        return _ACCEPT in reached, self._state(frozenset(later), after) if later else None

    def _start(self, before: str) -> _State:
        if (state := self._starts.get(before)) is None:
            state = self._starts[before] = self._state(self._first, _kind(before))
        return state

    def matches_all(self, text: str) -> bool:
        state = self._start("")
        for character in text:
            if (following := state[character][1]) is None:
                return False
            state = following
        return state[""][0]

    def tokens(self, text: str, shortest: int) -> list[str]:
        if self._run is not None:
            return [token for token in self._run.findall(text) if len(token) >= shortest]
        return [text[start:end] for start, end in self.spans(text, shortest)]

    def spans(self, text: str, shortest: int) -> Iterator[tuple[int, int]]:
        """The matches of at least `shortest` characters, which do not overlap."""
        characters, start = [*text, ""], 0
        # Without a note of where scans led nowhere, `a*b` would take quadratic time on a's.
        hopeless: dict[tuple[int, int], _State] = {}
        while start < len(characters):
            first = self._start(characters[start - 1])
            state: _State | None = first
            position, end = start, -1
            while state is not None and not (hopeless and (position, id(state)) in hopeless):
                accepts, state = state[characters[position]]
                if accepts:
                    end = position
                position += 1
            if position - max(start, end) > _LONG_DETOUR:
                state = first
                for place in range(start, position):
                    assert state is not None
                    if place > end:
                        hopeless[place, id(state)] = state
                    state = state[characters[place]][1]
            if end - start >= shortest:
                yield start, end
                start = max(end, start + 1)
            else:
                start += 1
