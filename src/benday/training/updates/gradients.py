"""What any optimizer does with gradients: checking, accumulating, measuring and clipping them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

from benday import ops
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, FLOAT64
from benday.ops.elementwise import to_compute_type

Summed: TypeAlias = Callable[[Tensor], Tensor]
"""Completes a sum of which other ranks hold terms."""


def alone(total: Tensor) -> Tensor:
    """The `Summed` of tensors that are whole."""
    return total


def is_finite(tensor: Tensor) -> Tensor:
    return abs(tensor) < math.inf


def required_finite(tensor: Tensor, message: str) -> Tensor:
    return ops.require(tensor, is_finite(tensor), message)


def finite_part(weight: Tensor) -> Tensor:
    """A bias may hold minus infinity as a mask, which has no part in a decay or a norm."""
    return ops.where(is_finite(weight), to_compute_type(weight), 0)


def faults(conditions: Iterable[Tensor]) -> Tensor:
    """A float32 scalar that is 0 if all the conditions' elements hold, and else positive."""
    return functools.reduce(ops.add, (ops.reduce_sum(ops.cast(~x, FLOAT32)) for x in conditions))


def accumulated(held: Tensor, gradient: Tensor, mean_of: Tensor | None = None) -> Tensor:
    """The sum; or with `mean_of`, which counts this gradient too, the running mean."""
    held, gradient = to_compute_type(held), to_compute_type(gradient)
    if mean_of is None:
        return held + gradient
    return held + (gradient - held) / ops.cast(mean_of, held.dtype)


def joint_norm(tensors: Iterable[Tensor], summed: Summed = alone) -> Tensor:
    """In float64, where the squares of finite float32 numbers cannot overflow."""
    wide = [ops.cast(x, FLOAT64) for x in tensors]
    return ops.sqrt(summed(functools.reduce(ops.add, (ops.reduce_sum(x * x) for x in wide))))


def clipped(x: Tensor, norm: Tensor, largest: Tensor | float) -> Tensor:
    """`x` is one of the tensors whose joint `norm` may be no more than the `largest`."""
    return x * ops.cast(ops.minimum(largest / norm, 1), x.dtype)


def trust_ratio(
    weight: Tensor, direction: Tensor, cap: Tensor | float = math.inf, summed: Summed = alone
) -> Tensor:
    """Lamb's factor: the weight's norm, up to `cap`, over the direction's; or 1 if either is 0."""
    squares = [ops.reshape(ops.reduce_sum(x * x), [1]) for x in (weight, direction)]
    own, other = ops.split(ops.sqrt(summed(ops.concat(squares))), [1, 1])
    ratio = ops.reshape(ops.minimum(own, cap) / other, [])
    return ops.where((ratio > 0) & (ratio < math.inf), ratio, 1)
