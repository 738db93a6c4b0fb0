"""Row kernels: reductions, with the element-wise ops before, between and after them.

A row that fits in registers is read once. A longer one is read once for each reduction that waits
on another. Where a few long rows would leave the GPU idle, blocks share each row: then every pass
is a launch, which leaves partial results in scratch memory for the later ones to combine.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from benday.codegen.formats import register
from benday.codegen.indices import unravel
from benday.codegen.operands import loop_order
from benday.codegen.rows import COMBINE, RowPasses
from benday.cuda.codegen import elements
from benday.cuda.codegen.builder import KernelBuilder, kernel_of
from benday.cuda.codegen.indices import Mask
from benday.cuda.codegen.point import Point
from benday.cuda.codegen.values import Value
from benday.cuda.kernel import CudaKernel, Launch
from benday.cuda.kernels.tiles import WARP, Axes, covering, filling, warps_for
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Dim, bounds, ceiling_divide, maximum, minimum, nominal
from benday.ir.graph import Op, Tensor
from benday.ir.types import BOOL, FLOAT32, FLOAT64, INT32, DType
from benday.ops.groups import Group
from benday.ops.reductions import REDUCE_SUM, neutral

_TILE = 2048
"""Elements that a block takes in one turn of a loop."""
_LONGEST_RESIDENT_ROW = 8192
_LARGEST_WINDOW = 16
_OPEN_ROW = 256
"""The tile's length for rows whose own is not known."""
_LEAST_TURNS = 4
"""Of such tiles, for each block that shares a row."""
_MOST_FLOAT32_TURNS = 128
"""Longer sums are kept in float64, so that their error does not grow with their length."""
_MOST_SHARES = 256
_PARTIAL_BYTES = 8


