"""Quantized tensors, and exact integer products of them.

Gradients pass straight through the rounding, within the type's range. A quantized tensor's
gradient is for its number of steps, so the scales on both sides of it cancel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benday import ops
from benday.errors import ModelError
from benday.ir.dimensions import ceiling_divide, guard, product
from benday.ir.graph import Tensor
from benday.ir.types import (
    FLOAT32,
    INT32,
    DType,
    as_dtype,
    extreme,
    is_float,
    is_integer,
    largest_finite,
)
from benday.onnx_io.file.tensors import number_type
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings import convolutions, qdq
from benday.onnx_io.lowerings.casts import convert
from benday.onnx_io.lowerings.common import (
    along,
    check_broadcast,
    check_rank,
    check_shape,
    scalar,
)
from benday.onnx_io.lowerings.weight_formats import dequantized_matrix
from benday.ops.apply import normalize_axis
from benday.ops.elementwise import to_compute_type
from benday.ops.folding import constant_value
from benday.ops.integers import byte_conv, byte_matmul
from benday.ops.products import padded_image
from benday.ops.views import straight_through

_UINT8 = as_dtype("uint8")


def _is_single(parameter: Tensor) -> bool:
    return guard(parameter.size, "==", 1)


def _per_axis(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or a zero point for the whole of `x`, or for each position on one axis."""
    if _is_single(parameter):
        return scalar(parameter)
    axis = normalize_axis(axis, x.rank)
    check_shape(f"a scale or zero point for axis {axis}", parameter, [x.shape[axis]])
    return along(parameter, axis, x.rank)


def with_parameters(
    formula: Callable[..., Tensor], x: Tensor, parameters: list[Tensor], axis: int, block: int
) -> Tensor:
    """`formula(x, *parameters)`, with each parameter spread over the elements that it serves."""
    if block < 0:
        raise ModelError(f"block_size is {block}, but cannot be negative")
    if not block or parameters[0].rank == 0:
        return formula(x, *(_per_axis(parameter, x, axis) for parameter in parameters))
    # Blocks are an axis of their own. Repeating the scales instead would stop constant folding.
    axis = normalize_axis(axis, x.rank)
    head, extent, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count = ceiling_divide(extent, block)
    for parameter in parameters:
        check_shape(
            f"a scale or zero point for blocks of {block}", parameter, [*head, count, *tail]
        )
    size = extent if count == 1 else block
    whole = ops.pad(x, [0] * x.rank, [*[0] * len(head), count * size - extent, *[0] * len(tail)])
    blocks = ops.reshape(whole, [*head, count, size, *tail])
    result = formula(blocks, *(ops.unsqueeze(parameter, axis + 1) for parameter in parameters))
    return ops.narrow(ops.reshape(result, whole.shape), axis, 0, extent)


def _offset(steps: Tensor, zero: Tensor | None) -> Tensor:
    return steps if zero is None else steps + ops.cast(zero, steps.dtype)


def _saturated(steps: Tensor, zero: Tensor | None, dtype: DType, saturate: int = 1) -> Tensor:
    """A number of steps of the scale, as a quantized value."""
    if is_integer(dtype):
        level = _offset(ops.round(steps), zero)
        coded = ops.cast(level, dtype)
        low, high = extreme(dtype, highest=False), extreme(dtype, highest=True)
    else:
        level = _offset(steps, zero)
        coded = convert(level, dtype, saturate)
        high = largest_finite(dtype)
        low = -high
    if coded.role == "constant":
        return coded
    inside = (level >= low) & (level <= high)
    return straight_through(coded, ops.where(inside, _offset(steps, zero), 0))


