"""A product, a row kernel and a second product, a few rows at a time.

The scores live in scratch memory only, so their matrix is never stored. Whatever lies between the
products is ordinary fused code: any mask, scale or spelling of softmax.
"""

from __future__ import annotations

from collections.abc import Callable

from benday.codegen.indices import Index, broadcast_index, unravel
from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.formats import narrow
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.blocked import block_length, pack_panels
from benday.cpu.kernels.dot_bfloat16 import in_pairs
from benday.cpu.kernels.matmul import is_in_pairs, runs_down
from benday.cpu.kernels.matrices import copy_rows
from benday.cpu.kernels.nest import Nest
from benday.cpu.kernels.point import Point, cost, finish_row
from benday.cpu.kernels.rows import Passes, Row
from benday.cpu.kernels.scratch import Scratch
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.kernels.sums import Summation
from benday.cpu.kernels.tile import TileArguments, tile_routine
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, maximum, minimum, product
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import FLOAT32
from benday.ops.groups import Group
from benday.ops.prepared import terms_of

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
        if terms_of(self.owner.second) == 2:
            mask = point.lanes.mask
            weights = narrow(weights) if mask is None else mask.select(narrow(weights), 0)
        self.access.code.store(self.row, weights, point.index[-1] - point.lanes.offset)


class _Product:
    """Some rows times the whole of a head's right operand, which is packed in scratch memory."""

    def __init__(self, op: Op, name: str, scratch: Scratch, target: CpuTarget) -> None:
        self.op, self.right, self.name, self.scratch = op, op.inputs[1], name, scratch
        self.terms, self.width, self.columns = terms_of(op), target.panel, self.right.shape[-1]
        self.depth = ceiling_divide(self.right.shape[-2], self.terms)
        self.stride = (ceiling_divide(self.columns, self.width) + 1) * self.width
        self.summation = Summation(tile_routine(FLOAT32, terms=self.terms), FLOAT32, self.depth)
        scratch.reserve(f"{name} right", self.depth * self.stride * 4)
        scratch.reserve(f"{name} sums", _ROWS_AT_ONCE * self.stride * 4)
        scratch.reserve(f"{name} totals", self.summation.room(_ROWS_AT_ONCE * self.stride))

    def _at(self, access: TensorAccess, part: str) -> Value:
        return self.scratch.at(access, f"{self.name} {part}")

    def pack(self, access: TensorAccess, batch: Index) -> None:
        def read(k: Dim, column: Dim, lanes: Lanes) -> Value:
            return access.read(self.right, broadcast_index([*batch, k, column], self.right), lanes)

        pack_panels(
            access,
            self._at(access, "right"),
            FLOAT32,
            self.depth * self.width,
            self.depth,
            self.columns,
            in_pairs(access, self.op, read, 0),
            transposing=runs_down(self.right),
            ragged=self.columns % self.width != 0,
        )

    def multiply(self, access: TensorAccess, rows: Dim) -> Value:
        """The sums for the rows that the table points at."""
        packed, sums = self._at(access, "right"), self._at(access, "sums")
        block = TileArguments(
            table=self.scratch.at(access, "table"),
            table_stride=0,
            taps=1,
            skip=0,
            depth=self.depth,
            left_step=1,
            rows=rows,
            right=packed,
            panel_stride=self.depth * self.width,
            panels=ceiling_divide(self.columns, self.width),
            following=packed,
            out=sums,
            out_stride=self.stride,
            accumulate=0,
        )
        self.summation.run(access.code, block, self._at(access, "totals"))
        return sums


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
        blocks = ceiling_divide(target.threads, maximum(product(self.batch), 1))
        blocks = maximum(blocks, ceiling_divide(self.queries, _ROWS_IN_A_UNIT))
        self.block_rows = block_length(self.queries, blocks, target.tile_rows)
        self.scratch = Scratch()
        self.scores = _Product(self.first, "scores", self.scratch, target)
        self.mixture = _Product(self.second, "mixture", self.scratch, target)
        self.copies_queries = self.scores.terms == 2 and not is_in_pairs(self.first.inputs[0])
        self.query_stride = self.scores.depth + target.lanes
        self.scratch.reserve("queries", self.copies_queries * _ROWS_AT_ONCE * self.query_stride * 4)
        self.scratch.reserve("table", _ROWS_AT_ONCE * 8)
        self.scratch.reserve("kept", len(self.passes.kept) * Row.length(self.nest) * 4)

    def _point_at(self, access: TensorAccess, rows: Dim, address: Callable[[Dim], Value]) -> None:
        with access.code.loop(_ROWS_AT_ONCE) as slot:
            table = self.scratch.at(access, "table")
            access.code.store(table, address(minimum(slot, rows - 1)), slot)

    def _point_at_queries(self, access: TensorAccess, batch: Index, start: Dim, rows: Dim) -> None:
        code, queries, room = access.code, self.first.inputs[0], self.scratch.at(access, "queries")

        def index(row: Dim, k: Dim = 0) -> Index:
            return broadcast_index([*batch, start + row, k], queries)

        def write(row: Dim, k: Dim, lanes: Lanes, value: Value) -> None:
            code.store(room, value, row * self.query_stride + k)

        if not self.copies_queries:
            self._point_at(access, rows, lambda row: access.address(queries, index(row)))
            return
        read = in_pairs(
            access, self.first, lambda row, k, lanes: access.read(queries, index(row, k), lanes), 1
        )
        copy_rows(access, rows, self.scores.depth, self.target.lanes, read, write)
        self._point_at(
            access, rows, lambda row: code.address(room, FLOAT32, row * self.query_stride)
        )

    def _rows(self, access: TensorAccess, batch: Index, start: Dim, rows: Dim) -> None:
        code = access.code
        self._point_at_queries(access, batch, start, rows)
        scores = self.scores.multiply(access, rows)

        def line(row: Dim) -> Value:
            return code.address(scores, FLOAT32, row * self.scores.stride)

        with code.loop(rows) as row:
            kept = _ScoreRow(access, self.nest, self.scratch.at(access, "kept"), line(row), self)
            self.passes.emit(access, self.nest, [*batch, start + row, 0], Lanes(), kept)
        self._point_at(access, rows, line)
        sums, stride = self.mixture.multiply(access, rows), self.mixture.stride
        with code.loop(rows) as row:
            finish_row(
                access,
                self.second.result,
                code.address(sums, FLOAT32, row * stride),
                self.mixture.columns,
                lambda column: [*batch, start + row, column],
                self.results,
            )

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
                self.scores.pack(access, batch)
                self.mixture.pack(access, batch)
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
            needs=[
                routine
                for each in (self.scores, self.mixture)
                for routine in each.summation.routines
            ],
        )
