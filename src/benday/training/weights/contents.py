"""Values that a formula made, and no training or initialization would."""

from __future__ import annotations

import numpy as np

from benday.ir.types import FLOAT64, Array

_FORBIDDING = 100
"""Added to a score, minus this much hides it from a softmax. Swin's masks use no more."""
_SAMPLE = 64


def long_axes(array: Array) -> int:
    return sum(extent > 1 for extent in array.shape)


def is_uniform(array: Array) -> bool:
    return all((part == array.flat[:1]).all() for part in (array.flat[:_SAMPLE], array))


def is_mask(array: Array) -> bool:
    """A matrix of zeros and one other value, which keeps or hides what it is combined with."""
    if long_axes(array) < 2 or len(set(array.flat[:_SAMPLE].tolist())) > 2:
        return False
    others = array[array != 0]
    if not 0 < others.size < array.size or not is_uniform(others):
        return False
    return float(others[0]) == 1 or abs(float(others[0])) >= _FORBIDDING


def is_falling(array: Array) -> bool:
    """A vector of positive numbers, each less than the last."""
    if long_axes(array) != 1:
        return False
    vector = array.ravel()
    return bool(vector[-1] > 0 and (vector[1:] < vector[:-1]).all())


def has_even_steps(array: Array) -> bool:
    """A table whose rows grow by the same amounts from each to the next."""
    rows = _table(array)[:_SAMPLE].astype(FLOAT64)
    if len(rows) < 3 or not np.isfinite(rows).all():
        return False
    steps = np.diff(rows, axis=0)
    return bool(abs(steps - steps[0]).max() < _tolerance(array) * abs(steps[0]).max())


def is_sinusoidal(array: Array) -> bool:
    """A table of sines or cosines of the position, at several frequencies."""
    table = _table(array)
    return bool(table.size) and any(_oscillates(x, _tolerance(array)) for x in (table, table.T))


def _table(array: Array) -> Array:
    """Its first matrix, without the axes of length 1. It is empty if there is none."""
    if long_axes(array) < 2 or not array.size:
        return np.empty((0, 0))
    table: Array = array.squeeze()[(0,) * (long_axes(array) - 2)]
    return table


def _tolerance(array: Array) -> float:
    # A sum of bfloat16 values near 1 is as uncertain as the second.
    return 1e-3 if array.itemsize >= 4 else 2**-5


def _oscillates(table: Array, tolerance: float) -> bool:
    # The last rows, since one of the first may be zeroed for padding.
    rows = table[-_SAMPLE:].astype(FLOAT64)
    if len(rows) < 4 or not (abs(rows).max() < 2 and abs(rows[1:-1]).max() > 0.8):
        return False
    # sin(w (t - 1)) + sin(w (t + 1)) = 2 cos(w) sin(w t), for any phase.
    middle, sums = rows[1:-1], rows[:-2] + rows[2:]
    energy = (middle * middle).sum(0)
    factors = (middle * sums).sum(0) / np.where(energy > 0, energy, 1)
    fits = abs(sums - factors * middle).max() < tolerance
    return bool(fits and abs(factors).max() < 2.5 and np.ptp(factors[energy > 0]) > 0.1)
