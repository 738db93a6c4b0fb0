"""CSV and its relatives, as spreadsheets and people write them."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import benday
from benday.tools.data.reading import Reading, folded, listed, read_data_text
from benday.tools.data.table import Table
from benday.tools.feeds import Array

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 100
_CELLS_AT_ONCE = 1 << 18
"""Python's strings take several times the memory of NumPy's."""
_INDEX = re.compile(r"(unnamed: \d+)?")
"""What pandas and R call a column of row numbers."""


class _Header(NamedTuple):
    cells: list[str]
    delimiter: str
    last_line: int

    @property
    def names(self) -> set[str]:
        return {name for name in map(folded, self.cells) if not _INDEX.fullmatch(name)}


def read_delimited(path: Path, usual: Collection[str], reading: Reading) -> Table:
    """The header, and so the delimiter, is known by the options' names and the `usual` ones."""
    text = read_data_text(path, reading.encoding)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    header = _find_header(path, text, set(map(folded, usual)), reading)
    try:
        grid, places = _read_grid(path, text, header, csv.QUOTE_MINIMAL)
    except _QuoteError as error:
        if header.delimiter != "\t":
            raise
        # Tab-separated values have no quoting by their definition, though spreadsheets add it.
        grid, places = _read_grid(path, text, header, csv.QUOTE_NONE)
        reading.notes.append(f"quotes are read as part of the text, because of {error.message}")
    named = [n for n, name in enumerate(header.cells) if not _INDEX.fullmatch(folded(name))]
    for position in sorted(set(range(len(header.cells))) - set(named)):
        if (filled := np.strings.strip(grid[:, position]) != "").any():
            if position > named[-1]:
                raise _too_long(path, places[filled.argmax()], header)
            reading.notes.append(f"column {position + 1} of {str(path)!r} has no name: left out")
    names = [header.cells[position].strip() for position in named]
    return Table(path, names, lambda n: grid[:, named[n]], places, delimiter=header.delimiter)


class _QuoteError(benday.InputError):
    pass


def _lines(text: str) -> Iterator[str]:
    """`str.splitlines` would also split at form feeds and Unicode's separators."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _find_header(path: Path, text: str, usual: set[str], reading: Reading) -> _Header:
    """The first row with the most given names, and then the most usual ones."""
    if "\0" in text[:2]:
        raise benday.InputError(
            f"{str(path)!r}, line 1: there are zero bytes, which no table in this encoding has",
            hint="save the file as CSV in UTF-8, or name its encoding, as in --encoding utf-16-le",
        )
    given = set(map(folded, [*reading.targets, *reading.texts, *reading.features]))

    def rank(row: _Header) -> tuple[int, ...]:
        names = row.names
        known = len(names & (given | usual))
        # A lone cell is more likely a title, unless it is a known name: that may head one column,
        # whose texts have commas and such names.
        is_likely = len(names) > 1 or len(row.cells) == known
        return len(names & given), known, is_likely, -row.last_line, len(names)

    if not (rows := [row for row in _first_rows(path, text) if row.names]):
        raise benday.InputError(f"{str(path)!r} is empty", "give a header and at least one row")
    header = max(rows, key=rank)
    above = [x for x in rows if x.delimiter == header.delimiter and x.last_line < header.last_line]
    wide = [row for row in above if len(row.names) >= len(header.names)]
    # A row of data may have a usual name for a value, such as the class "text".
    if wide and not (header.names & given or header.names <= usual):
        raise benday.InputError(
            f"{str(path)!r}: the header may be line {wide[0].last_line}, {listed(wide[0].cells)}, "
            f"or line {header.last_line}, {listed(header.cells)}",
            hint="name one of its columns with --target or --text",
        )
    if above:
        reading.notes.append(
            f"left out what is above the header, line {header.last_line} of {str(path)!r}"
        )
    return header


def _first_rows(path: Path, text: str) -> Iterator[_Header]:
    """As each delimiter would split them."""
    likeliest = "\t" if path.suffix.lower() in (".tsv", ".tab") else ","
    for delimiter in dict.fromkeys(likeliest + _DELIMITERS):
        rows = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            for cells in itertools.islice(rows, _MOST_TITLE_ROWS):
                yield _Header(cells, delimiter, rows.line_num)


def _read_grid(path: Path, text: str, header: _Header, quoting: Any) -> tuple[Array, Array]:
    width, chunks, places = len(header.cells), [], list[int]()
    rows = _rows(path, text, header, quoting)
    while chunk := list(itertools.islice(rows, _CELLS_AT_ONCE // width + 1)):
        lines, cells = zip(*chunk)
        chunks.append(np.array(cells, np.dtypes.StringDType()))
        places += lines
    if not chunks:
        raise benday.InputError(
            f"{str(path)!r} has no rows after its header, {listed(header.cells)}",
            hint="give at least one",
        )
    return np.concatenate(chunks), np.array(places)


def _rows(path: Path, text: str, header: _Header, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """Each with its first line, and with as many cells as the header."""
    lines, width = _lines(text), len(header.cells)
    *_, written = itertools.islice(lines, header.last_line)
    # Elsewhere a leading space may be meant, as that of a completion is.
    spaced = f"{header.delimiter} " in written
    rows = csv.reader(
        lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=spaced, strict=True
    )
    names = [folded(name) for name in header.cells]
    while True:
        line = header.last_line + rows.line_num + 1
        try:
            cells = next(rows, None)
            if cells and header.last_line + rows.line_num > line and _swallows_rows(cells, header):
                raise csv.Error
        except csv.Error:
            raise _QuoteError(
                f"{str(path)!r}, line {line}: a cell starts with a quote and does not end with one",
                hint='put the whole cell in quotes, and double each one inside it: "a ""b"" c"',
            ) from None
        if cells is None:
            return
        if "".join(cells[width:]).strip():
            raise _too_long(path, line, header)
        cells = cells[:width] + [""] * (width - len(cells))
        # Files that were joined repeat their header.
        is_header = width > 1 and all(folded(x) == name for x, name in zip(cells, names))
        if any(map(str.strip, cells)) and not is_header:
            yield line, cells


def _swallows_rows(cells: list[str], header: _Header) -> bool:
    """Between tabs, one row's stray quote may be closed by a later row's."""
    tabs = {line.count("\t") for line in "\t".join(cells).split("\n")}
    return header.delimiter == "\t" and tabs == {len(header.cells) - 1} != {0}


def _too_long(path: Path, line: int, header: _Header) -> benday.Error:
    names = [name for name in header.cells if name.strip()]
    return benday.InputError(
        f"{str(path)!r}, line {line}: there are more cells than the header on line "
        f"{header.last_line} has names: {listed(names)}",
        hint=f"put quotes around a cell that has {header.delimiter!r} in it; if that line is not "
        "the header, name a column with --target",
    )
