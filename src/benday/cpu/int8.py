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
from benday.ops.integers import PACKED_INT8_CONV, PACKED_INT8_MATMUL

_NEVER_SATURATES = 64
"""Two weights up to this size, each times 255, fit the int16 in which x86 adds them."""


def in_words(op: Op, target: CpuTarget) -> Tensor:
    """A ByteMatMul as the target does it fastest. Constant weights stay one byte an element."""
    left, right = op.inputs
    terms = _terms(right, target)
    depth = ceiling_divide(right.shape[-2], terms) * terms
    left, words = _lengthened(left, -1, depth), _words(_lengthened(right, -2, depth), -2, terms)
    return apply(PACKED_INT8_MATMUL, left if terms == 4 else cast(left, INT16), words, terms=terms)


def conv_in_words(op: Op, target: CpuTarget) -> Tensor:
    """A ByteConv, likewise."""
    (x, filters), groups = op.inputs, op.attributes["groups"]
    terms = _terms(filters, target)
    x, filters = with_whole_words(x, filters, groups, terms)
    x = x if terms == 4 else cast(x, INT16)
    return apply(PACKED_INT8_CONV, x, _words(filters, 1, terms), terms=terms, **op.attributes)


def with_whole_words(x: Tensor, filters: Tensor, groups: int, terms: int) -> tuple[Tensor, Tensor]:
    """A Conv's operands, with each group's channels filled up to a multiple of `terms`."""
    channels = ceiling_divide(filters.shape[1], terms) * terms
    if channels != filters.shape[1]:
        batch, _, *extents = x.shape
        grouped = views.reshape(x, [batch, groups, filters.shape[1], *extents]) if groups > 1 else x
        x = _lengthened(grouped, 1 + (groups > 1), channels)
        x = views.reshape(x, [batch, groups * channels, *extents]) if groups > 1 else x
    return x, _lengthened(filters, 1, channels)


def _terms(weights: Tensor, target: CpuTarget) -> int:
    takes_any = target.sums_bytes or target.uses("dotprod")
    return 4 if takes_any or (target.has("ssse3") and _is_small(weights)) else 2


def _words(weights: Tensor, axis: int, terms: int) -> Tensor:
    axis %= weights.rank
    head, extent, tail = weights.shape[:axis], weights.shape[axis], weights.shape[axis + 1 :]
    rows = views.reshape(bitcast(weights, "uint8"), [*head, extent // terms, terms, *tail])
    fields = [
        cast(views.squeeze(row, axis + 1), f"int{8 * terms}") << 8 * term
        for term, row in enumerate(views.split(rows, [1] * terms, axis + 1))
    ]
    return functools.reduce(bitwise_or, fields)


def _is_small(weights: Tensor) -> bool:
    known = constant_value(weights)
    if known is None:
        return False
    return max(-int(known.min(initial=0)), int(known.max(initial=0))) <= _NEVER_SATURATES


def _lengthened(x: Tensor, axis: int, extent: Dim) -> Tensor:
    high: list[Dim] = [0] * x.rank
    high[axis] = extent - x.shape[axis]
    return views.pad(x, [0] * x.rank, high)
