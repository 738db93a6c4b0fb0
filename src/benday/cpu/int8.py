"""Restating a product of bytes for the instructions that this processor has."""

from __future__ import annotations

import functools

from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide
from benday.ir.graph import Op, Tensor
from benday.ir.types import INT16
from benday.ops import views
from benday.ops.apply import apply
from benday.ops.elementwise import bitcast, bitwise_or, cast
from benday.ops.folding import constant_value
from benday.ops.integers import PACKED_INT8_MATMUL

_NEVER_SATURATES = 64
"""Two weights up to this size, each times 255, fit the int16 in which x86 adds them."""


def in_words(op: Op, target: CpuTarget) -> Tensor:
    """A ByteMatMul as the target does it fastest. Constant weights stay one byte an element."""
    left, right = op.inputs
    terms = 4 if target.sums_bytes or (target.has("ssse3") and _is_small(right)) else 2
    *batch, depth, columns = right.shape
    count = ceiling_divide(depth, terms)
    left, right = _lengthened(left, -1, count * terms), _lengthened(right, -2, count * terms)
    rows = views.reshape(bitcast(right, "uint8"), [*batch, count, terms, columns])
    fields = [
        cast(views.squeeze(row, -2), f"int{8 * terms}") << 8 * term
        for term, row in enumerate(views.split(rows, [1] * terms, -2))
    ]
    left = left if terms == 4 else cast(left, INT16)
    return apply(PACKED_INT8_MATMUL, left, functools.reduce(bitwise_or, fields), terms=terms)


def _is_small(weights: Tensor) -> bool:
    known = constant_value(weights)
    if known is None:
        return False
    return max(-int(known.min(initial=0)), int(known.max(initial=0))) <= _NEVER_SATURATES


def _lengthened(x: Tensor, axis: int, extent: Dim) -> Tensor:
    high: list[Dim] = [0] * x.rank
    high[axis] = extent - x.shape[axis]
    return views.pad(x, [0] * x.rank, high)
