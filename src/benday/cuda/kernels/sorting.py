"""Stable sorting of rows by integer keys, and the primitives that are no more than that.

Each element works out its own rank, so no block waits for another. In a short run it counts the
elements before it. Then each launch merges many runs at once, by a binary search in each of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from benday.codegen.formats import register
from benday.codegen.indices import unravel
from benday.cuda.codegen import elements
from benday.cuda.codegen.builder import KernelBuilder, kernel_of
from benday.cuda.codegen.indices import Mask
from benday.cuda.codegen.values import Value
from benday.cuda.kernel import CudaKernel, Launch
from benday.cuda.kernels.tiles import WARP, Axes, covering, filling, warps_for
from benday.cuda.target import CudaTarget
from benday.ir.dimensions import Dim, bounds, ceiling_divide, minimum, nominal
from benday.ir.types import INT32, INT64, DType, extreme
from benday.ops.groups import Group

KeyReader: TypeAlias = Callable[[KernelBuilder, Dim, Dim, Mask], Value]
"""Given a row and a position in it."""
Receiver: TypeAlias = Callable[[KernelBuilder, Dim, Dim, Mask, Value], None]
"""Given a row, a rank in it, and the position that has that rank."""

_FIRST_RUN = 64
_RUNS_MERGED = 128
_TILE = 4096
_RANKS = """@triton.jit
def ranks(keys):
    lanes = tl.arange(0, keys.shape[1])
    own, other = keys[:, :, None], keys[:, None, :]
    earlier = lanes[None, None, :] < lanes[None, :, None]
    return tl.sum(((other < own) | ((other == own) & earlier)).to(tl.int32), 2)
"""
_COUNT_BEFORE = """@triton.jit
def count_before(keys, length, longest, key, ties):
    length, key = tl.broadcast(length, key)
    count = length * 0
    choices = longest + 1
    while choices > 1:
        half = choices // 2
        inside = count + half <= length
        other = tl.load(keys + (count + half - 1), mask=inside)
        count += tl.where(inside & ((other < key) | ((other == key) & ties)), half, 0)
        choices -= half
    return count
