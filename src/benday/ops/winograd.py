"""Winograd's minimal filtering for 3 x 3 convolutions.

A tile of m x m outputs needs (m + 2)^2 products for each pair of channels, in place of 9 m^2:
the image and the filters are evaluated at m + 2 points on each axis, multiplied there, and
interpolated back. The multiplication is one batched MatMul. Only the compiler makes these ops.

Every output of a tile takes on a rounding error in proportion to the largest pixel of the tile's
square, even one outside its own window. So tiles with such an outlier are computed directly.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benday.ir.dimensions import Dim, Shape, ceiling_divide
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import BOOL, Array, TensorType
from benday.ops import views
from benday.ops.apply import apply
from benday.ops.products import Pads, matmul, swap_last
from benday.ops.sliding import window_array

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

# Points near 1 in size, and exact in binary, keep the rounding error lowest.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}

LARGEST_CONTRAST = 8.0
"""How many times the largest value in a tile's square may exceed that in any of its windows."""
LARGEST_VALUE = 2.0**100
"""Beyond it the transforms might overflow, where the direct sum does not."""


class Transforms(NamedTuple):
    image: Matrix
    filters: Matrix
    result: Matrix


def _matrix(array: Array) -> Matrix:
    return tuple(map(tuple, array.tolist()))


@functools.cache
def transforms(tile: int) -> Transforms:
    """Toom-Cook's matrices for the finite points and the point at infinity."""
    points = np.array(_POINTS[tile])
    others = [np.delete(points, n) for n in range(len(points))]
    image = [np.append(np.poly(rest)[::-1], 0) for rest in others] + [np.poly(points)[::-1]]
    scales = [np.prod(point - rest) for point, rest in zip(points, others, strict=True)]

    def powers(count: int) -> Array:
        return np.vstack([points[:, None] ** np.arange(count), np.eye(count)[-1]])

    filters = powers(3) / np.array([*scales, 1])[:, None]
    return Transforms(_matrix(np.array(image)), _matrix(filters), _matrix(powers(tile).T))


def tile_counts(extents: Shape, tile: int) -> Shape:
    return tuple(ceiling_divide(extent, tile) for extent in extents)


def _windows(x: Array, low: Any, extents: Any) -> Array:
    """[N, C, *extents, 3, 3]."""
    for axis in (0, 1):
        places = np.arange(extents[axis] + 2) - low[axis]
        outside = (places < 0) | (places >= x.shape[2 + axis])
        padded = np.insert(x, x.shape[2 + axis], 0, 2 + axis)
        x = padded.take(np.where(outside, -1, places), 2 + axis)
    return window_array(x, sizes=(3, 3), strides=(1, 1), dilations=(1, 1))


def _by_pixel(direct: Array, shape: Any, tile: int) -> Array:
    """A flag for each tile as [N, 1, H, W]."""
    flags = direct.reshape(shape[0], 1, *map(int, tile_counts(shape[2:], tile)))
    return flags.repeat(tile, 2).repeat(tile, 3)[..., : shape[2], : shape[3]]


@primitive("WinogradOutliers", Kind.OPAQUE, differentiable=False)
def WINOGRAD_OUTLIERS(x: Tensor, *, tile: int, low: Shape, extents: Shape) -> TensorType:
    """Whether each tile of a result of these `extents` must be computed directly."""
    down, across = tile_counts(extents, tile)
    return TensorType(BOOL, (x.shape[0] * down * across,))


@WINOGRAD_OUTLIERS.meaning
def _(x: Array, *, tile: int, low: Any, extents: Any) -> Array:
    down, across = map(int, tile_counts(extents, tile))
    sizes = np.abs(_windows(x, low, (down * tile, across * tile))).max((1, 4, 5))
    peaks = sizes.reshape(-1, down, tile, across, tile).max((2, 4))
    sizes[:, extents[0] :] = sizes[:, :, extents[1] :] = np.inf
    least = sizes.reshape(-1, down, tile, across, tile).min((2, 4))
    return np.ravel(~(peaks <= np.minimum(least * LARGEST_CONTRAST, LARGEST_VALUE)))


@primitive("WinogradInput", Kind.OPAQUE, differentiable=False)
def WINOGRAD_INPUT(
    x: Tensor, direct: Tensor, *, matrix: Matrix, tile: int, low: Shape, tiles: Shape
) -> TensorType:
    """[N, C, H, W] as [points, tiles, C]. Squares start `tile` apart, from `-low` on.

    The tiles that are `direct` are zero.
    """
    return TensorType(x.dtype, (len(matrix) ** 2, x.shape[0] * tiles[0] * tiles[1], x.shape[1]))


@WINOGRAD_INPUT.meaning
def _(x: Array, direct: Array, *, matrix: Matrix, tile: int, low: Any, tiles: Any) -> Array:
    for axis in (0, 1):
        places = np.arange(tiles[axis])[:, None] * tile + np.arange(len(matrix[0])) - low[axis]
        inside = (places >= 0) & (places < x.shape[2])
        squares = np.insert(x, x.shape[2], 0, 2)[:, :, np.where(inside, places, -1)]
        x = np.einsum("ps,ncts...->nc...tp", matrix, squares).astype(x.dtype)
    shape = (len(matrix) ** 2, len(x) * tiles[0] * tiles[1], x.shape[1])
    return np.where(direct[:, None], 0, x.transpose(3, 5, 0, 2, 4, 1).reshape(shape))


