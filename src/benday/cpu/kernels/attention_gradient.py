"""Attention's backward pass, which computes the scores again a block at a time.

A unit takes every n-th block of a key head's queries, so that causal attention gives all units the
same work. It adds to gradients of the keys and values that are its own, in a fixed order.
"""

from __future__ import annotations

from benday.codegen.indices import unravel
from benday.cpu.codegen import maths
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.attention_blocks import BlockedAttention, ColumnEmitter, Unit
from benday.cpu.kernels.matrices import Read, copy_rows
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, product
from benday.ir.types import FLOAT32
from benday.ops.groups import Group


class AttentionGradient(BlockedAttention):
    """Generates the kernel for the op of that name."""

    height, keys_in_block = 6, 48

    def __init__(self, group: Group, target: CpuTarget) -> None:
        self.gradient, self.peaks, *operands = group.ops[0].inputs
        super().__init__(group, target, operands)
        self.shares: Dim = self.op.attributes["shares"]
        self.units = [*self.key.shape[:2], self.shares]
        sides = ("queries", "query rows", "seeds", "seed rows", "sums")
        self.reserve(dict.fromkeys(sides, (self.padded + self.height) * self.width))
        self.reserve(dict.fromkeys(("scores", "weights"), self.keys_in_block * self.width))
        self.reserve(dict.fromkeys(("peaks", "seeds of totals"), self.width))
        self.reserve({"terms": self.keys_in_block * self.padded})

    def _body(self, access: TensorAccess, first: Value, last: Value) -> None:
        code = access.code
        units = [code.symbol(extent) for extent in self.units]
        shares, blocks = code.symbol(self.shares, 1), ceiling_divide(self.rows, self.width)
        with code.loop(last, first) as number:
            batch, key_head, share = map(code.symbol, unravel(number, units))
            own = code.symbol(self.rows + share * 2 * self.keys)

            def clear(row: Dim, column: Dim, lanes: Lanes, zero: Value) -> None:
                index = [batch, key_head, own + row, column + lanes.offset]
                access.write(self.op.result, index, lanes, zero)

            zero, size = code.constant(0, FLOAT32), self.op.result.shape[3]
            copy_rows(access, 2 * self.keys, size, self.target.lanes, lambda *_: zero, clear)
            with code.loop(ceiling_divide(blocks - share, shares)) as turn:
                unit = Unit(batch, key_head, 0, code.symbol(turn * shares + share))
                _Queries(self, access, unit).emit(own)

    def kernel(self) -> NativeKernel:
        terms = product(self.key.shape[:3]) * (3 * self.size + 2 * self.value_size)
        return KernelSignature(self.group).kernel(
            "attention",
            self._body,
            units=product(self.units),
            work=terms * (self.rows + 8) // (2 * self.target.lanes),
            scratch=self.scratch.size,
            operations=2 * terms * self.rows,
        )


