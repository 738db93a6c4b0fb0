"""Ending a run from outside it."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from benday.errors import StoppedError

_ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM

condition: ContextVar[Callable[[], bool] | None] = ContextVar("stop", default=None)
"""Whether the present run should end. It is ambient, so that runs without one pay nothing."""


def check() -> None:
    """For places where a run could take Ctrl-C too."""
    should_stop = condition.get()
    if should_stop is not None and should_stop():
        raise StoppedError("the run was stopped before its end")


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Their handlers run at the end, as they do after native code, so that none cuts it short."""
    is_main = threading.current_thread() is threading.main_thread()
    handled = [x for x in _ENDING_SIGNALS if is_main and callable(signal.getsignal(x))]
    arrived: list[int] = []

    def deliver() -> None:
        for number in arrived:
            signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        stack.callback(deliver)
        for each in handled:
            handler = signal.signal(each, lambda number, _: arrived.append(number))
            stack.callback(signal.signal, each, handler)
        yield
