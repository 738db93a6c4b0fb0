"""A tile's sums by Arm's dot products and matrix products of 32-bit words.

A word holds four bytes, or two bfloat16. Each instruction also has a portable form, so that any
processor can test the rest: see `CpuTarget.emulated`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from benday.cpu.codegen import formats
from benday.cpu.codegen.builder import Code, Variable
from benday.cpu.codegen.values import Value
from benday.cpu.target import CpuTarget
from benday.ir.types import FLOAT32, INT32, DType, as_dtype

WORDS = 4
"""In a register."""
INT8, UINT8 = map(as_dtype, ("int8", "uint8"))
_SIGN_BITS = 0x80808080
_ROWS_FIRST, _COLUMNS_FIRST = 1, -1
"""Orders of the operands. A dot product repeats a lane of its second at no cost."""


class _Extension(NamedTuple):
    name: str
    first: DType
    second: DType
    """Those of the operands' terms."""
    dot_product: str
    matrix_product: str | None = None

    def dot(self, total: Value, first: Value, second: Value) -> Value:
        """Each lane adds the dot product of its own two words."""
        if total.code.target.has(self.name):
            return total.piecewise(
                WORDS, functools.partial(self._call, self.dot_product), first, second
            )
        for x, y in zip(_terms(first, self.first), _terms(second, self.second), strict=True):
            total = x.multiply_add(y, total)
        return total

    def matrix(self, total: Value, first: Value, second: Value) -> Value:
        """All three are [2, 2]. It gives the bits of two dot products, so a row may take either."""
        if total.code.target.has(self.name):
            assert self.matrix_product is not None
            return self._call(self.matrix_product, total, first, second)
        for k in range(2):
            total = self.outer(total, first.shuffle([k, k + 2]), second.shuffle([k, k + 2]))
        return total

    def outer(self, total: Value, first: Value, second: Value) -> Value:
        """A [2, 2] total adds the dot products of two words with two others."""
        return self.dot(total, first.shuffle([0, 0, 1, 1]), second.shuffle([0, 1, 0, 1]))

    def _call(self, instruction: str, total: Value, first: Value, second: Value) -> Value:
        name, operands = f"llvm.aarch64.neon.{instruction}", (first, second)
        terms = (x.view(dtype) for x, dtype in zip(operands, (self.first, self.second)))
        return total.code.call(name, total, *terms, returns=total.dtype, lanes=WORDS)


_DOTPROD = _Extension("dotprod", INT8, INT8, "sdot.v4i32.v16i8")
_I8MM = _Extension("i8mm", UINT8, INT8, "usdot.v4i32.v16i8", "usmmla.v4i32.v16i8")


def _terms(words: Value, dtype: DType) -> list[Value]:
    """The first term of each word, then the second, and so on, in the type of their sum."""
    count, stored = 4 // dtype.itemsize, words.view(formats.storage(dtype))
    parts = (stored.shuffle(range(n, stored.lanes, count)) for n in range(count))
    return [formats.decode(part, dtype).to(words.dtype) for part in parts]


class TileShape(NamedTuple):
    rows: int
    vectors: int
    """Of columns."""
    lanes: int
    """In each of those."""


class _Dots:
    """A variable for each row and vector."""

    def __init__(self, code: Code, shape: TileShape, extension: _Extension, order: int) -> None:
        self.extension, self.order = extension, order
        zero = code.constant(
            0, FLOAT32 if extension.first.name == "bfloat16" else INT32, shape.lanes
        )
        self.sums = [[Variable(zero) for _ in range(shape.vectors)] for _ in range(shape.rows)]

    def add(self, rows: Sequence[Value], columns: Sequence[Sequence[Value]]) -> None:
        """Lane `k` of each row meets `columns[k]`, whose vectors have a word in each lane."""
        for k, vectors in enumerate(columns):
            for row, sums in zip(rows, self.sums, strict=True):
                for vector, total in zip(vectors, sums, strict=True):
                    operands = [row.lane(k).splat(vector.lanes), vector]
                    total.set(self.extension.dot(total.get(), *operands[:: self.order]))

    def total(self, row: int, vector: int) -> Value:
        return self.sums[row][vector].get()


