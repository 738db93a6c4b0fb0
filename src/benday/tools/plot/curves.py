"""A run's numbers, from the log of `fit`."""

from __future__ import annotations

import contextlib
import csv
from array import array
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benday.tools.data.reading import unreadable

Numbers = NDArray[np.float64]

_HEADER = b"step,epoch,loss,rate"


class Curve(NamedTuple):
    steps: Numbers
    values: Numbers


def is_log(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER
    return False


def read_curves(log: Path, steps: Container[int]) -> dict[str, Curve]:
    """By its name, each column that has a number at any of these steps."""
    try:
        with log.open(newline="", encoding="utf-8", errors="replace") as file:
            rows = csv.reader(file)
            names = next(rows, [])[2:]
            points = [array("d") for _ in names]
            for row in rows:
                with contextlib.suppress(ValueError):
                    step, _epoch, *cells = row
                    if int(step) in steps:
                        for column, cell in zip(points, cells):
                            if cell:
                                column.extend((int(step), float(cell)))
    except (OSError, csv.Error) as error:
        raise unreadable(log, error, "the plot is drawn from it, so leave it in place") from error
    return {name: Curve(*np.reshape(x, (-1, 2)).T) for name, x in zip(names, points) if x}
