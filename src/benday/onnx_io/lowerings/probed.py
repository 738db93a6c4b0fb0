"""Host ops in a training graph. Python chooses the elements, and ops move them with a gradient."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from benday import ops
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT64, Array, is_float
from benday.onnx_io.importer.registry import OnHost, probed
from benday.onnx_io.lowerings import host, microsoft_tensors
from benday.ops.apply import normalize_axis
from benday.ops.host import NumpyOperator
from benday.ops.views import straight_through


@probed("NonZero")
def non_zero(on_host: OnHost, x: Tensor) -> Tensor:
    (places,) = on_host(host.non_zero, x)
    return ops.reshape(places, (x.rank, places.shape[1]))


@probed("NonMaxSuppression")
def non_max_suppression(on_host: OnHost, *operands: Tensor | None, **attributes: Any) -> Tensor:
    (chosen,) = on_host(functools.partial(host.non_max_suppression, **attributes), *operands)
    return ops.reshape(chosen, (chosen.shape[0], 3))


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (ops.reshape(x, (x.size,)), 0) if axis is None else (x, normalize_axis(axis, x.rank))


@probed("Compress")
def compress(on_host: OnHost, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = _along(x, axis)
    (places,) = on_host(host.compress, ops.iota(x.graph, x.shape[axis]), condition)
    return ops.take(x, places, axis)


@probed("Unique")
def unique(on_host: OnHost, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    """A value that occurs several times gives its gradient to the first occurrence."""
    x, axis = _along(x, axis)
    first, inverse, counts = on_host(functools.partial(_unique_places, axis, sorted), x)
    inverse, counts = ops.reshape(inverse, (x.shape[axis],)), ops.reshape(counts, first.shape)
    return [ops.take(x, first, axis), first, inverse, counts]


def _unique_places(axis: int, sorted: int, x: Array) -> tuple[Array, ...]:
    return host.unique(x, axis=axis, sorted=sorted)[1:]


@probed("Unique", domain="com.microsoft")
def unsorted_unique(on_host: OnHost, x: Tensor) -> list[Tensor]:
    values, _, positions, counts = unique(on_host, x, sorted=0)
    return [values, positions, counts]


@probed("Det")
def determinant(on_host: OnHost, x: Tensor) -> Tensor:
    value, cofactors = on_host(_with_cofactors, x)
    tangent = ops.reduce_sum(ops.reshape(cofactors, x.shape) * x, (-2, -1))
    return straight_through(ops.reshape(value, x.shape[:-2]), tangent)


def _with_cofactors(x: Array) -> tuple[Array, Array]:
    """By the singular values, since a singular matrix has cofactors but no inverse."""
    value = host.determinant(x)
    finite = np.isfinite(x).all((-2, -1), keepdims=True)
    left, values, right = np.linalg.svd(np.where(finite, x.astype(FLOAT64), 0))
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    sign = np.linalg.det(left @ right)[..., None, None]
    cofactors = sign * (left * others[..., None, :]) @ right
    return value, np.where(finite, cofactors, np.nan).astype(x.dtype)


@probed("Inverse", domain="com.microsoft")
def inverse(on_host: OnHost, x: Tensor) -> Tensor:
    value = ops.reshape(on_host(microsoft_tensors.inverse, x)[0], x.shape)
    return straight_through(value, -(value @ x @ value))


def custom(
    operator: NumpyOperator, on_host: OnHost, *operands: Tensor | None, **attributes: Any
) -> list[Tensor]:
    """A user's operator that has no `result_type`. Only its gradient runs within the step."""
    results = on_host(functools.partial(operator.function, **attributes), *operands)
    given, count = [x for x in operands if x is not None], len(results)

    def gradient(at: int, seed: Array, _: Array, *arrays: Array) -> Sequence[Array | None]:
        assert operator.gradient is not None
        values, rest = arrays[:count], iter(arrays[count:])
        seeds = tuple(seed if n == at else np.zeros_like(x) for n, x in enumerate(values))
        inputs = [None if x is None else next(rest) for x in operands]
        ends = (seeds, values) if count > 1 else (seed, values[0])
        found = operator.gradient(*ends, *inputs, **attributes)
        return [*[None] * count, *(found[n] for n, x in enumerate(operands) if x is not None)]

    def with_gradient(at: int) -> Tensor:
        rule = operator.gradient and functools.partial(gradient, at)
        passed_on = NumpyOperator(lambda *arrays: arrays[at], lambda *_: results[at].type, rule)
        return straight_through(results[at], passed_on(*results, *given))

    return [with_gradient(at) if is_float(x.dtype) else x for at, x in enumerate(results)]
