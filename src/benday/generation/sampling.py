"""Choosing a token from logits. The steps and their order are those of transformers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from benday.errors import InputError, ModelError
from benday.ir.types import is_whole

if TYPE_CHECKING:
    from benday.ir.types import Array

_BLOCK = 256
_EXTREME = 1e18
"""Temperatures and penalties are held between this and its inverse, lest float32 overflow."""


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _bounded(factor: float) -> float:
    return min(max(float(factor), 1 / _EXTREME), _EXTREME)


def check_argument(name: str, value: object, fits: bool, wanted: str) -> None:
    if not fits:
        raise InputError(f"{name} cannot be {value!r:.60}", f"give {wanted}")


class Sampler:
    """Chooses the tokens that follow one prompt."""

    def __init__(
        self,
        prompt: Sequence[int],
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
    ) -> None:
        fits = _is_finite(temperature) and temperature >= 0
        check_argument("temperature", temperature, fits, "a positive number, or 0 to be greedy")
        fits = top_k is None or (is_whole(top_k) and top_k >= 0)
        check_argument("top_k", top_k, fits, "a positive integer, or None for all tokens")
        fits = top_p is None or (_is_finite(top_p) and 0 <= top_p <= 1)
        check_argument("top_p", top_p, fits, "a number from 0 to 1, or None for all tokens")
        penalty = 1 if repetition_penalty is None else repetition_penalty
        fits = _is_finite(penalty) and penalty > 0
        check_argument("repetition_penalty", penalty, fits, "a positive number; 1 is no penalty")
        check_argument("seed", seed, seed is None or is_whole(seed), "an integer, or None")

        self._temperature, self._penalty = temperature and _bounded(temperature), _bounded(penalty)
        self._top_k, self._top_p = int(top_k or 0), 1.0 if top_p is None else float(top_p)
        self._penalized = np.unique(prompt) if penalty != 1 else None
        if temperature:
            # NumPy's generators take longer to import than several tokens take to compute.
            import random

            self._uniform = random.Random(None if seed is None else int(seed)).random

    def choose(self, logits: Array) -> int:
        """The next token, which from now on counts as repeated. It may overwrite `logits`."""
        logits = logits.astype(np.float32, copy=False)
        if (penalized := self._penalized) is not None:
            seen = logits[penalized]
            logits[penalized] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)
        # argmax takes a NaN for the largest.
        token = int(logits.argmax())
        if not math.isfinite(largest := logits.item(token)):
            raise ModelError(
                f"the model gave the logit {largest} for token {token}",
                hint="its weights are damaged, or it overflows its float type; export it again",
            )
        if self._temperature:
            token = self._drawn(logits, largest)
        if penalized is not None and token not in penalized:
            self._penalized = np.append(penalized, token)
        return token

    def _drawn(self, logits: Array, largest: float) -> int:
        tokens = None
        if 0 < self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - largest) / self._temperature)
        if self._top_p < 1:
            weights *= weights >= _least_of_nucleus(weights, self._top_p)
        # A block and then a place in it, because a running total over a vocabulary is slow.
        start = _BLOCK * self._place(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        place = start + self._place(weights[start : start + _BLOCK])
        return place if tokens is None else int(tokens[place])

    def _place(self, weights: Array) -> int:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted(self._uniform() * totals[-1], "right"))


def _least_of_nucleus(weights: Array, share: float) -> float:
    """The least of the fewest weights that make up this share of the total. The largest is 1."""
    total = float(weights.sum())
    # Smaller weights cannot add up to what is left out, so most need no sorting.
    heavy = np.sort(weights.compress(weights >= min((1 - share) * total / len(weights), 1)))[::-1]
    return float(heavy[heavy.cumsum(dtype=np.float64)[:-1].searchsorted(share * total)])
