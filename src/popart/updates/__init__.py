"""What follows the gradients, as ops in the graph of one micro-batch.

The parts are those of `benday.training.updates`. Their order is PopART's own: one program serves
every micro-batch and holds all local replicas, and clipping comes in the middle of a formula.
"""

from popart.updates.sequence import MICRO_BATCH, Updates
from popart.updates.state import Trained

__all__ = ["MICRO_BATCH", "Trained", "Updates"]
