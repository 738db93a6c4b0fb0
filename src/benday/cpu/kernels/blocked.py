"""What all products share: cutting the result into blocks, and the epilogue over each block.

A unit is one block of the result. Its sums are gathered in scratch memory, a slab of the inner
dimension at a time so that both operands stay in cache. Then the fused element-wise ops run over
the block while it is still there.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from benday.codegen.indices import Index, unravel
from benday.cpu.codegen import formats
from benday.cpu.codegen.builder import Routine, Variable
from benday.cpu.codegen.values import BYTE, POINTER, Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.matrices import Read, copy_rows, copy_transposing
from benday.cpu.kernels.point import Point, cost
from benday.cpu.kernels.scratch import Scratch
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.kernels.sums import Summation
from benday.cpu.kernels.tile import TileArguments, right_dtype, tile_height, tile_routine
from benday.cpu.target import CACHE_LINE, CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, maximum, minimum, nominal
from benday.ir.types import INT64, DType
from benday.ops.groups import Group
from benday.ops.prepared import IN_PANELS, terms_of


class BlockLimits(NamedTuple):
    """Of a block. It sums over `slab` terms at a time."""

    rows: int
    slab: int
    columns: int


def _limits(target: CpuTarget, packed: bool) -> BlockLimits:
    # Copying an operand into scratch memory is repaid by a larger block.
    rows, columns = (136, 64) if packed else (264, 128)
    fitting = int(_SHARE_OF_CACHE * target.cache) // (4 * (rows + columns))
    slab = fitting // _SHORTEST_SLAB * _SHORTEST_SLAB
    return BlockLimits(rows, min(max(slab, _SHORTEST_SLAB), _LONGEST_SLAB), columns)


_SHARE_OF_CACHE = 0.8
"""For a slab of both operands."""
_SHORTEST_SLAB, _LONGEST_SLAB = 128, 1536
_ROWS_FETCHED_AHEAD = 4
_ROWS_WORTH_HALVING = 84
_SUMS_OF_A_TALL_UNIT = 1024
"""Few enough that the memory system takes all of their prefetches at once."""


@dataclass(frozen=True)
class Unit:
    batch: Dim
    row: Dim
    rows: Dim
    panel: Dim
    panels: Dim
    columns: Dim
    listed: Value | None = None
    """The numbers of its rows, if they are not those from `row` on."""

    def row_at(self, offset: Dim) -> Dim:
        if self.listed is None:
            return self.row + offset
        code = self.listed.code
        return code.symbol(code.load(self.listed, INT64, offset))


def block_length(extent: Dim, blocks: Dim, multiple: int = 1) -> Dim:
    """The length with which that many blocks, or fewer, cover the extent."""
    return (
        maximum(ceiling_divide(ceiling_divide(extent, maximum(blocks, 1)), multiple), 1) * multiple
    )


def even_blocks(extent: Dim, most: int, multiple: int = 1) -> Dim:
    """A block length of at most `most` that leaves the last block nearly full."""
    return block_length(extent, ceiling_divide(extent, most), multiple)


def pack_panels(
    access: TensorAccess,
    room: Value,
    dtype: DType,
    panel_stride: Dim,
    depth: Dim,
    columns: Dim,
    read: Read,
    *,
    transposing: bool,
    ragged: bool,
) -> None:
    """Copy [depth, columns] to `room` as panels. Columns past the last are zero."""
    code, width = access.code, access.code.target.panel

    def write(k: Dim, column: Dim, lanes: Lanes, value: Value) -> None:
        if lanes.mask is not None:
            value = lanes.mask.select(value, 0)
        code.store(room, value, column // width * panel_stride + k * width + column % width)

    if not transposing:
        copy_rows(access, depth, columns, width, read, write)
        return
    if ragged:
        with code.when(code.index(columns % width) > 0), code.loop(depth) as k:
            write(k, columns // width * width, Lanes(), code.constant(0, dtype, width))
    copy_transposing(access, depth, columns, read, write)


class Blocked(abc.ABC):
    """`batches` products of [rows, inner] by [inner, columns]."""

    kind: str
    tapped = strided = False
    wide = False
    """Whether each unit copies its own rows, so that a narrow one is mostly copying."""
    streams = False
    """Whether a few rows run over the right operand without a tile, in units of any width."""

    def __init__(
        self, group: Group, target: CpuTarget, batches: Dim, rows: Dim, inner: Dim, columns: Dim
    ) -> None:
        self.group, self.target = group, target
        self.op = group.product
        packed = self.op.primitive in IN_PANELS.values()
        self.dtype = formats.register(self.op.result.dtype)
        self.terms = terms_of(self.op)
        self.right_dtype = right_dtype(self.dtype, self.terms)
        self.batches, self.rows, self.inner, self.columns = batches, rows, inner, columns
        (self.limits, self.height), self.width = self.block_limits(packed), target.panel
        self.panels = ceiling_divide(columns, self.width)
        self.tall = packed and self._is_tall()
        """Whether the weights stay in cache, while a few whole rows at a time stream past them."""
        if self.tall:
            whole = int(self.panels) * self.width
            self.limits = BlockLimits(
                max(self.height, _SUMS_OF_A_TALL_UNIT // whole), self.limits.slab, whole
            )
        tail = columns % self.width
        self.narrow = isinstance(tail, int) and 0 < tail <= target.lanes
        self.most_rows = self.limits.rows // self.height * self.height
        self.out_stride, self.most_panels = self.limits.columns, self.limits.columns // self.width
        self.block_rows: Dim = self.most_rows
        self.block_panels: Dim = self.most_panels
        if not self.tall:
            self._share_out(copies_right=not (packed or self.streams))
        self.row_blocks = ceiling_divide(rows, self.block_rows)
        self.scratch = Scratch()
        self.reserve("out", self.most_rows * self.out_stride)

    def _is_tall(self) -> bool:
        if not (isinstance(self.inner, int) and isinstance(self.columns, int)):
            return False
        columns = int(self.panels) * self.width
        fits = 0 < self.inner * columns * self.right_dtype.itemsize <= self.target.cache // 8
        return fits and nominal(self.rows) >= max(columns, 2 * self.limits.rows)

    def _share_out(self, *, copies_right: bool) -> None:
        """Make the blocks small enough that all threads have some."""
        rows, threads = self.rows, self.target.threads
        blocks = ceiling_divide(rows, self.most_rows)
        if not copies_right:
            # Two threads that each take half of the rows keep them in their own caches.
            even = ceiling_divide(rows, 2 * self.most_rows) * 2
            blocks = maximum(blocks, minimum(even, ceiling_divide(rows, _ROWS_WORTH_HALVING)))
        across = ceiling_divide(self.panels, self.most_panels) if self.wide else self.panels
        least = threads if copies_right and not self.wide else 2 * threads
        blocks = maximum(blocks, ceiling_divide(least, maximum(self.batches * across, 1)))
        self.block_rows = block_length(rows, blocks, self.height)
        # Narrow blocks balance the threads' shares; few rows need wide ones to be worth a call.
        strips = self.batches * ceiling_divide(rows, self.block_rows)
        balanced = strips * self.panels // self.wanted_units
        worthwhile = 1 if self.streams else ceiling_divide(self.height, maximum(rows, 1))
        self.block_panels = minimum(maximum(balanced, worthwhile), self.most_panels)
        if self.wide:
            self.block_panels = even_blocks(self.panels, self.most_panels)

    @property
    def wanted_units(self) -> int:
        return 4 * (self.target.threads + 1)

    def block_limits(self, packed: bool) -> tuple[BlockLimits, int]:
        """Those of a block, and the height of a tile."""
        return _limits(self.target, packed), tile_height(self.dtype, self.target, self.terms)

    def multiplications(self) -> tuple[Dim, int]:
        """Those of the model for one element, and how many take the time of one in float32."""
        return self.inner * self.terms, self.terms

    @property
    def routines(self) -> list[Routine]:
        return self.summation.routines

    def reserve(self, name: str, elements: Dim) -> None:
        self.scratch.reserve(name, elements * self.dtype.itemsize)

    @functools.cached_property
    def summation(self) -> Summation:
        tile = tile_routine(
            self.dtype,
            tapped=self.tapped,
            strided=self.strided,
            narrow=self.narrow,
            terms=self.terms,
        )
        return Summation(tile, self.dtype, self.inner)

    @abc.abstractmethod
    def start_rows(self, access: TensorAccess, unit: Unit) -> None:
        """Prepare what all units of these rows share."""

    @abc.abstractmethod
    def accumulate(self, access: TensorAccess, unit: Unit) -> None:
        """Leave the unit's sums in the scratch region `out`."""

    @abc.abstractmethod
    def result_index(self, batch: Dim, row: Dim, column: Dim) -> Index: ...

    def fetch_left(self, access: TensorAccess, slot: Dim, ahead: int) -> None:  # noqa: B027
        """Ask for what is new in the row of the left operand that many after the one in `slot`."""

    def fetch(self, access: TensorAccess, entry: Dim, distance: Dim, size: Dim) -> None:
        """Ask for `size` bytes, `distance` past the address at that entry of the table."""
        code = access.code
        row = code.load(self.scratch.at(access, "table"), POINTER, entry)
        with code.loop(ceiling_divide(size, CACHE_LINE)) as line:
            code.prefetch(code.address(row, BYTE, distance + line * CACHE_LINE))

    def multiply(self, access: TensorAccess, unit: Unit, **arguments: Dim | Value) -> None:
        given = {
            "table": self.scratch.at(access, "table"),
            "table_stride": self.most_rows,
            "taps": 1,
            "skip": 0,
            "left_step": 1,
            "rows": unit.rows,
            "panels": unit.panels,
            "following": arguments["right"],
            "out": self.scratch.at(access, "out"),
            "out_stride": self.out_stride,
            "halves": (unit.panel + unit.panels) // self.panels if self.narrow else 0,
        }
        block = TileArguments(**{**given, **arguments})  # type: ignore[arg-type]
        self.summation.run(access.code, block, self.scratch.at(access, "totals"))

    def slots(self, unit: Unit) -> Dim:
        """Its rows, up to whole tiles."""
        return ceiling_divide(unit.rows, self.height) * self.height

    def each_row(self, access: TensorAccess, unit: Unit, body: Callable[[Dim, Dim], None]) -> None:
        """`body(slot, row)` for whole tiles of rows. Slots past the last row repeat it."""
        code = access.code
        with code.loop(self.slots(unit)) as slot:
            body(slot, code.symbol(unit.row_at(minimum(slot, unit.rows - 1))))

    def packed_slab(
        self, access: TensorAccess, unit: Unit, weights: Value, start: Dim, last: Value, length: Dim
    ) -> dict[str, Dim | Value]:
        """The arguments for a right operand whose panels are already in memory."""
        code, stride = access.code, self.inner * self.width
        right = code.address(weights, self.right_dtype, unit.panel * stride + start * self.width)
        next_unit = code.address(weights, self.right_dtype, (unit.panel + unit.panels) * stride)
        following = last.select(
            next_unit, code.address(right, self.right_dtype, length * self.width)
        )
        return {"right": right, "panel_stride": stride, "following": following}

    @property
    def column_blocks(self) -> Dim:
        return ceiling_divide(self.panels, self.block_panels)

    def _body(self, access: TensorAccess, first: Value, last: Value) -> None:
        code = access.code
        block_rows = code.symbol(self.block_rows, 1, self.most_rows)
        block_panels = code.symbol(self.block_panels, 1, self.most_panels)
        row_blocks = code.symbol(ceiling_divide(self.rows, block_rows))
        column_blocks = code.symbol(ceiling_divide(self.panels, block_panels))
        prepared = Variable(code.index(-1))
        with code.loop(last, first) as number:
            strip, column_block = map(
                code.symbol, unravel(number, [self.batches * row_blocks, column_blocks])
            )
            batch, row_block = map(code.symbol, unravel(strip, [self.batches, row_blocks]))
            row, panel = row_block * block_rows, column_block * block_panels
            rows = self._part(access, self.rows, row, block_rows)
            unit = Unit(batch, row, rows, panel, *self.panels_from(access, panel, block_panels))
            with code.when(prepared.get().differs(code.index(strip))):
                prepared.set(code.index(strip))
                self.start_rows(access, unit)
            self.accumulate(access, unit)
            self._epilogue(access, unit)

    def panels_from(self, access: TensorAccess, first: Dim, most: Dim) -> tuple[Dim, Dim]:
        """How many panels a unit has, and how many columns."""
        panels = self._part(access, self.panels, first, most)
        columns = panels * self.width
        if self.tall:
            return panels, self.columns
        if self.columns % self.width != 0:
            columns = access.code.symbol(minimum(self.columns - first * self.width, columns))
        return panels, columns

    @staticmethod
    def _part(access: TensorAccess, extent: Dim, start: Dim, length: Dim) -> Dim:
        even = isinstance(length, int) and extent % length == 0
        return length if even else access.code.symbol(minimum(extent - start, length))

    def _epilogue(self, access: TensorAccess, unit: Unit) -> None:
        code, sums = access.code, self.scratch.at(access, "out")
        # Weights and optimizer state were last touched a whole step ago.
        cold = [
            x
            for x in (access.signature.stored if self.tall else access.signature.variables)
            if x.shape == self.op.result.shape and x not in self.op.inputs
            if self.tall or x in self.group.operands
        ]
        distance = 2 * self.most_rows if self.tall else _ROWS_FETCHED_AHEAD
        with code.loop(unit.rows) as row:
            number = unit.row_at(row)
            if self.tall:
                self.fetch_left(access, row, distance)

            def step(column: Dim, lanes: Lanes) -> None:
                place = unit.panel * self.width + column
                index = self.result_index(unit.batch, number, place + lanes.offset)
                for tensor in cold:
                    for part in range(0, lanes.count, CACHE_LINE // tensor.dtype.itemsize):
                        ahead = self.result_index(unit.batch, number + distance, place + part)
                        code.prefetch(access.address(tensor, ahead))
                value = code.load(sums, self.dtype, row * self.out_stride + column, lanes.count)
                Point(access, index, lanes, {self.op.result: value}).store(self.group.results)

            # A short row would waste much of its time on the empty half of its last panel.
            width = self.target.lanes if self.tall and self.narrow else self.width
            tail = self.columns % width
            access.vector_loop(
                unit.columns, width, step, tail=tail if isinstance(tail, int) else None
            )

    def kernel(self) -> NativeKernel:
        size = self.batches * self.rows * self.columns
        lanes, (terms, at_once) = self.target.lanes, self.multiplications()
        # A product of few rows waits for its right operand, as if it had a whole tile of them.
        padded = self.batches * (self.rows + self.height) * self.panels * self.width
        self.scratch.reserve("totals", self.summation.room(self.most_rows * self.out_stride))
        return KernelSignature(self.group).kernel(
            self.kind,
            self._body,
            units=self.batches * self.row_blocks * self.column_blocks,
            work=padded * terms // (2 * lanes * at_once) + size * cost(self.group.ops) // lanes,
            scratch=self.scratch.size,
            operations=2 * size * terms,
            needs=self.routines,
        )
