"""The meaning of each ai.graphcore operator, and of standard ones where PopART has its own."""

from popart.lowerings import (  # noqa: F401  Importing a file registers its lowerings.
    collectives,
    elementwise,
    host,
    indexing,
    layers,
    losses,
    standard,
)
from popart.lowerings.table import LOWERINGS, input_counts

__all__ = ["LOWERINGS", "input_counts"]
