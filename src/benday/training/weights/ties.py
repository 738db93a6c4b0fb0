"""Embedding tables that an exporter copied for the output product, and their use as one weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benday.ir.graph import Graph, Op
from benday.ir.types import Array
from benday.ops.views import TRANSPOSE
from benday.training.weights import contents


class Tie(NamedTuple):
    """How a copy is made from the table."""

    table: str
    order: tuple[int, int]


def find(
    tables: Sequence[str], matrices: Sequence[str], value: Callable[[str], Array]
) -> dict[str, Tie]:
    """The matrices that have a table's bits. Only equal fillings, such as zeros, are by chance."""
    found: dict[str, Tie] = {}
    for table in tables:
        rows = value(table)
        if rows.ndim != 2 or contents.is_uniform(rows):
            continue
        for name in (x for x in matrices if x not in tables):
            for order in (1, 0), (0, 1):
                if same_bits(value(name), rows.transpose(order)):
                    found.setdefault(name, Tie(table, order))
    return found


def same_bits(first: Array, second: Array) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    bits = f"u{first.itemsize}"
    return all(np.array_equal(a.view(bits), b.view(bits)) for a, b in zip(first, second))


def with_copies(values: Mapping[str, Array], ties: Mapping[str, Tie]) -> dict[str, Array]:
    """These values, and those that the copies of their tables have."""
    return {**values, **{x: values[table].transpose(order) for x, (table, order) in ties.items()}}


def apply(main: Graph, ties: Mapping[str, Tie]) -> None:
    """Turn each copy, which was lowered as a variable, into a view of its table."""
    for name, (table, order) in ties.items():
        copy = main.variables.pop(name)
        copy.role, copy.data = "result", None
        main.ops.insert(0, Op(TRANSPOSE, [main.variables[table]], [copy], {"order": order}))
