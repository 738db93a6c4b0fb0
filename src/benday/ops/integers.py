"""The exact product of 8-bit integers, several terms to an instruction."""

from __future__ import annotations

import functools

import numpy as np

from benday.errors import ModelError
from benday.ir.dimensions import Dim, ceiling_divide
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import INT16, INT32, Array, TensorType
from benday.ops import views
from benday.ops.apply import apply, broadcast_shapes
from benday.ops.elementwise import bitcast, bitwise_or, cast
from benday.ops.folding import constant_value
from benday.ops.products import product_shape
from benday.target import Target

_NEVER_SATURATES = 64
"""Two weights up to this size, each times 255, fit the int16 in which x86 adds them."""


@primitive("ByteMatMul", Kind.PRODUCT, differentiable=False)
def BYTE_MATMUL(left: Tensor, right: Tensor) -> TensorType:
    """uint8 [..., M, K] by int8 [..., K, N]. It has no kernel: see `in_words`."""
    if left.dtype != np.uint8 or right.dtype != np.int8:
        raise ModelError(f"{left.describe()} must be uint8 and {right.describe()} int8")
    return TensorType(INT32, product_shape(left, right))


@BYTE_MATMUL.meaning
def _exact_product(left: Array, right: Array) -> Array:
    return np.asarray((left.astype(np.float64) @ right).astype(np.int64).astype(INT32))


def byte_matmul(left: Tensor, right: Tensor) -> Tensor:
    return apply(BYTE_MATMUL, *views.aligned([left, right], keep=2))


@primitive("PackedInt8MatMul", Kind.PRODUCT, differentiable=False)
def PACKED_INT8_MATMUL(left: Tensor, words: Tensor, *, terms: int) -> TensorType:
    """[..., M, terms * K] by [..., K, N] words of that many int8, the first in the lowest byte."""
    batch = broadcast_shapes(left.shape[:-2], words.shape[:-2])
    return TensorType(INT32, (*batch, left.shape[-2], words.shape[-1]))


@PACKED_INT8_MATMUL.meaning
def _(left: Array, words: Array, *, terms: int) -> Array:
    rows = np.stack([(words >> 8 * term).astype(np.int8) for term in range(terms)], -2)
    return _exact_product(left, rows.reshape(*words.shape[:-2], left.shape[-1], words.shape[-1]))


def in_words(op: Op, target: Target) -> Tensor:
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
