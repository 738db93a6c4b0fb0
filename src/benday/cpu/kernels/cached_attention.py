"""Attention over a cache, a block of keys at a time, with a running peak and total for each query.

Nothing is packed but the queries. A few of them are bound by memory, so their vectors run along a
head, and a key is read once for all the heads that share it. Many are bound by arithmetic, so
their vectors run across the queries, and a softmax needs no sum across lanes. Keys outside every
query's span are never read.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from benday.cpu.codegen import maths
from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.blocked import Scratch
from benday.cpu.kernels.matrices import copy_rows, copy_transposing
from benday.cpu.kernels.signature import KernelSignature, Lanes, TensorAccess, unravel
from benday.cpu.target import CACHE_LINE, CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, minimum, pin, product
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT32
from benday.ops.attention import LOWEST
from benday.ops.groups import Group

_KEYS = 64
_HEIGHT = 4
"""Of the register tile for many queries."""


class _Unit(NamedTuple):
    batch: Dim
    key_head: Dim
    part: Dim
    block: Dim


class CachedAttention:
    """Generates the kernel for a PartialAttention."""

    def __init__(self, group: Group, target: CpuTarget) -> None:
        (self.op,), self.group, self.target = group.ops, group, target
        self.query, self.key, self.value, self.first, self.stop, *self.bias = self.op.inputs
        self.size, self.value_size = pin(self.key.shape[3]), pin(self.value.shape[3])
        self.sharing = pin(self.query.shape[1]) // pin(self.key.shape[1])
        """How many heads of the queries read one head of the keys."""
        self.rows = self.query.shape[2] * self.sharing
        self.vectors = (target.registers - 1) // (_HEIGHT + 1)
        self.width = self.vectors * target.lanes
        self.padded = ceiling_divide(max(self.size, self.value_size), target.lanes) * target.lanes
        batch, key_heads, self.keys, _ = self.key.shape
        self.units = [batch, key_heads, self.first.shape[2], ceiling_divide(self.rows, self.width)]
        self.scratch, columns = Scratch(), max(self.width, self.sharing)
        for name, elements in {
            "queries": self.padded * columns,
            "sums": self.padded * columns,
            "scores": _KEYS * columns,
            "bias": _KEYS * self.width,
            "keys": _KEYS * self.padded,
            "values": _KEYS * self.padded,
            "terms": _KEYS * target.lanes * self.sharing,
            **dict.fromkeys(("peaks", "totals", "factors", "first", "stop"), columns),
        }.items():
            self.scratch.reserve(name, elements * FLOAT32.itemsize)

    def _body(self, access: TensorAccess, first: Value, last: Value) -> None:
        code = access.code
        is_few = code.index(self.rows) <= max(self.width // 4, min(self.sharing, self.width))
        with code.loop(last, first) as number:
            unit = _Unit(*map(code.symbol, unravel(number, list(map(code.symbol, self.units)))))
            with code.when(is_few), code.loop(self.query.shape[2]) as position:
                _FewQueries(self, access, unit).emit(position)
            with code.when(~is_few):
                _ManyQueries(self, access, unit).emit()

    def kernel(self) -> NativeKernel:
        batch, key_heads, parts, _ = self.units
        terms = batch * key_heads * self.keys * (self.size + self.value_size)
        return KernelSignature(self.group).kernel(
            "attention",
            self._body,
            units=product(self.units),
            work=terms * (self.rows + 8) // (2 * self.target.lanes) + 300 * parts * key_heads,
            scratch=self.scratch.size,
            operations=2 * terms * self.rows,
        )


class _Emitter:
    """What both forms share, for one unit."""

    def __init__(self, owner: CachedAttention, access: TensorAccess, unit: _Unit) -> None:
        self.owner, self.access, self.code, self.unit = owner, access, access.code, unit
        self.lanes = owner.target.lanes

    def load(self, name: str, offset: Dim, lanes: int = 1) -> Value:
        return self.code.load(self.owner.scratch.at(self.access, name), FLOAT32, offset, lanes)

    def store(self, name: str, offset: Dim, value: Value) -> None:
        self.code.store(self.owner.scratch.at(self.access, name), value, offset)

    def fill(self, name: str, count: Dim, number: float) -> None:
        with self.code.loop(ceiling_divide(count, self.lanes)) as turn:
            self.store(name, turn * self.lanes, self.code.constant(number, FLOAT32, self.lanes))

    def start(self, queries: int) -> None:
        self.fill("sums", queries * self.owner.padded, 0)
        self.fill("peaks", queries, LOWEST)
        self.fill("totals", queries, 0)

    def span(self, position: Dim) -> tuple[Value, Value]:
        index, owner = [self.unit.batch, position, self.unit.part], self.owner
        first, stop = (self.access.read(x, index, Lanes()) for x in (owner.first, owner.stop))
        keys = self.code.index(owner.keys)
        return first.minimum(keys).maximum(0), stop.minimum(keys).maximum(0)

    def each_block(self, first: Value, stop: Value, body: Callable[[Dim, Dim], None]) -> None:
        code = self.code
        start, count = code.symbol(first), code.symbol((stop - first).maximum(0))
        with code.loop(ceiling_divide(count, _KEYS)) as block:
            keys = code.symbol(minimum(count - block * _KEYS, _KEYS), 1, _KEYS)
            body(code.symbol(start + block * _KEYS), keys)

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

    def write(self, position: Dim, member: Dim, column: Dim, lanes: Lanes, value: Value) -> None:
        index = [self.unit.batch, position, self.head(member), self.unit.part, column]
        self.access.write(self.owner.op.result, index, lanes, value)

    def write_statistics(self, position: Dim, member: Dim, slot: Dim) -> None:
        for column, name in enumerate(("peaks", "totals"), self.owner.value_size):
            self.write(position, member, column, Lanes(), self.load(name, slot))


class _FewQueries(_Emitter):
    """One position of the queries, in all the heads that share a key head."""

    def emit(self, position: Dim) -> None:
        owner, access, sharing = self.owner, self.access, self.owner.sharing
        most = owner.target.registers // 4
        self.abreast = max(n for n in range(1, most + 1) if sharing % n == 0)
        """The heads that have their sums in registers together."""
        self.position = position

        def read(member: Dim, column: Dim, lanes: Lanes) -> Value:
            index = [self.unit.batch, self.head(member), position, column]
            value = access.read(owner.query, index, lanes)
            return value if lanes.mask is None else lanes.mask.select(value, 0)

        def keep(member: Dim, column: Dim, _: Lanes, value: Value) -> None:
            self.store("queries", member * owner.padded + column, value)

        copy_rows(access, sharing, owner.size, self.lanes, read, keep)
        self.start(sharing)
        self.each_block(*self.span(position), self._block)
        with self.code.loop(sharing) as member:
            for column, lanes in self._vectors(owner.value_size):
                total = self.load("sums", member * owner.padded + column, self.lanes)
                self.write(position, member, column + lanes.offset, lanes, total)
            self.write_statistics(position, member, member)

    def _vectors(self, size: int) -> list[tuple[int, Lanes]]:
        return [
            (
                column,
                self.access.lanes(
                    self.lanes, None if size - column >= self.lanes else size - column
                ),
            )
            for column in range(0, size, self.lanes)
        ]

    def _block(self, start: Dim, keys: Dim) -> None:
        code = self.code
        with code.loop(self.owner.sharing // self.abreast) as turn:
            members = [turn * self.abreast + n for n in range(self.abreast)]
            self._multiply_keys(members, start, keys)
            with code.loop(self.abreast) as n:
                self._weigh(turn * self.abreast + n, start, keys)
            self._add_values(members, start, keys)

    def _multiply_keys(self, members: list[Dim], start: Dim, keys: Dim) -> None:
        """Leaves a vector of terms for each score."""
        owner = self.owner
        with self.code.loop(keys) as key:
            self.fetch(owner.value, start + key)
            totals = [self.code.constant(0, FLOAT32)] * len(members)
            for column, lanes in self._vectors(owner.size):
                part = self.cached(owner.key, start + key, column + lanes.offset, lanes)
                part = part if lanes.mask is None else lanes.mask.select(part, 0)
                queries = (
                    self.load("queries", n * owner.padded + column, self.lanes) for n in members
                )
                totals = [part.multiply_add(x, total) for x, total in zip(queries, totals)]
            for member, total in zip(members, totals):
                self.store("terms", (member * _KEYS + key) * self.lanes, total)

    def _weigh(self, member: Dim, start: Dim, keys: Dim) -> None:
        code, access, count = self.code, self.access, self.lanes
        before = self.load("peaks", member)
        peaks, totals = Variable(before.splat(count)), Variable(code.constant(0, FLOAT32, count))
        with code.loop(ceiling_divide(keys, count)) as turn:
            first, lanes = member * _KEYS + turn * count, access.lanes(count, keys - turn * count)
            terms = [self.load("terms", (first + n) * count, count) for n in range(count)]
            scores = self.score(_sum_of_each(terms))
            for bias in self.owner.bias:
                key = start + turn * count + lanes.offset
                scores += access.read(
                    bias, [self.unit.batch, self.head(member), self.position, key], lanes
                )
            assert lanes.mask is not None
            scores = lanes.mask.select(scores, -math.inf)
            self.store("scores", first, scores)
            peaks.set(scores.maximum(peaks.get()))
        peak = peaks.get().across(Value.maximum)
        with code.loop(ceiling_divide(keys, count)) as turn:
            first = member * _KEYS + turn * count
            weights = maths.exp_of_nonpositive(self.load("scores", first, count) - peak)
            self.store("scores", first, weights)
            totals.set(totals.get() + weights)
        factor, total = maths.exp_of_nonpositive(before - peak), totals.get().across(Value.__add__)
        self.store("peaks", member, peak)
        self.store("factors", member, factor)
        self.store("totals", member, self.load("totals", member).multiply_add(factor, total))

    def _add_values(self, members: list[Dim], start: Dim, keys: Dim) -> None:
        owner, code, vectors = self.owner, self.code, self._vectors(self.owner.value_size)
        passes = ceiling_divide(len(vectors), (owner.target.registers - 1) // (len(members) + 1))
        for turn in range(pin(passes)):
            some = vectors[turn * len(vectors) // passes : (turn + 1) * len(vectors) // passes]
            cells = [(member, n) for member in members for n in range(len(some))]
            sums = [Variable(code.constant(0, FLOAT32, self.lanes)) for _ in cells]
            with code.loop(keys) as key:
                if turn == 0:
                    self.fetch(owner.key, start + _KEYS + key)
                parts = [self.cached(owner.value, start + key, at + x.offset, x) for at, x in some]
                weights = {member: self.load("scores", member * _KEYS + key) for member in members}
                for total, (member, n) in zip(sums, cells):
                    total.set(parts[n].multiply_add(weights[member], total.get()))
            for total, (member, n) in zip(sums, cells):
                place = member * owner.padded + some[n][0]
                held = self.load("sums", place, self.lanes)
                self.store(
                    "sums", place, held.multiply_add(self.load("factors", member), total.get())
                )


def _sum_of_each(vectors: list[Value]) -> Value:
    """Lane n of the result is the sum of the lanes of vector n. There is one for each lane."""
    count = run = len(vectors)
    while len(vectors) > 1:
        run //= 2
        low, high = ([n for n in range(2 * count) if n // run % 2 == side] for side in (0, 1))
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs]
    return vectors[0]


class _ManyQueries(_Emitter):
    """A column for each query: the heads of one position, then those of the next."""

    def emit(self) -> None:
        owner, access, code, width = self.owner, self.access, self.code, self.owner.width
        self.columns = code.symbol(minimum(owner.rows - self.unit.block * width, width), 1, width)

        def read(row: Dim, column: Dim, lanes: Lanes) -> Value:
            position, member = self._query(column)
            index = [self.unit.batch, self.head(member), position, row]
            return access.read(owner.query, index, lanes)

        def write(column: Dim, row: Dim, lanes: Lanes, value: Value) -> None:
            self.write(*self._query(column), row + lanes.offset, lanes, value)

        def read_sums(column: Dim, row: Dim, lanes: Lanes) -> Value:
            return self.load("sums", row * width + column - lanes.offset, lanes.count)

        self.fill("queries", owner.size * width, 0)
        copy_transposing(access, owner.size, self.columns, read, self._keep("queries", width))
        self.start(width)
        self.each_block(*self._spans(), self._block)
        copy_transposing(access, self.columns, owner.value_size, read_sums, write)
        with code.loop(self.columns) as column:
            self.write_statistics(*self._query(column), column)

    def _query(self, column: Dim) -> tuple[Dim, Dim]:
        row = self.code.symbol(self.unit.block * self.owner.width + column)
        return self.code.symbol(row // self.owner.sharing), self.code.symbol(
            row % self.owner.sharing
        )

    def _keep(self, name: str, stride: int) -> Callable[[Dim, Dim, Lanes, Value], None]:
        return lambda row, column, _, value: self.store(name, row * stride + column, value)

    def _spans(self) -> tuple[Value, Value]:
        """Keeps each column's span, and gives the least that holds them all."""
        code = self.code
        least, most = Variable(code.index(self.owner.keys)), Variable(code.index(0))
        self.fill("stop", self.owner.width, 0)
        with code.loop(self.columns) as column:
            first, stop = self.span(self._query(column)[0])
            self.store("first", column, first.to(INT32))
            self.store("stop", column, stop.to(INT32))
            least.set(least.get().minimum(first))
            most.set(most.get().maximum(stop))
        return least.get(), most.get()

    def _block(self, start: Dim, keys: Dim) -> None:
        owner, access, width = self.owner, self.access, self.owner.width

        def read_bias(key: Dim, column: Dim, lanes: Lanes) -> Value:
            position, member = self._query(column)
            index = [self.unit.batch, self.head(member), position, start + key]
            return access.read(owner.bias[0], index, lanes)

        def keep_scores(key: Dim, column: int, total: Value) -> None:
            self.store("scores", key * width + column, total)

        def add(row: Dim, column: int, total: Value) -> None:
            held, factor = (
                self.load(*x, self.lanes)
                for x in (("sums", row * width + column), ("factors", column))
            )
            self.store("sums", row * width + column, held.multiply_add(factor, total))

        self._copy("keys", owner.key, start, keys)
        self._multiply(
            keys,
            owner.size,
            lambda key, k: self.load("keys", key * owner.padded + k),
            "queries",
            keep_scores,
        )
        if owner.bias:
            copy_transposing(access, keys, self.columns, read_bias, self._keep("bias", width))
        with self.code.loop(owner.vectors) as vector:
            self._weigh(vector * self.lanes, start, keys)
        self._copy("values", owner.value, start, keys)
        self._multiply(
            owner.value_size,
            keys,
            lambda row, key: self.load("values", key * owner.padded + row),
            "scores",
            add,
        )

    def _copy(self, name: str, tensor: Tensor, start: Dim, keys: Dim) -> None:
        with self.code.loop(keys) as key:
            self.fetch(tensor, start + _KEYS + key)

            def step(column: Dim, lanes: Lanes) -> None:
                value = self.cached(tensor, start + key, column + lanes.offset, lanes)
                self.store(name, key * self.owner.padded + column, value.splat(lanes.count))

            self.access.vector_loop(tensor.shape[3], self.lanes, step)

    def _multiply(
        self,
        rows: Dim,
        depth: Dim,
        left: Callable[[Dim, Dim], Value],
        right: str,
        finish: Callable[[Dim, int, Value], None],
    ) -> None:
        """Rows past the last, up to a whole tile, give sums that nothing reads."""
        code, width = self.code, self.owner.width
        columns = range(0, width, self.lanes)
        with code.loop(ceiling_divide(rows, _HEIGHT)) as tile:
            zero = code.constant(0, FLOAT32, self.lanes)
            sums = {
                (tile * _HEIGHT + n, x): Variable(zero) for n in range(_HEIGHT) for x in columns
            }
            with code.loop(depth) as k:
                terms = {
                    column: self.load(right, k * width + column, self.lanes) for column in columns
                }
                for row in (tile * _HEIGHT + n for n in range(_HEIGHT)):
                    factor = left(row, k)
                    for column, term in terms.items():
                        sums[row, column].set(term.multiply_add(factor, sums[row, column].get()))
            for (row, column), total in sums.items():
                finish(row, column, total.get())

    def _weigh(self, column: Dim, start: Dim, keys: Dim) -> None:
        code, count, width = self.code, self.lanes, self.owner.width
        first, stop = (self.load(name, column, count).view(INT32) for name in ("first", "stop"))
        before = self.load("peaks", column, count)
        peak, total = Variable(before), Variable(code.constant(0, FLOAT32, count))
        with code.loop(keys) as key:
            scores = self.score(self.load("scores", key * width + column, count))
            if self.owner.bias:
                scores += self.load("bias", key * width + column, count)
            position = code.index(start + key).to(INT32)
            scores = ((first <= position) & (stop > position)).select(scores, -math.inf)
            self.store("scores", key * width + column, scores)
            peak.set(scores.maximum(peak.get()))
        with code.loop(keys) as key:
            scores = self.load("scores", key * width + column, count)
            weights = maths.exp_of_nonpositive(scores - peak.get())
            self.store("scores", key * width + column, weights)
            total.set(total.get() + weights)
        factor = maths.exp_of_nonpositive(before - peak.get())
        self.store("peaks", column, peak.get())
        self.store("factors", column, factor)
        self.store(
            "totals", column, self.load("totals", column, count).multiply_add(factor, total.get())
        )
