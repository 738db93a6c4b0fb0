"""ONNX Runtime's own operators on plain tensors, most of them forerunners of standard ones."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from benday import ops
from benday.errors import ShapeError
from benday.ir.dimensions import guard
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT64, Array
from benday.onnx_io.importer.registry import HOST_OPS, HostOp, Node
from benday.onnx_io.lowerings import convolutions, generators, host, indexing, padding, pooling
from benday.onnx_io.lowerings.common import (
    check_choice,
    check_rank,
    in_floats,
    integers,
    root,
    scalar,
)
from benday.onnx_io.lowerings.microsoft import microsoft
from benday.ops.elementwise import to_compute_type

microsoft("GatherND")(indexing.gather_tuples)
microsoft("Pad")(padding.pad_11)
microsoft("Trilu")(indexing.triangle)


@microsoft("ExpandDims")
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    scalar(axis)
    return ops.unsqueeze(x, integers(axis))


@microsoft("Range")
def range_of(start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return generators.range_of(start, limit, delta or start.graph.constant(1, start.dtype))


@microsoft("UnfoldTensor")
def unfold(x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    windows = ops.windows(ops.move_axis(x, dim, -1), [size], [step], [1])
    return ops.move_axis(windows, -2, dim % x.rank)


@microsoft("CDist")
@in_floats
def distances(left: Tensor, right: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    check_choice("metric", metric, ("sqeuclidean", "euclidean"))
    for points in (left, right):
        check_rank(points, 2, 2)
    if not guard(left.shape[1], "==", right.shape[1]):
        raise ShapeError(f"the rows of {left.describe()} and {right.describe()} differ in length")
    difference = ops.unsqueeze(left, 1) - to_compute_type(right)
    squares = ops.reduce_sum(difference * difference, 2)
    return root(squares) if metric == "euclidean" else squares


@microsoft("ConvTransposeWithDynamicPads")
def conv_transpose(
    x: Tensor,
    filters: Tensor,
    pads: Tensor | None = None,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    amounts = None if pads is None else integers(pads)
    return convolutions.conv_transpose(x, filters, bias, pads=amounts, **geometry)


@microsoft("NhwcMaxPool")
def max_pool_channels_last(x: Tensor, *, node: Node, **geometry: Any) -> Tensor:
    return ops.move_axis(pooling.max_pool(ops.move_axis(x, -1, 1), node=node, **geometry)[0], 1, -1)


def inverse(x: Array) -> Array:
    """A singular matrix gives NaN, and leaves the others of its batch alone."""
    host.check_square(x)
    wide = x.astype(FLOAT64)
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.inv(wide).astype(x.dtype)
    return np.full_like(x, np.nan) if x.ndim == 2 else np.stack([inverse(each) for each in x])


def unique(x: Array) -> tuple[Array, ...]:
    values, _, positions, counts = host.unique(x, sorted=0)
    return values, positions, counts


HOST_OPS["com.microsoft", "Inverse"] = HostOp(inverse)
HOST_OPS["com.microsoft", "Unique"] = HostOp(unique, (None,))
