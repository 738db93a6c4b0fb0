"""Loss scaling and stochastic rounding, which keep small changes from vanishing in small floats."""

from __future__ import annotations

import math
import numbers
from typing import Any, Literal, TypeAlias

from benday import ops
from benday.errors import InputError
from benday.ir.graph import Tensor
from benday.ir.types import DType

LossScale: TypeAlias = float | Literal["dynamic"] | None

# The first scale and the period are those of PyTorch's GradScaler.
_FIRST_SCALE, _LARGEST_SCALE = 2.0**16, 2.0**24
_GROWTH_PERIOD = 2000


def checked_scale(setting: Any) -> LossScale:
    if setting is None:
        return None
    if isinstance(setting, str) and setting in ("dynamic", "auto"):
        return "dynamic"
    is_number = isinstance(setting, numbers.Real) and not isinstance(setting, bool)
    if not (is_number and 0 < float(setting) < math.inf):
        raise InputError(
            f"loss_scale cannot be {setting!r}", 'give a positive number, "dynamic" or None'
        )
    return float(setting)


def scales_to_try(setting: LossScale, last: float, steps: int) -> list[float]:
    """Factors for a step's loss. Each one is for the case that a gradient overflows by the others.

    `last` is the factor of the step before, or 0 if there was none.
    """
    if setting != "dynamic":
        return [float(setting or 1)]
    grows = steps % _GROWTH_PERIOD == 0
    scales = [min(last * (1 + grows), _LARGEST_SCALE) or _FIRST_SCALE]
    while scales[-1] > 1:
        scales.append(scales[-1] / 2)
    return scales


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
