"""A product, a row kernel and a second product, a few rows at a time.

The scores live in scratch memory only, so their matrix is never stored. Whatever lies between the
products is ordinary fused code: any mask, scale or spelling of softmax.
"""

from __future__ import annotations

from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.blocked import Scratch, even_blocks, pack_panels
from benday.cpu.kernels.matmul import runs_down
from benday.cpu.kernels.nest import Nest
from benday.cpu.kernels.point import Point, cost
from benday.cpu.kernels.rows import Passes, Row
from benday.cpu.kernels.signature import (
    Index,
    KernelSignature,
    Lanes,
    TensorAccess,
    broadcast_index,
    unravel,
)
from benday.cpu.kernels.sums import Summation
from benday.cpu.kernels.tile import TileArguments, tile_routine
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, minimum, product
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind
from benday.ir.types import FLOAT32
from benday.ops.groups import Group

_ROWS_IN_A_UNIT = 144
_ROWS_AT_ONCE = 24


class _ScoreRow(Row):
    """A row that is read from the first product's sums, and written over them."""

    def __init__(
        self, access: TensorAccess, nest: Nest, kept: Value, row: Value, owner: Attention
    ) -> None:
        super().__init__(access, nest, kept)
        self.row, self.owner = row, owner

    def recall(self, passes: Passes, stage: int, index: Index, lanes: Lanes) -> dict[Tensor, Value]:
        scores = self.access.code.load(self.row, FLOAT32, index[-1] - lanes.offset, lanes.count)
        return {self.owner.first.result: scores, **super().recall(passes, stage, index, lanes)}

    def deliver(self, passes: Passes, point: Point) -> None:
        weights = point[self.owner.second.inputs[0]].splat(point.lanes.count)
        point.store([x for x in passes.full_results if x in self.owner.group.results])
        self.access.code.store(self.row, weights, point.index[-1] - point.lanes.offset)


