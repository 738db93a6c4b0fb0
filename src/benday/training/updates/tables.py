"""The gradient of a table that is only looked up, as the rows that a batch read."""

from __future__ import annotations

from typing import NamedTuple

from benday import ops
from benday.autodiff.sums import Gradient
from benday.ir.dimensions import nominal, product
from benday.ir.graph import Tensor
from benday.ir.types import INT64
from benday.ops.apply import apply
from benday.ops.indexing import FIRST_EQUAL
from benday.ops.sparse import Gathered

_SMALL_TABLE = 1 << 14
"""Rows. An open number of lookups is not taken to be more than this."""


class Lookups(NamedTuple):
    """Which row of a table each lookup read. Rows lie along `axis`, and may repeat."""

    axis: int
    ids: Tensor
    first: Tensor
    """For each lookup, the first one of the same row."""
    read: Tensor | None
    """False for a row that only branches and trips which did not run would have read."""

    @property
    def tensors(self) -> list[Tensor]:
        return [self.ids, self.first, *([] if self.read is None else [self.read])]

    def spread(self, sums: Tensor) -> Tensor:
        """Give every lookup its row's sum, so that all of them write back the same numbers."""
        return ops.take(sums, self.first, checked=False)

    def take(self, table: Tensor) -> Tensor:
        return ops.move_axis(ops.take(table, self.ids, self.axis, checked=False), self.axis, 0)

    def put(self, table: Tensor, rows: Tensor) -> None:
        rows = ops.move_axis(rows, 0, self.axis)
        ops.put(table, self.ids, rows, self.axis, checked=False, inplace=True)


def by_rows(gradient: Gradient, always: bool) -> tuple[Tensor, Lookups] | None:
    """A row for each lookup: the whole sum for the first of its row, and zeros for the others.

    None if more than whole rows were read or, unless `always`, if the table is no larger than that.
    """
    table = gradient.like
    terms = [term for term in gradient.sparse if isinstance(term, Gathered)]
    axes = {_axis_of_rows(term, table) for term in terms}
    if len(terms) < len(gradient.terms) or len(axes) != 1 or (axis := axes.pop()) is None:
        return None
    values, numbers, read = (ops.concat(parts) for parts in zip(*map(_flattened, terms)))
    count = table.shape[axis]
    if count == 0 or (not always and nominal(count) <= min(nominal(numbers.size), _SMALL_TABLE)):
        return None
    ids = ops.minimum(ops.maximum(ops.where(numbers < 0, numbers + count, numbers), 0), count - 1)
    first = apply(FIRST_EQUAL, ids)

    def merged(x: Tensor) -> Tensor:
        return ops.put(x.graph.zeros(*x.type), first, x, reduction="add", checked=False)

    if all(term.read is None for term in terms):
        return merged(values), Lookups(axis, ids, first, None)
    any_read = ops.take(merged(read), first, checked=False)
    return merged(values), Lookups(
        axis, ids, first, ops.unsqueeze(any_read, [*range(1, table.rank)])
    )


def _axis_of_rows(term: Gathered, table: Tensor) -> int | None:
    followed = [axis for axis in term.follows if axis is not None]
    if len(term.indices) != 1 or len(set(followed)) < len(followed):
        return None
    index, axis = _in_rank(term.indices[0], term), term.follows.index(None)
    row = [n for each, n in enumerate(table.shape) if each != axis]
    whole = all(term.values.shape[a] == n and index.shape[a] == 1 for a, n in zip(followed, row))
    return axis if whole else None


def _in_rank(x: Tensor, term: Gathered) -> Tensor:
    return ops.reshape(x, (*[1] * (term.values.rank - x.rank), *x.shape))


def _flattened(term: Gathered) -> tuple[Tensor, Tensor, Tensor]:
    """The values, indices and marks, each with one leading axis for the lookups."""
    shape, followed = term.values.shape, [axis for axis in term.follows if axis is not None]
    free = [axis for axis in range(len(shape)) if axis not in followed]
    count = product(shape[axis] for axis in free)

    def vector(x: Tensor) -> Tensor:
        each = ops.broadcast(x, [1 if axis in followed else n for axis, n in enumerate(shape)])
        return ops.reshape(each, [count])

    values = ops.transpose(term.values, [*free, *followed])
    return (
        ops.reshape(values, [count, *(shape[axis] for axis in followed)]),
        vector(ops.cast(term.indices[0], INT64)),
        vector(term.read or values.graph.constant(True)),
    )
