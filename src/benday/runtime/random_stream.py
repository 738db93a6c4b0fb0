"""The numbers from which an inference session's random operators make their keys.

A program that draws is a pure function of its feeds, the session's seed and a number. Each of its
calls gets the session's next number, so calls share nothing and may overlap.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from benday.ir.types import Array


def seed_bits(seed: int | None) -> Array:
    """For None, new entropy."""
    # Hashed, so that the draws of nearby seeds are not those of each other's nodes or trips.
    bits = os.urandom(8) if seed is None else hashlib.sha256(hex(seed).encode()).digest()
    return np.frombuffer(bits, np.int64, 1).reshape(()).copy()


class RandomStream:
    """A session's seed and its next number. Without a seed, each fork or copy has new entropy."""

    def __init__(self, seed: int | None = None, position: int = 0) -> None:
        self.seed, self._position = seed, position
        self.renew()

    def renew(self) -> None:
        """Call this in a forked child."""
        self._bits, self._lock = seed_bits(self.seed), threading.Lock()
        self.counting = threading.RLock()
        """Held by a run that is finding out how many numbers it takes."""

    def inputs(self, number: int) -> tuple[Array, Array]:
        """The values of `RANDOM_VARIABLES`, which follow a program's own inputs."""
        return np.array(number, np.int64), self._bits

    def reserve(self, count: int) -> range:
        with self._lock:
            self._position += count
            return range(self._position - count, self._position)

    def give_back(self, numbers: range) -> None:
        """They stay unused if later ones are taken."""
        with self._lock:
            if self._position == numbers.stop:
                self._position = numbers.start

    def __reduce__(self) -> tuple[type[Self], tuple[int | None, int]]:
        return type(self), (self.seed, self._position)


class Tally:
    """How many numbers the last run of some kind took, if one has succeeded."""

    def __init__(self, count: int | None = None) -> None:
        self.count = count


class Draws:
    """One run's numbers, one for each call of a program that draws.

    It reserves as many as the last run took, all at once. So runs that overlap get the same
    consecutive numbers as runs in turn would.
    """

    def __init__(self, stream: RandomStream, tally: Tally) -> None:
        self._stream, self._tally = stream, tally
        self._reserved, self._used = range(0), 0
        self._held = contextlib.ExitStack()

    def inputs(self) -> tuple[Array, Array]:
        """Those for the next call."""
        if not self._reserved:
            self._reserved = self._stream.reserve(1 if self._used else self._expected())
        return self._stream.inputs(self._reserved[0])

    def advance(self) -> None:
        """The call has succeeded. One that fails leaves its number to the next run."""
        self._reserved, self._used = self._reserved[1:], self._used + 1

    def _expected(self) -> int:
        # Segments are found by running, so where the second run's numbers start is known only
        # once the first has ended. Without a seed, nobody can tell.
        if self._tally.count is None and self._stream.seed is not None:
            self._held.enter_context(self._stream.counting)
            if self._tally.count is not None:
                self._held.close()
        return self._tally.count or 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._held:
            if self._reserved:
                self._stream.give_back(self._reserved)
            if kind is None:
                self._tally.count = self._used
