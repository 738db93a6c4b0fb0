"""How the axes of a shape are shared out among blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from benday.codegen.indices import Index, unravel
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Dim, Shape, bounds, nominal, product

WARP = 32
"""Threads."""


class Axes(NamedTuple):
    """Some axes of a shape, from outermost to innermost, which one flat position counts through."""

    shape: Shape
    axes: Sequence[int]

    @property
    def size(self) -> Dim:
        return product(self.shape[axis] for axis in self.axes)

    def at(self, position: Dim, others: Index | None = None) -> list[Dim]:
        """The whole index. On the other axes it is that of `others`, or 0."""
        extents = [self.shape[axis] for axis in self.axes]
        own = {} if 0 in extents else dict(zip(self.axes, unravel(position, extents)))
        return [own.get(axis, i) for axis, i in enumerate(others or [0] * len(self.shape))]


def power_of_two(number: int) -> int:
    """The least that is no smaller."""
    return 1 << max(number - 1, 0).bit_length()


def covering(extent: Dim, most: int) -> int:
    """A block's length along an axis: `most`, unless less always covers the extent."""
    return min(power_of_two(bounds(extent)[1]), max(most, 1))


def filling(count: Dim, least: int, most: int, target: CudaTarget) -> int:
    """How many of `count` items a block takes: fewer where multiprocessors would be left idle."""
    share = power_of_two(nominal(count) // (2 * target.multiprocessors))
    return covering(count, min(max(share, least), most))


def warps_for(elements: int) -> int:
    """Four elements or more for each thread, so that it can load 16 bytes at once."""
    return max(min(elements // (4 * WARP), 4), min(elements // (16 * WARP), 16), 1)
