"""Products in bfloat16, whose terms come in words of two. A word is typed as a float32."""

from __future__ import annotations

import numpy as np

from benday.cpu.codegen.formats import narrow
from benday.cpu.codegen.values import Value
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.cpu.kernels.matrices import Read
from benday.ir.dimensions import Dim
from benday.ir.graph import Op
from benday.ir.types import FLOAT32, as_dtype

_UINT32 = np.dtype(np.uint32)


def multiply_pairs(columns: Value, word: Value, total: Value) -> Value:
    """`total` plus, in each lane, the products of the terms in `columns` with those in `word`."""
    code = total.code
    if code.target.has("avx512bf16"):
        return columns.piecewise(code.target.lanes, _dot, word, total)
    # In the order of x86's instruction, which gives the same bits but for subnormal numbers.
    left, right = word.view(_UINT32), columns.view(_UINT32)
    for factor, term in ((left & 0xFFFF0000, right & 0xFFFF0000), (left << 16, right << 16)):
        total = term.view(FLOAT32).multiply_add(factor.view(FLOAT32), total)
    return total


def _dot(columns: Value, words: Value, total: Value) -> Value:
    name, terms = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}", as_dtype("bfloat16")
    operands = total, columns.view(terms), words.view(terms)
    return total.code.call(name, *operands, returns=FLOAT32, lanes=total.lanes)


def paired(first: Value, second: Value) -> Value:
    """In each lane, a word of these two terms."""
    return (narrow(first).to(_UINT32) | narrow(second).to(_UINT32) << 16).view(FLOAT32)


def in_pairs(access: TensorAccess, product: Op, read: Read, axis: int) -> Read:
    """Reads an operand, whose terms lie along `axis`, in words if the product is in bfloat16.

    The last word of an odd number ends in zero.
    """
    if "precision" not in product.attributes:
        return read
    code, terms = access.code, product.inputs[0].shape[-1]

    def read_words(row: Dim, column: Dim, lanes: Lanes) -> Value:
        word = (row, column)[axis]

        def bits(term: Dim, active: Lanes, *, exists: bool = False) -> Value:
            index = (row, term) if axis else (term, column)
            conditions = [] if exists or terms % 2 == 0 else access.within(term, terms)
            zero = code.constant(0, FLOAT32)
            value = access.provided(conditions, active, zero, lambda some: read(*index, some))
            return narrow(value).splat(active.count)

        if code.lanes_of(word) == 1:
            low, high = bits(2 * word, lanes, exists=True), bits(2 * word + 1, lanes)
            return (low.to(_UINT32) | high.to(_UINT32) << 16).view(FLOAT32)
        count = 2 * lanes.count
        mask = None if lanes.mask is None else lanes.mask.shuffle(n // 2 for n in range(count))
        both = Lanes(count, code.lane_offsets(count), mask)
        return bits(2 * (word - lanes.offset) + both.offset, both).view(FLOAT32)

    return read_words
