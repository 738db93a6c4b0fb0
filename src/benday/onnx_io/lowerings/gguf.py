"""DequantizePacked: the block formats of GGUF files. Every tensor here is [block, ...]."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from benday import ops
from benday.errors import ModelError, ShapeError, UnsupportedError
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32
from benday.onnx_io.file.tensors import number_type
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings.blocks import unpacked
from benday.onnx_io.lowerings.common import check_shape
from benday.onnx_io.lowerings.weight_formats import are_constants, factor_of
from benday.ops.quantized import Factor, WeightFormat, small_constant


class _Blocks(NamedTuple):
    """The parts of a `WeightFormat`. Each scale and offset serves an equal share of its block."""

    codes: Tensor
    bits: int
    scales: Sequence[Tensor]
    zero: int = 0
    offsets: Sequence[Tensor] = ()
    codebook: tuple[float, ...] = ()


Decoder: TypeAlias = Callable[..., _Blocks]

_UNEVEN_STEPS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_FORMATS: dict[str, tuple[int, tuple[int, ...], Decoder]] = {}


def _format(name: str, elements: int, *fields: int) -> Callable[[Decoder], Decoder]:
    """A block's number of elements, and the bytes of each field, which the decoder takes."""

    def register(decoder: Decoder) -> Decoder:
        _FORMATS[f"gguf:{name}"] = elements, fields, decoder
        return decoder

    return register


def _number(raw: Tensor) -> Tensor:
    """A little-endian float16 or float32."""
    width = 16 if raw.shape[1] == 2 else 32
    shifted = ops.cast(raw, f"uint{width}") << np.arange(0, width, 8)
    bits = ops.reduce_sum(shifted, 1, keepdims=True)
    return ops.cast(ops.bitcast(bits, f"float{width}"), FLOAT32)


def _signed(raw: Tensor) -> Tensor:
    return ops.bitcast(raw, "int8")


def _looked_up(table: object, codes: Tensor) -> Tensor:
    return ops.take(codes.graph.constant(table, FLOAT32), ops.cast(codes, "int32"), checked=False)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return unpacked(low, 4, 16) | unpacked(high, 1) << 4


def _nibbles(raw: Tensor) -> Tensor:
    return unpacked(raw, 4, 16)


_format("q4_0", 32, 2, 16)(lambda d, q: _Blocks(_nibbles(q), 4, [_number(d)], 8))
_format("q4_1", 32, 2, 2, 16)(
    lambda d, m, q: _Blocks(_nibbles(q), 4, [_number(d)], 0, [_number(m)])
)
_format("q5_0", 32, 2, 4, 16)(lambda d, *q: _Blocks(_five_bits(*q), 5, [_number(d)], 16))
_format("q5_1", 32, 2, 2, 4, 16)(
    lambda d, m, *q: _Blocks(_five_bits(*q), 5, [_number(d)], 0, [_number(m)])
)
_format("q8_0", 32, 2, 32)(lambda d, q: _Blocks(q ^ 128, 8, [_number(d)], 128))
_format("q8_1", 32, 2, 2, 32)(lambda d, _, q: _Blocks(q ^ 128, 8, [_number(d)], 128))
_format("q8_k", 256, 4, 256, 32)(lambda d, q, _: _Blocks(q ^ 128, 8, [_number(d)], 128))
_format("q1_0", 128, 2, 16)(lambda d, q: _Blocks(unpacked(q, 1), 1, [_number(d)], codebook=(-1, 1)))
_format("q2_0", 64, 2, 16)(lambda d, q: _Blocks(unpacked(q, 2), 2, [_number(d)], 1))
_format("tq2_0", 256, 64, 2)(lambda q, d: _Blocks(unpacked(q, 2, 32), 2, [_number(d)], 1))
_format("iq4_nl", 32, 2, 16)(
    lambda d, q: _Blocks(_nibbles(q), 4, [_number(d)], codebook=_UNEVEN_STEPS)
)


@_format("q2_k", 256, 16, 64, 2, 2)
def _(both: Tensor, codes: Tensor, scale: Tensor, offset: Tensor) -> _Blocks:
    scales, offsets = [_number(scale), both & 15], [-_number(offset), both >> 4]
    return _Blocks(unpacked(codes, 2, 32), 2, scales, 0, offsets)


@_format("q3_k", 256, 32, 64, 8, 4, 2)
def _(high: Tensor, low: Tensor, scale_low: Tensor, scale_high: Tensor, scale: Tensor) -> _Blocks:
    scales = _signed(unpacked(scale_low, 4, 8) | unpacked(scale_high, 2, 4) << 4) - 32
    codes = unpacked(low, 2, 32) | unpacked(high, 1, 32) << 2
    return _Blocks(codes, 3, [_number(scale), scales], 4)


