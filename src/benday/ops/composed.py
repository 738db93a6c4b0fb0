"""Functions made of primitives, which get their gradients and their fusion from those."""

from __future__ import annotations

import math
from collections.abc import Sequence

from benday.ir.dimensions import Dim, product
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, compute_dtype
from benday.ops.elementwise import cast, equal, exp, log1p, retype, sqrt, where
from benday.ops.indexing import iota
from benday.ops.reductions import Axes, reduce_max, reduce_mean, reduce_sum
from benday.ops.views import reshape, straight_through


def below(scores: Tensor, peak: Tensor) -> Tensor:
    """Scores less their maximum, which only prevents overflow and cancels out of the gradient.

    A row that is all minus infinity gives NaN, which attention and losses then discard. It gets no
    gradient, where the chain rule would multiply that NaN by 0.
    """
    return straight_through(scores - peak, where(equal(peak, -math.inf), 0, scores))


def _below_maximum(x: Tensor, axes: Axes) -> Tensor:
    wide = cast(x, compute_dtype(x.dtype))
    return below(wide, reduce_max(wide, axes, keepdims=True))


def softmax(x: Tensor, axes: Axes = -1) -> Tensor:
    weights = exp(_below_maximum(x, axes))
    return retype(weights * (1 / reduce_sum(weights, axes, keepdims=True)), x.dtype)


def log_softmax(x: Tensor, axes: Axes = -1) -> Tensor:
    shifted = _below_maximum(x, axes)
    return retype(shifted - log_normalizer(shifted, axes), x.dtype)


def log_normalizer(shifted: Tensor, axes: Axes) -> Tensor:
    """log(sum(exp(shifted))) of values whose maximum is 0, with the axes kept."""
    # Summing the maximum's 1 apart keeps a near-certain class's small logarithm from rounding to 0.
    ones = cast(equal(shifted, 0), shifted.dtype)
    rest = reduce_sum(exp(shifted) - ones, axes, keepdims=True)
    return log1p(rest + (reduce_sum(ones, axes, keepdims=True) - 1))


def standardize(x: Tensor, axes: Axes, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / deviation, the mean and 1 / deviation, all in the type of arithmetic."""
    wide = cast(x, compute_dtype(x.dtype))
    mean = reduce_mean(wide, axes, keepdims=True)
    centred = wide - mean
    inverse = 1 / sqrt(reduce_mean(centred * centred, axes, keepdims=True) + epsilon)
    return centred * inverse, mean, inverse


def random_bits(key: Tensor, shape: Sequence[Dim], stream: int = 0) -> Tensor:
    """Random uint32 that depend only on the integer scalar `key`, `stream` and the position."""
    # SplitMix64's finalizer spreads the key; two rounds of a 32-bit mixer spread the position.
    state = cast(reshape(key, ()), "uint64") * 0x9E3779B97F4A7C15
    state = state + (stream + 1) * 0xD1B54A32D192ED03 % 2**64
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    state = state ^ (state >> 31)
    bits = iota(key.graph, product(shape), "uint32") + cast(state, "uint32")
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15) ^ cast(state >> 32, "uint32")) * 0x846CA68B
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    return reshape(bits ^ (bits >> 15), shape)


def random_uniform(key: Tensor, shape: Sequence[Dim], stream: int = 0) -> Tensor:
    """Random float32 in [0, 1), from `random_bits`."""
    return cast(cast(random_bits(key, shape, stream) >> 8, "int32"), FLOAT32) * 2.0**-24
