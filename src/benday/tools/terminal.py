"""Output for people and for scripts. Text from a model is never markup or a control sequence."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

import benday

_REORDERING = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
"""The classes of the characters that change the order in which others are shown."""


def printable(text: object) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def say(line: str = "") -> None:
    _print(printable(line))


def complain(lines: str) -> None:
    """Never fails, since there is nowhere left to say so."""
    # A closed stream is None, for which print would take the standard output.
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(*map(printable, lines.split("\n")), sep="\n", file=sys.stderr)


def print_prose(pieces: Iterable[str]) -> None:
    """Each piece as it comes. Lines, tabs, and the spaces and joiners of any script stay."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    for piece in pieces:
        text = "".join(repr(char)[1:-1] if _is_control(char) else char for char in piece)
        _print(text.encode(encoding, "backslashreplace").decode(encoding), end="")
    _print("")


def _is_control(char: str) -> bool:
    reorders = unicodedata.bidirectional(char) in _REORDERING
    return reorders or (unicodedata.category(char) == "Cc" and char not in "\n\t")


def _print(text: str, end: str = "\n") -> None:
    try:
        print(text, end=end, flush=True)
    except OSError as error:
        raise lost_output(error) from error


def lost_output(error: OSError) -> benday.Error:
    return benday.InputError(
        f"cannot write the standard output: {error.strerror}",
        hint="send it to a disk that has room, or to a program that reads all of it",
    )


def flush_or_discard(stream: TextIO | None) -> None:
    """Python flushes at exit, where a failure prints a traceback and changes the exit status."""
    if stream is None:
        return
    try:
        stream.flush()
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def print_table(rows: Iterable[Sequence[object]], numbers: int = 0) -> None:
    """Indented columns, the first `numbers` of them set flush right. No cell is cut short."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        padded = [
            cell.rjust(width) if column < numbers else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths))
        ]
        _print("  " + "  ".join(padded).rstrip())


def print_json(document: dict[str, Any]) -> None:
    _print(json.dumps({"version": 1, **_finite(document)}, indent=2))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def kind_of(error: benday.Error) -> str:
    """The name of its public class, which a script can rely on."""
    return next(each.__name__ for each in type(error).__mro__ if each.__name__ in benday.__all__)


def describe_error(error: benday.Error) -> dict[str, str | None]:
    return {"type": kind_of(error), "message": error.message, "hint": error.hint}


@contextlib.contextmanager
def working(activity: str) -> Iterator[None]:
    """A spinner, on a terminal only."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    from rich.console import Console

    with Console(stderr=True).status(activity):
        yield


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ["us", "ms", "s"])


def size(count: int) -> str:
    return _scaled(count, 1024, ["B", "KiB", "MiB", "GiB"])


def _scaled(value: float, step: int, units: list[str]) -> str:
    while value >= step and len(units) > 1:
        value, units = value / step, units[1:]
    return f"{value:.0f} {units[0]}" if value >= 100 else f"{value:.3g} {units[0]}"


def shape_text(shape: Iterable[object]) -> str:
    return "[" + ", ".join("?" if extent is None else str(extent) for extent in shape) + "]"
