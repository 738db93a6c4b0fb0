"""The exact product of 8-bit integers, several terms to an instruction."""

from __future__ import annotations

import numpy as np

from benday.errors import ModelError
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import INT32, Array, TensorType
from benday.ops import views
from benday.ops.apply import apply, broadcast_shapes
from benday.ops.products import product_shape


@primitive("ByteMatMul", Kind.PRODUCT, differentiable=False)
def BYTE_MATMUL(left: Tensor, right: Tensor) -> TensorType:
    """uint8 [..., M, K] by int8 [..., K, N]. The CPU has no kernel for it: see `cpu/int8.py`."""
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
