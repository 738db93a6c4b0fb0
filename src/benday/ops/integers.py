"""The exact product of small integers, two terms to an instruction."""

from __future__ import annotations

import numpy as np

from benday.errors import ShapeError
from benday.ir.dimensions import Dim, guard
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import INT32, Array, TensorType
from benday.ops import views
from benday.ops.apply import apply, broadcast_shapes
from benday.ops.elementwise import cast


@primitive("PairedMatMul", Kind.PRODUCT, differentiable=False)
def PAIRED_MATMUL(left: Tensor, pairs: Tensor) -> TensorType:
    """int16 [..., M, 2 K] by int16 [..., K, N], each of which is two int8: row 2 k is the low one."""
    batch = broadcast_shapes(left.shape[:-2], pairs.shape[:-2])
    return TensorType(INT32, (*batch, left.shape[-2], pairs.shape[-1]))


@PAIRED_MATMUL.meaning
def _(left: Array, pairs: Array) -> Array:
    wide = left.astype(np.float64)
    total = wide[..., 0::2] @ pairs.astype(np.int8) + wide[..., 1::2] @ (pairs >> 8)
    return np.asarray(total.astype(np.int64).astype(INT32))


def _even(x: Tensor, axis: int) -> Tensor:
    high: list[Dim] = [0] * x.rank
    high[axis] = x.shape[axis] % 2
    return views.pad(x, [0] * x.rank, high)


def byte_matmul(left: Tensor, right: Tensor) -> Tensor:
    """int16 [..., M, K] by int8 [..., K, N] as int32. A constant `right` stays a byte an element."""
    if not guard(left.shape[-1], "==", right.shape[-2]):
        raise ShapeError(
            f"cannot multiply {left.describe()} by {right.describe()}: the inner sizes differ"
        )
    left, right = _even(left, -1), _even(right, -2)
    *batch, depth, columns = right.shape
    halves = views.split(views.reshape(right, [*batch, depth // 2, 2, columns]), [1, 1], -2)
    low, high = (cast(views.squeeze(half, -2), "int16") for half in halves)
    return apply(PAIRED_MATMUL, *views.aligned([left, low & 255 | high << 8], keep=2))
