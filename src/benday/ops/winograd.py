"""Winograd's minimal filtering for 3 x 3 convolutions.

A tile of m x m outputs needs (m + 2)^2 products for each pair of channels, in place of 9 m^2:
the image and the filters are evaluated at m + 2 points on each axis, multiplied there, and
interpolated back. The multiplication is one batched MatMul. Only the compiler makes these ops.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benday.ir.dimensions import Dim, Shape, ceiling_divide
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import Array, TensorType
from benday.ops import views
from benday.ops.apply import apply
from benday.ops.products import Pads, matmul, swap_last

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

# Points near 1 in size, and exact in binary, keep the rounding error lowest.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}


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


@primitive("WinogradInput", Kind.OPAQUE, differentiable=False)
def WINOGRAD_INPUT(x: Tensor, *, matrix: Matrix, tile: int, low: Shape, tiles: Shape) -> TensorType:
    """[N, C, H, W] as [points, tiles, C]. Squares start `tile` apart, from `-low` on."""
    return TensorType(x.dtype, (len(matrix) ** 2, x.shape[0] * tiles[0] * tiles[1], x.shape[1]))


@WINOGRAD_INPUT.meaning
def _(x: Array, *, matrix: Matrix, tile: int, low: Any, tiles: Any) -> Array:
    for axis in (0, 1):
        places = np.arange(tiles[axis])[:, None] * tile + np.arange(len(matrix[0])) - low[axis]
        chosen = places[..., None] == np.arange(x.shape[2])
        x = np.einsum("ps,tsh,nch...->nc...tp", matrix, chosen, x).astype(x.dtype)
    shape = (len(matrix) ** 2, len(x) * tiles[0] * tiles[1], x.shape[1])
    return x.transpose(3, 5, 0, 2, 4, 1).reshape(shape)


@primitive("WinogradOutput", Kind.PRODUCT, differentiable=False)
def WINOGRAD_OUTPUT(x: Tensor, *, matrix: Matrix, shape: Shape) -> TensorType:
    """[points, tiles, O] as [N, O, H, W], cut to `shape`."""
    return TensorType(x.dtype, shape)


@WINOGRAD_OUTPUT.meaning
def _(x: Array, *, matrix: Matrix, shape: Any) -> Array:
    tile, points = np.shape(matrix)
    down, across = (-(-extent // tile) for extent in shape[2:])
    squares = x.reshape(points, points, shape[0], down, across, shape[1])
    whole = np.einsum("ip,jq,pqnyxo->noyixj", matrix, matrix, squares).astype(x.dtype)
    return np.asarray(whole.reshape(*shape[:2], down * tile, -1)[..., : shape[2], : shape[3]])


def _evaluated(x: Tensor, matrix: Matrix, tile: int, low: Shape, extents: Shape) -> Tensor:
    tiles = tuple(ceiling_divide(extent, tile) for extent in extents)
    return apply(WINOGRAD_INPUT, x, matrix=matrix, tile=tile, low=low, tiles=tiles)


def _lows(pads: Pads) -> tuple[Dim, ...]:
    return tuple(low for low, _ in pads)


def convolve(x: Tensor, filters: Tensor, pads: Pads, shape: Shape, tile: int) -> Tensor:
    image, of_filters, result = transforms(tile)
    taps = views.reshape(views.transpose(filters, (2, 3, 1, 0)), (9, -1))
    weights = matmul(np.kron(of_filters, of_filters), taps)
    right = views.reshape(weights, (-1, filters.shape[1], filters.shape[0]))
    products = matmul(_evaluated(x, image, tile, _lows(pads), shape[2:]), right)
    return apply(WINOGRAD_OUTPUT, products, matrix=result, shape=shape)


def filter_gradient(x: Tensor, gradient: Tensor, pads: Pads, tile: int) -> Tensor:
    """The transpose of `convolve` as a linear function of the filters."""
    image, of_filters, result = transforms(tile)
    left = _evaluated(x, image, tile, _lows(pads), gradient.shape[2:])
    right = _evaluated(gradient, tuple(zip(*result)), tile, (0, 0), gradient.shape[2:])
    products = views.reshape(matmul(swap_last(left), right), (len(image) ** 2, -1))
    taps = matmul(np.kron(of_filters, of_filters).T, products)
    return views.transpose(views.reshape(taps, (3, 3, x.shape[1], -1)), (3, 2, 0, 1))
