"""Operators on the characters of strings."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from benday.errors import ModelError, ShapeError
from benday.ir.types import BOOL, INT64, STRING, Array
from benday.machine import require_memory
from benday.onnx_io.importer.registry import runs_on_text
from benday.onnx_io.lowerings.common import check_choice
from benday.onnx_io.lowerings.string_tensors import broadcast, check_text
from benday.onnx_io.objects import strings
from benday.onnx_io.patterns import Pattern

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _padded(rows: Sequence[Sequence[str]], shape: Sequence[int], filler: str) -> Array:
    width = max(map(len, rows), default=0)
    require_memory(len(rows) * width * STRING.itemsize, "the padded tokens")
    result = np.full((len(rows), width), filler, STRING)
    for target, row in zip(result, rows):
        target[: len(row)] = row
    return result.reshape(*shape, width)


@runs_on_text("StringConcat")
def string_concat(left: Array, right: Array) -> Array:
    check_text(left, right)
    return np.asarray(np.add(*broadcast(left, right)), STRING)


@runs_on_text("StringSplit")
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    check_text(x)
    rows = [_pieces(text, delimiter, maxsplit) for text in x.ravel().tolist()]
    return _padded(rows, x.shape, ""), np.array(list(map(len, rows)), INT64).reshape(x.shape)


def _pieces(text: str, delimiter: str, most: int) -> list[str]:
    """To ONNX Runtime only the space is whitespace, and an empty string has no piece."""
    if delimiter:
        return text.split(delimiter, most) if text else []
    if not (text := text.strip(" ")):
        return []
    return re.split(" +", text, maxsplit=max(most, 0)) if most else [text]


def _lower(text: str) -> str:
    """Case changes one character at a time, as in C: no context counts, and no length changes."""
    return text.lower() if text.isascii() else "".join(each.lower()[0] for each in text)


def _upper(text: str) -> str:
    if text.isascii():
        return text.upper()
    return "".join(x if len(upper := x.upper()) > 1 else upper for x in text)


@runs_on_text("StringNormalizer", prepares=True)
def string_normalizer(
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Callable[[Array], Array]:
    changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": _lower, "UPPER": _upper}
    check_choice("case_change_action", case_change_action, changes)
    key = changes["NONE" if is_case_sensitive or not stopwords else "LOWER"]
    stopped = frozenset(map(key, stopwords))
    return functools.partial(_normalized, stopped, key, changes[case_change_action])


def _normalized(
    stopped: frozenset[str], key: Callable[[str], str], change: Callable[[str], str], x: Array
) -> Array:
    check_text(x)
    if not x.ndim or x.shape[:-1] not in ((), (1,)):
        raise ShapeError(f"the strings must have the shape [C] or [1, C], not {list(x.shape)}")
    kept = [change(text) for text in x.ravel().tolist() if key(text) not in stopped]
    return strings(kept or [""], (*x.shape[:-1], -1))


@runs_on_text("RegexFullMatch", prepares=True)
def regex_full_match(*, pattern: str = "") -> Callable[[Array], Array]:
    return functools.partial(_full_matches, Pattern(pattern))


def _full_matches(pattern: Pattern, x: Array) -> Array:
    check_text(x)
    return np.fromiter(map(pattern.matches_all, x.ravel().tolist()), BOOL).reshape(x.shape)


@runs_on_text("Tokenizer", domain="com.microsoft", prepares=True)
def tokenizer(
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Callable[[Array], Array]:
    # It has no schema that would have checked these.
    texts = [pad_value, tokenexp, *(separators if isinstance(separators, list | tuple) else [0])]
    if not all(isinstance(x, str) for x in texts) or {type(mark), type(mincharnum)} != {int}:
        raise ModelError(
            "an attribute has the wrong type",
            hint="mark and mincharnum are integers, separators a list of strings, the rest strings",
        )
    if not (separators or tokenexp):
        raise ModelError("it needs the attribute 'separators' or 'tokenexp'")
    if mincharnum < 1:
        raise ModelError(f"mincharnum is {mincharnum}, but must be positive")
    split: Callable[[str], list[str]]
    if list(separators) == [""] or (not separators and tokenexp == "."):
        if mincharnum > 1:
            raise ModelError(f"mincharnum is {mincharnum}, but its tokens are single characters")
        split = list
    elif separators:
        split = functools.partial(_between, list(map(Pattern, separators)), mincharnum)
    else:
        split = functools.partial(Pattern(tokenexp).tokens, shortest=mincharnum)
    return functools.partial(_tokens, split, bool(mark), pad_value)


def _between(separators: Sequence[Pattern], shortest: int, text: str) -> list[str]:
    tokens = [text]
    for separator in separators:
        pieces = [piece for token in tokens for piece in separator.split(token)]
        tokens = [piece for piece in pieces if len(piece) >= shortest]
    return tokens


def _tokens(split: Callable[[str], list[str]], mark: bool, filler: str, x: Array) -> Array:
    check_text(x)
    if x.ndim not in (1, 2):
        raise ShapeError(f"the strings must have rank 1 or 2, but have the shape {list(x.shape)}")
    if not x.size:
        return x
    rows = list(map(split, x.ravel().tolist()))
    if mark and any(rows):
        rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
    return _padded(rows, x.shape, filler)
