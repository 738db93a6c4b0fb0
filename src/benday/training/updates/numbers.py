"""The scalars that Python feeds to each update."""

from __future__ import annotations

from typing import NamedTuple


class OwnNumbers(NamedTuple):
    """The scalars of a step that come before the optimizer's."""

    share: float
    """The factor on this rank's loss."""
    total: float
    """The divisor of the mean of the pending gradients, with this step's."""
    mean: float
    """The factor on their sum."""
    clip_norm: float