@primitive("WinogradOutput", Kind.PRODUCT, differentiable=False)
def WINOGRAD_OUTPUT(
    x: Tensor,
    direct: Tensor,
    products: Tensor,
    taps: Tensor,
    *,
    matrix: Matrix,
    low: Shape,
    shape: Shape,
) -> TensorType:
    """`products`, [points, tiles, O], as [N, O, H, W], cut to `shape`.

    The tiles that are `direct` come from the image `x` and the filters' `taps`, [9, C * O].
    """
    return TensorType(x.dtype, shape)


@WINOGRAD_OUTPUT.meaning
def _(
    x: Array, direct: Array, products: Array, taps: Array, *, matrix: Matrix, low: Any, shape: Any
) -> Array:
    tile, points = np.shape(matrix)
    down, across = map(int, tile_counts(shape[2:], tile))
    squares = products.reshape(points, points, shape[0], down, across, shape[1])
    whole = np.einsum("ip,jq,pqnyxo->noyixj", matrix, matrix, squares)
    cut = whole.reshape(*shape[:2], down * tile, -1)[..., : shape[2], : shape[3]]
    filters = taps.reshape(3, 3, -1, shape[1]).astype(np.float64)
    sums = np.einsum("nchwij,ijco->nohw", _windows(x, low, shape[2:]), filters)
    return np.asarray(np.where(_by_pixel(direct, shape, tile), sums, cut), x.dtype)


@primitive("WinogradDirectGradient", Kind.OPAQUE, differentiable=False)
def WINOGRAD_DIRECT_GRADIENT(
    x: Tensor, direct: Tensor, gradient: Tensor, *, tile: int, low: Shape
) -> TensorType:
    """What the tiles that are `direct` add to the gradient of the taps, [9, C * O]."""
    return TensorType(x.dtype, (9, x.shape[1] * gradient.shape[1]))


@WINOGRAD_DIRECT_GRADIENT.meaning
def _(x: Array, direct: Array, gradient: Array, *, tile: int, low: Any) -> Array:
    chosen = _by_pixel(direct, gradient.shape, tile)[:, 0]
    windows = np.moveaxis(_windows(x, low, gradient.shape[2:]), 1, -1)[chosen]
    sums = np.einsum("pijc,po->ijco", windows, np.moveaxis(gradient, 1, -1)[chosen], dtype=float)
    return np.asarray(sums.reshape(9, -1), x.dtype)


def _evaluated(
    x: Tensor, direct: Tensor, matrix: Matrix, tile: int, low: Shape, extents: Shape
) -> Tensor:
    tiles = tile_counts(extents, tile)
    return apply(WINOGRAD_INPUT, x, direct, matrix=matrix, tile=tile, low=low, tiles=tiles)


def _lows(pads: Pads) -> tuple[Dim, ...]:
    return tuple(low for low, _ in pads)


def convolve(x: Tensor, filters: Tensor, pads: Pads, shape: Shape, tile: int) -> Tensor:
    (image, of_filters, result), low = transforms(tile), _lows(pads)
    taps = views.reshape(views.transpose(filters, (2, 3, 1, 0)), (9, -1))
    weights = matmul(np.kron(of_filters, of_filters), taps)
    right = views.reshape(weights, (-1, filters.shape[1], filters.shape[0]))
    direct = apply(WINOGRAD_OUTLIERS, x, tile=tile, low=low, extents=shape[2:])
    products = matmul(_evaluated(x, direct, image, tile, low, shape[2:]), right)
    return apply(WINOGRAD_OUTPUT, x, direct, products, taps, matrix=result, low=low, shape=shape)


def filter_gradient(x: Tensor, gradient: Tensor, pads: Pads, tile: int) -> Tensor:
    """The transpose of `convolve` as a linear function of the filters."""
    (image, of_filters, result), low, extents = transforms(tile), _lows(pads), gradient.shape[2:]
    direct = apply(WINOGRAD_OUTLIERS, x, tile=tile, low=low, extents=extents)
    left = _evaluated(x, direct, image, tile, low, extents)
    right = _evaluated(gradient, direct, tuple(zip(*result)), tile, (0, 0), extents)
    products = views.reshape(matmul(swap_last(left), right), (len(image) ** 2, -1))
    rest = apply(WINOGRAD_DIRECT_GRADIENT, x, direct, gradient, tile=tile, low=low)
    taps = matmul(np.kron(of_filters, of_filters).T, products) + rest
    return views.transpose(views.reshape(taps, (3, 3, x.shape[1], -1)), (3, 2, 0, 1))


IMAGES = {
    WINOGRAD_OUTLIERS: (0,),
    WINOGRAD_INPUT: (0,),
    WINOGRAD_OUTPUT: (0,),
    WINOGRAD_DIRECT_GRADIENT: (0, 2),
}
"""For each of these primitives, the operands that it reads with their channels innermost."""
