"""Matrix products."""

from __future__ import annotations

from benday import ops
from benday.ir.graph import Tensor
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings import qdq
from benday.onnx_io.lowerings.common import as_float, check_broadcast, check_rank
from benday.ops.apply import common_dtype
from benday.ops.products import swap_last


@lowers("MatMul")
def matmul(left: Tensor, right: Tensor) -> Tensor:
    return qdq.product(left @ right, left, right)


@lowers("Gemm")
def gemm(
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    check_rank(right, 2, 2)
    left = swap_last(left) if transA and left.rank > 1 else left
    result = qdq.product(left @ (swap_last(right) if transB else right), left, right, bool(transB))
    if addend is None or beta == 0:
        return result if alpha == 1 else ops.cast(as_float(result) * alpha, left.dtype)
    check_broadcast("C", addend, result.shape)
    if alpha == beta == 1:
        return result + addend
    return ops.cast(as_float(result) * alpha + as_float(addend) * beta, common_dtype(left, addend))
