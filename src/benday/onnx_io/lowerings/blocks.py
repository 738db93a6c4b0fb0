"""Weights of a few bits, with a scale for each block: MatMulNBits and GatherBlockQuantized."""

from __future__ import annotations

from benday import ops
from benday.errors import ModelError, ShapeError, UnsupportedError
from benday.ir.dimensions import ceiling_divide, guard, pin
from benday.ir.graph import Tensor
from benday.ir.types import as_dtype
from benday.onnx_io import INT8_ACCURACY
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings.quantization import dequantized, with_parameters
from benday.onnx_io.lowerings.weight_formats import are_constants, in_blocks
from benday.ops.apply import normalize_axis
from benday.ops.elementwise import converted, to_compute_type
from benday.ops.products import swap_last

_UINT8 = as_dtype("uint8")


def _check_fields(packed: Tensor, bits: int) -> None:
    if packed.dtype != _UINT8 or bits not in (1, 2, 4, 8):
        raise ModelError(f"cannot read {packed.describe()} as bytes with fields of {bits} bits")


def unpacked(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """The fields of the bytes along the last axis: the lowest of `run` bytes, then their next."""
    _check_fields(packed, bits)
    # Halving in steps, because constants do not fold where they grow eightfold at once.
    for width in (4, 2, 1)[: (8 // bits).bit_length() - 1]:
        *head, length = packed.shape
        runs = ops.reshape(packed, [*head, length // run, 1, run])
        packed = ops.reshape(runs >> [[0], [width]] & (1 << width) - 1, [*head, 2 * length])
    return packed


def _zero_points(zeros: Tensor | None, scales: Tensor, bits: int) -> Tensor:
    """One for each scale. Those in bytes are packed like the codes, in whole bytes for each row."""
    if zeros is None:
        return ops.broadcast(scales.graph.constant(1 << bits - 1, _UINT8), scales.shape)
    if zeros.dtype != _UINT8:
        return ops.reshape(zeros, scales.shape)
    rows = unpacked(ops.reshape(zeros, [*scales.shape[:-1], -1]), bits)
    return ops.narrow(rows, -1, 0, scales.shape[-1])


def quantized_matrices(
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    bits: int,
    block: int,
    depth: int,
    int8_inputs: bool = False,
) -> Tensor:
    """Float32 [..., rows, depth] from bytes [..., rows, any], with a scale for each block."""
    _check_fields(packed, bits)
    leading, count = packed.shape[:-1], ceiling_divide(depth, block)
    if not guard(packed.shape[-1], ">=", ceiling_divide(depth * bits, 8)) or not guard(
        packed.shape[-1], "<=", ceiling_divide(count * block * bits, 8)
    ):
        raise ShapeError(
            f"the rows of {packed.describe()} are not {depth} codes of {bits} bits, "
            f"in blocks of {block}"
        )
    scales = ops.reshape(scales, [*leading, count])
    zero = 1 << bits - 1 if zeros is None else _zero_points(zeros, scales, bits)
    if are_constants(packed, scales, zero):
        shape = [*map(int, leading), depth]
        return in_blocks(
            packed, bits, shape, block, scales, zero, packed=True, int8_inputs=int8_inputs
        )
    codes = ops.narrow(unpacked(packed, bits), -1, 0, depth)
    return with_parameters(
        dequantized, codes, [scales, _zero_points(zeros, scales, bits)], -1, block
    )


@lowers("MatMulNBits", domain="com.microsoft")
def matmul_in_blocks(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    if weight_prepacked:
        raise ModelError("the weights are laid out for a GPU", hint="export without prepacking")
    if min(K, N, block_size) < 1:
        raise ShapeError("K, N and block_size must be positive")
    packed, scales = ops.reshape(packed, [N, -1]), ops.reshape(scales, [N, -1])
    if groups is None:
        rounds = accuracy_level == INT8_ACCURACY
        weights = quantized_matrices(
            packed, scales, zeros, bits=bits, block=block_size, depth=K, int8_inputs=rounds
        )
    else:
        parameters = scales, _zero_points(zeros, scales, bits)
        spread = (ops.take(each, ops.narrow(groups, 0, 0, K), 1) for each in parameters)
        weights = dequantized(ops.narrow(unpacked(packed, bits), 1, 0, K), *spread)
    result = to_compute_type(x) @ swap_last(weights)
    return converted(result if bias is None else result + to_compute_type(bias), x.dtype)


def _expanded_rows(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    block: int,
    axis: int,
    blocked: int,
) -> Tensor:
    codes, scales = (ops.take(x, indices, axis, checked=False) for x in (data, scales))
    zeros = zeros and ops.take(zeros, indices, axis, checked=False)
    if data.dtype == _UINT8:
        codes, zeros = unpacked(codes, bits), _zero_points(zeros, scales, bits)
    blocked += (indices.rank - 1) * (blocked > axis)
    parameters = [scales] if zeros is None else [scales, zeros]
    return with_parameters(
        dequantized, codes, parameters, blocked, block or pin(codes.shape[blocked])
    )


@lowers("GatherBlockQuantized", domain="com.microsoft")
def gather_from_blocks(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    axis, blocked = (normalize_axis(each, data.rank) for each in (gather_axis, quantize_axis))
    in_bytes = data.dtype == _UINT8
    if axis == blocked or (in_bytes and (axis, blocked) != (0, data.rank - 1)):
        raise UnsupportedError(f"cannot gather on axis {axis} with blocks on axis {blocked}")
    if in_bytes and data.rank == 2 and block_size > 0 and are_constants(data, scales, zeros or 0):
        depth = int(data.shape[1]) * 8 // max(bits, 1)
        table = quantized_matrices(data, scales, zeros, bits=bits, block=block_size, depth=depth)
        result = ops.take(table, indices, checked=False)
    else:
        result = _expanded_rows(data, indices, scales, zeros, bits, block_size, axis, blocked)
    # Rows out of range are zeros.
    inside = (indices < data.shape[axis]) & (indices >= -data.shape[axis])
    inside = ops.reshape(inside, [*indices.shape, *[1] * (data.rank - axis - 1)])
    return ops.cast(ops.where(inside, result, 0), scales.dtype)