@lowers("QuantizeLinear", since=10)
@lowers("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = number_type(output_dtype) if output_dtype else _UINT8 if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        raise ModelError(f"output_dtype is {dtype.name}, but the zero point is {zero.describe()}")
    stated = number_type(precision) if precision else scale.dtype
    exactness = stated if is_float(stated) and stated.itemsize > 1 else FLOAT32

    def formula(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
        steps = to_compute_type(ops.cast(x, exactness)) / to_compute_type(
            ops.cast(scale, exactness)
        )
        return _saturated(to_compute_type(ops.cast(steps, exactness)), zero, dtype, saturate)

    usual = with_parameters(
        formula, x, [scale] if zero is None else [scale, zero], axis, block_size
    )
    return qdq.after_quantizing(usual, x, scale, zero) if exactness == FLOAT32 else usual


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    dtype = FLOAT32 if is_float(x.dtype) else INT32
    return ops.cast(x, dtype) if zero is None else ops.cast(x, dtype) - ops.cast(zero, dtype)


def _steps(x: Tensor, zero: Tensor | None) -> Tensor:
    return ops.cast(_centred(x, zero), FLOAT32)


def dequantized(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return _steps(x, zero) * ops.cast(scale, FLOAT32)


@lowers("DequantizeLinear", since=10)
@lowers("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    parameters = [scale] if zero is None else [scale, zero]
    result = with_parameters(dequantized, x, parameters, axis, block_size)
    result = dequantized_matrix(x, scale, zero, axis, block_size) or result
    usual = ops.cast(result, number_type(output_dtype) if output_dtype else scale.dtype)
    return usual if block_size else qdq.after_dequantizing(usual, x, scale, zero, axis)


@lowers("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # The range counts as a constant, and every element lies within it.
    seen = ops.stop_gradient(x)
    low, high = ops.minimum(ops.reduce_min(seen), 0), ops.maximum(ops.reduce_max(seen), 0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / extreme(_UINT8, highest=True))
    zero, steps = ops.cast(ops.round(-low / scale), _UINT8), x / scale
    return straight_through(ops.cast(_offset(ops.round(steps), zero), _UINT8), steps), scale, zero


def _per_row(parameter: Tensor, matrix: Tensor) -> Tensor:
    return _per_line(parameter, matrix, -2)


def _per_column(parameter: Tensor, matrix: Tensor) -> Tensor:
    return _per_line(parameter, matrix, -1)


def _per_line(parameter: Tensor, matrix: Tensor, axis: int) -> Tensor:
    if parameter.rank <= 1 or _is_single(parameter):
        return _per_axis(parameter, matrix, axis)
    lines = list(matrix.shape)
    lines[-3 - axis] = 1
    check_broadcast("a scale or zero point", parameter, lines)
    return parameter


def _check_bytes(x: Tensor, zero: Tensor | None) -> None:
    if x.dtype.name not in ("int8", "uint8"):
        raise ModelError(f"{x.describe()} must be int8 or uint8")
    if zero is not None and zero.dtype != x.dtype:
        raise ModelError(f"the zero point {zero.describe()} must have the type of {x.describe()}")


@lowers("MatMulInteger", since=10)
def matmul_integer(
    left: Tensor, right: Tensor, left_zero: Tensor | None = None, right_zero: Tensor | None = None
) -> Tensor:
    _check_bytes(left, left_zero)
    _check_bytes(right, right_zero)
    added = [axis for axis, operand in ((-2, left), (-1, right)) if operand.rank == 1]
    left = ops.unsqueeze(left, 0) if left.rank == 1 else left
    right = ops.unsqueeze(right, 1) if right.rank == 1 else right
    for operand in (left, right):
        check_rank(operand, 2)
    left_zero = None if left_zero is None else _per_row(left_zero, left)
    right_zero = None if right_zero is None else _per_column(right_zero, right)
    total = _centred_product(left, right, left_zero, right_zero)
    total = straight_through(total, _steps(left, left_zero) @ _steps(right, right_zero))
    return ops.squeeze(total, added) if added else total


def _recoded(x: Tensor, zero: Tensor | None, dtype: str) -> tuple[Tensor, Tensor | None]:
    """The same differences from a byte of `dtype` and an int32 zero point, or None if it is 0."""
    zero = x.graph.constant(0, INT32) if zero is None else ops.cast(zero, INT32)
    if x.dtype != dtype:
        x = qdq.as_unsigned(x) if dtype == "uint8" else ops.bitcast(x ^ 128, dtype)
        zero = zero + (128 if dtype == "uint8" else -128)
    known = constant_value(zero)
    return x, zero if known is None or known.any() else None


def _centred_product(
    left: Tensor, right: Tensor, left_zero: Tensor | None, right_zero: Tensor | None
) -> Tensor:
    """(left - left_zero) @ (right - right_zero), multiplied out: a difference needs nine bits."""
    left, left_zero = _recoded(left, left_zero, "uint8")
    right, right_zero = _recoded(right, right_zero, "int8")
    total = byte_matmul(left, right)
    if left_zero is not None:
        total = total - left_zero * ops.reduce_sum(ops.cast(right, INT32), -2, keepdims=True)
    if right_zero is not None:
        total = total - right_zero * ops.reduce_sum(_centred(left, left_zero), -1, keepdims=True)
    return total


@lowers("QLinearMatMul", since=10)
def quantized_matmul(
    left: Tensor,
    left_scale: Tensor,
    left_zero: Tensor,
    right: Tensor,
    right_scale: Tensor,
    right_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    if is_float(left.dtype) or is_float(right.dtype):
        rows = _steps(left, _per_row(left_zero, left))
        total = rows @ _steps(right, _per_column(right_zero, right))
    else:
        total = ops.cast(matmul_integer(left, right, left_zero, right_zero), FLOAT32)
    step = to_compute_type(_per_row(left_scale, left)) * to_compute_type(
        _per_column(right_scale, right)
    )
    steps = total * (step / to_compute_type(_per_row(scale, total)))
    return _saturated(steps, _per_row(zero, total), zero.dtype)


@lowers("ConvInteger", since=10)
def conv_integer(
    x: Tensor,
    filters: Tensor,
    zero: Tensor | None = None,
    filter_zero: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Tensor:
    _check_bytes(x, zero)
    _check_bytes(filters, filter_zero)
    zero = x.graph.constant(0, x.dtype) if zero is None else scalar(zero)
    filter_zero = None if filter_zero is None else _per_axis(filter_zero, filters, 0)

    def convolve(image: Tensor, weights: Tensor) -> Tensor:
        return convolutions.conv(image, weights, group=group, kernel_shape=kernel_shape, **geometry)

    (image, offset), (signed, filter_offset) = (
        _recoded(x, zero, "uint8"),
        _recoded(filters, filter_zero, "int8"),
    )
    padding = np.zeros(()) if offset is None else constant_value(offset)
    if padding is not None and filter_offset is None:
        # The float32 form checks the shapes.
        usual = convolve(_steps(x, zero), _steps(filters, filter_zero))
        window = convolutions.geometry(x.shape[2:], filters.shape[2:], **geometry)
        total = byte_conv(
            image, signed, padding=int(padding), groups=group, **window.conv_attributes
        )
        if offset is not None:
            total = qdq.less_zero_point(total, 1, offset, signed, 0)
        return straight_through(total, usual)
    if group != 1:
        return convolve(_centred(x, zero), _centred(filters, filter_zero))
    check_rank(x, 3)
    window = convolutions.geometry(x.shape[2:], kernel_shape or filters.shape[2:], **geometry)
    total = _conv_by_patches(x, filters, zero, filter_zero, window)
    return straight_through(total, convolve(_steps(x, zero), _steps(filters, filter_zero)))


def _conv_by_patches(
    x: Tensor,
    filters: Tensor,
    zero: Tensor,
    filter_zero: Tensor | None,
    window: convolutions.Geometry,
) -> Tensor:
    """As a matrix product, which takes any zero points."""
    outputs, spatial = filters.shape[0], range(2, x.rank)
    check_shape("the filters", filters, [outputs, x.shape[1], *window.sizes])
    # Padding stands for the zero point, which need not be a constant.
    is_padded = any(pair != (0, 0) for pair in window.pads)
    padded = padded_image(x ^ zero, window.pads) ^ zero if is_padded else x
    framed = ops.windows(padded, window.sizes, window.strides, window.dilations)
    depth = product(filters.shape[1:])
    patches = ops.reshape(
        ops.move_axis(framed, 1, -1), [x.shape[0], *framed.shape[2 : x.rank], depth]
    )
    matrix = ops.reshape(ops.transpose(filters, [*spatial, 1, 0]), [depth, outputs])
    column_zero = None if filter_zero is None else ops.reshape(filter_zero, [-1])
    return ops.move_axis(_centred_product(patches, matrix, zero, column_zero), -1, 1)


@lowers("QLinearConv", since=10)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    filters: Tensor,
    filter_scale: Tensor,
    filter_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    total = conv_integer(x, filters, x_zero, filter_zero, **geometry)
    if bias is not None:
        check_shape("the bias", bias, total.shape[1:2])
        total = ops.add_bias(total, bias)
    step = scalar(x_scale) * _per_axis(filter_scale, total, 1) / scalar(scale)
    return _saturated(ops.cast(total, FLOAT32) * step, scalar(zero), zero.dtype)


@lowers("MatMulIntegerToFloat", domain="com.microsoft")
def matmul_integer_to_float(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    left_zero: Tensor | None = None,
    right_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    total = ops.cast(matmul_integer(left, right, left_zero, right_zero), FLOAT32)
    # This scale of the left operand applies to the result as it is, even if it is a vector.
    result = total * (
        to_compute_type(left_scale) * to_compute_type(_per_column(right_scale, right))
    )
    return ops.cast(result if bias is None else result + to_compute_type(bias), left_scale.dtype)


@lowers("DynamicQuantizeMatMul", domain="com.microsoft")
def dynamic_quantize_matmul(
    x: Tensor, right: Tensor, scale: Tensor, zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    left, left_scale, left_zero = dynamic_quantize_linear(x)
    return matmul_integer_to_float(left, right, left_scale, scale, left_zero, zero, bias)
