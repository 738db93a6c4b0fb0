"""Reductions of many ranges of one tensor's rows at once, in time linear in the rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benday import ops
from benday.ir.dimensions import Dim
from benday.ir.graph import Tensor
from benday.ir.types import INT64
from benday.onnx_io.importer.registry import without_rounding
from benday.ops.elementwise import to_compute_type
from benday.ops.indexing import Combine


@dataclass(eq=False)
class Bags:
    """Ranges of `length` rows, from `starts` up to `ends`. A run fails if two of them overlap."""

    starts: Tensor
    ends: Tensor
    length: Dim
    kept: Tensor | None = None
    """For each row, whether it belongs to the range in which it lies."""

    @property
    def count(self) -> Dim:
        return self.starts.size

    @functools.cached_property
    def positions(self) -> Tensor:
        return ops.iota(self.starts.graph, self.length)

    @functools.cached_property
    def owners(self) -> Tensor:
        """For each row its bag, or `count` if it is in none."""
        covers = self._spread(ops.cast(self.starts < self.ends, INT64))
        owned = covers > 0 if self.kept is None else (covers > 0) & self.kept
        owners = self._spread(ops.iota(self.starts.graph, self.count))
        owners = ops.where(owned, owners, self.count)
        return ops.require(owners, covers <= 1, "two bags overlap; their offsets must not decrease")

    @functools.cached_property
    def owned(self) -> Tensor:
        return self.owners < self.count

    @functools.cached_property
    def sizes(self) -> Tensor:
        return self._combined(ops.cast(self.owned, INT64), "add", 0)

    def reduce(self, operator: str, rows: Tensor) -> Tensor:
        """A row for each bag, by one of the `REDUCTIONS`."""

        def reduced(rows: Tensor) -> Tensor:
            return ops.cast(REDUCTIONS[operator](self, to_compute_type(rows)), rows.dtype)

        return without_rounding(reduced)(rows)

    def _spread(self, values: Tensor) -> Tensor:
        """For each row, the sum of the values of the ranges in which it lies."""
        values = ops.where(self.starts < self.ends, values, 0)
        steps = values.graph.zeros(INT64, (self.length + 1,))
        steps = ops.put(steps, self.starts, values, reduction="add", checked=False)
        steps = ops.put(steps, self.ends, -values, reduction="add", checked=False)
        return ops.slice(ops.cumsum(steps, 0), [0], [self.length])

    def _combined(self, rows: Tensor, how: Combine, start: float | Dim) -> Tensor:
        """The rows of no bag go to a further one, which is dropped."""
        totals = ops.add(rows.graph.zeros(rows.dtype, (self.count + 1, *rows.shape[1:])), start)
        totals = ops.put(totals, self.owners, rows, reduction=how, checked=False)
        return ops.slice(totals, [0], [self.count])

    def _sum(self, rows: Tensor) -> Tensor:
        return self._combined(rows, "add", 0)

    def _mean(self, rows: Tensor) -> Tensor:
        """ONNX leaves the mean of nothing undefined. PyTorch gives 0."""
        divisors = ops.cast(ops.maximum(self.sizes, 1), rows.dtype)
        return self._sum(rows) / leading(divisors, rows.rank)

    def _max(self, rows: Tensor) -> Tensor:
        """Of equal elements the first gets the gradient, as in PyTorch."""
        values = ops.stop_gradient(rows)
        peaks = self._combined(values, "max", -np.inf)
        if self.length == 0 or self.count == 0:
            return peaks
        wins = ops.equal(values, ops.take(peaks, self.owners, checked=False))
        wins |= ~ops.equal(values, values)
        places = ops.where(wins, leading(self.positions, rows.rank), self.length)
        first = self._combined(places, "min", self.length)
        chosen = ops.take_along_axis(rows, first, 0, checked=False)
        return ops.where(first < self.length, chosen, peaks)


REDUCTIONS: dict[str, Callable[[Bags, Tensor], Tensor]] = {
    "ReduceSum": Bags._sum,
    "ReduceMean": Bags._mean,
    "ReduceMax": Bags._max,
}


def leading(x: Tensor, rank: int) -> Tensor:
    """`x` with axes of one element after its first, so that it has this rank."""
    ones = (1,) * (rank - x.rank)
    return ops.reshape(x, (x.shape[0], *ones, *x.shape[1:])) if ones else x
