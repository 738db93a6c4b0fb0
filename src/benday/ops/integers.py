"""The exact product of 8-bit integers, several terms to an instruction."""

from __future__ import annotations

from typing import Any

import numpy as np

from benday.errors import ModelError
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import INT32, Array, TensorType
from benday.ops import views
from benday.ops.apply import apply, broadcast_shapes
from benday.ops.folding import evaluate
from benday.ops.products import CONV, convolved_extents, product_shape

LONGEST_SUM = 1 << 16
"""Products of a uint8 and an int8 that int32 holds for sure."""


@primitive("ByteMatMul", Kind.PRODUCT, differentiable=False)
def BYTE_MATMUL(left: Tensor, right: Tensor) -> TensorType:
    """uint8 [..., M, K] by int8 [..., K, N]. The CPU has no kernel for it: see `cpu/int8.py`.

    A GPU's stages make the left operand int8 too, here and in ByteConv.
    """
    if left.dtype not in (np.uint8, np.int8) or right.dtype != np.int8:
        raise ModelError(f"{left.describe()} must be bytes and {right.describe()} int8")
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


def _conv_type(
    x: Tensor, filters: Tensor, *, padding: int, groups: int, **geometry: Any
) -> TensorType:
    extents = convolved_extents(x, filters.shape[2:], **geometry)
    return TensorType(INT32, (x.shape[0], filters.shape[0], *extents))


def _exact_conv(x: Array, filters: Array, *, padding: int, **geometry: Any) -> Array:
    centred, weights = x.astype(np.float64) - padding, filters.astype(np.float64)
    sums = weights.sum(tuple(range(1, filters.ndim))).reshape(-1, *[1] * (x.ndim - 2))
    total = evaluate(CONV, [centred, weights], geometry) + padding * sums
    return np.asarray(total.astype(np.int64).astype(INT32))


BYTE_CONV = primitive("ByteConv", Kind.PRODUCT, differentiable=False)(_conv_type)
"""A Conv of uint8 by int8, whose image has `padding` around it. See `cpu/int8.py`."""
BYTE_CONV.meaning(_exact_conv)


def byte_conv(x: Tensor, filters: Tensor, **attributes: Any) -> Tensor:
    """The operands must fit a Conv."""
    return apply(BYTE_CONV, x, filters, **attributes)


@primitive("PackedInt8Conv", Kind.PRODUCT, differentiable=False)
def PACKED_INT8_CONV(x: Tensor, words: Tensor, *, terms: int, **attributes: Any) -> TensorType:
    """A ByteConv whose filters have that many channels in a word, the first in the lowest byte."""
    return _conv_type(x, words, **attributes)


@PACKED_INT8_CONV.meaning
def _(x: Array, words: Array, *, terms: int, **attributes: Any) -> Array:
    filters = np.stack([(words >> 8 * term).astype(np.int8) for term in range(terms)], 2)
    return _exact_conv(x, filters.reshape(len(words), -1, *words.shape[2:]), **attributes)
