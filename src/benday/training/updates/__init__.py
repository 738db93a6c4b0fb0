"""The ops that follow a step's gradients. `popart` builds its updates of the same parts."""

from benday.training.updates.numbers import OwnNumbers

__all__ = ["OwnNumbers"]
