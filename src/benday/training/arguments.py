"""Checks of the values that users give as settings."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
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


def number(what: str, value: Any, beyond: float = math.inf) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < beyond):
        limit = "" if beyond == math.inf else f" and below {beyond}"
        raise InputError(f"{what} must be a finite number of at least 0{limit}, not {value!r}")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        listed = " or ".join(f'"{choice}"' for choice in choices)
        raise InputError(f"{name} cannot be {value!r}", f"use {listed}")
    return value


def strings(name: str, value: Any) -> list[str]:
    """A lone string is a list of one, and None an empty one."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    listed = list(value) if is_list else [] if value is None else [value]
    for each in listed:
        if not isinstance(each, str):
            raise InputError(f"{name} holds {each!r}", hint="give a list of strings")
    return listed


def signed_seed(seed: Any) -> int:
    """As a signed 64-bit number."""
    return (whole("seed", seed, -(2**63)) + 2**63) % 2**64 - 2**63


def largest_norm(clip_norm: Any) -> float | None:
    if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and float(clip_norm) > 0):
        raise InputError(f"clip_norm cannot be {clip_norm!r}", "give a positive number, or None")
    return None if clip_norm is None else float(clip_norm)
