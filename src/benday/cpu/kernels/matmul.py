"""MatMul on the register tile."""

from __future__ import annotations

from collections.abc import Sequence

from benday.codegen.indices import Index, broadcast_index, unravel
from benday.cpu.codegen.values import POINTER, Value
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.blocked import Blocked, Unit, even_blocks, pack_panels
from benday.cpu.kernels.dot_bfloat16 import in_pairs
from benday.cpu.kernels.matrices import copy_rows, copy_transposing
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, Shape, ceiling_divide, maximum, minimum, nominal, product
from benday.ir.graph import Op, Tensor
from benday.ir.strides import placement
from benday.ir.types import INT64
from benday.ops.groups import Group
from benday.ops.prepared import IN_PANELS, terms_of

_LONG = 512
"""Terms of a product. Those of a longer one come in several slabs."""


def runs_down(tensor: Tensor) -> bool:
    """Whether a matrix's columns are contiguous and its rows are not."""
    strides = placement(tensor).strides
    return strides[-2] == 1 and strides[-1] not in (0, 1)


def is_in_pairs(tensor: Tensor) -> bool:
    """Whether a matrix's rows, if they are contiguous, are whole words of bfloat16."""
    return tensor.dtype.name == "bfloat16" and tensor.shape[-1] % 2 == 0


