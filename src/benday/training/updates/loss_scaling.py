"""Loss scaling, which keeps small gradients from vanishing in small floats."""

from __future__ import annotations

import math
import numbers
from typing import Any, Literal, NamedTuple, TypeAlias

from benday import ops
from benday.errors import InputError
from benday.ir.graph import Tensor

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


def scaled_seed(loss: Tensor, scale: Tensor) -> Tensor:
    """Where the backward pass starts."""
    return ops.broadcast(ops.cast(scale, loss.dtype), loss.shape)


def unscaled(gradient: Tensor, scale: Tensor) -> Tensor:
    return gradient * ops.cast(1 / scale, gradient.dtype)


class CountedScale(NamedTuple):
    """A dynamic scale that a program adapts by itself, where a step cannot be taken again."""

    factor: Tensor
    large: Tensor
    """How many elements of the gradients have come near to overflow in this period."""
    updates: Tensor
    """Those of this period."""

    def after_update(self, scale: Tensor, period: int, allowed: float) -> CountedScale:
        """As a period ends, the factor halves if more than `allowed` were large, or doubles."""
        factor, due = self.factor, self.updates + 1 >= period
        # The scale seeds a float16 backward pass, so it must stay a float16 number itself.
        grown = ops.where(scale * 2 <= 2.0**15, factor * 2, factor)
        return CountedScale(
            ops.where(due, ops.where(self.large > allowed, factor / 2, grown), factor),
            ops.where(due, 0, self.large),
            ops.where(due, 0, self.updates + 1),
        )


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
