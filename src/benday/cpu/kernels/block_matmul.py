"""Products by small weights: their blocks, around the inner loops of `block_tiles.py`."""

from __future__ import annotations

from benday.codegen.indices import Index, broadcast_index
from benday.cpu.codegen.builder import Routine, Variable
from benday.cpu.codegen.values import BYTE, Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels import block_tiles
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.blocked import BlockLimits, Unit
from benday.cpu.kernels.matmul import MatMul
from benday.cpu.kernels.panels import RUN
from benday.cpu.target import CACHE_LINE, CpuTarget
from benday.ir.dimensions import Dim, Shape, bounds, ceiling_divide, maximum, minimum
from benday.ir.graph import Op
from benday.ir.types import FLOAT32, INT64
from benday.ops.groups import Group
from benday.ops.prepared_blocks import PanelLayout

_PANELS_FETCHED_AHEAD = 3


class _SmallWeights(MatMul):
    """The right operand is in panels of records, and a third operand may choose its matrix."""

    streams = True

    @property
    def layout(self) -> PanelLayout:
        layout: PanelLayout = self.op.attributes["layout"]
        return layout

    def __init__(self, group: Group, target: CpuTarget) -> None:
        super().__init__(group, target)
        self.choice = next(iter(self.op.inputs[2:]), None)
        if self.choice is not None:
            self.row_blocks = 1
            self.block_panels = minimum(
                maximum(self.panels // self.wanted_units, 1), self.most_panels
            )
            self.scratch.reserve("listed", self.most_rows * INT64.itemsize)
            self.scratch.reserve("done", self.right.shape[0])

    def right_batch(self, op: Op) -> Shape:
        return ()

    def panel_at(self, access: TensorAccess, unit: Unit, number: Dim) -> Value:
        """A unit's `batch` is the number of its matrix."""
        return access.address(self.right, [unit.batch, unit.panel + number, 0, 0])

    def _body(self, access: TensorAccess, first: Value, last: Value) -> None:
        """With a choice, a unit is some columns of all rows, and reads each chosen matrix once."""
        if self.choice is None:
            super()._body(access, first, last)
            return
        code, done = access.code, self.scratch.at(access, "done")
        most = code.symbol(self.block_panels, 1, self.most_panels)
        with code.loop(last, first) as block:
            with code.loop(self.right.shape[0]) as matrix:
                code.store(done, code.constant(0, BYTE), matrix)
            columns = block * most, *self.panels_from(access, block * most, most)
            with code.loop(self.rows) as row:
                matrix = code.symbol(self._chosen(access, row))
                with code.when(code.load(done, BYTE, matrix).equals(0)):
                    code.store(done, code.constant(1, BYTE), matrix)
                    self._rows_that_choose(access, matrix, row, columns)

    def _chosen(self, access: TensorAccess, row: Dim) -> Value:
        assert self.choice is not None
        index = broadcast_index(self.result_index(0, row, 0)[:-2], self.choice)
        number = access.read(self.choice, index, Lanes())
        return number.minimum(int(self.right.shape[0]) - 1).maximum(0)

    def _rows_that_choose(
        self, access: TensorAccess, matrix: Dim, first: Dim, columns: tuple[Dim, Dim, Dim]
    ) -> None:
        code, listed = access.code, self.scratch.at(access, "listed")
        row, end = Variable(code.index(first)), code.index(self.rows)
        with code.repeat(lambda: row.get() < end):
            count = Variable(code.index(0))
            with code.repeat(lambda: (row.get() < end) & (count.get() < self.most_rows)):
                code.store(listed, row.get(), count.get())
                chooses = self._chosen(access, code.symbol(row.get())).equals(code.index(matrix))
                count.set(count.get() + chooses.to(INT64))
                row.set(row.get() + 1)
            with code.when(count.get() > 0):
                unit = Unit(matrix, 0, code.symbol(count.get(), 1), *columns, listed)
                self.start_rows(access, unit)
                self.accumulate(access, unit)
                self._epilogue(access, unit)

    def out_at(self, access: TensorAccess, row: Dim, panel: Dim) -> Value:
        place = row * self.out_stride + panel * self.width
        return access.code.address(self.scratch.at(access, "out"), FLOAT32, place)


class BlockMatMul(_SmallWeights):
    """In float32 or bfloat16."""

    slab_multiple = RUN

    def __init__(self, group: Group, target: CpuTarget) -> None:
        super().__init__(group, target)
        self.runs, (least, most) = ceiling_divide(self.layout.depth, RUN), bounds(self.rows)
        least = least if self.choice is None else 0
        self.few = 0 if self.paired else block_tiles.FEW_ROWS
        self.reserve("row", self.runs * RUN)
        self.by_rows = (
            block_tiles.row_routine(self.layout) if self.few and least <= self.few else None
        )
        self.unpacking = (
            block_tiles.unpacking_routine(self.layout, self.terms) if most > self.few else None
        )

    @property
    def routines(self) -> list[Routine]:
        tiles = [self.unpacking, *super().routines] if self.unpacking else []
        return [self.by_rows, *tiles] if self.by_rows else tiles

    def accumulate(self, access: TensorAccess, unit: Unit) -> None:
        code, rows = access.code, self.rows if self.choice is None else unit.rows
        is_few = code.index(rows) <= self.few
        if self.by_rows:
            with code.when(is_few), code.loop(unit.rows) as row:
                left = self._whole_runs(access, unit, row)
                with code.loop(unit.panels) as number:
                    panel, out = (
                        self.panel_at(access, unit, number),
                        self.out_at(access, row, number),
                    )
                    code.call(self.by_rows.name, left, panel, out, self.runs)
        if self.unpacking:
            with code.when(~is_few):
                super().accumulate(access, unit)

    def _whole_runs(self, access: TensorAccess, unit: Unit, row: Dim) -> Value:
        code, room = access.code, self.scratch.at(access, "row")
        if self.layout.depth % RUN == 0 and not self.copies_left:
            return access.address(self.left, self.left_index(unit, unit.row_at(row), 0))

        def copy(start: Dim, lanes: Lanes) -> None:
            index = self.left_index(unit, unit.row_at(row), start + lanes.offset)
            code.store(
                room, access.read(self.left, index, lanes).splat(lanes.count), start, lanes.mask
            )

        code.store(room, code.constant(0, FLOAT32, RUN), (self.runs - 1) * RUN)
        access.vector_loop(self.layout.depth, self.target.lanes, copy)
        return room

    def copy_right(
        self, access: TensorAccess, unit: Unit, batch: Index, start: Dim, depth: Dim
    ) -> dict[str, Dim | Value]:
        assert self.unpacking is not None
        code, room = access.code, self.scratch.at(access, "right")
        words = RUN // self.terms
        runs = code.symbol(ceiling_divide(depth, words))
        stride = runs * words * self.width
        with code.loop(unit.panels) as number:
            places = (
                self.panel_at(access, unit, number),
                code.address(room, FLOAT32, number * stride),
            )
            code.call(self.unpacking.name, *places, start // words, runs)
        following = self.panel_at(access, unit, unit.panels)
        return {"right": room, "panel_stride": stride, "following": following}


class TransposedBlockMatMul(_SmallWeights):
    """The terms of its sums are the panels' columns, and its own columns are their runs."""

    slab_multiple, streams = RUN, False

    def __init__(self, group: Group, target: CpuTarget) -> None:
        super().__init__(group, target)
        self.transposing = block_tiles.transposing_routine(self.layout, self.terms)
        # A unit may begin and end inside a run.
        self.reserve("runs", self.limits.slab * (self.out_stride + 2 * RUN))

    @property
    def routines(self) -> list[Routine]:
        return [self.transposing, *super().routines]

    def copy_right(
        self, access: TensorAccess, unit: Unit, batch: Index, start: Dim, depth: Dim
    ) -> dict[str, Dim | Value]:
        code, room = access.code, self.scratch.at(access, "runs")
        words, in_run = self.width // self.terms, RUN // self.width
        sources, skipped = code.symbol(ceiling_divide(depth, words)), unit.panel % in_run
        runs, stride = ceiling_divide(skipped + unit.panels, in_run), sources * words * self.width
        first, size = unit.panel // in_run, self.layout.record_bytes * RUN // self.layout.step
        with code.loop(sources) as number:
            panel, later = (
                access.address(self.right, [0, start // words + number + ahead, 0, 0])
                for ahead in (0, _PANELS_FETCHED_AHEAD)
            )
            with code.loop(ceiling_divide(runs * size, CACHE_LINE)) as line:
                code.prefetch(code.address(later, BYTE, first * size + line * CACHE_LINE))
            rows = code.address(room, FLOAT32, number * words * self.width)
            code.call(self.transposing.name, panel, rows, first, runs, stride)
        return {"right": code.address(room, FLOAT32, skipped * stride), "panel_stride": stride}


def generate_block_product(group: Group, target: CpuTarget) -> NativeKernel:
    kind = TransposedBlockMatMul if group.product.attributes.get("transposed") else BlockMatMul
    return kind(group, target).kernel()


class Int8BlockMatMul(_SmallWeights):
    """The left operand is from QuantizeRows."""

    def __init__(self, group: Group, target: CpuTarget) -> None:
        super().__init__(group, target)
        self.copies_left, self.routine = False, block_tiles.int8_routine(self.layout)
        self.scratch.reserve("unpacked", block_tiles.int8_room(self.layout))

    def block_limits(self, packed: bool) -> tuple[BlockLimits, int]:
        return BlockLimits(rows=138, slab=RUN, columns=64), block_tiles.int8_height(self.target)

    def multiplications(self) -> tuple[Dim, int]:
        return self.layout.depth, 3

    @property
    def routines(self) -> list[Routine]:
        return [self.routine]

    def accumulate(self, access: TensorAccess, unit: Unit) -> None:
        with access.code.loop(unit.panels) as number:
            arguments = block_tiles.Int8Arguments(
                table=self.scratch.at(access, "table"),
                panel=self.panel_at(access, unit, number),
                out=self.out_at(access, 0, number),
                room=self.scratch.at(access, "unpacked"),
                rows=unit.rows,
                records=self.layout.records,
                out_stride=self.out_stride,
            )
            access.code.call(self.routine.name, *arguments)
