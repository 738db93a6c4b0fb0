"""Random numbers, each a pure function of a seed tensor of two uint32."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import benday
from benday import ops
from popart import popart_exception
from popxl import dtypes
from popxl.op import Native, compute, compute_all, operands
from popxl.ops.meanings import graphcore, node
from popxl.tensor import Tensor
from popxl.utils import as_shape

_SPLITTING = 1 << 16
"""A stream of bits that no draw uses, so that a new seed says nothing of its parent's numbers."""


def _seed(t: Tensor) -> Tensor:
    if operands([t])[0].shape != (2,) or t.dtype is not dtypes.uint32:
        raise popart_exception(f"a seed is two uint32, not {t}; see popxl.create_seeds")
    return t


def _key(seed: Native) -> Native:
    high, low = ops.split(ops.cast(seed, "uint64"), [1, 1])
    return (high << 32) | low


def _seeded(seed: Native) -> Any:
    return node(seed, random_key=lambda: _key(seed))


def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Iterable[int], ratio: float) -> Tensor:
    """One mask of `shape` is broadcast over `t`."""
    sizes = as_shape(shape)

    def function(x: Native, seed: Native) -> Native:
        return graphcore("ShapedDropout", x, shape=sizes, ratio=ratio, node=_seeded(seed))

    return compute("dropout", function, t, _seed(seed_tensor), elementwise=True)


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    return shaped_dropout(t, seed_tensor, t.shape, p)


def _drawn(type: str, seed: Tensor, shape: Iterable[int], dtype: Any, **attributes: Any) -> Tensor:
    attributes |= {"shape": as_shape(shape), "dtype": dtypes.dtype.as_dtype(dtype)._native}
    operator = type.title().replace("_", "")
    return compute(type, lambda x: benday.lower(operator, [], attributes, _seeded(x)), _seed(seed))


def random_uniform(
    seed_tensor: Tensor,
    shape: Iterable[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return _drawn("random_uniform", seed_tensor, shape, dtype, low=low, high=high)


def random_normal(
    seed_tensor: Tensor,
    shape: Iterable[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return _drawn("random_normal", seed_tensor, shape, dtype, mean=mean, scale=std)


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    def function(x: Native) -> list[Native]:
        return ops.split(ops.random_bits(_key(x), [2 * n], _SPLITTING), [2] * n)

    return tuple(compute_all("split_random_seed", function, _seed(seed)))
