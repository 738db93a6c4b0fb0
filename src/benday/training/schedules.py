"""Learning rates as functions of the number of updates made so far."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from benday.errors import CheckpointError, InputError
from benday.training.arguments import number, whole

Rate: TypeAlias = float | Callable[[int], float]


@dataclass(frozen=True)
class _Schedule(abc.ABC):
    peak: float
    steps: int
    warmup: int = 0

    def __post_init__(self) -> None:
        kind = type(self).__name__
        vars(self).update(
            peak=number(f"peak of {kind}", self.peak),
            steps=whole(f"steps of {kind}", self.steps, 1),
            warmup=whole(f"warmup of {kind}", self.warmup, 0),
        )
        if self.warmup > self.steps:
            raise InputError(
                f"the warmup of {kind}, {self.warmup}, is longer than its {self.steps} steps",
                hint="steps counts all updates, those of the warmup included",
            )

    def __call__(self, n: int) -> float:
        if n < self.warmup:
            return self.peak * n / self.warmup
        if n >= self.steps:
            return 0.0
        return self.peak * self._share((n - self.warmup) / (self.steps - self.warmup))

    @abc.abstractmethod
    def _share(self, progress: float) -> float:
        """It falls from 1 to 0 as `progress` goes from 0 to 1."""


class Cosine(_Schedule):
    """A rate that rises to `peak` in `warmup` updates, and falls to 0 at `steps` along a cosine."""

    def _share(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class Linear(_Schedule):
    """A rate that rises to `peak` in `warmup` updates, and falls to 0 at `steps` along a line."""

    def _share(self, progress: float) -> float:
        return 1 - progress


_KINDS = {kind.__name__: kind for kind in (Cosine, Linear)}


def value_of(rate: Rate, updates: int) -> float:
    return number(f"lr({updates})", rate(updates)) if callable(rate) else rate


def stored(rate: Any) -> Any:
    """As plain data, which says of the user's own function only that there is one."""
    if isinstance(rate, _Schedule) and type(rate) in _KINDS.values():
        return {"schedule": type(rate).__name__, **asdict(rate)}
    return {"schedule": "function"} if callable(rate) else rate


def restored(data: Any, present: Any) -> Any:
    """The inverse of `stored`. For the user's own function, the `present` rate must be one."""
    if not isinstance(data, Mapping):
        return data
    settings = dict(data)
    if (kind := settings.pop("schedule")) in _KINDS:
        return _KINDS[kind](**settings)
    return present if callable(present) else _absent_function


def _absent_function(updates: int) -> float:
    raise CheckpointError(
        "the checkpoint's learning rate is a function, which a file cannot hold",
        hint="give that function to this session's optimizer, or give load_checkpoint an lr",
    )
