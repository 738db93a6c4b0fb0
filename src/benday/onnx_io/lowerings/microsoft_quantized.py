"""The operators that ONNX Runtime's quantizers write into files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from benday import ops
from benday.errors import ModelError
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT32
from benday.onnx_io.lowerings import activations, pooling, quantization, recurrent
from benday.onnx_io.lowerings.blocks import unpacked
from benday.onnx_io.lowerings.common import check_choice, check_rank, check_shape, scalar
from benday.onnx_io.lowerings.microsoft import embed_and_normalize, microsoft
from benday.onnx_io.lowerings.microsoft_attention import attend_to_projection
from benday.onnx_io.lowerings.quantization import dequantized, quantize_linear
from benday.onnx_io.lowerings.weight_formats import are_constants, in_blocks
from benday.ops.elementwise import to_compute_type
from benday.ops.products import swap_last

# The values of bitsandbytes' four-bit codes. The highest bit of an FP4 code is its sign.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3], np.float32) / 12
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
_CODEBOOKS = {0: np.concatenate([_FP4, -_FP4]), 1: np.array(_NF4, np.float32)}


def _real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantized(x, scalar(scale), zero and scalar(zero))


def _coded(x: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    zero = x.graph.constant(0, like.dtype) if zero is None else scalar(zero)
    return quantize_linear(x, scalar(scale), zero)


def _channels_first(function: Callable[[Tensor], Tensor], x: Tensor, last: int) -> Tensor:
    return ops.move_axis(function(ops.move_axis(x, -1, 1)), 1, -1) if last else function(x)


def _unary(operator: str, function: Callable[..., Tensor]) -> None:
    @microsoft(operator)
    def lowering(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Tensor:
        real = _real(x, x_scale, x_zero)
        result = _channels_first(lambda each: function(each, **attributes), real, channels_last)
        return _coded(result, scale, zero, x)


def _binary(operator: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @microsoft(operator)
    def lowering(
        left: Tensor,
        left_scale: Tensor,
        left_zero: Tensor | None,
        right: Tensor,
        right_scale: Tensor,
        right_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        operands = _real(left, left_scale, left_zero), _real(right, right_scale, right_zero)
        return _coded(function(*operands), scale, zero, left)


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    return (activations.softmax_13 if opset >= 13 else activations.softmax_1)(x, axis=axis)


_unary("QLinearSigmoid", ops.sigmoid)
_unary("QLinearLeakyRelu", activations.leaky_relu)
_unary("QLinearSoftmax", _softmax)
_unary("QLinearAveragePool", pooling.average_pool)
_unary("QLinearGlobalAveragePool", pooling.global_average_pool)
_binary("QLinearAdd", ops.add)
_binary("QLinearMul", ops.mul)


@microsoft("QLinearConcat")
def quantized_concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if len(inputs) % 3:
        raise ModelError("each tensor needs a scale and a zero point")
    parts = map(_real, inputs[::3], inputs[1::3], inputs[2::3])
    return ops.concat([_coded(part, scale, zero, zero) for part in parts], axis)


@microsoft("QLinearWhere")
def quantized_where(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    chosen = ops.where(condition, _real(x, x_scale, x_zero), _real(y, y_scale, y_zero))
    return _coded(chosen, scale, zero, x)


@microsoft("QLinearConv")
def quantized_conv(x: Tensor, *inputs: Tensor, channels_last: int = 0, **geometry: Any) -> Tensor:
    def convolve(image: Tensor) -> Tensor:
        return quantization.quantized_conv(image, *inputs, **geometry)

    return _channels_first(convolve, x, channels_last)


@microsoft("QGemm")
def quantized_gemm(
    left: Tensor,
    left_scale: Tensor,
    left_zero: Tensor,
    right: Tensor,
    right_scale: Tensor,
    right_zero: Tensor,
    addend: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    for matrix in (left, right):
        check_rank(matrix, 2, 2)
    left, right = swap_last(left) if transA else left, swap_last(right) if transB else right
    total = quantization.matmul_integer(left, right, left_zero, right_zero)
    total = total if addend is None else total + addend
    result = ops.cast(total, FLOAT32) * (scalar(left_scale) * alpha * right_scale)
    return result if scale is None else _coded(result, scale, zero, left)


@microsoft("QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    projected = quantization.matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    return attend_to_projection(projected, mask, past, None, **attributes)


@microsoft("QEmbedLayerNormalization")
def quantized_embedding(
    words: Tensor, segments: Tensor | None, *inputs: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """The inputs are three tables, the scale and the shift; a mask; their scales; their zeros."""
    if len(inputs) != 16:
        raise ModelError("it needs 18 inputs")
    stored, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    word_table, position_table, segment_table, scale, shift = (
        x and _real(x, step, zero) for x, step, zero in zip(stored, scales, zeros)
    )
    return embed_and_normalize(
        words,
        segments,
        word_table,
        position_table,
        segment_table,
        scale,
        shift,
        mask,
        epsilon=epsilon,
    )[:2]


@microsoft("DynamicQuantizeLSTM")
def quantized_lstm(
    x: Tensor, weights: Tensor, recurrence: Tensor, *inputs: Any, **attributes: Any
) -> list[Tensor]:
    """The states stay floats. ONNX Runtime rounds them by the range of each thread's rows."""
    if len(inputs) != 9:
        raise ModelError("it needs 12 inputs")
    *others, weight_scale, weight_zero, recurrence_scale, recurrence_zero = inputs

    def real(matrices: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        check_rank(matrices, 3, 3)
        scale, zero = (ops.reshape(each, [matrices.shape[0], 1, -1]) for each in (scale, zero))
        return swap_last(dequantized(matrices, scale, zero))

    return recurrent.lstm(
        x,
        real(weights, weight_scale, weight_zero),
        real(recurrence, recurrence_scale, recurrence_zero),
        *others,
        **attributes,
    )


@microsoft("MatMulBnb4")
def matmul_by_codebook(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    check_choice("quant_type", quant_type, _CODEBOOKS)
    if min(K, N, block_size) < 1:
        raise ModelError("K, N and block_size must be positive")
    check_shape("the weights", packed, [(N * K + 1) // 2])
    # The first code of a byte is its high half.
    swapped, codebook = packed << 4 | packed >> 4, _CODEBOOKS[quant_type]
    if K % block_size == K % 2 == 0 and packed.dtype == np.uint8 and are_constants(swapped, scales):
        check_shape("the scales", scales, [N * K // block_size])
        weights = in_blocks(
            swapped, 4, [N, K], block_size, scales, 0, codebook=codebook.tolist(), packed=True
        )
    else:
        codes = ops.narrow(unpacked(swapped, 4), 0, 0, N * K)
        values = ops.take(x.graph.constant(codebook), ops.cast(codes, INT32))
        flat = quantization.with_parameters(dequantized, values, [scales], 0, block_size)
        weights = ops.reshape(flat, [N, K])
    return ops.cast(to_compute_type(x) @ (swap_last(weights) if transB else weights), x.dtype)
