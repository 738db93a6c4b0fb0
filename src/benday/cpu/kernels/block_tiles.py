"""The inner loops of products by small weights. Each is compiled once for a format.

A row or two are bound by memory, so they unpack the weights in registers. More rows are bound by
arithmetic, so a panel is unpacked once, into scratch memory, and a register tile runs over it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from benday.cpu.codegen.builder import Code, Routine, Variable
from benday.cpu.codegen.formats import narrow
from benday.cpu.codegen.values import BYTE, POINTER, Value
from benday.cpu.kernels.dot_arm import INT8, UINT8, WORDS, TileShape, arm_sums, has_sums
from benday.cpu.kernels.dot_bfloat16 import paired
from benday.cpu.kernels.dot_int8 import ByteSums
from benday.cpu.kernels.matrices import transposed
from benday.cpu.kernels.panels import RUN, PanelReader
from benday.cpu.target import CACHE_LINE, CpuTarget
from benday.ir.constants import digest
from benday.ir.dimensions import Dim, ceiling_divide
from benday.ir.types import FLOAT32, INT32, INT64
from benday.ops.prepared_blocks import PanelLayout, span_of
from benday.ops.quantized import Factor

FEW_ROWS = 2

_VECTORS = 2
"""In a panel."""
_Grid = Callable[[int, int], Value]


def _routine(
    name: str, layout: PanelLayout, pointers: int, numbers: int, body: Callable[..., None]
) -> Routine:
    """`body(code, layout, *pointers, *numbers)`, for matrices of any size."""
    layout = layout._replace(columns=0, depth=0)

    def emit(code: Code, *given: Value) -> None:
        body(code, layout, *given[:pointers], *map(code.symbol, given[pointers:]))

    return Routine(f"{name}_{digest(layout)}", (POINTER,) * pointers + (INT64,) * numbers, emit)


def _readers(code: Code, layout: PanelLayout, panel: Value, run: Dim) -> list[PanelReader]:
    lanes = code.target.lanes
    return [PanelReader(code, layout, panel, run, n * lanes, lanes) for n in range(_VECTORS)]


def _zeros(code: Code) -> list[Variable]:
    return [Variable(code.constant(0, FLOAT32, code.target.lanes)) for _ in range(_VECTORS)]


def _store(code: Code, out: Value, start: Dim, totals: list[Variable]) -> None:
    for vector, total in enumerate(totals):
        code.store(out, total.get(), start + vector * code.target.lanes)


def row_routine(layout: PanelLayout) -> Routine:
    """(row, panel, out, runs) multiplies whole runs of a float32 row by a panel."""

    def body(
        code: Code, layout: PanelLayout, row: Value, panel: Value, out: Value, runs: Dim
    ) -> None:
        totals = _zeros(code)
        with code.loop(runs) as run:
            readers = _readers(code, layout, panel, run)
            readers[0].fetch_ahead()
            # Short sums overlap in the processor, and keep a long one's error small.
            sums = [[code.constant(0, FLOAT32)] * 2 for _ in readers]
            for k in range(RUN):
                factor = code.load(row, FLOAT32, run * RUN + k)
                for reader, pair in zip(readers, sums):
                    pair[k % 2] = reader.weight(k).multiply_add(factor, pair[k % 2])
            for total, (even, odd) in zip(totals, sums):
                total.set(total.get() + (even + odd))
        _store(code, out, 0, totals)

    return _routine("row", layout, 3, 1, body)


def unpacking_routine(layout: PanelLayout, terms: int) -> Routine:
    """(panel, room, first, runs) expands some runs of a panel, in words of that many terms."""

    def body(
        code: Code, layout: PanelLayout, panel: Value, room: Value, first: Dim, runs: Dim
    ) -> None:
        lanes = code.target.lanes
        with code.loop(runs) as run, code.loop(_VECTORS) as vector:
            reader = PanelReader(
                code, layout, panel, code.symbol(first + run), vector * lanes, lanes
            )
            for word in range(RUN // terms):
                weights = [reader.weight(word * terms + n) for n in range(terms)]
                place = (run * RUN // terms + word) * layout.panel + vector * lanes
                code.store(room, paired(*weights) if terms == 2 else weights[0], place)

    return _routine(f"unpack{terms}", layout, 2, 2, body)


def transposing_routine(layout: PanelLayout, terms: int) -> Routine:
    """(panel, room, first, runs, stride) makes rows of other panels from a panel's columns.

    Each run goes to `RUN` columns of those panels, which lie `stride` apart.
    """

    def body(
        code: Code,
        layout: PanelLayout,
        panel: Value,
        room: Value,
        first: Dim,
        runs: Dim,
        stride: Dim,
    ) -> None:
        lanes, width = code.target.lanes, layout.panel
        with code.loop(runs) as run, code.loop(_VECTORS // terms) as vector:
            count = lanes * terms
            reader = PanelReader(
                code, layout, panel, code.symbol(first + run), vector * lanes, count
            )
            for start in range(0, RUN, lanes):
                weights = [reader.weight(start + k) for k in range(lanes)]
                words = [narrow(x).view(FLOAT32) if terms == 2 else x for x in weights]
                corner = (run * (RUN // width) + start // width) * stride + start % width
                for row, value in enumerate(transposed(words)):
                    code.store(room, value, corner + (vector * lanes + row) * width)

    return _routine(f"transpose{terms}", layout, 2, 3, body)


def int8_height(target: CpuTarget) -> int:
    """Each row of the tile has two vectors of integer sums, and two of float32 totals."""
    return 6 if target.registers > 16 else 3


def int8_room(layout: PanelLayout) -> int:
    """The bytes of an unpacked panel."""
    block = span_of(layout.format.scales[0])
    return layout.records * layout.step // block * (block // 4 + 2) * layout.panel * 4


class Int8Arguments(NamedTuple):
    table: Value
    """Pointers to rows from QuantizeRows. Those past the last, up to a whole tile, are readable."""
    panel: Value
    out: Value
    room: Value
    rows: Dim
    records: Dim
    out_stride: Dim


def int8_routine(layout: PanelLayout) -> Routine:
    """Each block is summed exactly, so a row's bits do not depend on the rows beside it."""

    def body(code: Code, layout: PanelLayout, *given: Value) -> None:
        _Int8Panel(code, layout, Int8Arguments(*given)).emit()  # type: ignore[arg-type]

    return _routine("int8", layout, 4, 3, body)