class MatMul(Blocked):
    """Batch axes along which the right operand does not change count as rows."""

    kind = "matmul"
    slab_multiple = 8

    def __init__(self, group: Group, target: CpuTarget) -> None:
        op = group.product
        self.left, self.right = op.inputs[:2]
        self.shape, self.packed = op.result.shape, op.primitive in IN_PANELS.values()
        own = self.right_batch(op)
        spread = (1,) * (len(self.shape) - 2 - len(own)) + own
        direct = self.left.shape[-1] == 1 or placement(self.left).strides[-1] == 1
        self.transposes_left = not direct and runs_down(self.left) and len(op.inputs) == 2
        # Transposing reads several rows at once, which must then be neighbours.
        self.batch_axes = [a for a, n in enumerate(spread) if n != 1 or self.transposes_left]
        self.row_axes = [a for a in range(len(self.shape) - 1) if a not in self.batch_axes]
        batches, rows = (product(self._extents(axes)) for axes in (self.batch_axes, self.row_axes))
        inner = ceiling_divide(self.left.shape[-1], terms_of(op))
        self.wide = self.transposes_left and nominal(inner) > _LONG
        super().__init__(group, target, batches, rows, inner, self.shape[-1])
        self.paired = "precision" in op.attributes
        converts = self.terms == 1 and self.left.dtype != self.dtype
        self.copies_left = not direct or (not is_in_pairs(self.left) if self.paired else converts)
        self.slab = even_blocks(self.inner, self.limits.slab, self.slab_multiple)
        self.slabs = maximum(ceiling_divide(self.inner, self.slab), 1)
        # Rows that are a multiple of 4 KiB apart would fight over the same cache sets.
        self.left_stride = self.limits.slab + 16
        self.scratch.reserve("table", self.most_rows * 8)
        if self.copies_left:
            self.reserve("left", self.most_rows * self.left_stride)
            self.scratch.reserve("start of left", 8)
        if not self.packed:
            self.reserve("right", self.limits.slab * self.out_stride)

    def right_batch(self, op: Op) -> Shape:
        """The sizes of the leading axes along which the right operand changes."""
        return self.right.shape[: -3 if self.packed else -2]

    def _extents(self, axes: Sequence[int]) -> list[Dim]:
        return [self.shape[axis] for axis in axes]

    def result_index(self, batch: Dim, row: Dim, column: Dim) -> Index:
        index = dict(zip(self.batch_axes, unravel(batch, self._extents(self.batch_axes))))
        index.update(zip(self.row_axes, unravel(row, self._extents(self.row_axes))))
        return [*(index[axis] for axis in range(len(self.shape) - 1)), column]

    def left_index(self, unit: Unit, row: Dim, k: Dim) -> Index:
        return broadcast_index(self.result_index(unit.batch, row, k), self.left)

    def start_rows(self, access: TensorAccess, unit: Unit) -> None:
        code, table = access.code, self.scratch.at(access, "table")

        def enter(slot: Dim, row: Dim) -> None:
            if self.copies_left:
                room = self.scratch.at(access, "left")
                pointer = code.address(
                    room, self.dtype, minimum(slot, unit.rows - 1) * self.left_stride
                )
            else:
                pointer = access.address(self.left, self.left_index(unit, row, 0))
            code.store(code.address(table, POINTER, slot), pointer)

        self.each_row(access, unit, enter)
        if self.copies_left:
            code.store(self.scratch.at(access, "start of left"), code.index(-1))

    def fetch_left(self, access: TensorAccess, slot: Dim, ahead: int) -> None:
        if not self.copies_left:
            pitch = placement(self.left).strides[-2] * self.left.dtype.itemsize
            self.fetch(access, slot, ahead * pitch, self.inner * self.dtype.itemsize)

    def _copy_left(self, access: TensorAccess, unit: Unit, start: Dim, depth: Dim) -> None:
        """Where there is only one slab, the units of these rows share one copy."""
        code, room = access.code, self.scratch.at(access, "left")
        held = self.scratch.at(access, "start of left")
        # Integers are copied one by one, and pairs as words.
        scale = 1 if self.paired else self.terms
        start, depth = start * scale, depth * scale

        def element(row: Dim, k: Dim, lanes: Lanes) -> Value:
            return access.read(self.left, self.left_index(unit, unit.row_at(row), k), lanes)

        def read(row: Dim, k: Dim, lanes: Lanes) -> Value:
            return in_pairs(access, self.op, element, 1)(row, start + k, lanes)

        def write(row: Dim, k: Dim, lanes: Lanes, value: Value) -> None:
            code.store(room, value, row * self.left_stride * scale + k)

        with code.when(code.load(held, INT64).differs(code.index(start))):
            code.store(held, code.index(start))
            if self.transposes_left:
                copy_transposing(access, unit.rows, depth, read, write)
            else:
                copy_rows(access, unit.rows, depth, self.target.lanes, read, write)

    def accumulate(self, access: TensorAccess, unit: Unit) -> None:
        code = access.code
        slab, slabs = code.symbol(self.slab, 1, self.limits.slab), code.symbol(self.slabs, 1)
        batch = self.result_index(unit.batch, 0, 0)[:-2]
        with code.loop(slabs) as number:
            start = number * slab
            depth = self.inner if slabs == 1 else self._part(access, self.inner, start, slab)
            if self.copies_left:
                self._copy_left(access, unit, start, depth)
            if self.packed:
                weights = access.address(self.right, broadcast_index([*batch, 0, 0, 0], self.right))
                last = code.index(number + 1).equals(code.index(slabs))
                right = self.packed_slab(access, unit, weights, start, last, depth)
            else:
                right = self.copy_right(access, unit, batch, start, depth)
            skip = 0 if self.copies_left else start
            self.multiply(access, unit, skip=skip, depth=depth, accumulate=number, **right)

    def copy_right(
        self, access: TensorAccess, unit: Unit, batch: Index, start: Dim, depth: Dim
    ) -> dict[str, Dim | Value]:
        room, stride = self.scratch.at(access, "right"), depth * self.width

        def element(k: Dim, column: Dim, lanes: Lanes) -> Value:
            index = [*batch, k, unit.panel * self.width + column]
            return access.read(self.right, broadcast_index(index, self.right), lanes)

        def read(k: Dim, column: Dim, lanes: Lanes) -> Value:
            return in_pairs(access, self.op, element, 0)(start + k, column, lanes)

        pack_panels(
            access,
            room,
            self.right_dtype,
            stride,
            depth,
            unit.columns,
            read,
            transposing=runs_down(self.right),
            ragged=self.columns % self.width != 0,
        )
        return {"right": room, "panel_stride": stride}
