"""Packed weights, and the products that read them. Only a back end's stages make these ops.

A product keeps the `Op.type` that it had before its weight was packed.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from benday.errors import ShapeError
from benday.ir.dimensions import Dim, Shape, ceiling_divide, guard, product
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import INT32, Array, DType, TensorType
from benday.ops import views
from benday.ops.apply import broadcast_shapes
from benday.ops.folding import evaluate
from benday.ops.integers import PACKED_INT8_CONV, PACKED_INT8_MATMUL
from benday.ops.prepared_blocks import PACK_BLOCKS
from benday.ops.products import CONV, MATMUL, convolved_extents
from benday.ops.sliding import Steps


def terms_in_word(precision: str | None) -> int:
    """How many neighbouring terms of a sum of floats one instruction takes."""
    return 2 if precision == "bfloat16" else 1


def terms_of(product: Op) -> int:
    """The same for any product."""
    return int(product.attributes.get("terms", terms_in_word(product.attributes.get("precision"))))


@primitive("Pack", Kind.OPAQUE, differentiable=False)
def PACK(x: Tensor, *, panel: int, dtype: DType) -> TensorType:
    """[..., K, N] as [..., panels, K, panel], the last panel filled up with zeros.

    In bfloat16, two rows are interleaved as one: [..., panels, K / 2, 2 * panel].

    The operand is a view of weights that the program does not write, so this is no kernel: it is
    done once, when the weights are loaded.
    """
    *batch, depth, columns = x.shape
    terms = terms_in_word(dtype.name)
    rows = ceiling_divide(depth, terms)
    return TensorType(dtype, (*batch, ceiling_divide(columns, panel), rows, terms * panel))


@PACK.meaning
def _(x: Array, *, panel: int, dtype: DType) -> Array:
    *batch, depth, columns = x.shape
    if terms_in_word(dtype.name) == 2:
        words = np.zeros((*batch, -(-depth // 2), columns), np.uint32)
        for term in range(2):
            bits = x[..., term::2, :].astype(dtype).view(np.uint16).astype(np.uint32)
            words[..., : bits.shape[-2], :] |= bits << 16 * term
        return _in_panels(words, panel, words.dtype).view(dtype)
    return _in_panels(x, panel, dtype)


def _in_panels(x: Array, panel: int, dtype: DType) -> Array:
    *batch, depth, columns = x.shape
    whole, rest = divmod(columns, panel)
    packed = np.empty((*batch, whole + bool(rest), depth, panel), dtype)
    panels = x[..., : whole * panel].reshape(*batch, depth, whole, panel)
    packed[..., :whole, :, :] = panels.swapaxes(-2, -3)
    packed[..., whole:, :, rest:] = 0
    packed[..., whole:, :, :rest] = x[..., None, :, whole * panel :]
    return packed


class PanelCut(NamedTuple):
    """What Pack gives, for a kernel to store: `pieces`, transposed to `order`, then in `shape`."""

    pieces: Tensor
    order: tuple[int, ...]
    shape: Shape


def cut_into_panels(x: Tensor, panel: int, terms: int, *, depth: int, columns: int) -> PanelCut:
    """`depth` and `columns` are neighbouring axes, and `terms` are those of a word.

    Axes before them are a batch. Those after them, such as a filter's taps, are outer parts of the
    depth.
    """
    first, inner = min(depth, columns), {depth: terms, columns: panel}
    outer = {axis: ceiling_divide(x.shape[axis], size) for axis, size in inner.items()}
    filling = [outer[a] * inner[a] - n if a in inner else 0 for a, n in enumerate(x.shape)]
    batch, taps = x.shape[:first], x.shape[first + 2 :]
    cut = [n for axis in (first, first + 1) for n in (outer[axis], inner[axis])]
    pieces = views.reshape(views.pad(x, [0] * x.rank, filling), (*batch, *cut, *taps))
    words, panels = (2 * axis - first for axis in (depth, columns))
    order = (*range(first), panels, *range(first + 4, pieces.rank), words, panels + 1, words + 1)
    shape = (*batch, outer[columns], product(taps) * outer[depth], panel * terms)
    return PanelCut(pieces, order, shape)


PACKINGS = (PACK, PACK_BLOCKS)
"""The primitives that run once, when the weights are loaded, and need no kernel."""


def _unpacked(panels: Array, columns: int) -> Array:
    terms = terms_in_word(panels.dtype.name)
    *batch, count, rows, width = panels.shape
    split = panels.reshape(*batch, count, rows, width // terms, terms)
    matrix = np.moveaxis(split, (-4, -2), (-2, -1))
    return matrix.reshape(*batch, rows * terms, count * width // terms)[..., :columns]


def _require_panels(panels: Tensor, depth: Dim, columns: Dim, precision: str | None = None) -> None:
    (count, rows, width), terms = panels.shape[-3:], terms_in_word(precision)
    wanted = (rows, ceiling_divide(depth, terms)), (count, ceiling_divide(columns, width // terms))
    if not all(guard(given, "==", needed) for given, needed in wanted):
        raise ShapeError(f"{panels.describe()} is not a {depth} x {columns} matrix in panels")


def _product_shape(
    left: Tensor, panels: Tensor, depth: Dim, columns: Dim, precision: str | None = None
) -> Shape:
    _require_panels(panels, depth, columns, precision)
    return (*broadcast_shapes(left.shape[:-2], panels.shape[:-3]), left.shape[-2], columns)


@primitive("PanelMatMul", Kind.PRODUCT, differentiable=False, shown_as="MatMul")
def PANEL_MATMUL(
    left: Tensor, panels: Tensor, *, columns: Dim, precision: str | None = None
) -> TensorType:
    """A MatMul by the Pack of a matrix with this many columns."""
    return TensorType(left.dtype, _product_shape(left, panels, left.shape[-1], columns, precision))


@PANEL_MATMUL.meaning
def _(left: Array, panels: Array, *, columns: int, **attributes: Any) -> Array:
    right = _unpacked(panels, columns)[..., : left.shape[-1], :]
    return evaluate(MATMUL, [left, right], attributes)


@primitive("PanelInt8MatMul", Kind.PRODUCT, differentiable=False, shown_as="PackedInt8MatMul")
def PANEL_INT8_MATMUL(left: Tensor, panels: Tensor, *, columns: Dim, terms: int) -> TensorType:
    """A PackedInt8MatMul by the Pack of its words."""
    return TensorType(INT32, _product_shape(left, panels, left.shape[-1] // terms, columns))


@PANEL_INT8_MATMUL.meaning
def _(left: Array, panels: Array, *, columns: int, terms: int) -> Array:
    return evaluate(PACKED_INT8_MATMUL, [left, _unpacked(panels, columns)], {"terms": terms})


@primitive("PanelConv", Kind.PRODUCT, differentiable=False, shown_as="Conv")
def PANEL_CONV(
    x: Tensor,
    panels: Tensor,
    *,
    columns: Dim,
    sizes: Steps,
    groups: int,
    precision: str | None = None,
    **geometry: Any,
) -> TensorType:
    """A Conv by the Pack of [groups, taps * channels, columns], for filters of these sizes."""
    _require_panels(panels, product(sizes) * (x.shape[1] // groups), columns, precision)
    extents = convolved_extents(x, sizes, **geometry)
    return TensorType(x.dtype, (x.shape[0], groups * columns, *extents))


def _filters(panels: Array, columns: int, sizes: Steps) -> Array:
    matrix = _unpacked(panels, columns)
    groups, channels = len(panels), matrix.shape[-2] // math.prod(sizes)
    taps = matrix.reshape(groups, math.prod(sizes), channels, columns)
    return taps.transpose(0, 3, 2, 1).reshape(groups * columns, channels, *sizes)


@PANEL_CONV.meaning
def _(x: Array, panels: Array, *, columns: int, sizes: Steps, **geometry: Any) -> Array:
    return evaluate(CONV, [x, _filters(panels, columns, sizes)], geometry)


@primitive("PanelInt8Conv", Kind.PRODUCT, differentiable=False, shown_as="PackedInt8Conv")
def PANEL_INT8_CONV(
    x: Tensor,
    panels: Tensor,
    *,
    columns: Dim,
    sizes: Steps,
    groups: int,
    terms: int,
    padding: int,
    **geometry: Any,
) -> TensorType:
    """A PackedInt8Conv by the Pack of its words."""
    _require_panels(panels, product(sizes) * (x.shape[1] // (groups * terms)), columns)
    extents = convolved_extents(x, sizes, **geometry)
    return TensorType(INT32, (x.shape[0], groups * columns, *extents))


@PANEL_INT8_CONV.meaning
def _(x: Array, panels: Array, *, columns: int, sizes: Steps, **attributes: Any) -> Array:
    return evaluate(PACKED_INT8_CONV, [x, _filters(panels, columns, sizes)], attributes)


@primitive("DepthwiseConv", Kind.PRODUCT, differentiable=False, shown_as="Conv")
def DEPTHWISE_CONV(
    x: Tensor, taps: Tensor, *, sizes: Steps, dtype: DType, padding: int, **geometry: Any
) -> TensorType:
    """A Conv whose groups have as few outputs as inputs, most often one, in the type of `taps`.

    Those are the filters as [taps, a group's inputs, outputs]. The image has `padding` around it.
    """
    return TensorType(dtype, (*x.shape[:2], *convolved_extents(x, sizes, **geometry)))


@DEPTHWISE_CONV.meaning
def _(x: Array, taps: Array, *, sizes: Steps, dtype: DType, padding: int, **geometry: Any) -> Array:
    operands = [x.astype(taps.dtype) - padding, taps.T.reshape(*taps.shape[:0:-1], *sizes)]
    sums = evaluate(CONV, operands, {"groups": x.shape[1] // taps.shape[1], **geometry})
    if padding:
        sums = sums + padding * taps.sum((0, 1)).reshape(-1, *[1] * len(sizes))
    return np.asarray(sums.astype(dtype))


IN_PANELS = {
    MATMUL: PANEL_MATMUL,
    PACKED_INT8_MATMUL: PANEL_INT8_MATMUL,
    CONV: PANEL_CONV,
    PACKED_INT8_CONV: PANEL_INT8_CONV,
}
"""What each product becomes when its right operand is in panels."""