class _Matrices:
    """A variable for each two rows by two columns. An odd last row is paired with itself."""

    def __init__(self, code: Code, shape: TileShape, extension: _Extension, order: int) -> None:
        self.extension, self.order, self.pairs = extension, order, shape.lanes // 2
        zero = code.constant(0, FLOAT32 if extension.first.name == "bfloat16" else INT32, WORDS)
        across = range(shape.vectors * self.pairs)
        self.sums = [[Variable(zero) for _ in across] for _ in range(0, shape.rows, 2)]

    def add(self, rows: Sequence[Value], columns: Sequence[Sequence[Value]]) -> None:
        count, starts = len(columns), range(0, 2 * self.pairs, 2)
        pairs = list(zip(rows[::2], [*rows[1::2], rows[-1]]))
        for k in range(0, count, 2):
            if count == 1:
                multiply = self.extension.outer
                lefts = [upper.splat(2).with_lane(1, lower) for upper, lower in pairs]
                rights = [x.shuffle([n, n + 1]) for x in columns[0] for n in starts]
            else:
                multiply, places = self.extension.matrix, [k, k + 1, count + k, count + k + 1]
                lefts = [upper.shuffle(places, lower) for upper, lower in pairs]
                rights = [
                    x.shuffle([n, x.lanes + n, n + 1, x.lanes + n + 1], y)
                    for x, y in zip(columns[k], columns[k + 1], strict=True)
                    for n in starts
                ]
            for left, sums in zip(lefts, self.sums, strict=True):
                for right, total in zip(rights, sums, strict=True):
                    total.set(multiply(total.get(), *[left, right][:: self.order]))

    def total(self, row: int, vector: int) -> Value:
        down, across = (2, 1)[:: self.order]
        places = [row % 2 * down, row % 2 * down + across]
        own = self.sums[row // 2][vector * self.pairs :][: self.pairs]
        parts = [square.get().shuffle(places) for square in own]
        while len(parts) > 1:
            parts = [x.shuffle(range(2 * x.lanes), y) for x, y in zip(parts[::2], parts[1::2])]
        return parts[0]


class _Centred:
    """For uint8 by int8, which `dotprod` cannot multiply: 128 is taken from each uint8.

    One more row or vector, whose uint8 are all zero, sums what that adds to the others.
    """

    def __init__(self, code: Code, shape: TileShape, unsigned_columns: bool) -> None:
        rows, vectors, lanes = shape
        shape = TileShape(rows + (not unsigned_columns), vectors + unsigned_columns, lanes)
        self.dots = _Dots(code, shape, _DOTPROD, _COLUMNS_FIRST)
        self.unsigned_columns = unsigned_columns

    def add(self, rows: Sequence[Value], columns: Sequence[Sequence[Value]]) -> None:
        def centred(words: Sequence[Value]) -> list[Value]:
            zero = words[0].code.constant(_SIGN_BITS, INT32, words[0].lanes)
            return [*(x ^ zero for x in words), zero]

        if self.unsigned_columns:
            self.dots.add(rows, [centred(vectors) for vectors in columns])
        else:
            self.dots.add(centred(rows), columns)

    def total(self, row: int, vector: int) -> Value:
        excess = (row, -1) if self.unsigned_columns else (-1, vector)
        return self.dots.total(row, vector) - self.dots.total(*excess)


ArmSums = _Dots | _Matrices | _Centred


def has_sums(target: CpuTarget, terms: DType) -> bool:
    """Whether `arm_sums` serves the target, for terms of this type."""
    return target.uses("bf16" if terms.name == "bfloat16" else "dotprod")


def arm_sums(code: Code, shape: TileShape, rows: DType, columns: DType) -> ArmSums:
    """Sums from zero, for terms of these types: both bfloat16, or an int8 and a uint8.

    Columns whose uint8 are all below 128 may be given as int8.
    """
    kind = _Matrices if shape.rows > 1 else _Dots
    if rows.name == "bfloat16":
        extension = _Extension("bf16", rows, columns, "bfdot.v4f32.v8bf16", "bfmmla")
        return kind(code, shape, extension, _COLUMNS_FIRST)
    if code.target.uses("i8mm"):
        return kind(code, shape, _I8MM, _ROWS_FIRST if rows == UINT8 else _COLUMNS_FIRST)
    if rows == columns:
        return _Dots(code, shape, _DOTPROD, _COLUMNS_FIRST)
    return _Centred(code, shape, columns == UINT8)
