"""What a callback of `fit` is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from benday.errors import InputError


@dataclass
class Step:
    """One that has just been taken."""

    step: int
    """The session's `steps`, so the first is 1."""
    epoch: int
    loss: float
    """The batch's, before the update."""
    rate: float
    """The learning rate of the update that this step made, or adds to."""
    _stops: bool = field(default=False, repr=False)

    def stop(self) -> None:
        """End the run after this step."""
        self._stops = True


Callback: TypeAlias = Callable[[Step], object]


def as_callbacks(given: Any) -> list[Callback]:
    callbacks = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    if not all(map(callable, callbacks)):
        raise InputError(f"callbacks cannot be {given!r}", "give a list of functions of one value")
    return callbacks


def name_of(callback: Callback) -> str:
    return str(getattr(callback, "__qualname__", type(callback).__qualname__))


def called(callbacks: Iterable[Callback], fields: dict[str, Any]) -> list[str]:
    """Call each. The result is the names of those that asked to stop."""
    names = []
    for callback in callbacks:
        callback(step := Step(**fields))
        names += [name_of(callback)] * step._stops
    return names
