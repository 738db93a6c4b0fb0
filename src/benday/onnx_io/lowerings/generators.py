"""Operators that make a tensor from attributes and sizes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from benday import ops
from benday.errors import ModelError, UnsupportedError
from benday.ir.constants import Constant
from benday.ir.dimensions import Dim, ceiling_divide, guard, maximum
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT64, Array, TensorType, as_dtype, compute_dtype, is_float
from benday.onnx_io.file.tensors import number_type
from benday.onnx_io.importer.registry import NeedsText, Node, fixed, lowers, sizes
from benday.onnx_io.lowerings.common import (
    along,
    check_rank,
    check_shape,
    one_size,
    positions,
    scalar,
)
from benday.onnx_io.objects import is_text
from benday.ops.apply import common_dtype, normalize_axis
from benday.ops.elementwise import to_compute_type
from benday.ops.folding import known_dims

_NUMBER_ATTRIBUTES = {
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": INT64,
    "value_ints": INT64,
}

_BAD_RANGE = "a Range needs finite bounds, and a step that is not 0"


@lowers("Constant")
def constant(*, node: Node, **given: Any) -> Tensor:
    if len(given) != 1:
        raise ModelError(f"a Constant needs exactly one value, but has {sorted(given)}")
    ((attribute, value),) = given.items()
    if attribute in _NUMBER_ATTRIBUTES:
        return node.graph.constant(value, _NUMBER_ATTRIBUTES[attribute])
    if attribute in ("value_string", "value_strings") or is_text(value):
        raise NeedsText
    if not isinstance(value, np.ndarray):
        raise UnsupportedError(f"a Constant with {attribute} is not supported")
    return node.graph.stored(TensorType(as_dtype(value.dtype), value.shape), Constant.of(value))


@lowers("ConstantOfShape", since=9)
def constant_of_shape(shape: Tensor, *, value: Array | None = None, node: Node) -> Tensor:
    filler = node.graph.constant(np.float32(0) if value is None else value)
    return ops.broadcast(scalar(filler), sizes(shape))


@lowers("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return ops.dimensions(x.graph, x.shape[start:end])


@lowers("Size")
def size_of(x: Tensor) -> Tensor:
    return ops.dimensions(x.graph, x.size)


@lowers("Range", since=11)
def range_of(
    start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1, node: Node | None = None
) -> Tensor:
    dtype, bounds = common_dtype(start, limit, delta), (start, limit, delta)
    is_computed = any(x.role != "constant" and x.dims is None for x in bounds)
    if node and node.measure and is_float(dtype) and is_computed:
        (length,) = node.measure(_count_of_floats, *map(scalar, bounds))
    else:
        length = _range_length(*bounds)
    counter = ops.iota(start.graph, length, compute_dtype(dtype))
    return ops.cast(
        counter * to_compute_type(scalar(delta)) + to_compute_type(scalar(start)), dtype
    )


def _range_length(*bounds: Tensor) -> Dim:
    for bound in bounds:
        scalar(bound)
    if all(bound.role != "constant" or known_dims(bound) is not None for bound in bounds):
        first, last, step = map(one_size, bounds)
        for sign in (1, -1):
            if guard(sign * step, ">", 0):
                return maximum(ceiling_divide(sign * (last - first), sign * step), 0)
        raise ModelError(_BAD_RANGE)
    return int(_count_of_floats(*map(fixed, bounds)))


def _count_of_floats(*bounds: Array) -> Array:
    start, limit, delta = (float(bound.flat[0]) for bound in bounds)
    if delta == 0 or not abs(length := (limit - start) / delta) < 2**63:
        raise ModelError(_BAD_RANGE)
    return np.array(max(math.ceil(length), 0), INT64)


@lowers("EyeLike", since=9)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    check_rank(x, 2, 2)
    diagonal = ops.equal(positions(x, 1) - positions(x, 0), k)
    return ops.cast(diagonal, x.dtype if dtype is None else number_type(dtype))


@lowers("OneHot", since=9)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    check_shape("the values", values, [2])
    classes, axis = one_size(depth), normalize_axis(axis, indices.rank + 1)
    chosen = ops.unsqueeze(ops.cast(indices, INT64), axis)
    chosen = ops.where(chosen < 0, chosen + classes, chosen)
    hot = ops.equal(chosen, along(ops.iota(indices.graph, classes), axis, chosen.rank))
    off, on = ops.split(values, [1, 1])
    return ops.where(hot, on, off)
