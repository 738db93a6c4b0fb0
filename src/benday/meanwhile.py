"""Work that goes on beside a `with` block."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Generic, Self, TypeVar

Result = TypeVar("Result")


class Meanwhile(Generic[Result]):
    """Calls `work` on a thread; or, if none is `wanted` or to be had, when its result is asked for.

    `concurrent.futures` would do, but refuses all work once the main thread has ended.
    """

    def __init__(self, work: Callable[[], Result], *, wanted: bool = True) -> None:
        self._work, self._wanted = work, wanted
        self._outcome: list[Result] | Exception = []
        self._turn = threading.Lock()
        """Held for the work. Once the block has `_ended`, no thread begins it."""
        self._ended = False

    def __enter__(self) -> Self:
        if self._wanted:
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._run, name="benday-meanwhile").start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended = True
        with self._turn:
            pass

    def _run(self) -> None:
        with self._turn:
            try:
                self._outcome = [] if self._ended else [self._work()]
            except Exception as error:
                self._outcome = error

    def result(self) -> Result:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome[0] if self._outcome else self._work()
