"""Conversions between element types."""

from __future__ import annotations

from benday import ops
from benday.errors import ModelError
from benday.ir.graph import Tensor
from benday.ir.types import (
    BOOL,
    FLOAT32,
    INT32,
    DType,
    extreme,
    is_float,
    is_integer,
    largest_finite,
)
from benday.onnx_io.file import protos
from benday.onnx_io.file.tensors import bit_width, number_type
from benday.onnx_io.importer.registry import Deferred, lowers
from benday.onnx_io.lowerings.common import as_float, check_choice, clamp
from benday.onnx_io.objects import spelled

_MANTISSA_BITS = 23
_NAN_EXPONENT = 255


def convert(x: Tensor, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Cast as ONNX defines it."""
    if dtype == x.dtype:
        return ops.identity(x)
    if dtype == BOOL and x.dims is not None:
        # A comparison of sizes folds, so a branch on it is decided while compiling.
        return ~ops.equal(x, 0)
    if dtype.name == "float8_e8m0fnu":
        return ops.bitcast(_biased_exponent(x, saturate, round_mode), dtype)
    if dtype.name.startswith("float8") and saturate:
        largest = largest_finite(dtype)
        x = clamp(as_float(x), -largest, largest)
    elif is_float(x.dtype) and is_integer(dtype) and dtype.itemsize == 1:
        # Out of range is undefined. Other runtimes keep a byte's low bits, and the standard's own
        # cases give 0 for the types below a byte.
        x = ops.cast(x, INT32)
        if bit_width(dtype) < 8:
            low, high = extreme(dtype, highest=False), extreme(dtype, highest=True)
            x = ops.where((x >= low) & (x <= high), x, 0)
    return ops.cast(x, dtype)


def _biased_exponent(x: Tensor, saturate: int, round_mode: str) -> Tensor:
    """The bits of the power of two that `x` rounds to."""
    carries = {"up": (1 << _MANTISSA_BITS) - 1, "nearest": 1 << _MANTISSA_BITS - 1, "down": 0}
    check_choice("round_mode", round_mode, carries)
    size = abs(ops.cast(x, FLOAT32))
    inside = clamp(ops.where(ops.equal(size, size), size, 1), 2.0**-127, 2.0**127)
    # The smallest power is subnormal in float32, so small values are lifted by one power first.
    small = inside < 1
    bits = ops.bitcast(ops.where(small, inside * 2, inside), INT32)
    exponent = ((bits + carries[round_mode]) >> _MANTISSA_BITS) - ops.cast(small, INT32)
    valid = ops.equal(size, size if saturate else inside)
    return ops.cast(ops.where(valid, exponent, _NAN_EXPONENT), "uint8")


@lowers("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor | Deferred:
    if to == protos.TensorProto.STRING:
        wide = as_float(x) if is_float(x.dtype) else x
        return Deferred(wide if wide.dtype.kind in "biuf" else ops.cast(x, INT32), spelled)
    return convert(x, number_type(to), saturate, round_mode)


@lowers("CastLike", since=15)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, saturate, round_mode)


@lowers("BitCast", since=26)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = number_type(to)
    if bit_width(dtype) != bit_width(x.dtype):
        raise ModelError(f"cannot read the bits of {x.describe()} as {dtype.name}: widths differ")
    if BOOL in (dtype, x.dtype):
        # Kernels rely on a boolean's byte being 0 or 1.
        byte = ops.cast(x, "uint8") if x.dtype == BOOL else ops.bitcast(x, "uint8")
        return ops.cast(byte, BOOL) if dtype == BOOL else ops.bitcast(byte, dtype)
    return ops.bitcast(x, dtype)
