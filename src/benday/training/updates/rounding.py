"""Stochastic rounding, which keeps small updates from vanishing in small floats."""

from __future__ import annotations

from benday import ops
from benday.ir.graph import Tensor
from benday.ir.types import DType


def rounded_at_random(x: Tensor, dtype: DType, key: Tensor, stream: int) -> Tensor:
    """One of the two nearest numbers of a small float, with the odds that make the mean `x`.

    Both `x` and the result are float32.
    """
    import ml_dtypes

    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    power = ops.bitcast(ops.bitcast(x, "uint32") & 0x7F800000, "float32")
    # bfloat16's finest spacings are subnormal in float32, and may be flushed to 0.
    finest = max(float(limits.smallest_subnormal), 2.0**-126)
    spacing = ops.maximum(power * float(limits.eps), finest)
    below = ops.floor(x / spacing)
    up = ops.random_uniform(key, x.shape, stream) < x / spacing - below
    return ops.where(up, below + 1, below) * spacing
