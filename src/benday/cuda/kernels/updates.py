"""Scatter and UpdateSlice. The result already holds the first operand.

Updates that may meet are sorted by their places, so that one lane owns each place. That needs no
atomics, and gives the same bits on every run.
"""

from __future__ import annotations

from benday.codegen.elements import scatter_combination
from benday.codegen.indices import Index, broadcast_index, dot, sliced_index, unravel
from benday.codegen.rows import COMBINE
from benday.cuda.codegen import elements
from benday.cuda.codegen.builder import KernelBuilder, kernel_of
from benday.cuda.codegen.indices import Mask, is_narrow
from benday.cuda.codegen.point import chosen_index
from benday.cuda.codegen.values import Value
from benday.cuda.kernel import CudaKernel, Launch
from benday.cuda.kernels.elements import each_element
from benday.cuda.kernels.sorting import Sorting
from benday.cuda.kernels.tiles import WARP, Axes, covering, filling, warps_for
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Dim, ceiling_divide, product
from benday.ir.graph import Op
from benday.ir.strides import apparent_strides, axis_order, dense_strides
from benday.ir.types import INT32, INT64
from benday.ops.groups import Group
from benday.ops.indexing import UPDATE_SLICE
from benday.ops.reductions import neutral

_TILE = 4096
_MOST_COLUMNS = 128
_REDUCTIONS = {binary: reduction for reduction, binary in COMBINE.items()}


def generate_update(group: Group, target: CudaTarget) -> CudaKernel:
    (op,) = group.ops
    updates, given = op.inputs[1], op.attributes
    if updates.size == 0:
        return kernel_of(group, "update", [])
    if op.primitive is not UPDATE_SLICE:
        meeting = [a for a, n in enumerate(updates.shape) if n != 1 and a not in given["follows"]]
        if meeting:
            return _SortedScatter(group, target, meeting).kernel()
    code = KernelBuilder(group, target)

    def update(index: Index, mask: Mask) -> None:
        if op.primitive is UPDATE_SLICE:
            code.store(op.result, sliced_index(op, index), mask, code.load(updates, index, mask))
        else:
            place, exists = chosen_index(code, op, op.inputs[2:], index, mask)
            _merge(code, op, place, [*mask, *exists], code.read(updates, index, mask))

    order = axis_order(apparent_strides(updates))
    return kernel_of(
        group, "update", [each_element(code, "update", updates.shape, order, (), update)]
    )


def _merge(code: KernelBuilder, op: Op, place: Index, mask: Mask, value: Value) -> None:
    if name := scatter_combination(op):
        value = elements.combine(name, code.read(op.result, place, mask), value)
    code.write(op.result, place, mask, value)


class _SortedScatter:
    """The updates' axes are of three kinds: `meeting`, and two that follow axes of the result.

    The indices differ along `rows`, so each has an order of its own. `columns` share one.
    """

    def __init__(self, group: Group, target: CudaTarget, meeting: list[int]) -> None:
        self.group, self.target, self.op = group, target, group.ops[0]
        updates, follows = self.op.inputs[1], self.op.attributes["follows"]
        numbers = range(1, updates.rank + 1)
        varied = {n - 1 for x in self.op.inputs[2:] for n in broadcast_index(numbers, x)}
        others = [a for a in axis_order(apparent_strides(updates)) if a not in meeting]
        self.meeting = Axes(updates.shape, meeting)
        self.rows = Axes(updates.shape, [axis for axis in others if axis in varied])
        self.columns = Axes(updates.shape, [axis for axis in others if axis not in varied])
        self.chosen = Axes(self.op.result.shape, [a for a, x in enumerate(follows) if x is None])
        key_type = INT32 if is_narrow(self.chosen.size) else INT64
        self.sorting = Sorting(group, target, (self.rows.size, self.meeting.size), key_type)

    def kernel(self) -> CudaKernel:
        launches = [*self.sorting.launches(self._key), self._apply()]
        return kernel_of(self.group, "update", launches, self.sorting.scratch)

    def _key(self, code: KernelBuilder, row: Dim, position: Dim, mask: Mask) -> Value:
        index = self.meeting.at(position, self.rows.at(row))
        place, _ = chosen_index(code, self.op, self.op.inputs[2:], index, mask)
        extents = tuple(self.chosen.shape[axis] for axis in self.chosen.axes)
        return code.value(dot([place[axis] for axis in self.chosen.axes], dense_strides(extents)))

    def _apply(self) -> Launch:
        code, op, length = KernelBuilder(self.group, self.target), self.op, self.meeting.size
        name, total = scatter_combination(op), self.rows.size * length
        width = covering(self.columns.size, _MOST_COLUMNS)
        depth = covering(length, WARP if width >= WARP else 8) if name else 1
        each = width * depth
        count = filling(total, max(4 * WARP // each, 1), _TILE // each, self.target)
        grid = ceiling_divide(total, count), ceiling_divide(self.columns.size, width)
        down, along = unravel(code.program(product(grid)), grid)
        entry, mask = code.span("entries", down * count, count, total, 0, 3)
        column, inside = code.span("columns", along * width, width, self.columns.size, 2, 3)
        row, slot = unravel(entry, (self.rows.size, length))
        index = self.columns.at(column, self.rows.at(row))
        keys, positions = self.sorting.arrays(code)
        key = code.load_at(keys, self.sorting.key_type, entry, mask)

        def has_key(ahead: Dim, mask: Mask) -> Value:
            mask = [*mask, *code.within(slot + ahead, length)]
            return code.load_at(keys, key.dtype, entry + ahead, mask, -1).equals(key)

        def update_at(ahead: Dim, mask: Mask, other: float | None = None) -> Value:
            position = code.symbol(code.load_at(positions, code.index_type, entry + ahead, mask))
            return code.read(
                op.inputs[1], self.meeting.at(position, index), [*mask, *inside], other
            )

        # The first of the updates to a place combines them all. Or the last replaces them.
        owner = code.all([*mask, ~has_key(-1 if name else 1, mask)])
        if name:
            start = neutral(_REDUCTIONS[name], op.result.dtype)
            shape = count, depth, width
            totals = code.variable("totals", code.constant(start, op.result.dtype, shape))
            going = code.variable("going", owner.broadcast((count, 1, 1)))
            done = code.variable("done", code.value(0))
            with code.repeat(lambda: code.any(going)):
                ahead = (
                    code.symbol(done, hint="first") + code.span("lanes", 0, depth, depth, 1, 3)[0]
                )
                same = going & has_key(ahead, [going])
                totals.set(elements.combine(name, totals, update_at(ahead, [same], start)))
                going.set(elements.reduce("Min", same.broadcast((count, depth, 1)), 1))
                done.set(done + depth)
            value = elements.reduce(name, totals, 1)
        else:
            value = update_at(0, [owner])
        following = [0 if axis is None else index[axis] for axis in op.attributes["follows"]]
        place = self.chosen.at(code.symbol(key, hint="place"), following)
        _merge(code, op, place, [owner, *inside, *code.within(0, self.chosen.size)], value)
        return code.launch("update", product(grid), warps=warps_for(count * each))
