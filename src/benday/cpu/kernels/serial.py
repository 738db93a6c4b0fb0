"""Kernels whose order matters along some axes: updates, running totals, sorting, hashing."""

from __future__ import annotations

from collections.abc import Callable

from benday.codegen.elements import scatter_combination
from benday.codegen.indices import Index, sliced_index
from benday.cpu.codegen import elements
from benday.cpu.codegen.builder import Code, Variable
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.nest import Nest
from benday.cpu.kernels.point import chosen_index
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, product
from benday.ir.graph import Tensor
from benday.ir.strides import apparent_strides, axis_order
from benday.ir.types import BOOL, INT64
from benday.ops.groups import Group
from benday.ops.indexing import UPDATE_SLICE

_SLOTS_PER_KEY = 4
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
"""Of 2⁶⁴. Its multiples spread any arithmetic progression of keys evenly."""


def _serial(
    group: Group,
    kind: str,
    over: Tensor,
    axes: list[int],
    width: int,
    row: Callable[[TensorAccess, Nest, Index, Lanes], None],
    *,
    cycles: int = 4,
    scratch: Dim = 0,
) -> NativeKernel:
    nest = Nest(over.shape, axis_order(apparent_strides(over)), axes, None, serial=True)
    nest.choose_width(width, 2 * width if width > 1 else 1)

    def body(access: TensorAccess, first: Value, last: Value) -> None:
        nest.each(access, first, last, lambda index, lanes: row(access, nest, index, lanes))

    work = product(over.shape) * cycles // min(width, nest.width)
    units = 0 if over.size == 0 else nest.units
    return KernelSignature(group).kernel(kind, body, units=units, work=work, scratch=scratch)


def generate_update(group: Group, target: CpuTarget) -> NativeKernel:
    """The result already holds the first operand. Updates that may meet are made in order."""
    (op,) = group.ops
    result, updates, given = op.result, op.inputs[1], op.attributes
    if op.primitive is UPDATE_SLICE:
        meeting = []
    else:
        meeting = [axis for axis in range(updates.rank) if axis not in given["follows"]]

    def row(access: TensorAccess, nest: Nest, outer: Index, outer_lanes: Lanes) -> None:
        def update(index: Index, lanes: Lanes) -> None:
            value = access.read(updates, index, lanes)
            if op.primitive is UPDATE_SLICE:
                access.write(result, sliced_index(op, index), lanes, value)
                return
            place, conditions = chosen_index(access, op, op.inputs[2:], index, lanes)
            exists = access.code.constant(True, BOOL)
            for condition in conditions:
                exists = exists & condition
            with access.code.when(exists):
                if name := scatter_combination(op):
                    value = elements.combine(name, access.read(result, place, lanes), value)
                access.write(result, place, lanes, value)

        nest.across(access, outer, outer_lanes, update)

    return _serial(group, "update", updates, meeting, target.lanes, row)


def generate_running_total(group: Group, target: CpuTarget) -> NativeKernel:
    (op,) = group.ops
    x, name = op.inputs[0], "Add" if op.primitive.name == "CumSum" else "Mul"

    def row(access: TensorAccess, nest: Nest, outer: Index, outer_lanes: Lanes) -> None:
        total = Variable(access.constant(name == "Mul", x.dtype).splat(outer_lanes.count))

        def step(index: Index, lanes: Lanes) -> None:
            total.set(elements.combine(name, total.get(), access.read(x, index, lanes)))
            access.write(op.result, index, lanes, total.get())

        nest.across(access, outer, outer_lanes, step)

    return _serial(group, "scan", x, [op.attributes["axis"]], target.lanes, row)


def _sort_key(value: Value, largest: bool) -> Value:
    """An int64 that is smaller for a better element."""
    if value.dtype.kind == "f":
        # Adding zero makes -0.0 equal to 0.0.
        bits = (value.to("float64") + 0.0).view(INT64)
        key = value.differs(value).select(2**63 - 1, bits ^ ((bits >> 63) & (2**63 - 1)))
    else:
        key = value.to(INT64) ^ (-(2**63) if value.dtype == "uint64" else 0)
    return ~key if largest else key


