"""The seed of a session's random operators."""

from __future__ import annotations

import os
import secrets

import numpy as np

import benday
from popart.errors import popart_runtime_error, translated
from popart.program import SEED


class Seed:
    """The variable `SEED` of a session. If that is not `used`, it reads as 0."""

    def __init__(self, native: benday.InferenceSession, used: bool) -> None:
        self._native, self._used = native, used
        self._is_given = False
        self._drawn_by: int | None = None
        """The id of the process that drew it."""
        self.unshared: int | None = None
        """A seed that the other processes have not heard of."""

    def give(self, seed: int) -> None:
        self._store(seed)
        self._is_given = True

    def draw(self) -> None:
        """Until the user gives a seed, each process has its own, a forked one too."""
        if not self._is_given and self._drawn_by != os.getpid():
            self._store(secrets.randbits(64))
            self._drawn_by = os.getpid()

    def agree(self, unshared: list[int | None]) -> None:
        """Of all processes' `unshared` seeds, take the first."""
        if seeds := [seed for seed in unshared if seed is not None]:
            self._store(seeds[0])
        self.unshared = None

    def value(self) -> int:
        self.draw()
        return int(self._native.variables()[SEED]) % 2**64 if self._used else 0

    def _store(self, seed: int) -> None:
        if self._used:
            self.unshared = seed
            with translated(popart_runtime_error):
                self._native.set_variables({SEED: np.array(seed % 2**64, np.uint64).view(np.int64)})
