"""The CSV file in which `fit` has a row for each step."""

from __future__ import annotations

import contextlib
import csv
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benday import files
from benday.errors import InputError

_OF_EVERY_STEP = ["step", "epoch", "loss", "rate"]


class Log:
    """Rows after the session's present step are dropped: a resumed run takes those steps again."""

    def __init__(self, path: Path, figures: Sequence[str], steps: int) -> None:
        """`figures` names what the last row of an epoch has besides."""
        self._path = path
        with self._reporting():
            path.parent.mkdir(parents=True, exist_ok=True)
            files.require_writable(path)
            columns, rows = self._read() if path.exists() else ([], [])
            kept = [row for row in rows if row["step"].isdecimal() and int(row["step"]) <= steps]
            # A kill may have torn the last row. Its step then comes before the one above it.
            if len(kept) > 1 and int(kept[-1]["step"]) <= int(kept[-2]["step"]):
                kept.pop()
            self._columns = list(dict.fromkeys([*(columns if kept else _OF_EVERY_STEP), *figures]))
            self._last: Mapping[str, Any] = kept[-1] if kept else {}
            header = self._line(dict(zip(self._columns, self._columns, strict=True)))
            text = b"".join([header, *map(self._line, kept)])
            if not path.exists() or path.read_bytes() != text:
                with files.replaced(path) as file:
                    file.write(text)
            self._end = len(text)

    def add(self, row: Mapping[str, Any]) -> None:
        self._write(row, self._end)

    def complete(self, step: int, figures: Mapping[str, float]) -> None:
        """Add an epoch's figures to the row of its last step."""
        if int(self._last.get("step", -1)) == step:
            self._write({**self._last, **figures}, self._end - len(self._line(self._last)))

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the rows of its steps."""
        with self._reporting(), self._path.open("r+b") as file:
            os.fsync(file.fileno())

    def _read(self) -> tuple[list[str], list[dict[str, str]]]:
        with self._path.open(newline="", encoding="utf-8", errors="replace") as file:
            reader = csv.DictReader(file)
            columns = list(reader.fieldnames or ())
            if columns[: len(_OF_EVERY_STEP)] == _OF_EVERY_STEP or not self._path.stat().st_size:
                return columns, list(reader)
        raise InputError(
            f"{str(self._path)!r} is no log of fit, and would be overwritten",
            hint="delete it, or give the log another name",
        )

    def _line(self, row: Mapping[str, Any]) -> bytes:
        line: bytes = csv.writer(_Encoder()).writerow(row.get(name) for name in self._columns)
        return line

    def _write(self, row: Mapping[str, Any], start: int) -> None:
        with self._reporting(), self._path.open("r+b") as file:
            file.seek(start)
            file.write(self._line(row))
            self._last, self._end = row, file.truncate()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, csv.Error) as error:
            raise InputError(
                f"cannot write the log {str(self._path)!r}: {error}",
                hint="check that it is a log, and that its folder is writable and has room",
            ) from error


class _Encoder:
    """`writerow` returns what its file's `write` does."""

    def write(self, line: str) -> bytes:
        return line.encode()