@_format("q4_k", 256, 2, 2, 4, 4, 4, 128)
@_format("q5_k", 256, 2, 2, 4, 4, 4, 32, 128)
def _(
    scale: Tensor, offset: Tensor, scales: Tensor, offsets: Tensor, rest: Tensor, *parts: Tensor
) -> _Blocks:
    def six_bits(first: Tensor, nibbles: Tensor) -> Tensor:
        return ops.concat([first & 63, nibbles | first >> 6 << 4], 1)

    codes = unpacked(parts[-1], 4, 32)
    codes = codes | unpacked(parts[0], 1, 32) << 4 if len(parts) > 1 else codes
    scales, offsets = six_bits(scales, rest & 15), six_bits(offsets, rest >> 4)
    return _Blocks(codes, 3 + len(parts), [_number(scale), scales], 0, [-_number(offset), offsets])


@_format("q6_k", 256, 128, 64, 16, 2)
def _(low: Tensor, high: Tensor, scales: Tensor, scale: Tensor) -> _Blocks:
    codes = unpacked(low, 4, 64) | unpacked(high, 2, 32) << 4
    return _Blocks(codes, 6, [_number(scale), _signed(scales)], 32)


@_format("iq4_xs", 256, 2, 2, 4, 128)
def _(scale: Tensor, scale_high: Tensor, scale_low: Tensor, codes: Tensor) -> _Blocks:
    scales = _signed(unpacked(scale_low, 4) | unpacked(scale_high, 2) << 4) - 32
    return _Blocks(_nibbles(codes), 4, [_number(scale), scales], codebook=_UNEVEN_STEPS)


@_format("tq1_0", 256, 32, 16, 4, 2)
def _(first: Tensor, second: Tensor, third: Tensor, scale: Tensor) -> _Blocks:
    # A byte is a fraction in base 3: tripling it brings its next digit to the top.
    fields = ((first, 5), (second, 5), (third, 4))
    fractions = ops.concat([raw * 3**place for raw, digits in fields for place in range(digits)], 1)
    codes = ops.cast(ops.cast(fractions, "int32") * 3 >> 8, "uint8")
    return _Blocks(codes, 2, [_number(scale)], 1)


@_format("mxfp4", 32, 1, 16)
def _(exponent: Tensor, codes: Tensor) -> _Blocks:
    scale = _looked_up(2.0 ** np.arange(-128, 128), exponent)
    return _Blocks(_nibbles(codes), 4, [scale], codebook=_DOUBLED_FLOAT4)


@_format("nvfp4", 64, 4, 32)
def _(scales: Tensor, codes: Tensor) -> _Blocks:
    # An 8-bit float whose sign is ignored. Only its positive NaN is special, and stands for zero.
    exponent, mantissa = np.divmod(np.arange(256) % 128, 8)
    sizes = np.where(exponent > 0, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    sizes[127] = 0
    halves = _looked_up(sizes / 2, scales)
    return _Blocks(unpacked(codes, 4, 8), 4, [halves], codebook=_DOUBLED_FLOAT4)


def _expanded(blocks: _Blocks) -> Tensor:
    codes, _, scales, zero, offsets, codebook = blocks
    shares = max(int(factor.shape[1]) for factor in scales)

    def multiplied(factors: Sequence[Tensor]) -> Tensor:
        return ops.unsqueeze(functools.reduce(ops.mul, (ops.cast(x, FLOAT32) for x in factors)), 2)

    codes = ops.reshape(codes, [codes.shape[0], shares, codes.shape[1] // shares])
    values = _looked_up(codebook, codes) if codebook else ops.cast(codes, FLOAT32) - zero
    return (
        values * multiplied(scales) + multiplied(offsets)
        if offsets
        else values * multiplied(scales)
    )


def _kept_small(blocks: _Blocks, shape: Sequence[int]) -> Tensor:
    codes, bits, scales, zero, offsets, codebook = blocks

    def described(fields: Sequence[Tensor]) -> tuple[Factor, ...]:
        return tuple(factor_of(x, int(codes.shape[1] // x.shape[1])) for x in fields)

    format = WeightFormat(bits, described(scales), zero, described(offsets), codebook)
    return small_constant(codes.graph, format, shape, [codes, *scales, *offsets])


@lowers("DequantizePacked", since=29)
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Tensor:
    if format not in _FORMATS:
        raise UnsupportedError(
            f"the format {format!r} is not supported", hint=f"use one of {', '.join(_FORMATS)}"
        )
    elements, fields, decoder = _FORMATS[format]
    if x.dtype != np.uint8:
        raise ModelError(f"{x.describe()} must be uint8")
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ShapeError(f"the rows of {list(shape)} are not whole blocks of {elements}")
    blocks = math.prod(shape) // elements
    check_shape("the payload", x, [blocks * sum(fields)])
    parts = decoder(*ops.split(ops.reshape(x, [blocks, sum(fields)]), fields, 1))
    if are_constants(parts.codes, *parts.scales, *parts.offsets):
        result = _kept_small(parts, shape)
    else:
        result = ops.reshape(_expanded(parts), shape)
    return ops.cast(result, number_type(output_dtype))
