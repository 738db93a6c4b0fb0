"""Named columns of cells, each of which knows its place in a file."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

import benday
from benday.tools.data.reading import Reading, folded, listed
from benday.tools.feeds import Array


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    names: Sequence[str]
    cells: Callable[[int], Array]
    """A column by its position: strings, numbers, or objects with None for a missing one."""
    places: Array
    """The number of each row's line, or of the row itself."""
    unit: str = "line"
    delimiter: str | None = None

    def __post_init__(self) -> None:
        if not len(self):
            raise benday.InputError(f"{str(self.path)!r} has no rows", "give at least one")

    def __len__(self) -> int:
        return len(self.places)

    @functools.cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(folded(name), []).append(position)
        return positions

    def __contains__(self, name: str) -> bool:
        return folded(name) in self._positions

    def position(self, name: str) -> int:
        """Case and spaces count only between columns that differ in nothing else."""
        alike = self._positions.get(folded(name), [])
        found = [each for each in alike if self.names[each] == name] or alike
        if not found:
            raise benday.InputError(
                f"{str(self.path)!r} has no column {name!r}", f"it has {listed(self.names)}"
            )
        if len(found) > 1:
            raise benday.InputError(
                f"{str(self.path)!r} has {len(found)} columns named {name!r}", "rename all but one"
            )
        return found[0]

    def column(self, name: str) -> Array:
        return self.cells(self.position(name))

    def others(self, names: Iterable[str]) -> list[str]:
        taken = set(map(self.position, names))
        return [name for position, name in enumerate(self.names) if position not in taken]

    def where(self, row: int) -> str:
        return f"{str(self.path)!r}, {self.unit} {self.places[row]}"

    def fault(self, row: int, name: str, cause: str, hint: str) -> benday.Error:
        cell = self.column(name)[row : row + 1].tolist()[0]
        return benday.InputError(f"{self.where(row)}: {name!r} is {cell!r:.80}, {cause}", hint)

    def complete(self, names: Sequence[str], reading: Reading) -> Self:
        """With a value in each of these columns."""
        empty = {name: gaps for name in names if (gaps := _missing(self.column(name))).any()}
        if not empty:
            return self
        incomplete = np.logical_or.reduce(list(empty.values()))
        first, count = int(incomplete.argmax()), int(incomplete.sum())
        name = next(name for name, gaps in empty.items() if gaps[first])
        cause = f"{self.where(first)}: {name!r} is empty"
        if not reading.skip_incomplete or count == len(self):
            raise benday.InputError(
                f"{cause} ({count} of {len(self)} rows lack a value)",
                hint="fill it in, or leave such rows out with --skip-incomplete",
            )
        reading.notes.append(f"left out {count} incomplete row(s); the first is {cause}")
        return dataclasses.replace(
            self, cells=lambda n: self.cells(n)[~incomplete], places=self.places[~incomplete]
        )


def objects(values: Sequence[Any]) -> Array:
    """One element for each value, though they be lists."""
    return np.fromiter(values, object, len(values))


def _missing(cells: Array) -> Array:
    if cells.dtype.kind == "T":
        return np.asarray((cells == "") | np.strings.isspace(cells))
    if cells.dtype.kind != "O":
        return np.asarray(cells != cells)
    gaps = (not x.strip() if isinstance(x, str) else x is None or x != x for x in cells)
    return np.fromiter(gaps, bool, len(cells))
