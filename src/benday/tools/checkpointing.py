"""When `benday train` writes a checkpoint, and when it must not."""

from __future__ import annotations

import signal
import time
from pathlib import Path
from typing import Any, Self

import benday
from benday.tools import terminal
from benday.tools.job import AgreedExit


def protect_unfinished(path: Path) -> None:
    """Refuse to start again over a checkpoint that holds work which no model has."""
    if not path.exists():
        return
    try:
        facts = benday.checkpoint_facts(path)
    except benday.CheckpointError as error:
        raise benday.InputError(
            f"{error.message}; it would be overwritten", "delete it, or give another --checkpoint"
        ) from error
    if not (facts["saved"] and facts["run"] and facts["run"]["finished"]):
        state = "may not have" if facts["version"] == 1 else "has not"
        raise benday.InputError(
            f"{str(path)!r} holds a run that {state} finished, and would be overwritten",
            hint="add --resume to go on with it, or delete it to start again",
        )


class Checkpoints:
    """Saves one now and then, and when a signal asks to stop. A second signal stops at once."""

    def __init__(self, session: Any, path: Path, interval: float, world: Any, resume: bool) -> None:
        self._session, self._path, self._interval, self._world = session, path, interval, world
        # After a kill, --resume must not find an earlier run's checkpoint in place of this one's.
        self._due = time.monotonic() + (interval if resume or not path.exists() else 0)
        self._signal = 0

    def __enter__(self) -> Self:
        # Under nohup, a hangup is ignored and must stay so.
        hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
        stops = [signal.SIGINT, signal.SIGTERM, *hangup]
        self._handlers = {number: signal.signal(number, self._note) for number in stops}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        self._signal = number
        self.__exit__()

    def after_step(self) -> None:
        votes = [(self._signal, time.monotonic() >= self._due)]
        # Saving is collective, so the ranks must decide as one.
        stop, due = max(votes if self._world is None else self._world.allgather(votes[0]))
        if stop or due:
            self._session.save_checkpoint(self._path)
            self._due = time.monotonic() + self._interval
        if stop:
            if self._world is None or self._world.rank == 0:
                terminal.complain(
                    f"Stopped after step {self._session.steps} and saved {self._path}\n"
                    "hint: run the same command with --resume to go on"
                )
            raise AgreedExit(128 + stop)
