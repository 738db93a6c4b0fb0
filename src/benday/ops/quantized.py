"""Weights that are stored small: the description of a format, and constants that have one.

Such a constant is float32 to every pass, and expands when it is read. A back end that finds one
under a product or a Gather reads its fields instead.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benday.ir.constants import SMALL, Constant, Unrounded, digest
from benday.ir.graph import Graph, Tensor
from benday.ir.types import FLOAT32, Array, DType, TensorType, is_half
from benday.ops.elementwise import CAST
from benday.ops.folding import Folded
from benday.ops.products import last_two_swapped
from benday.ops.views import IDENTITY, RESHAPE, TRANSPOSE

UPPER_HALF = np.dtype([("upper half of a float32", np.uint16)])
"""The bits of bfloat16, without `ml_dtypes`, which takes most of a second to import."""


class Factor(NamedTuple):
    """One number of this type for each `block` weights of a row."""

    dtype: DType
    block: int


class WeightFormat(NamedTuple):
    """weight = (value of its code - zero) * all scales + all offsets multiplied together.

    A code is unsigned, and is its own value unless there is a `codebook`. With no bits there are
    only scales: half precision is one of block 1.
    """

    bits: int
    scales: tuple[Factor, ...]
    zero: Factor | int = 0
    offsets: tuple[Factor, ...] = ()
    codebook: tuple[float, ...] = ()

    @property
    def factors(self) -> tuple[Factor, ...]:
        """In the order of a matrix's fields, after the codes."""
        return *self.scales, *([self.zero] if isinstance(self.zero, Factor) else []), *self.offsets


def unpacked_codes(field: Array, bits: int) -> Array:
    """Codes of 1, 2, 4 or 8 bits, from bytes along the last axis, lowest first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (field[..., None] >> shifts & (1 << bits) - 1).reshape(*field.shape[:-1], -1)


def expanded(format: WeightFormat, depth: int, fields: Sequence[Array], packed: bool) -> Array:
    """[rows, depth] from fields of [rows, any]. Codes take a byte each unless they are `packed`."""
    spread = (
        field.astype(FLOAT32).repeat(min(factor.block, depth), 1)[:, :depth]
        for factor, field in zip(format.factors, fields[format.bits > 0 :], strict=True)
    )

    def multiplied(factors: Sequence[Factor]) -> Array:
        return np.asarray(math.prod(next(spread) for _ in factors))

    weights = multiplied(format.scales)
    if format.bits:
        codes = (unpacked_codes(fields[0], format.bits) if packed else fields[0])[:, :depth]
        values = np.array(format.codebook or range(1 << format.bits), FLOAT32)[codes]
        weights = (
            values - (next(spread) if isinstance(format.zero, Factor) else format.zero)
        ) * weights
    return weights + multiplied(format.offsets) if format.offsets else weights


@dataclasses.dataclass(frozen=True)
class Matrices:
    """Matrices of the shape [..., columns, depth], each of whose rows is one column of a product.

    A field has any shape whose elements run row by row.
    """

    format: WeightFormat
    shape: tuple[int, ...]
    fields: tuple[tuple[TensorType, Constant], ...]
    packed: bool = False
    int8_inputs: bool = False
    """Whether a product may round its other operand to eight bits."""
    swapped: bool = False
    """Whether the one field of floats is [..., depth, columns]. No constant is read from those."""

    def __call__(self) -> Array:
        rows = math.prod(self.shape[:-1])
        fields = [data.read().reshape(rows, -1) for _, data in self.fields]
        with np.errstate(all="ignore"):
            return expanded(self.format, self.shape[-1], fields, self.packed).reshape(self.shape)


def small_constant(
    graph: Graph,
    format: WeightFormat,
    shape: Sequence[int],
    fields: Sequence[Tensor],
    *,
    packed: bool = False,
    int8_inputs: bool = False,
) -> Tensor:
    """The float32 constant that these constant fields stand for."""
    held = tuple(_unreshaped(field.type, _data(field)) for field in fields)
    matrices = Matrices(format, tuple(shape), held, packed, int8_inputs)
    key = digest(format, matrices.shape, packed, int8_inputs, [data.key for _, data in held])
    result = graph.stored(TensorType(FLOAT32, tuple(shape)), Constant(key, matrices))
    if graph.ir.trace:
        graph.ir.trace.derived(result, fields)
    return result


def _data(tensor: Tensor) -> Constant:
    assert tensor.role == "constant" and tensor.data is not None
    return tensor.data


def _unreshaped(type: TensorType, data: Constant) -> tuple[TensorType, Constant]:
    """Tied embeddings reach one tensor through different reshapes, and must get one key."""
    while isinstance(origin := data.read, Folded) and origin.op in (RESHAPE, IDENTITY):
        type, data = TensorType(type.dtype, origin.shapes[0]), origin.data[0]
    return type, data


def stored_small(tensor: Tensor, *, transposed: bool) -> Matrices | None:
    """The matrices that a large constant is, or with `transposed` is the transpose of."""
    if tensor.role != "constant" or tensor.rank < 2 or int(tensor.size) <= SMALL:
        return None
    data, shape, dtype = _data(tensor), tuple(map(int, tensor.shape)), tensor.dtype
    while not isinstance(data.read, Matrices):
        origin = data.read
        if isinstance(data, Unrounded):
            data, dtype = data.wide, FLOAT32
            continue
        if not isinstance(origin, Folded) or not _keeps_matrices(origin, shape, dtype):
            type = TensorType(dtype, shape)
            return float_matrices(type, data, transposed=transposed) if is_half(dtype) else None
        transposed ^= origin.op is TRANSPOSE
        data, shape, dtype = origin.data[0], origin.shapes[0], origin.dtypes[0]
    return None if transposed else data.read


def _keeps_matrices(origin: Folded, shape: tuple[int, ...], dtype: DType) -> bool:
    if origin.op is TRANSPOSE:
        return bool(origin.attributes["order"] == last_two_swapped(len(shape)))
    if origin.op is CAST:
        return dtype == FLOAT32 and (is_half(origin.dtypes[0]) or origin.dtypes[0] == FLOAT32)
    return origin.op in (RESHAPE, IDENTITY) and origin.shapes[0][-2:] == shape[-2:]


def float_matrices(type: TensorType, data: Constant, *, transposed: bool) -> Matrices:
    """Floats, in the type that they have."""
    shape = tuple(map(int, type.shape))
    if transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    format = WeightFormat(0, (Factor(type.dtype, 1),))
    return Matrices(format, shape, ((type, data),), swapped=transposed)
