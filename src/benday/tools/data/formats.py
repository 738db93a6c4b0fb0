"""A table from a file of any kind that holds one."""

from __future__ import annotations

import collections
import functools
import json
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import benday
from benday.extras import extra
from benday.tools.data.delimited import read_delimited
from benday.tools.data.reading import Reading, folded, listed, read_data_text, unreadable
from benday.tools.data.table import Table, objects
from benday.tools.feeds import Array

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")
"""Besides JSON lines, this admits a list of objects, and files that were joined."""


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in (*_DELIMITED, *_JSON, *_PARQUET, *_WORKBOOKS)


def kind_of(path: Path) -> str:
    """Of data: "images", "a table" or "arrays"."""
    if not path.exists():
        raise benday.InputError(f"there is no file {str(path)!r}", "check the path")
    if not path.is_dir():
        # NumPy's archives are known by their contents, under any name.
        has_arrays = path.suffix.lower() in (".npz", ".npy") or zipfile.is_zipfile(path)
        return "arrays" if has_arrays and not _is_table(path) else "a table"
    entries = sorted(each for each in path.glob("*") if not each.name.startswith("."))
    if (tables := [x.name for x in entries if _is_table(x)]) and not any(map(Path.is_dir, entries)):
        raise benday.InputError(
            f"{str(path)!r} is a folder, and holds the table(s) {listed(tables)}",
            hint="give one file; a folder is for images by class",
        )
    return "images"


def read_table(path: Path, usual: Collection[str], reading: Reading) -> Table:
    """`usual` are names that its columns are likely to have."""
    suffix = path.suffix.lower()
    if suffix in _DELIMITED:
        return read_delimited(path, usual, reading)
    if suffix in _JSON:
        return _read_json(path, reading)
    if suffix in _PARQUET:
        return _read_parquet(path)
    raise benday.InputError(
        f"{str(path)!r} is not named as a table that Benday reads",
        hint="save it, uncompressed, as .csv, .tsv, .parquet or .jsonl; or arrays as .npz",
    )


def _read_parquet(path: Path) -> Table:
    with extra("tables", "reading Parquet"):
        import pyarrow
        import pyarrow.parquet

    failures, mend = (OSError, pyarrow.ArrowException), "give a whole Parquet file"
    try:
        file = pyarrow.parquet.ParquetFile(path)
    except failures as error:
        raise unreadable(path, error, mend) from error
    # There pandas keeps the numbers that rows had before they were shuffled or filtered.
    names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]

    @functools.cache
    def cells(position: int) -> Array:
        try:
            column = file.read([names[position]]).column(0)
        except failures as error:
            raise unreadable(path, error, mend) from error
        if pyarrow.types.is_integer(column.type) or pyarrow.types.is_floating(column.type):
            return np.asarray(column.to_numpy())
        return objects(column.to_pylist())

    return Table(path, names, cells, np.arange(file.metadata.num_rows) + 1, "row")


def _read_json(path: Path, reading: Reading) -> Table:
    lines, rows, names = [], [], dict[str, str]()
    for line, row in _json_objects(path, read_data_text(path, reading.encoding)):
        lines.append(line)
        rows.append({names.setdefault(folded(key), key): value for key, value in row.items()})
    keys = list(names.values())
    if len(rows) == 1 and keys and all(isinstance(cell, dict) for cell in rows[0].values()):
        raise benday.InputError(
            f"{str(path)!r} has an object for each of {listed(keys)}, and not one for each row",
            hint='in pandas, save it by to_json(FILE, orient="records", lines=True)',
        )
    return Table(path, keys, lambda n: objects([row.get(keys[n]) for row in rows]), np.array(lines))


def _json_objects(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with the line on which it starts."""
    decoder, line, start, end = json.JSONDecoder(object_pairs_hook=_without_repeats), 1, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            row, end = decoder.raw_decode(text, start)
            if not isinstance(row, dict):
                raise ValueError(f"{row!r:.60} is no object")
            if len(set(map(folded, row))) < len(row):
                raise ValueError(f"two of the keys {list(row)!r:.80} differ only in case or spaces")
        except (ValueError, RecursionError) as error:
            raise benday.InputError(
                f"{str(path)!r}, line {line}: {error}",
                hint='write one JSON object on each line, such as {"text": "Hello"}',
            ) from None
        yield line, row


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The library would keep the last value and drop the others."""
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r} twice")
    return found