class _Int8Panel:
    """An unpacked block has, for each vector, its words of four codes, its scale and its zero."""

    def __init__(self, code: Code, layout: PanelLayout, given: Int8Arguments) -> None:
        self.code, self.layout, self.given = code, layout, given
        self.block, self.lanes = span_of(layout.format.scales[0]), code.target.lanes
        self.words, self.blocks_in_record = self.block // 4, layout.step // self.block

    def emit(self) -> None:
        code, given = self.code, self.given
        is_few = code.index(given.rows) <= FEW_ROWS
        with code.when(is_few), code.loop(given.rows) as row:
            rows, totals = [code.load(given.table, POINTER, row)], [_zeros(code)]
            self._each_block(
                lambda block, held: self._add(rows, block, lambda v, n: held[v][n], totals)
            )
            _store(code, given.out, row * given.out_stride, totals[0])
        with code.when(~is_few):
            self._each_block(self._keep)
            with code.loop(ceiling_divide(given.rows, int8_height(code.target))) as tile:
                self._tile(tile)

    def _each_block(self, use: Callable[[Dim, list[list[Value]]], None]) -> None:
        code, layout, runs = self.code, self.layout, self.layout.step // RUN
        with code.loop(self.given.records) as record:
            readers = [
                _readers(code, layout, self.given.panel, record * runs + n) for n in range(runs)
            ]
            for pair in readers:
                pair[0].fetch_ahead()
            for number, start in enumerate(range(0, layout.step, self.block)):
                vectors = []
                for vector, first in enumerate(readers[start // RUN]):
                    rows = range(start, start + self.block, 4)
                    words = [readers[k // RUN][vector].four_codes(k % RUN // 4) for k in rows]
                    fields = [first.scales, *([[first.zero]] if first.zero else [])]
                    vectors.append(words + [first.factor(x, start % RUN) for x in fields])
                use(record * self.blocks_in_record + number, vectors)

    def _place(self, block: Dim, vector: int, entry: int) -> Dim:
        return (block * (self.words + 2) + entry) * self.layout.panel + vector * self.lanes

    def _keep(self, block: Dim, vectors: list[list[Value]]) -> None:
        for vector, entries in enumerate(vectors):
            for entry, value in enumerate(entries):
                self.code.store(self.given.room, value, self._place(block, vector, entry))

    def _kept(self, block: Dim, vector: int, entry: int) -> Value:
        dtype, place = INT32 if entry < self.words else FLOAT32, self._place(block, vector, entry)
        return self.code.load(self.given.room, dtype, place, self.lanes)

    def _tile(self, tile: Dim) -> None:
        code, given, height = self.code, self.given, int8_height(self.code.target)
        rows = [code.load(given.table, POINTER, tile * height + n) for n in range(height)]
        totals, blocks = [_zeros(code) for _ in rows], given.records * self.blocks_in_record
        following = code.address(given.panel, BYTE, given.records * self.layout.record_bytes)
        with code.loop(blocks) as block:
            # Each tile fetches its share of the next panel.
            code.prefetch(
                code.address(following, BYTE, (tile * blocks + block) * CACHE_LINE), level=2
            )
            self._add(rows, block, functools.partial(self._kept, block), totals)
        for n, pair in enumerate(totals):
            _store(code, given.out, (tile * height + n) * given.out_stride, pair)

    def _add(
        self,
        rows: list[Value],
        block: Dim,
        entry: _Grid,
        totals: list[list[Variable]],
    ) -> None:
        has_zeros, words = isinstance(self.layout.format.zero, Factor), self.words
        word, zero = functools.partial(self._word, block), self.code.constant(0, INT32)
        starts = [zero if has_zeros else word(row, words + 1) for row in rows]
        summed = self._arm_sums if has_sums(self.code.target, INT8) else self._byte_sums
        exact = summed(rows, starts, block, entry)
        for n, (row, own) in enumerate(zip(rows, totals)):
            for vector, total in enumerate(own):
                steps = exact(n, vector).to(FLOAT32)
                if has_zeros:
                    negated_sum = word(row, words + 1).to(FLOAT32)
                    steps = entry(vector, words + 1).multiply_add(negated_sum, steps)
                scale = entry(vector, words) * word(row, words).view(FLOAT32)
                total.set(steps.multiply_add(scale, total.get()))

    def _word(self, block: Dim, row: Value, number: int, count: int = 1) -> Value:
        return self.code.load(row, INT32, block * (self.words + 2) + number, count)

    def _byte_sums(self, rows: list[Value], starts: list[Value], block: Dim, entry: _Grid) -> _Grid:
        """A block's integer sums, by row and vector."""
        largest = (1 << self.layout.format.bits) - 1
        sums = [[ByteSums(x.splat(self.lanes), largest) for _ in range(_VECTORS)] for x in starts]
        for number in range(self.words):
            codes = [entry(vector, number) for vector in range(_VECTORS)]
            for row, pair in zip(rows, sums):
                inputs = self._word(block, row, number)
                for each, four in zip(pair, codes):
                    each.add(four, inputs)
        return lambda row, vector: sums[row][vector].total()

    def _arm_sums(self, rows: list[Value], starts: list[Value], block: Dim, entry: _Grid) -> _Grid:
        shape, count = TileShape(len(rows), _VECTORS, self.lanes), math.gcd(self.words, WORDS)
        sums = arm_sums(self.code, shape, INT8, UINT8 if self.layout.format.bits == 8 else INT8)
        for first in range(0, self.words, count):
            codes = [[entry(v, first + n) for v in range(_VECTORS)] for n in range(count)]
            sums.add([self._word(block, row, first, count) for row in rows], codes)
        return lambda row, vector: sums.total(row, vector) + starts[row]
