"""Element-wise kernels and row kernels.

A row kernel passes over each row once for each reduction that waits on another. What a later pass
needs again is computed again or, if that is costly, kept in scratch memory.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from benday.codegen.indices import Index
from benday.codegen.operands import loop_order
from benday.codegen.rows import COMBINE, RowPasses
from benday.cpu.codegen import elements, formats
from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.nest import Nest
from benday.cpu.kernels.point import Point, cost
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.kernels.sums import Carries
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, Shape, nominal, product
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.strides import placement
from benday.ir.types import FLOAT32, INT32
from benday.ops.groups import Group
from benday.ops.reductions import REDUCE_SUM, neutral

_WORTH_KEEPING = 8
"""Cycles for a vector, above which a value is kept between passes."""
_LONGEST_KEPT_ROW = 1 << 16
_LIGHT = 24
"""Cycles for a vector, below which a loop's own overhead makes wider steps pay."""


def broadcast_strides(tensor: Tensor, rank: int) -> Shape:
    return (0,) * (rank - tensor.rank) + placement(tensor).strides


class Passes(RowPasses):
    """The code of those passes."""

    def __init__(self, ops: Sequence[Op], shape: Shape, results: Sequence[Tensor]) -> None:
        super().__init__(ops, shape, results)
        self.kept: dict[Tensor, int] = {}
        """The pass that computes each tensor that later passes read from scratch."""

    def keep_costly_values(self) -> None:
        made = {op.result: op for op in self.ops if op.kind is not Kind.REDUCTION}
        first_seen: dict[Tensor, int] = {}
        for stage, reductions in enumerate(self.reductions):
            pending = [op.inputs[0] for op in reductions]
            pending += self.full_results if stage == len(self.reductions) - 1 else []
            for tensor in pending:
                op = made.get(tensor)
                if op is None or tensor in self.small:
                    continue
                again = first_seen.setdefault(tensor, stage) < stage
                if again and tensor.dtype == FLOAT32 and cost([op]) > _WORTH_KEEPING:
                    self.kept[tensor] = first_seen[tensor]
                else:
                    pending += [each for each in op.inputs if each not in pending]

    def emit(self, access: TensorAccess, nest: Nest, index: Index, lanes: Lanes, row: Row) -> None:
        settled = Point(access, index, lanes)
        for stage, reductions in enumerate(self.reductions):
            known = {x: settled[x] for x in self.known_before(stage)}
            width = nest.width if nest.along_rows else lanes.count
            starts = [_neutral(access, op) for op in reductions]
            totals = [Variable(start.splat(width)) for start in starts]
            sums = [total for op, total in zip(reductions, totals) if op.primitive is REDUCE_SUM]
            carries = Carries(access.code, sums, nest.row_steps)

            def step(
                inner: Index,
                active: Lanes,
                stage: int = stage,
                known: dict[Tensor, Value] = known,
                work: Sequence[tuple[Op, Value, Variable]] = list(zip(reductions, starts, totals)),
                carries: Carries = carries,
            ) -> None:
                given = {**known, **row.recall(self, stage, inner, active)}
                point = Point(access, inner, active, given)
                for op, start, total in work:
                    value = point[op.inputs[0]]
                    if nest.along_rows and active.mask is not None:
                        value = active.mask.select(value, start)
                    total.set(_combine(op, total.get(), value))
                row.finish(self, stage, point)
                carries.step()

            nest.across(access, index, lanes, step)
            carries.finish()
            for op, total in zip(reductions, totals, strict=True):
                value = total.get()
                combined = (
                    value.across(functools.partial(_combine, op)) if nest.along_rows else value
                )
                settled.values[op.result] = combined
        settled.store(self.small_results)


def _neutral(access: TensorAccess, op: Op) -> Value:
    return access.constant(neutral(op.primitive.name, op.result.dtype), op.result.dtype)


def _combine(op: Op, left: Value, right: Value) -> Value:
    return elements.combine(COMBINE[op.primitive.name], left, right)


class Row:
    """Where a row's kept values live between passes, and where its results go."""

    def __init__(self, access: TensorAccess, nest: Nest, scratch: Value) -> None:
        self.access, self.nest, self.scratch = access, nest, scratch

    @staticmethod
    def length(nest: Nest) -> Dim:
        """Elements of scratch for one kept value. A masked tail is stored whole."""
        return nest.row_size + nest.width if nest.along_rows else nest.row_size * nest.width

    def _place(self, number: int, index: Index, lanes: Lanes) -> Dim:
        position = self.nest.position(index)
        within = position - lanes.offset if self.nest.along_rows else position * self.nest.width
        return number * self.length(self.nest) + within

    def recall(self, passes: Passes, stage: int, index: Index, lanes: Lanes) -> dict[Tensor, Value]:
        load = self.access.code.load
        return {
            tensor: load(self.scratch, FLOAT32, self._place(number, index, lanes), lanes.count)
            for number, (tensor, computed) in enumerate(passes.kept.items())
            if computed < stage
        }

    def finish(self, passes: Passes, stage: int, point: Point) -> None:
        for number, (tensor, computed) in enumerate(passes.kept.items()):
            if computed == stage:
                place = self._place(number, point.index, point.lanes)
                self.access.code.store(self.scratch, point[tensor].splat(point.lanes.count), place)
        if stage == len(passes.reductions) - 1:
            self.deliver(passes, point)

    def deliver(self, passes: Passes, point: Point) -> None:
        point.store(passes.full_results)


def vector_widths(
    signature: KernelSignature, nest: Nest, target: CpuTarget, cycles: int
) -> tuple[int, int]:
    """Wider steps hide the latency of sums, and cost code where lanes are moved one by one."""
    if nest.vector is None:
        return 1, 1
    behind = len(nest.shape) - nest.vector.axes[-1]
    steps = [placement(x).strides[-behind] for x in signature.stored if x.rank >= behind]
    words = all(formats.storage(x.dtype).itemsize <= INT32.itemsize for x in signature.stored)
    if not signature.indexes_freely and not (words and all(step in (0, 1) for step in steps)):
        return target.lanes, target.lanes
    if signature.indexes_freely or cycles > 4 * _LIGHT:
        return target.lanes, target.lanes * (4 if cycles <= _LIGHT else 1)
    short = nest.vector.extent != nominal(nest.vector.extent) or nominal(nest.vector.extent) < 64
    return target.lanes * (1 if short else 2), target.lanes * (4 if cycles <= _LIGHT else 2)


def generate_rows(group: Group, target: CpuTarget) -> NativeKernel:
    signature, shape = KernelSignature(group), group.shape
    strides = (
        None
        if signature.indexes_freely
        else [broadcast_strides(x, len(shape)) for x in signature.stored]
    )
    nest = Nest(shape, loop_order(group), group.axes, strides)
    cycles = cost(op for op in group.ops if op.result.shape == shape or op.kind is Kind.REDUCTION)
    nest.choose_width(*vector_widths(signature, nest, target, cycles))
    passes = Passes(group.ops, shape, group.results)
    if nominal(Row.length(nest)) <= _LONGEST_KEPT_ROW:
        passes.keep_costly_values()

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        row = Row(access, nest, access.scratch)
        nest.each(
            access, first, last, lambda index, lanes: passes.emit(access, nest, index, lanes, row)
        )

    return signature.kernel(
        "rows" if group.axes else "elements",
        body,
        units=nest.units,
        work=product(shape) * (cycles + 2 * len(signature.stored)) // min(nest.width, target.lanes),
        scratch=len(passes.kept) * Row.length(nest) * FLOAT32.itemsize,
    )
