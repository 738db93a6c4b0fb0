"""What attention's kernels over blocks of keys share, forward and backward.

Many queries are bound by arithmetic, so vectors run across them, and a softmax needs no sum across
lanes. Keys outside every query's span are never read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from benday.cpu.codegen import maths
from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.values import Value
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.matrices import Read, Write, copy_transposing
from benday.cpu.kernels.scratch import Scratch
from benday.cpu.target import CACHE_LINE, CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, minimum, pin
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT32
from benday.ops.groups import Group

_MASKS = "bias", "kept"


class Unit(NamedTuple):
    batch: Dim
    key_head: Dim
    part: Dim
    block: Dim


class BlockedAttention:
    """The operands of a PartialAttention or of its gradient, and the sizes of their blocks."""

    height: int
    """Of the register tile."""
    keys_in_block: int

    def __init__(self, group: Group, target: CpuTarget, operands: Sequence[Tensor]) -> None:
        (self.op,), self.group, self.target = group.ops, group, target
        self.query, self.key, self.value, self.first, self.stop, *masks = operands
        self.masks = dict(zip(_MASKS, masks))
        self.size, self.value_size = pin(self.key.shape[3]), pin(self.value.shape[3])
        self.sharing = pin(self.query.shape[1]) // pin(self.key.shape[1])
        """How many heads of the queries read one head of the keys."""
        self.rows, self.keys = self.query.shape[2] * self.sharing, self.key.shape[2]
        self.vectors = (target.registers - 1) // (self.height + 1)
        self.width = self.vectors * target.lanes
        self.padded = -(-max(self.size, self.value_size) // target.lanes) * target.lanes
        self.scratch = Scratch()
        self.reserve(dict.fromkeys(_MASKS, self.keys_in_block * self.width))
        self.reserve(dict.fromkeys(("keys", "values"), (self.keys_in_block + 1) * self.padded))
        self.reserve(dict.fromkeys(("first", "stop"), self.width))

    def reserve(self, elements: Mapping[str, int]) -> None:
        for name, count in elements.items():
            self.scratch.reserve(name, count * FLOAT32.itemsize)


class Emitter:
    """Writes the code for one unit."""

    def __init__(self, owner: BlockedAttention, access: TensorAccess, unit: Unit) -> None:
        self.owner, self.access, self.code, self.unit = owner, access, access.code, unit
        self.lanes = owner.target.lanes

    def load(self, name: str, offset: Dim, lanes: int = 1) -> Value:
        return self.code.load(self.owner.scratch.at(self.access, name), FLOAT32, offset, lanes)

    def store(self, name: str, offset: Dim, value: Value) -> None:
        self.code.store(self.owner.scratch.at(self.access, name), value, offset)

    def fill(self, name: str, count: Dim, number: float) -> None:
        with self.code.loop(ceiling_divide(count, self.lanes)) as turn:
            self.store(name, turn * self.lanes, self.code.constant(number, FLOAT32, self.lanes))

    def span(self, position: Dim) -> tuple[Value, Value]:
        index, owner = [self.unit.batch, position, self.unit.part], self.owner
        first, stop = (self.access.read(x, index, Lanes()) for x in (owner.first, owner.stop))
        keys = self.code.index(owner.keys)
        return first.minimum(keys).maximum(0), stop.minimum(keys).maximum(0)

    def each_block(self, first: Value, stop: Value, body: Callable[[Dim, Dim], None]) -> None:
        code, most = self.code, self.owner.keys_in_block
        start, count = code.symbol(first), code.symbol((stop - first).maximum(0))
        with code.loop(ceiling_divide(count, most)) as block:
            keys = code.symbol(minimum(count - block * most, most), 1, most)
            body(code.symbol(start + block * most), keys)

    def cached(self, tensor: Tensor, key: Dim, column: Dim, lanes: Lanes) -> Value:
        return self.access.read(tensor, [*self.unit[:2], key, column], lanes)

    def fetch(self, tensor: Tensor, key: Dim) -> None:
        """A cache lies in small pages, at whose ends the processor stops fetching ahead."""
        for column in range(0, pin(tensor.shape[3]), CACHE_LINE // tensor.dtype.itemsize):
            if tensor.strided is not None:
                address = self.access.address(tensor, [*self.unit[:2], key, column])
                self.code.prefetch(address, level=2)

    def score(self, total: Value) -> Value:
        scale, softcap = (float(self.owner.op.attributes[name]) for name in ("scale", "softcap"))
        if not softcap:
            return total * scale
        capped: Value = maths.tanh(total * (scale / softcap))
        return capped * softcap

    def head(self, member: Dim) -> Dim:
        return self.unit.key_head * self.owner.sharing + member


class ColumnEmitter(Emitter):
    """A column for each query: the heads of one position, then those of the next."""

    def __init__(self, owner: BlockedAttention, access: TensorAccess, unit: Unit) -> None:
        super().__init__(owner, access, unit)
        self.width = width = owner.width
        self.columns = self.code.symbol(minimum(owner.rows - unit.block * width, width), 1, width)

    def query_of(self, column: Dim) -> tuple[Dim, Dim]:
        """Its position, and which of the heads that share the keys it is in."""
        row, sharing = self.code.symbol(self.unit.block * self.width + column), self.owner.sharing
        return self.code.symbol(row // sharing), self.code.symbol(row % sharing)

    def read_query(self, row: Dim, column: Dim, lanes: Lanes) -> Value:
        position, member = self.query_of(column)
        index = [self.unit.batch, self.head(member), position, row]
        return self.access.read(self.owner.query, index, lanes)

    def keep(self, name: str, stride: int) -> Write:
        return lambda row, column, _, value: self.store(name, row * stride + column, value)

    def keep_columns(self, name: str, size: int, read: Read) -> None:
        self.fill(name, size * self.width, 0)
        copy_transposing(self.access, size, self.columns, read, self.keep(name, self.width))

    def write_columns(self, name: str, size: int, write: Write) -> None:
        """`write` takes the column first."""

        def read(column: Dim, row: Dim, lanes: Lanes) -> Value:
            return self.load(name, row * self.width + column - lanes.offset, lanes.count)

        copy_transposing(self.access, self.columns, size, read, write)

    def spans(self) -> tuple[Value, Value]:
        """Keeps each column's span, and gives the least that holds them all."""
        code = self.code
        least, most = Variable(code.index(self.owner.keys)), Variable(code.index(0))
        self.fill("stop", self.owner.width, 0)
        with code.loop(self.columns) as column:
            first, stop = self.span(self.query_of(column)[0])
            self.store("first", column, first.to(INT32))
            self.store("stop", column, stop.to(INT32))
            least.set(least.get().minimum(first))
            most.set(most.get().maximum(stop))
        return least.get(), most.get()

    def multiply_keys(self, start: Dim, keys: Dim) -> None:
        """Leaves a block's products in "scores", and its keys and masks in their regions."""
        self.copy_block("keys", self.owner.key, start, keys)
        self.multiply_block("keys", keys, self.owner.size, "queries", "scores")
        for name, mask in self.owner.masks.items():

            def read(key: Dim, column: Dim, lanes: Lanes, mask: Tensor = mask) -> Value:
                position, member = self.query_of(column)
                index = [self.unit.batch, self.head(member), position, start + key]
                return self.access.read(mask, index, lanes).to(FLOAT32)

            copy_transposing(self.access, keys, self.columns, read, self.keep(name, self.width))

    def masked(self, scores: Value, start: Dim, key: Dim, column: Dim) -> Value:
        place, count = key * self.width + column, self.lanes
        first, stop = (self.load(name, column, count).view(INT32) for name in ("first", "stop"))
        scores = self.unless_dropped(scores, place)
        if self.owner.masks:
            scores += self.load("bias", place, count)
        position = self.code.index(start + key).to(INT32)
        return ((first <= position) & (stop > position)).select(scores, -math.inf)

    def unless_dropped(self, value: Value, place: Dim) -> Value:
        if "kept" not in self.owner.masks:
            return value
        return self.load("kept", place, self.lanes).differs(0).select(value, 0)

    def copy_block(self, name: str, tensor: Tensor, start: Dim, keys: Dim) -> None:
        with self.code.loop(keys) as key:
            self.fetch(tensor, start + self.owner.keys_in_block + key)

            def step(column: Dim, lanes: Lanes) -> None:
                value = self.cached(tensor, start + key, column + lanes.offset, lanes)
                self.store(name, key * self.owner.padded + column, value.splat(lanes.count))

            self.access.vector_loop(tensor.shape[3], self.lanes, step)

    def multiply_block(self, block: str, keys: Dim, size: int, right: str, result: str) -> None:
        """[keys, size] by [size, columns]."""

        def left(key: Dim, k: Dim) -> Value:
            return self.load(block, key * self.owner.padded + k)

        def finish(key: Dim, column: Dim, total: Value) -> None:
            self.store(result, key * self.width + column, total)

        self.multiply(keys, size, left, (right, self.width), finish)

    def mix_block(
        self, block: str, keys: Dim, size: int, finish: Callable[[Dim, Dim, Value], None]
    ) -> None:
        """The transpose of [keys, size] by "scores", which is [keys, columns]."""

        def left(row: Dim, key: Dim) -> Value:
            return self.load(block, key * self.owner.padded + row)

        self.multiply(size, keys, left, ("scores", self.width), finish)

    def multiply(
        self,
        rows: Dim,
        depth: Dim,
        left: Callable[[Dim, Dim], Value],
        right: tuple[str, int],
        finish: Callable[[Dim, Dim, Value], None],
        columns: Sequence[Dim] | None = None,
    ) -> None:
        """`right` is a region and the stride of its rows, and `columns` are its vectors' places.

        Rows past the last, up to a whole tile, give sums that nothing reads.
        """
        code, height, (name, stride) = self.code, self.owner.height, right
        columns = columns or range(0, self.width, self.lanes)
        with code.loop(ceiling_divide(rows, height)) as tile:
            zero = code.constant(0, FLOAT32, self.lanes)
            sums = {(tile * height + n, x): Variable(zero) for n in range(height) for x in columns}
            with code.loop(depth) as k:
                terms = {x: self.load(name, k * stride + x, self.lanes) for x in columns}
                for row in (tile * height + n for n in range(height)):
                    factor = left(row, k)
                    for column, term in terms.items():
                        sums[row, column].set(term.multiply_add(factor, sums[row, column].get()))
            for (row, column), total in sums.items():
                finish(row, column, total.get())
