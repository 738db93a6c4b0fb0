"""Casts and products of float8, which are scaled by a power of two."""

from __future__ import annotations

from typing import Any

from benday import ops
from popxl import dtypes
from popxl.errors import SCALE_OUT_OF_RANGE
from popxl.op import Function, Native, compute, operands
from popxl.ops.images import convolution, transposed_convolution
from popxl.tensor import Tensor, as_tensor


def _require_float8(type: str, *given: dtypes.dtype) -> None:
    for dtype in given:
        if not dtype._is_float8:
            raise TypeError(f"{type} needs float8_143 or float8_152, not {dtype.name}")


def _scaled(
    type: str, function: Function, inputs: list[Tensor], log2_scale: Tensor, dtype: dtypes.dtype
) -> Tensor:
    scale = as_tensor(log2_scale)
    if scale.rank:
        raise ValueError(f"log2_scale must be a scalar, not {scale}")
    if scale.dtype is not dtypes.int32:
        raise TypeError(f"log2_scale must be int32, not {scale}")
    options = scale.ir._options

    def scaled(exponent: Native, *xs: Native) -> Native:
        if options.throwIfLog2ScaleTensorNotInRange:
            exponent = ops.require(
                exponent, (exponent >= -32) & (exponent < 32), SCALE_OUT_OF_RANGE
            )
        # The bits of the power itself, which is exact where a general power may not be.
        bits = (ops.minimum(ops.maximum(exponent, -126), 127) + 127) << 23
        value = function(*(ops.cast(x, "float32") for x in xs))
        return ops.cast(value * ops.bitcast(bits, "float32"), dtype._native)

    return compute(type, scaled, scale, *inputs, elementwise=len(inputs) == 1)


def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """`t` times 2 to the `log2_scale`. Overflow gives NaN."""
    _require_float8("pow2scale_cast_to_fp8", data_type)
    if not operands([t])[0].dtype.is_floating_point or t.dtype._is_float8:
        raise TypeError(f"pow2scale_cast_to_fp8 needs wider floats, not {t}")
    return _scaled("pow2scale_cast_to_fp8", ops.identity, [t], log2_scale, data_type)


def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """`t` times 2 to the `log2_scale`."""
    _require_float8("pow2scale_cast_from_fp8", t.dtype)
    if not data_type.is_floating_point or data_type._is_float8:
        raise TypeError(f"pow2scale_cast_from_fp8 makes wider floats, not {data_type.name}")
    return _scaled("pow2scale_cast_from_fp8", ops.identity, [t], log2_scale, data_type)


def _product(type: str, function: Function, lhs: Tensor, rhs: Tensor, scale: Tensor) -> Tensor:
    _require_float8(type, lhs.dtype, rhs.dtype)
    return _scaled(type, function, [lhs, rhs], scale, dtypes.float16)


def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Tensor:
    return _product("matmul_pow2scaled", ops.matmul, lhs, rhs, log2_scale)


def conv_pow2scaled(
    t: Tensor, weight: Tensor, log2_scale: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    return _product("conv_pow2scaled", convolution(*args, **kwargs), t, weight, log2_scale)


def conv_transpose_pow2scaled(
    t: Tensor, weight: Tensor, log2_scale: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    function = transposed_convolution(*args, **kwargs)
    return _product("conv_transpose_pow2scaled", function, t, weight, log2_scale)
