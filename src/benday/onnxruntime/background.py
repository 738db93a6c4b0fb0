"""The threads of `run_async`."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from benday.machine import usable_cpus

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

Callback: TypeAlias = Callable[[list[Any], Any, str], object]
"""Takes the results, the caller's data, and an error's text, which is empty after a success."""


def start(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    if not callable(callback):
        raise TypeError(f"{callback!r:.60} is no callback: give f(results, user_data, error)")
    _threads().submit(_report, run, callback, user_data)


def _report(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    try:
        results, failure = run(), ""
    except Exception as error:
        results, failure = [], str(error) or repr(error)
    try:
        callback(results, user_data, failure)
    except Exception as error:
        # Nobody reads the future, which would swallow it.
        sys.excepthook(type(error), error, error.__traceback__)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(max(2, usable_cpus()), "run_async")


os.register_at_fork(after_in_child=_threads.cache_clear)
