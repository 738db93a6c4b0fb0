"""The register tile: the one inner loop of every product.

    for each panel of the right operand:           stays in cache
        for each tile of rows:                     accumulators stay in registers
            for each tap, for each k in depth:
                out[row, :] += left[tap][row][k] * right[tap, k, :]

Rows of the left operand are found through a table of pointers, so a convolution needs no patch
matrix and a batch needs no particular strides. Each element is summed from zero in the order
of (tap, k) whatever the tile's shape, so its bits do not depend on how a result is cut up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from benday.cpu.codegen.builder import Code, Routine, Variable
from benday.cpu.codegen.values import POINTER, Value
from benday.cpu.kernels.dot_arm import INT8, UINT8, TileShape, arm_sums, has_sums
from benday.cpu.kernels.dot_bfloat16 import multiply_pairs
from benday.cpu.kernels.dot_int8 import multiply_words
from benday.cpu.target import CACHE_LINE, CpuTarget
from benday.ir.dimensions import Dim, maximum
from benday.ir.types import INT64, DType, as_dtype

_UNROLL = 4
_COLUMNS_FOR_ONE_ROW = 64


@dataclass
class TileArguments:
    """The arguments of the tile routine. Distances are in elements."""

    table: Value
    """Pointers as [tap][row]. Rows past the last, up to a whole tile, must be readable."""
    table_stride: Dim
    taps: Dim
    """It must be 1 unless the routine is `tapped`."""
    skip: Dim
    """Added to each pointer of the table."""
    depth: Dim
    left_step: Dim
    """From one k to the next. It must be 1 unless the routine is `strided`."""
    rows: Dim
    right: Value
    """[panel][tap][k][column], `panel_stride` apart."""
    panel_stride: Dim
    panels: Dim
    following: Value
    """What the next call will read first of its right operand."""
    out: Value
    """With room for whole tiles of rows."""
    out_stride: Dim
    accumulate: Dim
    """Whether to add to what `out` holds."""
    halves: Dim = 0
    """1 if only the first half of the last panel is wanted, and the routine is `narrow`."""

    @staticmethod
    def of(code: Code, arguments: Sequence[Value]) -> TileArguments:
        """The block as a routine sees it."""
        given = [x if x.dtype == POINTER else code.symbol(x, -(2**62)) for x in arguments]
        return TileArguments(*given)  # type: ignore[arg-type]

    def run(self, code: Code, routine: Routine, *further: Value) -> None:
        code.call(routine.name, *further, *vars(self).values())


_POINTERS = ("table", "right", "following", "out")


def right_dtype(dtype: DType, terms: int) -> DType:
    return dtype if terms == 1 or dtype.kind == "f" else np.dtype(f"int{8 * terms}")


def tile_height(dtype: DType, target: CpuTarget, terms: int = 1) -> int:
    if terms == 4:
        # A row's registers go to a vector of ones and to the products on their way to the sums.
        return min(target.tile_rows, (target.registers - 5) // 2)
    return target.tile_rows if dtype.itemsize <= 4 else 2


@functools.cache
def tile_routine(
    dtype: DType,
    *,
    tapped: bool = False,
    strided: bool = False,
    narrow: bool = False,
    terms: int = 1,
) -> Routine:
    """With several `terms`, each k is a word of that many: small integers, or bfloat16."""

    def body(code: Code, *arguments: Value) -> None:
        block = TileArguments.of(code, arguments)
        if not tapped:
            block.taps = 1
        if not strided:
            block.left_step = 1
        if not narrow:
            block.halves = 0
        _Tiles(code, dtype, block, terms).emit()

    parameters = tuple(
        POINTER if name in _POINTERS else INT64 for name in TileArguments.__annotations__
    )
    return Routine(f"tile_{dtype.name}_{tapped:d}{strided:d}{narrow:d}{terms}", parameters, body)


class _Sums:
    """Those of a tile that takes one k at a time. `dot_arm.py` has others."""

    def __init__(self, shape: TileShape, zero: Value, multiply_add: Callable[..., Value]) -> None:
        self.sums = [[Variable(zero) for _ in range(shape.vectors)] for _ in range(shape.rows)]
        self.multiply_add = multiply_add

    def add(self, rows: Sequence[Value], columns: Sequence[Sequence[Value]]) -> None:
        (vectors,) = columns
        for factor, sums in zip(rows, self.sums, strict=True):
            for terms, total in zip(vectors, sums, strict=True):
                total.set(self.multiply_add(terms, factor, total.get()))

    def total(self, row: int, vector: int) -> Value:
        return self.sums[row][vector].get()


class _Tiles:
    """Emits the loops of one tile routine, for one element type."""

    def __init__(self, code: Code, dtype: DType, block: TileArguments, terms: int) -> None:
        self.code, self.dtype, self.block, self.panel = code, dtype, block, code.target.panel
        self.terms, self.right_dtype = terms, right_dtype(dtype, terms)
        self.fetches = max(1, self.panel * _UNROLL * self.right_dtype.itemsize // (2 * CACHE_LINE))
        """In each turn of the inner loop: enough for two tiles to fetch every line between them."""
        in_words = multiply_pairs if dtype.kind == "f" else multiply_words
        self.multiply_add = in_words if terms > 1 else Value.multiply_add
        # Naming bfloat16 imports `ml_dtypes`, which an ordinary model does without.
        in_pairs = dtype.kind == "f" and terms > 1
        self.term_types = (as_dtype("bfloat16"),) * 2 if in_pairs else (UINT8, INT8)
        in_full_words = terms * self.term_types[0].itemsize == 4
        self.on_arm = in_full_words and has_sums(code.target, self.term_types[0])
        self.at_once = _UNROLL if self.on_arm and block.left_step == 1 else 1
        """How many k are read from a row together."""

    def emit(self) -> None:
        code, block = self.code, self.block
        full = code.symbol(block.panels - block.halves)
        # One row has too few accumulators to hide the latency of a sum, unless it is wide.
        abreast = min(4, _COLUMNS_FOR_ONE_ROW // self.panel)
        wide = code.symbol(code.index(block.rows).equals(1).select(code.index(full // abreast), 0))
        with code.loop(wide) as group:
            self._tile(0, 1, group * abreast, abreast, self.panel)
        with code.loop(full, wide * abreast) as panel:
            self._panel(panel, self.panel)
        if block.halves != 0:
            with code.loop(block.panels, full) as panel:
                self._panel(panel, self.panel // 2)

    def _panel(self, panel: Dim, columns: int) -> None:
        code, block = self.code, self.block
        height = tile_height(self.dtype, code.target, self.terms)
        shorter = sorted({height // 3, 2 * height // 3} - {0}) if height > 2 else []
        whole = code.symbol((block.rows + height - 1 - max(shorter, default=0)) // height)
        # Each tile fetches its share of the next panel, which mostly comes from far away.
        share = code.symbol(self.panel * _UNROLL // self.fetches // maximum(whole, 1))
        further = code.address(block.right, self.right_dtype, (panel + 1) * block.panel_stride)
        ahead = (code.index(panel + 1) < code.index(block.panels)).select(further, block.following)
        with code.loop(whole) as tile:
            start = tile * block.taps * (block.depth // _UNROLL) * self.fetches * share
            fetch = code.address(ahead, self.right_dtype, start), share
            self._tile(tile * height, height, panel, 1, columns, fetch)
        left = code.index(block.rows - whole * height)
        for low, high in zip([0, *shorter], shorter, strict=False):
            with code.when((left > low) & (left <= high)):
                self._tile(whole * height, high, panel, 1, columns)

    def _tile(
        self,
        row: Dim,
        height: int,
        panel: Dim,
        panels: int,
        columns: int,
        fetch: tuple[Value, Dim] | None = None,
    ) -> None:
        code, block, dtype, width = self.code, self.block, self.dtype, self.panel
        cells = [(r, p) for r in range(height) for p in range(panels)]
        corner = code.address(block.out, dtype, row * block.out_stride + panel * width)
        places = [r * block.out_stride + p * width for r, p in cells]
        shape = TileShape(height, panels, columns)
        gathered = (
            arm_sums(code, shape, *self.term_types)
            if self.on_arm
            else _Sums(shape, code.constant(0, dtype, columns), self.multiply_add)
        )
        rounds = block.depth // _UNROLL
        with code.loop(block.taps) as tap:
            entries = code.address(block.table, POINTER, tap * block.table_stride + row)
            lefts = [
                code.address(code.load(entries, POINTER, r), dtype, block.skip)
                for r in range(height)
            ]
            rights = [
                code.address(
                    block.right,
                    self.right_dtype,
                    (panel + p) * block.panel_stride + tap * block.depth * width,
                )
                for p in range(panels)
            ]

            def step(k: Dim, count: int = 1) -> None:
                terms = [
                    [code.load(x, self.right_dtype, (k + n) * width, columns) for x in rights]
                    for n in range(count)
                ]
                factors = [code.load(left, dtype, k * block.left_step, count) for left in lefts]
                gathered.add(factors, terms)

            with code.loop(rounds) as turn:
                if fetch is not None:
                    for part in range(self.fetches):
                        place = ((tap * rounds + turn) * self.fetches + part) * fetch[1]
                        code.prefetch(code.address(fetch[0], self.right_dtype, place), level=2)
                for k in range(0, _UNROLL, self.at_once):
                    step(turn * _UNROLL + k, self.at_once)
            with code.loop(block.depth, rounds * _UNROLL) as rest:
                step(rest)
        sums = [Variable(gathered.total(r, p)) for r, p in cells]
        with code.when(code.index(block.accumulate).differs(0)):
            for total, place in zip(sums, places, strict=True):
                total.set(total.get() + code.load(corner, dtype, place, columns))
        for total, place in zip(sums, places, strict=True):
            code.store(corner, total.get(), place)