class _Heap:
    """(key, position) pairs in scratch memory, with the worst on top."""

    def __init__(self, code: Code, room: Value) -> None:
        self.code, self.room = code, room

    def get(self, slot: Value) -> tuple[Value, Value]:
        return self.code.load(self.room, INT64, slot * 2), self.code.load(
            self.room, INT64, slot * 2 + 1
        )

    def put(self, slot: Value, pair: tuple[Value, Value]) -> None:
        for word, value in enumerate(pair):
            self.code.store(self.room, value, slot * 2 + word)

    @staticmethod
    def worse(left: tuple[Value, Value], right: tuple[Value, Value]) -> Value:
        return (left[0] > right[0]) | (left[0].equals(right[0]) & (left[1] > right[1]))

    def replace_top(self, pair: tuple[Value, Value], size: Value) -> None:
        code = self.code
        hole, sinking = Variable(code.index(0)), Variable(code.constant(True, BOOL))
        with code.repeat(lambda: sinking.get() & (hole.get() * 2 + 1 < size)):
            left = hole.get() * 2 + 1
            right = (left + 1).minimum(size - 1)
            child = self.worse(self.get(right), self.get(left)).select(right, left)
            sinking.set(self.worse(self.get(child), pair))
            with code.when(sinking.get()):
                self.put(hole.get(), self.get(child))
                hole.set(child)
        self.put(hole.get(), pair)


def generate_top_indices(group: Group, target: CpuTarget) -> NativeKernel:
    (op,) = group.ops
    x, count = op.inputs[0], op.attributes["count"]

    def row(access: TensorAccess, nest: Nest, outer: Index, lanes: Lanes) -> None:
        code = access.code
        heap, size, top = _Heap(code, access.scratch), code.index(count), code.index(0)
        with code.when(size > 0):
            with code.loop(count) as slot:
                heap.put(code.index(slot), (code.index(2**63 - 1), code.index(2**63 - 1)))
            with code.loop(x.shape[-1]) as position:
                value = access.read(x, [*outer[:-1], position], lanes)
                pair = _sort_key(value, op.attributes["largest"]), code.index(position)
                with code.when(heap.worse(heap.get(top), pair)):
                    heap.replace_top(pair, size)
            with code.loop(count) as taken:
                last = count - 1 - taken
                access.write(op.result, [*outer[:-1], last], lanes, heap.get(top)[1])
                heap.replace_top(heap.get(code.index(last)), code.index(last))

    return _serial(group, "top", x, [x.rank - 1], 1, row, cycles=12, scratch=16 * count)


def generate_first_equal(group: Group, target: CpuTarget) -> NativeKernel:
    """A hash table of positions, in scratch memory, with linear probing."""
    (op,) = group.ops
    x = op.inputs[0]
    slots = _SLOTS_PER_KEY * x.size

    def row(access: TensorAccess, nest: Nest, outer: Index, lanes: Lanes) -> None:
        code, table, size = access.code, access.scratch, access.code.index(slots)
        with code.loop(slots) as slot:
            code.store(table, code.index(-1), slot)
        with code.loop(x.size) as position:
            key, own = access.read(x, [position], lanes), code.index(position)
            fraction = (key * _GOLDEN_RATIO >> 36) & (1 << 28) - 1
            place, first = Variable(fraction * size >> 28), Variable(own)

            def holds_another() -> Value:
                held = code.load(table, INT64, place.get())
                first.set((held < 0).select(own, held))
                return access.read(x, [code.symbol(first.get())], lanes).differs(key)

            with code.repeat(holds_another):
                place.set((place.get() + 1 < size).select(place.get() + 1, 0))
            code.store(table, first.get(), place.get())
            access.write(op.result, [position], lanes, first.get())

    return _serial(group, "hash", x, [0], 1, row, cycles=16, scratch=INT64.itemsize * slots)