class Rows:
    def __init__(self, group: Group, target: CudaTarget) -> None:
        self.group, self.target = group, target
        self.passes = RowPasses(group.ops, group.shape, group.results)
        order = [axis for axis in loop_order(group) if group.shape[axis] != 1]
        self.rows = Axes(group.shape, [axis for axis in order if axis not in group.axes])
        self.row = Axes(group.shape, [axis for axis in order if axis in group.axes])
        # The few elements of a pooling window are best combined within one thread.
        window = bounds(self.row.size)[1] <= _LARGEST_WINDOW and not self.passes.full_results
        self.axis = int(not window and (not order or order[-1] in group.axes))
        """The tile's axis that is reduced. Its last is the one that is contiguous in memory."""
        self.count, self.length = self._tile()
        """Of the rows in a tile."""
        self.tiles = ceiling_divide(self.rows.size, self.count)
        self.shares = self._shares()
        if self.shares != 1:
            # So few blocks keep the memory busy only if each asks for more at once.
            self.length *= 2

    @property
    def turns(self) -> Dim:
        return ceiling_divide(self.row.size, self.length)

    def _tile(self) -> tuple[int, int]:
        size, rows = self.row.size, self.rows.size
        if self.axis == 0:
            length = covering(size, _TILE // covering(rows, WARP))
        elif bounds(size)[1] <= _LONGEST_RESIDENT_ROW:
            length = covering(size, _LONGEST_RESIDENT_ROW)
        else:
            length = _TILE // covering(rows, 1 if nominal(size) > _TILE else _TILE // _OPEN_ROW)
        least = max(4 * WARP // length, 1 if self.axis else WARP)
        return filling(rows, least, max(_TILE // length, 1), self.target), length

    def _shares(self) -> Dim:
        """How many blocks work on each row."""
        enough = 2 * self.target.multiprocessors
        unknown = isinstance(self.tiles, int) and bounds(self.turns)[1] > enough
        long = unknown or nominal(self.turns) >= 2 * _LEAST_TURNS
        if not long or 2 * bounds(self.tiles)[0] > enough:
            return 1
        wanted = minimum(ceiling_divide(enough, maximum(self.tiles, 1)), _MOST_SHARES)
        return maximum(minimum(self.turns // _LEAST_TURNS, wanted), 1)

    def kernel(self) -> CudaKernel:
        if self.shares == 1:
            return kernel_of(self.group, "rows", [self._whole_rows()])
        stages = len(self.passes.reductions)
        launches = [self._shared_pass(stage) for stage in range(stages)]
        if self.passes.small_results and self.passes.reductions[-1]:
            launches.append(self._shared_pass(stages))
        reductions = sum(map(len, self.passes.reductions))
        return kernel_of(self.group, "rows", launches, reductions * self._partial_bytes)

    @property
    def _partial_bytes(self) -> Dim:
        return ceiling_divide(self.shares * self.rows.size * _PARTIAL_BYTES, 16) * 16

    def _shape(self, length: int) -> tuple[int, int]:
        return (self.count, length) if self.axis else (length, self.count)

    def _start(self, code: KernelBuilder, tile: Dim) -> tuple[Dim, Point]:
        """The tile's rows, and what is known of each as a whole."""
        rows, mask = code.span(
            "rows", tile * self.count, self.count, self.rows.size, 1 - self.axis, 2
        )
        return rows, Point(code, self.rows.at(rows), mask)

    def _finish(self, code: KernelBuilder, blocks: Dim) -> Launch:
        return code.launch("rows", blocks, warps=warps_for(self.count * self.length))

    def _whole_rows(self) -> Launch:
        code = KernelBuilder(self.group, self.target)
        _, settled = self._start(code, code.program(self.tiles))
        if bounds(self.turns)[1] <= 1:
            self._in_registers(settled)
        elif bounds(self.turns)[0] > 1 or len(self.passes.reductions) == 1:
            self._in_turns(settled)
        else:
            with code.block(f"if {code.text(self.row.size)} <= {self.length}"):
                self._in_registers(Point(code, settled.index, settled.mask))
            with code.block("else"):
                self._in_turns(settled)
        return self._finish(code, self.tiles)

    def _inside(self, settled: Point, turn: Dim) -> tuple[Point, Mask]:
        code = settled.code
        places, mask = code.span(
            "places", turn * self.length, self.length, self.row.size, self.axis, 2
        )
        return Point(code, self.row.at(places, settled.index), [*settled.mask, *mask]), mask

    def _known(self, settled: Point, stage: int) -> Mapping[Tensor, Value]:
        return {x: settled[x] for x in self.passes.known_before(stage)}

    def _in_registers(self, settled: Point) -> None:
        code, (point, mask) = settled.code, self._inside(settled, 0)
        for stage, reductions in enumerate(self.passes.reductions):
            point.values.update(self._known(settled, stage))
            for op in reductions:
                terms = code.masked(mask, point[op.inputs[0]], _neutral(op))
                whole, name = terms.broadcast(self._shape(self.length)), COMBINE[op.primitive.name]
                settled.values[op.result] = elements.reduce(name, whole, self.axis)
        point.store(self.passes.full_results)
        settled.store(self.passes.small_results)

    def _in_turns(self, settled: Point) -> None:
        for stage, reductions in enumerate(self.passes.reductions):
            totals = self._pass(settled, stage, 0, self.turns)
            settled.values.update(zip((op.result for op in reductions), totals, strict=True))
        settled.store(self.passes.small_results)

    def _total_type(self, op: Op) -> DType:
        long = bounds(self.turns)[1] > _MOST_FLOAT32_TURNS * bounds(self.shares)[0]
        return FLOAT64 if long and _sums_float32(op) else register(op.result.dtype)

    def _pass(self, settled: Point, stage: int, first: Dim, last: Dim) -> Sequence[Value]:
        """The stage's reductions over some turns. The last stage also stores whole rows."""
        code, reductions = settled.code, self.passes.reductions[stage]
        known, shape = self._known(settled, stage), self._shape(self.length)
        starts = (code.constant(_neutral(op), self._total_type(op), shape) for op in reductions)
        totals = [code.variable("total", start) for start in starts]
        with code.loop(last, first) as turn:
            point, mask = self._inside(settled, turn)
            point.values.update(known)
            for op, total in zip(reductions, totals, strict=True):
                terms = code.masked(mask, point[op.inputs[0]], _neutral(op)).to(total.dtype)
                total.set(elements.combine(COMBINE[op.primitive.name], total, terms))
            if stage == len(self.passes.reductions) - 1:
                point.store(self.passes.full_results)
        return [
            elements.reduce(COMBINE[op.primitive.name], total, self.axis).to(
                register(op.result.dtype)
            )
            for op, total in zip(reductions, totals, strict=True)
        ]

    def _shared_pass(self, stage: int) -> Launch:
        """One launch. The first that reduces nothing stores what each row has one of."""
        code, stages = KernelBuilder(self.group, self.target), self.passes.reductions
        grid = self.shares if stage < len(stages) else 1, self.tiles
        share, tile = unravel(code.program(grid[0] * grid[1]), grid)
        rows, settled = self._start(code, tile)
        ops = [op for reductions in stages for op in reductions]

        def partials(op: Op) -> tuple[str, DType]:
            dtype = INT32 if op.result.dtype == BOOL else register(op.result.dtype)
            return code.scratch(dtype, ops.index(op) * self._partial_bytes), dtype

        length = covering(self.shares, min(self.length, _MOST_SHARES))
        for op in (op for reductions in stages[:stage] for op in reductions):
            name, dtype = COMBINE[op.primitive.name], register(op.result.dtype)
            start = code.constant(
                _neutral(op), FLOAT64 if _sums_float32(op) else dtype, self._shape(length)
            )
            total, (pointer, stored) = code.variable("total", start), partials(op)
            with code.loop(ceiling_divide(self.shares, length)) as turn:
                shares, mask = code.span("shares", turn * length, length, self.shares, self.axis, 2)
                place, mask = shares * self.rows.size + rows, [*mask, *settled.mask]
                parts = code.load_at(pointer, stored, place, mask, _neutral(op))
                total.set(elements.combine(name, total, parts.to(total.dtype)))
            settled.values[op.result] = elements.reduce(name, total, self.axis).to(dtype)
        if stage == len(stages):
            settled.store(self.passes.small_results)
            return self._finish(code, self.tiles)
        if not stages[stage]:
            mask = [*settled.mask, code.value(share).equals(0)]
            Point(code, settled.index, mask, settled.values).store(self.passes.small_results)
        each = ceiling_divide(self.turns, self.shares)
        first = code.symbol(code.text(share * each), hint="first")
        totals = self._pass(settled, stage, first, minimum(first + each, self.turns))
        for op, total in zip(stages[stage], totals, strict=True):
            pointer, dtype = partials(op)
            code.store_at(pointer, share * self.rows.size + rows, settled.mask, total.to(dtype))
        return self._finish(code, grid[0] * grid[1])


def _neutral(op: Op) -> float:
    return neutral(op.primitive.name, op.result.dtype)


def _sums_float32(op: Op) -> bool:
    return op.primitive is REDUCE_SUM and register(op.result.dtype) == FLOAT32
