"""Checks of the numbers that users give as settings."""

from __future__ import annotations

import numbers
from typing import Any

from benday.errors import InputError


def whole(name: str, value: Any, least: int) -> int:
    # Not by math.floor, which takes a NumPy integer through a float and so rounds a large one.
    is_whole = isinstance(value, numbers.Integral) or (
        isinstance(value, numbers.Real) and float(value).is_integer()
    )
    if not is_whole or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name} cannot be {value!r}", f"give a whole number of at least {least}")
    return int(value)