class _Queries(ColumnEmitter):
    """One block of them. A seed is the gradient of one of the forward pass's results."""

    owner: AttentionGradient

    def emit(self, own: Dim) -> None:
        """`own` is the first of the result's rows for this unit's keys and values."""
        owner, self.own = self.owner, own
        widest = max(owner.size, owner.value_size)

        def write(column: Dim, row: Dim, lanes: Lanes, value: Value) -> None:
            index = [*self.unit[:2], self.unit.block * self.width + column, row + lanes.offset]
            self.access.write(owner.op.result, index, lanes, value)

        self._keep_both("queries", "query rows", owner.size, self.read_query)
        self._keep_both("seeds", "seed rows", owner.value_size, self._read_seed)
        for name in ("peaks", "seeds of totals"):
            self.fill(name, self.width, 0)
        with self.code.loop(self.columns) as column:
            position, member = self.query_of(column)
            index = [self.unit.batch, position, self.head(member), 0, 0]
            self.store("peaks", column, self.access.read(owner.peaks, index, Lanes()))
            seed = self._read_seed(owner.value_size + 1, column, Lanes())
            self.store("seeds of totals", column, seed)
        self.fill("sums", (widest + owner.height) * self.width, 0)
        self.each_block(*self.spans(), self._block)
        if owner.size < widest:
            with self.code.loop(widest * self.width, owner.size * self.width) as place:
                self.store("sums", place, self.code.constant(0, FLOAT32))
        self.write_columns("sums", widest, write)

    def _read_seed(self, row: Dim, column: Dim, lanes: Lanes) -> Value:
        position, member = self.query_of(column)
        index = [self.unit.batch, position, self.head(member), 0, row]
        return self.access.read(self.owner.gradient, index, lanes)

    def _keep_both(self, columns: str, rows: str, size: int, read: Read) -> None:
        def read_row(column: Dim, row: Dim, lanes: Lanes) -> Value:
            return read(row, column, lanes)

        def read_kept(row: Dim, column: Dim, lanes: Lanes) -> Value:
            return self.load(rows, column * self.owner.padded + row - lanes.offset, lanes.count)

        keep = self.keep(rows, self.owner.padded)
        copy_rows(self.access, self.columns, size, self.lanes, read_row, keep)
        self.keep_columns(columns, size, read_kept)

    def _block(self, start: Dim, keys: Dim) -> None:
        owner = self.owner

        def add(row: Dim, column: Dim, total: Value) -> None:
            place = row * self.width + column
            self.store("sums", place, self.load("sums", place, self.lanes) + total)

        self.multiply_keys(start, keys)
        self.copy_block("values", owner.value, start, keys)
        self.multiply_block("values", keys, owner.value_size, "seeds", "weights")
        with self.code.loop(owner.vectors) as vector, self.code.loop(keys) as key:
            self._weigh(start, key, vector * self.lanes)
        self.mix_block("keys", keys, owner.size, add)
        self._add_to_result(self.own + start, keys, owner.size, "scores", "query rows")
        first = self.own + owner.keys + start
        self._add_to_result(first, keys, owner.value_size, "weights", "seed rows")

    def _weigh(self, start: Dim, key: Dim, column: Dim) -> None:
        """The products give way to their gradients, and the weights' gradients to the weights."""
        place, count = key * self.width + column, self.lanes
        scale, softcap = (float(self.owner.op.attributes[name]) for name in ("scale", "softcap"))
        score = self.score(self.load("scores", place, count))
        below = self.masked(score, start, key, column) - self.load("peaks", column, count)
        weight = maths.exp_of_nonpositive(below)
        seed = self.load("weights", place, count) + self.load("seeds of totals", column, count)
        slope = scale - score * score * (scale / softcap**2) if softcap else scale
        self.store("scores", place, self.unless_dropped(weight * seed * slope, place))
        self.store("weights", place, weight)

    def _add_to_result(self, first: Dim, keys: Dim, size: int, left: str, right: str) -> None:
        """[keys, columns] by [columns, size]."""
        owner, width, result = self.owner, self.width, self.owner.op.result

        def factor(key: Dim, column: Dim) -> Value:
            return self.load(left, key * width + column)

        def keep(key: Dim, place: Dim, total: Value) -> None:
            self.store("terms", key * owner.padded + place, total)

        def multiply(start: Dim, length: int) -> None:
            places = [start + n for n in range(0, length, self.lanes)]
            self.multiply(keys, self.columns, factor, (right, owner.padded), keep, places)

        def read(key: Dim, place: Dim, lanes: Lanes) -> Value:
            return self.access.read(result, [*self.unit[:2], first + key, place], lanes)

        def add(key: Dim, place: Dim, lanes: Lanes, held: Value) -> None:
            total = held + self.load("terms", key * owner.padded + place, lanes.count)
            index = [*self.unit[:2], first + key, place + lanes.offset]
            self.access.write(result, index, lanes, total)

        with self.code.loop(size // width) as turn:
            multiply(turn * width, width)
        if size % width:
            multiply(size // width * width, size % width)
        copy_rows(self.access, keys, size, self.lanes, read, add)
