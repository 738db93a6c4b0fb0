"""Products by small weights.

A row or two are bound by memory, so they unpack the weights in registers. More rows are bound by
arithmetic, so they unpack a panel once, into scratch memory, and run a register tile over it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from benday.cpu.codegen.builder import Routine, Variable
from benday.cpu.codegen.values import BYTE, Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.blocked import BlockLimits, Unit
from benday.cpu.kernels.dot_int8 import ByteSums
from benday.cpu.kernels.matmul import MatMul
from benday.cpu.kernels.panels import RUN, PanelReader
from benday.cpu.kernels.signature import (
    Index,
    KernelSignature,
    Lanes,
    TensorAccess,
    broadcast_index,
    unravel,
)
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, Shape, bounds, ceiling_divide, minimum, product
from benday.ir.graph import Op
from benday.ir.types import FLOAT32, INT32
from benday.ops.groups import Group
from benday.ops.prepared_blocks import PanelLayout, span_of

_FEW_ROWS = 2
_ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest integer in a float's low bits."""


class BlockMatMul(MatMul):
    """In float32."""

    slab_multiple = RUN
    streams = True

    def __init__(self, group: Group, target: CpuTarget) -> None:
        super().__init__(group, target)
        self.layout: PanelLayout = self.op.attributes["layout"]
        self.runs = ceiling_divide(self.layout.depth, RUN)
        self.reserve("row", self.runs * RUN)

    def right_batch(self, op: Op) -> Shape:
        return op.inputs[2].shape if op.inputs[2:] else ()

    def panel_at(self, access: TensorAccess, unit: Unit, number: Dim) -> Value:
        matrix: Dim = 0
        for choice in self.op.inputs[2:]:
            index = broadcast_index(self.result_index(unit.batch, 0, 0)[:-2], choice)
            chosen = access.read(choice, index, Lanes())
            matrix = access.code.symbol(chosen.minimum(int(self.right.shape[0]) - 1).maximum(0))
        return access.address(self.right, [matrix, unit.panel + number, 0, 0])

    def readers(self, access: TensorAccess, panel: Value, run: Dim) -> list[PanelReader]:
        lanes = self.target.lanes
        columns = range(0, self.width, lanes)
        return [PanelReader(access.code, self.layout, panel, run, at, lanes) for at in columns]

    def accumulate(self, access: TensorAccess, unit: Unit) -> None:
        code, is_few = access.code, access.code.index(self.rows) <= _FEW_ROWS
        if bounds(self.rows)[0] <= _FEW_ROWS:
            with code.when(is_few), code.loop(unit.panels) as number, code.loop(unit.rows) as row:
                totals = self.stream(access, unit, self.panel_at(access, unit, number), row)
                for vector, total in enumerate(totals):
                    self.keep(access, row, number, vector, total)
        if bounds(self.rows)[1] > _FEW_ROWS:
            with code.when(~is_few):
                self.by_tiles(access, unit)

    def keep(self, access: TensorAccess, row: Dim, panel: Dim, vector: int, total: Value) -> None:
        place = row * self.out_stride + panel * self.width + vector * self.target.lanes
        access.code.store(self.scratch.at(access, "out"), total, place)

    def zeros(self, access: TensorAccess, count: int) -> list[Variable]:
        return [Variable(access.code.constant(0, FLOAT32, self.target.lanes)) for _ in range(count)]

    def stream(self, access: TensorAccess, unit: Unit, panel: Value, row: Dim) -> list[Value]:
        """The sums of one row and one panel, a vector at a time."""
        code, room, depth = access.code, self.scratch.at(access, "row"), self.layout.depth
        if depth % RUN == 0 and not self.copies_left:
            room = access.address(self.left, self.left_index(unit, unit.row + row, 0))
        else:

            def copy(start: Dim, lanes: Lanes) -> None:
                index = self.left_index(unit, unit.row + row, start + lanes.offset)
                code.store(
                    room, access.read(self.left, index, lanes).splat(lanes.count), start, lanes.mask
                )

            code.store(room, code.constant(0, FLOAT32, RUN), (self.runs - 1) * RUN)
            access.vector_loop(depth, self.target.lanes, copy)
        totals = self.zeros(access, 2)
        with code.loop(self.runs) as run:
            readers = self.readers(access, panel, run)
            readers[0].fetch_ahead()
            for reader, total in zip(readers, totals, strict=True):
                # Short sums overlap in the processor, and keep a long one's error small.
                sums = [code.constant(0, FLOAT32)] * 2
                for k in range(RUN):
                    factor = code.load(room, FLOAT32, run * RUN + k)
                    sums[k % 2] = reader.weight(k).multiply_add(factor, sums[k % 2])
                total.set(total.get() + (sums[0] + sums[1]))
        return [total.get() for total in totals]

    def by_tiles(self, access: TensorAccess, unit: Unit) -> None:
        super().accumulate(access, unit)

    def copy_right(
        self, access: TensorAccess, unit: Unit, batch: Index, start: Dim, depth: Dim
    ) -> dict[str, Dim | Value]:
        code, room = access.code, self.scratch.at(access, "right")
        runs = code.symbol(ceiling_divide(depth, RUN))
        with code.loop(unit.panels) as number, code.loop(runs) as run, code.loop(2) as vector:
            panel, column = self.panel_at(access, unit, number), vector * self.target.lanes
            reader = PanelReader(
                code, self.layout, panel, code.symbol(start // RUN + run), column, self.target.lanes
            )
            for k in range(RUN):
                code.store(
                    room, reader.weight(k), ((number * runs + run) * RUN + k) * self.width + column
                )
        following = self.panel_at(access, unit, unit.panels)
        return {"right": room, "panel_stride": runs * RUN * self.width, "following": following}


class Int8BlockMatMul(BlockMatMul):
    """Each block is summed exactly, so a row's bits do not depend on the rows beside it."""

    def __init__(self, group: Group, target: CpuTarget) -> None:
        super().__init__(group, target)
        format = self.layout.format
        self.block, self.largest = span_of(format.scales[0]), (1 << format.bits) - 1
        self.words, self.blocks = (
            self.block // 4,
            self.layout.records * self.layout.step // self.block,
        )
        self.scratch.reserve("unpacked", self.blocks * (self.words + 2) * self.width * 4)

    def block_limits(self, packed: bool) -> tuple[BlockLimits, int]:
        return BlockLimits(rows=138, slab=RUN, columns=64), 6 if self.target.registers > 16 else 3

    def multiplications(self) -> tuple[Dim, int]:
        return self.layout.depth, 3

    @property
    def routines(self) -> list[Routine]:
        return []

    def start_rows(self, access: TensorAccess, unit: Unit) -> None:
        """Rows are found by their strides."""

    def _entries(self, access: TensorAccess, panel: Value, turn: Dim) -> list[list[list[Value]]]:
        """For each block of a record and each vector: its words of codes, its scale and zero."""
        per_record = self.layout.step // RUN
        blocks: list[list[list[Value]]] = []
        readers = [
            self.readers(access, panel, turn * per_record + run) for run in range(per_record)
        ]
        for run in readers:
            run[0].fetch_ahead()
        for start in range(0, self.layout.step, self.block):
            blocks.append([])
            for vector, first in enumerate(readers[start // RUN]):
                rows = range(start, start + self.block, 4)
                entries = [readers[k // RUN][vector].four_codes(k % RUN // 4) for k in rows]
                fields = [first.scales, *([[first.zero]] if first.zero else [])]
                blocks[-1].append(entries + [first.factor(x, start % RUN) for x in fields])
        return blocks

    def _add_block(
        self,
        access: TensorAccess,
        rows: list[Value],
        block: Dim,
        entry: Callable[[int, int], Value],
        totals: list[Variable],
    ) -> None:
        """`entry(vector, n)` is one of `_entries`. `totals` is [rows, vectors]."""
        code, lanes, has_zeros = (
            access.code,
            self.target.lanes,
            not isinstance(self.layout.format.zero, int),
        )

        def word(row: Value, n: int) -> Value:
            return code.load(row, INT32, block * (self.words + 2) + n)

        starts = [
            code.constant(0, INT32) if has_zeros else word(row, self.words + 1) for row in rows
        ]
        sums = [[ByteSums(start.splat(lanes), self.largest) for _ in range(2)] for start in starts]
        for n in range(self.words):
            codes = [entry(vector, n) for vector in range(2)]
            for row, pair in zip(rows, sums):
                inputs = word(row, n)
                for each, four in zip(pair, codes):
                    each.add(four, inputs)
        for number, (row, pair) in enumerate(zip(rows, sums)):
            for vector, each in enumerate(pair):
                steps, total = each.total().to(FLOAT32), totals[2 * number + vector]
                if has_zeros:
                    steps = entry(vector, self.words + 1).multiply_add(
                        word(row, self.words + 1).to(FLOAT32), steps
                    )
                scale = entry(vector, self.words) * word(row, self.words).view(FLOAT32)
                total.set(steps.multiply_add(scale, total.get()))

    def _row_at(self, access: TensorAccess, unit: Unit, row: Dim) -> Value:
        return access.address(self.left, self.left_index(unit, unit.row + row, 0))

    def stream(self, access: TensorAccess, unit: Unit, panel: Value, row: Dim) -> list[Value]:
        totals, rows = self.zeros(access, 2), [self._row_at(access, unit, row)]
        with access.code.loop(self.layout.records) as record:
            blocks = self._entries(access, panel, record)
            for number, entries in enumerate(blocks):
                block = record * len(blocks) + number
                self._add_block(access, rows, block, functools.partial(_entry, entries), totals)
        return [total.get() for total in totals]

    def by_tiles(self, access: TensorAccess, unit: Unit) -> None:
        code, room, lanes = access.code, self.scratch.at(access, "unpacked"), self.target.lanes

        def place(block: Dim, vector: int, n: int) -> Dim:
            return (block * (self.words + 2) + n) * self.width + vector * lanes

        def tile(number: Dim, first: Dim, height: int, ahead: Value | None) -> None:
            last = unit.rows - 1
            rows = [
                self._row_at(access, unit, code.symbol(minimum(first + n, last)))
                for n in range(height)
            ]
            totals = self.zeros(access, 2 * height)
            with code.loop(self.blocks) as block:

                def entry(vector: int, n: int) -> Value:
                    return code.load(
                        room, INT32 if n < self.words else FLOAT32, place(block, vector, n), lanes
                    )

                if ahead is not None:
                    code.prefetch(code.address(ahead, BYTE, block * 64), level=2)
                self._add_block(access, rows, block, entry, totals)
            for cell, total in enumerate(totals):
                self.keep(access, first + cell // 2, number, cell % 2, total.get())

        with code.loop(unit.panels) as number:
            panel = self.panel_at(access, unit, number)
            with code.loop(self.layout.records) as record:
                blocks = self._entries(access, panel, record)
                for block, vectors in enumerate(blocks):
                    for vector, entries in enumerate(vectors):
                        for n, value in enumerate(entries):
                            code.store(room, value, place(record * len(blocks) + block, vector, n))
            following = self.panel_at(access, unit, number + 1)
            with code.loop(ceiling_divide(unit.rows, self.height)) as turn:
                # Each tile fetches its share of the next panel.
                tile(
                    number,
                    turn * self.height,
                    self.height,
                    code.address(following, BYTE, turn * self.blocks * 64),
                )


def _entry(entries: list[list[Value]], vector: int, n: int) -> Value:
    return entries[vector][n]


def generate_quantization(group: Group, target: CpuTarget) -> NativeKernel:
    """A unit is a row."""
    (op,) = group.ops
    x, order, blocks, zero = (
        op.inputs[0],
        *(op.attributes[name] for name in ("order", "blocks", "zero")),
    )
    size, depth = len(order), int(x.shape[-1])
    width = min(size, RUN)

    def quantize(access: TensorAccess, index: Index, block: Dim, count: int) -> None:
        code, parts = access.code, []
        for start in range(0, size, width):
            lanes = access.lanes(width, None if count - start >= width else count - start)
            value = code.constant(0, FLOAT32, width)
            if count > start:
                read = access.read(x, [*index, block * size + start + lanes.offset], lanes).splat(
                    width
                )
                value = read if lanes.mask is None else lanes.mask.select(read, value)
            parts.append(value)
        # As integers, a NaN is the largest, and so reaches the scale.
        sizes = functools.reduce(Value.maximum, (part.view(INT32) & 0x7FFFFFFF for part in parts))
        peak = sizes.across(Value.maximum).view(FLOAT32)
        inverse = (127 / peak).minimum(np.finfo(FLOAT32).max)
        codes = [
            (part * inverse + _ROUNDER).view(INT32) - code.constant(_ROUNDER, FLOAT32).view(INT32)
            for part in parts
        ]
        room = access.address(op.result, [*index, block * (size // 4 + 2)])
        for number, part in enumerate(codes):
            code.store(room, part.to(np.int8).shuffle(order[:width]), number * width)
        code.store(room, peak / 127, size // 4)
        code.store(
            room,
            functools.reduce(Value.__add__, codes).across(Value.__add__) * -zero,
            size // 4 + 1,
        )

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        with access.code.loop(last, first) as row:
            index = [access.code.symbol(each) for each in unravel(row, x.shape[:-1])]
            with access.code.loop(depth // size) as block:
                quantize(access, index, block, size)
            for tail in range(depth // size, blocks):
                quantize(access, index, tail, depth - tail * size)

    return KernelSignature(group).kernel(
        "quantize", body, units=product(x.shape[:-1]), work=x.size // 2
    )
