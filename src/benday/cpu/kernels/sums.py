"""Long sums of floats, in blocks, so that their error does not grow with their length.

Where blocks begin follows from shapes alone, so the bits are the same on any number of threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from benday.cpu.codegen.builder import Code, Routine, Variable
from benday.cpu.codegen.values import POINTER, Value
from benday.cpu.kernels.tile import TileArguments
from benday.ir.dimensions import Dim, bounds, ceiling_divide, maximum, minimum
from benday.ir.types import FLOAT64, DType

_STEPS_IN_A_BLOCK = 128
"""Of a loop over a row. A power of two."""
_LONG_PRODUCT = 8192
"""Up to this many terms, a product's slabs are blocks enough."""
_TERMS_IN_A_BLOCK = 128
_BLOCKS_BETWEEN_CARRIES = 16


class Carries:
    """Makes compensated sums of a loop's running totals, for the cost of counting its steps.

    After each block a total moves into its carry, and keeps only what the carry had to round away.
    """

    def __init__(self, code: Code, totals: Sequence[Variable], steps: Dim) -> None:
        self.code, long = code, bounds(steps)[1] > _STEPS_IN_A_BLOCK
        floats = [total for total in totals if long and total.get().dtype.kind == "f"]
        self.carries = {total: Variable(total.get()) for total in floats}
        self.steps = Variable(code.index(0)) if floats else None

    def step(self) -> None:
        if self.steps is None:
            return
        self.steps.set(self.steps.get() + 1)
        with self.code.when((self.steps.get() & _STEPS_IN_A_BLOCK - 1).equals(0)):
            for total, carry in self.carries.items():
                before = carry.get()
                carry.set(before + total.get())
                finite = carry.get().intrinsic("fabs") < math.inf
                total.set(finite.select(total.get() - (carry.get() - before), 0))

    def finish(self) -> None:
        for total, carry in self.carries.items():
            total.set(total.get() + carry.get())


class Summation:
    """Runs the tile routine for a product of `inner` terms: in short blocks, if those are many."""

    def __init__(self, tile: Routine, dtype: DType, inner: Dim) -> None:
        self.inner = inner
        least, most = bounds(inner) if dtype.kind == "f" else (0, 0)
        self.short = tile if least <= _LONG_PRODUCT else None
        self.long = _in_blocks(tile, dtype) if most > _LONG_PRODUCT else None

    @property
    def routines(self) -> list[Routine]:
        return [routine for routine in (self.short, self.long) if routine is not None]

    def room(self, elements: Dim) -> Dim:
        """The bytes of `totals` for an `out` of that many elements."""
        return 0 if self.long is None else elements * FLOAT64.itemsize

    def run(self, code: Code, block: TileArguments, totals: Value) -> None:
        """`totals` must last from one call to the next that accumulates."""
        if self.long is None:
            assert self.short is not None
            block.run(code, self.short)
        elif self.short is None:
            block.run(code, self.long, totals)
        else:
            is_long = code.index(self.inner) > _LONG_PRODUCT
            with code.when(is_long):
                block.run(code, self.long, totals)
            with code.when(~is_long):
                block.run(code, self.short)


@functools.cache
def _in_blocks(tile: Routine, dtype: DType) -> Routine:
    """A block is some whole taps, or a part of one. Every few are added to totals in float64."""

    def body(code: Code, totals: Value, *arguments: Value) -> None:
        given, width = TileArguments.of(code, arguments), code.target.panel
        taps = code.symbol(maximum(_TERMS_IN_A_BLOCK // maximum(given.depth, 1), 1), 1)
        parts = code.symbol(ceiling_divide(given.depth, _TERMS_IN_A_BLOCK), 1)
        depth = code.symbol(ceiling_divide(given.depth, parts))
        blocks = code.symbol(ceiling_divide(given.taps, taps) * parts)
        with code.loop(ceiling_divide(blocks, _BLOCKS_BETWEEN_CARRIES)) as carry:
            first = carry * _BLOCKS_BETWEEN_CARRIES
            with code.loop(minimum(blocks - first, _BLOCKS_BETWEEN_CARRIES)) as number:
                tap = code.symbol((first + number) // parts * taps)
                start = code.symbol((first + number) % parts * depth)
                replace(
                    given,
                    table=code.address(given.table, POINTER, tap * given.table_stride),
                    taps=minimum(given.taps - tap, taps),
                    skip=given.skip + start * given.left_step,
                    depth=minimum(given.depth - start, depth),
                    right=code.address(given.right, dtype, (tap * given.depth + start) * width),
                    accumulate=number,
                ).run(code, tile)
            continued = code.index(given.accumulate + carry).differs(0)
            with code.loop(given.rows) as row, code.loop(given.panels) as panel:
                place = row * given.out_stride + panel * width
                earlier = continued.select(code.load(totals, FLOAT64, place, width), 0)
                total = earlier + code.load(given.out, dtype, place, width).to(FLOAT64)
                code.store(totals, total, place)
                code.store(given.out, total.to(dtype), place)

    return Routine(f"long_{tile.name}", (POINTER, *tile.parameters), body, (tile,))