class Attention:
    """Generates the kernel for a group of the form ATTENTION."""

    def __init__(self, group: Group, target: CpuTarget) -> None:
        self.group, self.target, self.width = group, target, target.panel
        self.first, self.second = (op for op in group.ops if op.kind is Kind.PRODUCT)
        shape, split = self.first.result.shape, group.ops.index(self.second)
        *self.batch, self.queries, self.keys = shape
        between = [op for op in group.ops[:split] if op is not self.first]
        early = {op.result for op in group.ops[:split]}
        stored = [tensor for tensor in group.results if tensor in early]
        self.results = [tensor for tensor in group.results if tensor not in early]
        self.passes = Passes(between, shape, list(dict.fromkeys([self.second.inputs[0], *stored])))
        self.passes.keep_costly_values()
        self.nest = Nest(shape, range(len(shape)), [len(shape) - 1], None)
        self.nest.vector, self.nest.width = self.nest.inner[0], 2 * self.width
        self.cycles = cost(between)
        self.block_rows = even_blocks(self.queries, _ROWS_IN_A_UNIT, target.tile_rows)
        self.scratch = Scratch()
        self.summations: dict[str, Summation] = {}
        for name, op in (("first", self.first), ("second", self.second)):
            depth, columns = op.inputs[1].shape[-2:]
            self.scratch.reserve(f"{name} right", depth * self._stride(columns) * 4)
            sums = _ROWS_AT_ONCE * self._stride(columns)
            self.summations[name] = Summation(tile_routine(FLOAT32), FLOAT32, depth)
            self.scratch.reserve(f"{name} sums", sums * 4)
            self.scratch.reserve(f"{name} totals", self.summations[name].room(sums))
        self.scratch.reserve("table", _ROWS_AT_ONCE * 8)
        self.scratch.reserve("kept", len(self.passes.kept) * Row.length(self.nest) * 4)

    def _stride(self, columns: Dim) -> Dim:
        return (ceiling_divide(columns, self.width) + 1) * self.width

    def _pack(self, access: TensorAccess, name: str, right: Tensor, batch: Index) -> None:
        depth, columns = right.shape[-2:]
        pack_panels(
            access,
            self.scratch.at(access, f"{name} right"),
            FLOAT32,
            depth * self.width,
            depth,
            columns,
            lambda k, column, lanes: access.read(
                right, broadcast_index([*batch, k, column], right), lanes
            ),
            transposing=runs_down(right),
            ragged=columns % self.width != 0,
        )

    def _multiply(self, access: TensorAccess, name: str, right: Tensor, rows: Dim) -> Value:
        depth, columns = right.shape[-2:]
        packed, sums = (self.scratch.at(access, f"{name} {part}") for part in ("right", "sums"))
        block = TileArguments(
            table=self.scratch.at(access, "table"),
            table_stride=0,
            taps=1,
            skip=0,
            depth=depth,
            left_step=1,
            rows=rows,
            right=packed,
            panel_stride=depth * self.width,
            panels=ceiling_divide(columns, self.width),
            following=packed,
            out=sums,
            out_stride=self._stride(columns),
            accumulate=0,
        )
        self.summations[name].run(access.code, block, self.scratch.at(access, f"{name} totals"))
        return sums

    def _rows(self, access: TensorAccess, batch: Index, start: Dim, rows: Dim) -> None:
        code, table = access.code, self.scratch.at(access, "table")
        (queries, keys), values = self.first.inputs, self.second.inputs[1]
        with code.loop(_ROWS_AT_ONCE) as slot:
            index = [*batch, start + minimum(slot, rows - 1), 0]
            code.store(table, access.address(queries, broadcast_index(index, queries)), slot)
        scores = self._multiply(access, "first", keys, rows)
        with code.loop(rows) as row:
            line = code.address(scores, FLOAT32, row * self._stride(self.keys))
            kept = _ScoreRow(access, self.nest, self.scratch.at(access, "kept"), line, self)
            self.passes.emit(access, self.nest, [*batch, start + row, 0], Lanes(), kept)
        with code.loop(_ROWS_AT_ONCE) as slot:
            place = minimum(slot, rows - 1) * self._stride(self.keys)
            code.store(table, code.address(scores, FLOAT32, place), slot)
        sums, columns = self._multiply(access, "second", values, rows), values.shape[-1]
        with code.loop(rows) as row:

            def finish(column: Dim, lanes: Lanes) -> None:
                value = code.load(sums, FLOAT32, row * self._stride(columns) + column, lanes.count)
                index = [*batch, start + row, column + lanes.offset]
                Point(access, index, lanes, {self.second.result: value}).store(self.results)

            access.vector_loop(columns, self.width, finish)

    def _body(self, access: TensorAccess, first: Value, last: Value) -> None:
        code = access.code
        block_rows = code.symbol(self.block_rows, 1)
        blocks = code.symbol(ceiling_divide(self.queries, block_rows))
        packed = Variable(code.index(-1))
        with code.loop(last, first) as unit:
            head, block = map(code.symbol, unravel(unit, [product(self.batch), blocks]))
            batch = [code.symbol(i) for i in unravel(head, self.batch)]
            with code.when(packed.get().differs(code.index(head))):
                packed.set(code.index(head))
                self._pack(access, "first", self.first.inputs[1], batch)
                self._pack(access, "second", self.second.inputs[1], batch)
            rows = code.symbol(minimum(self.queries - block * block_rows, block_rows))
            with code.loop(ceiling_divide(rows, _ROWS_AT_ONCE)) as step:
                count = code.symbol(minimum(rows - step * _ROWS_AT_ONCE, _ROWS_AT_ONCE))
                self._rows(access, batch, block * block_rows + step * _ROWS_AT_ONCE, count)

    def kernel(self) -> NativeKernel:
        depths = self.first.inputs[0].shape[-1] + self.second.result.shape[-1]
        heads, lanes = product(self.batch), self.target.lanes
        padded = heads * (self.queries + 8) * self.keys
        return KernelSignature(self.group).kernel(
            "attention",
            self._body,
            units=heads * ceiling_divide(self.queries, self.block_rows),
            work=padded * (depths + 4 * self.cycles) // (2 * lanes),
            scratch=self.scratch.size,
            operations=2 * self.first.result.size * depths,
            needs=[routine for each in self.summations.values() for routine in each.routines],
        )
