"""Describing a file's quantized constants, so that they can stay at its size."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from benday import ops
from benday.ir.constants import SMALL
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, DType, is_integer, is_signed
from benday.onnx_io.file.tensors import bit_width
from benday.ops.folding import constant_value
from benday.ops.products import swap_last
from benday.ops.quantized import UPPER_HALF, Factor, WeightFormat, small_constant

_WHOLE_ROW = 1 << 30
"""A block that is longer than any row."""
_SAMPLE = 64


def are_constants(*values: Tensor | int) -> bool:
    tensors = [value for value in values if isinstance(value, Tensor)]
    return all(x.role == "constant" and x.size != 0 for x in tensors)


def factor_of(field: Tensor, block: int) -> Factor:
    return Factor(_narrowest(field), block)


def _narrowest(field: Tensor) -> DType:
    """The scales of weights that were once in half precision often still fit it, exactly."""
    numbers = constant_value(field)
    assert numbers is not None
    if numbers.dtype.itemsize < 4:
        return numbers.dtype
    if numbers.dtype == FLOAT32 and not (numbers.view(np.uint32) & 0xFFFF).any():
        return UPPER_HALF
    with np.errstate(all="ignore"):
        parts = numbers.flat[:_SAMPLE], numbers
        fits = all(np.array_equal(x.astype(np.float16), x) for x in parts)
    return np.dtype(np.float16) if fits else FLOAT32


def in_blocks(
    codes: Tensor,
    bits: int,
    shape: Sequence[int],
    block: int,
    scales: Tensor,
    zero: Tensor | int,
    *,
    codebook: Sequence[float] = (),
    packed: bool = False,
    int8_inputs: bool = False,
) -> Tensor:
    """(code - zero) * scale, with the blocks along the last axis. All operands are constants."""
    block, fields = block if block < shape[-1] else _WHOLE_ROW, [codes, scales]
    format = WeightFormat(bits, (factor_of(scales, block),), codebook=tuple(codebook))
    if isinstance(zero, Tensor):
        numbers = constant_value(zero)
        assert numbers is not None
        if is_integer(zero.dtype) and (numbers == numbers.flat[0]).all():
            format = format._replace(zero=int(numbers.flat[0]))
        else:
            format, fields = format._replace(zero=factor_of(zero, block)), [*fields, zero]
    else:
        format = format._replace(zero=zero)
    return small_constant(
        codes.graph, format, shape, fields, packed=packed, int8_inputs=int8_inputs
    )


def dequantized_matrix(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int
) -> Tensor | None:
    """DequantizeLinear of a constant matrix of small integers, whose shapes have been checked.

    None if it is anything else.
    """
    if not (x.rank == 2 and is_integer(x.dtype) and x.dtype.itemsize == 1):
        return None
    if (
        not are_constants(x, scale, zero or 0)
        or int(x.size) <= SMALL
        or (zero and zero.dtype != x.dtype)
    ):
        return None
    bits, whole = bit_width(x.dtype), scale.size == 1 and not (block and scale.rank)
    # Blocks run along a product's sum, and channels across it. With neither, it is MatMul's right.
    summed = 0 if whole else axis % 2 if block else 1 - axis % 2
    middle = is_signed(x.dtype) << bits - 1

    def in_rows(tensor: Tensor) -> Tensor:
        if tensor is not x and not (block and scale.rank):
            return ops.broadcast(ops.reshape(tensor, [-1]), [x.shape[1 - summed]])
        return tensor if summed else swap_last(tensor)

    def unsigned(tensor: Tensor) -> Tensor:
        return (
            ops.bitcast(ops.cast(tensor, "int8"), "uint8") + middle
            if middle
            else ops.cast(tensor, "uint8")
        )

    shape = [int(x.shape[1 - summed]), int(x.shape[summed])]
    fields = (
        unsigned(in_rows(x)),
        in_rows(scale),
        middle if zero is None else unsigned(in_rows(zero)),
    )
    if not are_constants(*fields):
        return None
    weights = in_blocks(
        fields[0], bits, shape, block if block and scale.rank else _WHOLE_ROW, *fields[1:]
    )
    return weights if summed else swap_last(weights)
