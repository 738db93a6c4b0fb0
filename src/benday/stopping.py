"""Ending a run from outside it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from benday.errors import StoppedError

condition: ContextVar[Callable[[], bool] | None] = ContextVar("stop", default=None)
"""Whether the present run should end. It is ambient, so that runs without one pay nothing."""


def check() -> None:
    """For places where a run could take Ctrl-C too."""
    should_stop = condition.get()
    if should_stop is not None and should_stop():
        raise StoppedError("the run was stopped before its end")
