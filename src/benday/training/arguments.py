"""Checks of the values that users give as settings."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benday.errors import InputError


def unwrapped(value: Any) -> Any:
    """The number in an array without axes, or in a scalar that `numbers` does not know."""
    return value.item() if getattr(value, "shape", None) == () else value


def _is_whole(value: Any) -> bool:
    # Not by math.floor, which takes a NumPy integer through a float and so rounds a large one.
    if isinstance(value, numbers.Integral):
        return not isinstance(value, bool)
    return isinstance(value, numbers.Real) and float(value).is_integer()


def integer(name: str, value: Any) -> int:
    value = unwrapped(value)
    if not (_is_whole(value) and -(2**63) <= int(value) < 2**63):
        raise InputError(f"{name} cannot be {value!r}", "give a whole number that fits int64")
    return int(value)


def whole(name: str, value: Any, least: int) -> int:
    if not _is_whole(value) or int(value) < least:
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


def rereadable(names: Sequence[str] | None) -> Sequence[str] | None:
    """An iterator, such as a generator, would be empty for its second reader."""
    return list(names) if isinstance(names, Iterator) else names


def signed_seed(seed: Any) -> int:
    """As a signed 64-bit number."""
    return (whole("seed", seed, -(2**63)) + 2**63) % 2**64 - 2**63


def largest_norm(clip_norm: Any) -> float | None:
    if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and float(clip_norm) > 0):
        raise InputError(f"clip_norm cannot be {clip_norm!r}", "give a positive number, or None")
    return None if clip_norm is None else float(clip_norm)
