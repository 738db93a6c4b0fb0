"""Calls from native code into Python."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from typing import Any

from benday.errors import Error

FAILED = "its NumPy function failed"
"""The message of the check that follows a callback."""

_failures: dict[int, BaseException] = {}
_tickets = itertools.count(1)


def callback(function: Callable[[int], None]) -> Any:
    """A C function of one address, where it leaves 0, or a ticket for the exception that ended it.

    The caller puts -1 there first: Ctrl-C can end the call before its first line.
    """

    def guarded(address: int) -> None:
        ticket = 0
        try:
            function(address + 8)
        except BaseException as error:
            ticket = next(_tickets)
            _failures[ticket] = error
        ctypes.c_int64.from_address(address).value = ticket

    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(guarded)


def failure(ticket: int, where: str) -> BaseException:
    error = _failures.pop(ticket, KeyboardInterrupt())
    if isinstance(error, Error):
        error.message = where + error.message
    return error
