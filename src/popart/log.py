"""PopART's logger, on the standard library's `popart` logger."""

from __future__ import annotations

import logging

from popart.errors import popart_exception

_LEVELS = {
    "TRACE": logging.DEBUG - 5,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "ERROR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
    "OFF": logging.CRITICAL + 1,
}

log = logging.getLogger("popart")


class Logger:
    def __init__(self, name: str = "all") -> None:
        self._log = log if name in ("all", "popart") else log.getChild(name)
        self.debug, self.info, self.warn = self._log.debug, self._log.info, self._log.warning
        self.error, self.critical = self._log.error, self._log.critical

    def setLevel(self, level: str) -> None:
        if level not in _LEVELS:
            raise popart_exception(f"unknown log level {level!r}; use one of {list(_LEVELS)}")
        self._log.setLevel(_LEVELS[level])
        # Without a handler, Python shows nothing below a warning.
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())


def getLogger(name: str = "all") -> Logger:
    return Logger(name)


def initializePoplarDebugInfo(filename: object, format: str = "cbor") -> None:
    """There is no IPU profiler to write a file for."""


def closePoplarDebugInfo() -> None:
    """See `initializePoplarDebugInfo`."""
