"""Small weights in panels, and the ops that read them. Only a back end's stages make these.

A panel is a run of records. A record holds some consecutive rows of all its fields, each as
[entries, panel], so that a product reads one stream and each load is a vector of columns.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benday.errors import InputError
from benday.ir.dimensions import ceiling_divide
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import FLOAT32, INT32, Array, DType, TensorType
from benday.ops.products import rounded_to
from benday.ops.quantized import UPPER_HALF, Factor, WeightFormat, expanded, unpacked_codes

WORD_BITS = 32
SHORTEST_SPAN, _LONGEST_SPAN = 8, 128
_UINT8 = np.dtype(np.uint8)


class Field(NamedTuple):
    """Each entry serves `span` weights of a column. `start` is in bytes, from its record's."""

    dtype: DType
    span: int
    start: int


def span_of(factor: Factor) -> int:
    """A factor is repeated unless its block is a small power of two."""
    return min(factor.block & -factor.block, _LONGEST_SPAN)


class PanelLayout(NamedTuple):
    """Of matrices with `columns` rows of `depth` weights.

    Codes lie in planes of 8, 4, 2 or 1 bits, the lowest bits first, as 32-bit words.
    """

    format: WeightFormat
    columns: int
    depth: int
    panel: int

    @property
    def planes(self) -> list[int]:
        return [width for width in (8, 4, 2, 1) if self.format.bits & width]

    @property
    def step(self) -> int:
        """The weights of a column in one record."""
        return max(WORD_BITS, *map(span_of, self.format.factors))

    @property
    def records(self) -> int:
        return -(-self.depth // self.step)

    @property
    def fields(self) -> list[Field]:
        """The planes, then the factors, then an empty one at the record's end."""
        return _fields(self)

    @property
    def record_bytes(self) -> int:
        return self.fields[-1].start


@functools.cache
def _fields(layout: PanelLayout) -> list[Field]:
    kinds = [(INT32, WORD_BITS // width) for width in layout.planes]
    kinds += [(factor.dtype, span_of(factor)) for factor in layout.format.factors]
    fields, start = [], 0
    for dtype, span in kinds:
        fields.append(Field(dtype, span, start))
        start += layout.step // span * layout.panel * dtype.itemsize
    return [*fields, Field(_UINT8, 1, start)]


@primitive("PackBlocks", Kind.OPAQUE, differentiable=False, shown_as="Pack")
def PACK_BLOCKS(*fields: Tensor, layout: PanelLayout, count: int, packed: bool) -> TensorType:
    """The fields of `count` matrices as [count, panels, records, bytes]. The rest is zeros."""
    panels = ceiling_divide(layout.columns, layout.panel)
    return TensorType(_UINT8, (count, panels, layout.records, layout.record_bytes))


@PACK_BLOCKS.meaning
def _(*fields: Array, layout: PanelLayout, count: int, packed: bool) -> Array:
    shape = (count, -(-layout.columns // layout.panel), layout.records, layout.record_bytes)
    pack_into(room := np.empty(shape, _UINT8), fields, layout, packed)
    return room


def _in_record(room: Array, layout: PanelLayout, field: Field) -> Array:
    """A field of [panels, records, bytes] as [panels, panel, records, entries]."""
    entries = layout.step // field.span
    data = room[..., field.start : field.start + entries * layout.panel * field.dtype.itemsize]
    plain = np.uint16 if field.dtype == UPPER_HALF else field.dtype
    return data.view(plain).reshape(*room.shape[:2], entries, -1).transpose(0, 3, 1, 2)


def _entries(fields: Sequence[Array], layout: PanelLayout, packed: bool) -> list[Array]:
    """For some rows of the fields, [rows, entries] in the order of `layout.fields`."""
    format, planes, low = layout.format, [], 0
    for width in layout.planes:
        plane = fields[0]
        if not packed and width < 8:
            codes = np.pad(plane >> low & (1 << width) - 1, [(0, 0), (0, -plane.shape[1] % 8)])
            each = 8 // width
            plane = functools.reduce(
                np.bitwise_or, (codes[:, n::each] << n * width for n in range(each))
            )
        whole = np.pad(plane, [(0, 0), (0, -plane.shape[1] % 4)]) if plane.shape[1] % 4 else plane
        planes.append(np.ascontiguousarray(whole).view(INT32))
        low += width
    factors = zip(format.factors, fields[format.bits > 0 :], strict=True)
    return planes + [
        field
        if factor.block == span_of(factor)
        else field.repeat(
            min(factor.block // span_of(factor), layout.records * layout.step // span_of(factor)), 1
        )
        for factor, field in factors
    ]


def pack_into(room: Array, fields: Sequence[Array], layout: PanelLayout, packed: bool) -> None:
    """A few panels at a time, so that nothing of the matrices' size is made on the way."""
    panel, (count, panels, records, _) = layout.panel, room.shape
    matrices = [field.reshape(count, layout.columns, -1) for field in fields]
    some = max(1, (1 << 19) // room[0, 0].size)
    for number, first in np.ndindex(count, -(-panels // some)):
        part = room[number, first * some : (first + 1) * some]
        rows = [x[number, first * some * panel : (first + 1) * some * panel] for x in matrices]
        for field, entries in zip(layout.fields, _entries(rows, layout, packed)):
            place = _in_record(part, layout, field)
            wanted = len(part) * panel, records * place.shape[3]
            entries = entries[:, : wanted[1]]
            entries = entries.view(np.uint32) >> 16 if field.dtype == UPPER_HALF else entries
            if entries.shape != wanted:
                entries = np.pad(entries, [(0, a - b) for a, b in zip(wanted, entries.shape)])
            place[...] = entries.reshape(place.shape)


def _weights(panels: Array, layout: PanelLayout) -> Array:
    """[count, columns, depth]."""
    flat = panels.reshape(-1, *panels.shape[2:])
    fields = [
        np.ascontiguousarray(_in_record(flat, layout, field)).reshape(len(flat) * layout.panel, -1)
        for field in layout.fields[:-1]
    ]
    fields = [
        (x.astype(np.uint32) << 16).view(FLOAT32) if field.dtype == UPPER_HALF else x
        for x, field in zip(fields, layout.fields)
    ]
    codes, low = [], 0
    for width in layout.planes:
        codes.append(unpacked_codes(fields.pop(0).view(_UINT8), width) << low)
        low += width

    def shortened(factors: Sequence[Factor]) -> tuple[Factor, ...]:
        return tuple(Factor(factor.dtype, span_of(factor)) for factor in factors)

    _, scales, zero, offsets, _ = layout.format
    zero = shortened([zero])[0] if isinstance(zero, Factor) else zero
    format = layout.format._replace(scales=shortened(scales), zero=zero, offsets=shortened(offsets))
    joined = [functools.reduce(np.bitwise_or, codes)] if codes else []
    weights = expanded(format, layout.depth, joined + fields, packed=False)
    return weights.reshape(len(panels), -1, layout.depth)[:, : layout.columns]


@primitive("BlockMatMul", Kind.PRODUCT, differentiable=False, shown_as="MatMul")
def BLOCK_MATMUL(
    left: Tensor,
    panels: Tensor,
    *choice: Tensor,
    layout: PanelLayout,
    transposed: bool = False,
    precision: str | None = None,
) -> TensorType:
    """[..., rows, depth] by one matrix, or by those that `choice` names for the leading axes.

    A choice is clamped to the matrices that there are. `transposed` multiplies [..., rows, columns]
    by the transpose of the same panels, as a gradient does. `precision` is as MatMul's.
    """
    return TensorType(FLOAT32, (*left.shape[:-1], layout.depth if transposed else layout.columns))


def _product(
    left: Array,
    panels: Array,
    *choice: Array,
    layout: PanelLayout,
    transposed: bool = False,
    precision: str | None = None,
) -> Array:
    weights = _weights(panels, layout).take(choice[0] if choice else 0, 0, mode="clip")
    left, weights = (rounded_to(x, precision).astype(float) for x in (left, weights))
    return np.asarray(left @ (weights if transposed else weights.swapaxes(-1, -2)), FLOAT32)


BLOCK_MATMUL.meaning(_product)


def input_order(layout: PanelLayout) -> list[int]:
    """The order of a block of inputs in which four bytes meet one field of a word's four bytes."""
    block, fields = span_of(layout.format.scales[0]), 8 // layout.format.bits
    order: list[int] = np.arange(block).reshape(-1, 4, fields).swapaxes(1, 2).ravel().tolist()
    return order


@primitive("QuantizeRows", Kind.OPAQUE, differentiable=False)
def QUANTIZE_ROWS(x: Tensor, *, order: tuple[int, ...], blocks: int, zero: int) -> TensorType:
    """Each block of a row as words: its int8 in `order`, its scale, and -`zero` times their sum."""
    return TensorType(INT32, (*x.shape[:-1], blocks * (len(order) // 4 + 2)))


@QUANTIZE_ROWS.meaning
def _(x: Array, *, order: tuple[int, ...], blocks: int, zero: int) -> Array:
    filled = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, blocks * len(order) - x.shape[-1])])
    numbers = filled.reshape(*x.shape[:-1], blocks, len(order))[..., order]
    peaks = abs(numbers).max(-1, keepdims=True)
    inverses = np.minimum(np.float32(127) / peaks, np.finfo(FLOAT32).max)
    codes = np.rint(numbers * inverses).astype(np.int8, order="C")
    sums = -zero * codes.sum(-1, INT32, keepdims=True)
    words = [codes.view(INT32), (peaks / np.float32(127)).view(INT32), sums]
    return np.concatenate(words, -1).reshape(*x.shape[:-1], blocks * (len(order) // 4 + 2))


@primitive("Int8BlockMatMul", Kind.PRODUCT, differentiable=False, shown_as="MatMul")
def INT8_BLOCK_MATMUL(
    words: Tensor, panels: Tensor, *choice: Tensor, layout: PanelLayout
) -> TensorType:
    """A BlockMatMul of rows from QuantizeRows, which sums each block in integers."""
    return TensorType(FLOAT32, (*words.shape[:-1], layout.columns))


@INT8_BLOCK_MATMUL.meaning
def _(words: Array, panels: Array, *choice: Array, layout: PanelLayout) -> Array:
    order, size = input_order(layout), layout.records * layout.step
    blocks = words.reshape(*words.shape[:-1], size // len(order), len(order) // 4 + 2)
    codes = blocks[..., :-2].copy().view(np.int8)[..., np.argsort(order)]
    left = (codes * blocks[..., -2:-1].view(FLOAT32).astype(float)).reshape(*words.shape[:-1], size)
    return _product(left[..., : layout.depth], panels, *choice, layout=layout)


@primitive("BlockGather", Kind.OPAQUE, differentiable=False, shown_as="Gather")
def BLOCK_GATHER(
    panels: Tensor, indices: Tensor, *, layout: PanelLayout, checked: bool
) -> TensorType:
    """The rows of one matrix at these indices, which count as a Gather's do."""
    return TensorType(FLOAT32, (*indices.shape, layout.depth))


@BLOCK_GATHER.meaning
def _(panels: Array, indices: Array, *, layout: PanelLayout, checked: bool) -> Array:
    count = layout.columns
    if checked and ((indices < -count) | (indices >= count)).any():
        raise InputError(f"an index is out of the range [{-count}, {count - 1}]")
    rows = np.where(indices < 0, indices + count, indices)
    return np.asarray(_weights(panels, layout)[0].take(rows, 0, mode="clip"))