"""


class _Level(NamedTuple):
    """Sorted runs that lie side by side. The last may be shorter."""

    kept: Dim
    """The entries of a whole run."""
    entries: Dim
    """Those of a row."""


class Sorting:
    """Leaves each row's keys, and the positions that they came from, in scratch memory.

    With `wanted`, each run keeps only so many of its first entries.
    """

    def __init__(
        self,
        group: Group,
        target: CudaTarget,
        shape: tuple[Dim, Dim],
        key_type: DType,
        wanted: int | None = None,
    ) -> None:
        self.group, self.target, self.key_type = group, target, key_type
        self.rows, self.length = shape
        self.levels: list[_Level] = []
        run, length = _FIRST_RUN, self.length
        # A length that is not known gets three launches, of which the last merges all there is.
        while run < min(bounds(length)[1], max(nominal(length), _FIRST_RUN * _RUNS_MERGED + 1)):
            kept = min(run, wanted or run)
            entries = length if kept == run else length // run * kept + minimum(length % run, kept)
            self.levels.append(_Level(kept, entries))
            run *= _RUNS_MERGED
        self.levels.append(_Level(wanted or length, wanted or length))
        self._array_bytes = ceiling_divide(self.rows * self.levels[0].entries, 2) * 16
        self.scratch = 2 * min(len(self.levels), 2) * self._array_bytes

    def arrays(self, code: KernelBuilder, level: int = -1) -> tuple[str, str]:
        """Pointers to the keys and the positions, which are in the type of indices."""
        start = level % len(self.levels) % 2 * 2 * self._array_bytes
        keys = code.scratch(self.key_type, start, "keys")
        return keys, code.scratch(code.index_type, start + self._array_bytes, "positions")

    def launches(self, read: KeyReader, receive: Receiver | None = None) -> list[Launch]:
        """The final order goes to `receive`, if that is given, and not to scratch memory."""
        merges = (self._merge(level, receive) for level in range(1, len(self.levels)))
        return [self._first_runs(read, receive), *merges]

    def _put(
        self,
        code: KernelBuilder,
        level: int,
        place: tuple[Dim, Dim, Value],
        mask: Mask,
        entry: tuple[Value, Value],
        receive: Receiver | None,
    ) -> None:
        (row, run, rank), (kept, entries) = place, self.levels[level]
        if entries != self.length:
            mask = [*mask, rank < code.value(kept, rank.dtype)]
        slot = run * kept + code.symbol(rank, hint="rank")
        if receive is not None and level == len(self.levels) - 1:
            receive(code, row, slot, mask, entry[1])
            return
        for pointer, value in zip(self.arrays(code, level), entry, strict=True):
            code.store_at(pointer, row * entries + slot, mask, value)

    def _first_runs(self, read: KeyReader, receive: Receiver | None) -> Launch:
        code, size = KernelBuilder(self.group, self.target), covering(self.length, _FIRST_RUN)
        runs = ceiling_divide(self.length, size) if len(self.levels) > 1 else 1
        units = self.rows * runs
        count = filling(units, max(4 * WARP // size**2, 1), _TILE // size**2, self.target)
        blocks = ceiling_divide(units, count)
        unit, mask = code.span("runs", code.program(blocks) * count, count, units, 0, 2)
        row, run = unravel(unit, (self.rows, runs))
        position = run * size + code.span("lanes", 0, size, size, 1, 2)[0]
        mask += code.within(position, self.length)
        last = extreme(self.key_type, highest=True)
        keys = code.masked(mask, read(code, row, position, mask).to(self.key_type), last)
        code.helpers[_RANKS] = None
        rank = keys.like(f"ranks({keys.broadcast((count, size))})", INT32, "rank")
        self._put(code, 0, (row, run, rank), mask, (keys, code.value(position)), receive)
        return code.launch("sort", blocks, warps=warps_for(count * size**2))

    def _merge(self, level: int, receive: Receiver | None) -> Launch:
        code, (kept, entries) = KernelBuilder(self.group, self.target), self.levels[level - 1]
        runs, is_last = ceiling_divide(entries, kept), level == len(self.levels) - 1
        merged = runs if is_last else minimum(runs, _RUNS_MERGED)
        abreast, total = covering(merged, WARP), self.rows * entries
        count = filling(total, 4 * WARP // abreast, _TILE // 4 // abreast, self.target)
        blocks = ceiling_divide(total, count)
        entry, mask = code.span("entries", code.program(blocks) * count, count, total, 0, 2)
        row = code.symbol(code.value(entry // entries), hint="row")
        slot = code.symbol(code.value(entry - row * entries), hint="slot")
        run = slot // kept
        into = 0 if is_last else run // _RUNS_MERGED
        keys, positions = self.arrays(code, level - 1)
        key = code.load_at(keys, self.key_type, entry, mask)
        rank = code.variable("rank", code.value(slot % kept).broadcast((count, 1)))
        with code.loop(ceiling_divide(merged, abreast)) as turn:
            lanes, inside = code.span("others", turn * abreast, abreast, merged, 1, 2)
            other = into * _RUNS_MERGED + lanes
            distance = code.value(other - run)
            length = code.value(entries - other * kept).minimum(code.value(kept))
            length = code.masked([*mask, *inside, distance.differs(0)], length, 0)
            start = f"{keys} + ({code.text(row * entries + other * kept)})"
            before = _count_before(code, start, length, kept, key, distance < 0)
            rank.set(rank + elements.reduce("Add", before, 1))
        position = code.load_at(positions, code.index_type, entry, mask)
        self._put(code, level, (row, into, rank), mask, (key, position), receive)
        return code.launch("merge", blocks, warps=warps_for(count * abreast))


def _count_before(
    code: KernelBuilder, keys: str, length: Value, longest: Dim, key: Value, ties: Value | bool
) -> Value:
    """How many of the sorted `keys` are less than `key` or, with `ties`, no greater."""
    code.helpers[_COUNT_BEFORE] = None
    arguments = f"{keys}, {length}, {code.value(longest)}, {key}, {ties}"
    return Value(code, code.let(f"count_before({arguments})", "before"), length.dtype)


def _sort_key(value: Value, key_type: DType, largest: bool) -> Value:
    """An integer that is smaller for a better element."""
    if value.dtype.kind == "f":
        # Adding zero makes -0.0 equal to 0.0.
        bits, last = (value + 0.0).view(key_type), extreme(key_type, highest=True)
        key = value.differs(value).select(last, (bits < 0).select(bits ^ last, bits))
    elif value.dtype.kind == "u" and value.dtype.itemsize == key_type.itemsize:
        key = value.view(key_type) ^ np.iinfo(key_type).min
    else:
        key = value.to(key_type)
    return ~key if largest else key


def generate_top_indices(group: Group, target: CudaTarget) -> CudaKernel:
    (op,) = group.ops
    x, count = op.inputs[0], op.attributes["count"]
    rows = Axes(x.shape[:-1], range(x.rank - 1))
    key_type = INT64 if register(x.dtype).itemsize == 8 else INT32
    wanted = count if isinstance(count, int) else None
    sorting = Sorting(group, target, (rows.size, x.shape[-1]), key_type, wanted)

    def read(code: KernelBuilder, row: Dim, position: Dim, mask: Mask) -> Value:
        value = code.read(x, [*rows.at(row), position], mask)
        return _sort_key(value, key_type, op.attributes["largest"])

    def receive(code: KernelBuilder, row: Dim, rank: Dim, mask: Mask, position: Value) -> None:
        mask = [*mask, *code.within(rank, count)]
        code.write(op.result, [*rows.at(row), rank], mask, position.to(INT64))

    scratch = sorting.scratch if len(sorting.levels) > 1 else 0
    return kernel_of(group, "top", sorting.launches(read, receive), scratch)


def generate_first_equal(group: Group, target: CudaTarget) -> CudaKernel:
    (op,) = group.ops
    x, code = op.inputs[0], KernelBuilder(group, target)
    sorting = Sorting(group, target, (1, x.size), INT64)
    launches = sorting.launches(lambda code, _, position, mask: code.read(x, [position], mask))
    count = covering(x.size, 4 * WARP)
    blocks = ceiling_divide(x.size, count)
    position, mask = code.span("elements", code.program(blocks) * count, count, x.size)
    keys, positions = sorting.arrays(code)
    length = code.masked(mask, code.value(x.size), 0)
    first = _count_before(code, keys, length, x.size, code.read(x, [position], mask), False)
    found = code.load_at(positions, code.index_type, code.symbol(first, hint="first"), mask)
    code.write(op.result, [position], mask, found.to(INT64))
    return kernel_of(group, "sort", [*launches, code.launch("first", blocks)], sorting.scratch)
