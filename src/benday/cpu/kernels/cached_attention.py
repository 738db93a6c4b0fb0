"""Attention a block of keys at a time, with a running peak and total for each query.

Nothing is packed but the queries. A few of them are bound by memory, so their vectors run along a
head, and a key is read once for all the heads that share it. For many, see `attention_blocks.py`.
"""

from __future__ import annotations

import math

from benday.codegen.indices import unravel
from benday.cpu.codegen import maths
from benday.cpu.codegen.builder import Variable
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.attention_blocks import BlockedAttention, ColumnEmitter, Emitter, Unit
from benday.cpu.kernels.matrices import copy_rows
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, pin, product
from benday.ir.types import FLOAT32
from benday.ops.attention import LOWEST
from benday.ops.groups import Group

_KEYS = 64


class CachedAttention(BlockedAttention):
    """Generates the kernel for a PartialAttention."""

    height, keys_in_block = 4, _KEYS

    def __init__(self, group: Group, target: CpuTarget) -> None:
        super().__init__(group, target, group.ops[0].inputs)
        blocks, columns = ceiling_divide(self.rows, self.width), max(self.width, self.sharing)
        self.units = [*self.key.shape[:2], self.first.shape[2], blocks]
        self.reserve(dict.fromkeys(("queries", "sums"), self.padded * columns))
        self.reserve(dict.fromkeys(("peaks", "totals", "factors"), columns))
        self.reserve({"scores": _KEYS * columns, "terms": _KEYS * target.lanes * self.sharing})

    def _body(self, access: TensorAccess, first: Value, last: Value) -> None:
        code = access.code
        is_few = code.index(self.rows) <= max(self.width // 4, min(self.sharing, self.width))
        with code.loop(last, first) as number:
            unit = Unit(*map(code.symbol, unravel(number, list(map(code.symbol, self.units)))))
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


class _Forward(Emitter):
    """What both forms share."""

    def start(self, queries: int) -> None:
        self.fill("sums", queries * self.owner.padded, 0)
        self.fill("peaks", queries, LOWEST)
        self.fill("totals", queries, 0)

    def write(self, position: Dim, member: Dim, column: Dim, lanes: Lanes, value: Value) -> None:
        index = [self.unit.batch, position, self.head(member), self.unit.part, column]
        self.access.write(self.owner.op.result, index, lanes, value)

    def write_statistics(self, position: Dim, member: Dim, slot: Dim) -> None:
        for column, name in enumerate(("peaks", "totals"), self.owner.value_size):
            self.write(position, member, column, Lanes(), self.load(name, slot))


class _FewQueries(_Forward):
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
            key = start + turn * count + lanes.offset
            index = [self.unit.batch, self.head(member), self.position, key]
            masks = {name: access.read(x, index, lanes) for name, x in self.owner.masks.items()}
            scores = masks["kept"].select(scores, 0) if "kept" in masks else scores
            scores = scores + masks["bias"] if masks else scores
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


class _ManyQueries(_Forward, ColumnEmitter):
    def emit(self) -> None:
        def write(column: Dim, row: Dim, lanes: Lanes, value: Value) -> None:
            self.write(*self.query_of(column), row + lanes.offset, lanes, value)

        self.keep_columns("queries", self.owner.size, self.read_query)
        self.start(self.width)
        self.each_block(*self.spans(), self._block)
        self.write_columns("sums", self.owner.value_size, write)
        with self.code.loop(self.columns) as column:
            self.write_statistics(*self.query_of(column), column)

    def _block(self, start: Dim, keys: Dim) -> None:
        def add(row: Dim, column: Dim, total: Value) -> None:
            place = row * self.width + column
            held, factor = (
                self.load(*x, self.lanes) for x in (("sums", place), ("factors", column))
            )
            self.store("sums", place, held.multiply_add(factor, total))

        self.multiply_keys(start, keys)
        with self.code.loop(self.owner.vectors) as vector:
            self._weigh(vector * self.lanes, start, keys)
        self.copy_block("values", self.owner.value, start, keys)
        self.mix_block("values", keys, self.owner.value_size, add)

    def _weigh(self, column: Dim, start: Dim, keys: Dim) -> None:
        code, count, width = self.code, self.lanes, self.width
        before = self.load("peaks", column, count)
        peak, total = Variable(before), Variable(code.constant(0, FLOAT32, count))
        with code.loop(keys) as key:
            scores = self.score(self.load("scores", key * width + column, count))
            scores = self.masked(scores, start, key, column)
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
