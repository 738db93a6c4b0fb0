"""The command as one rank of a parallel job."""

from __future__ import annotations

import contextlib
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import benday
from benday.launchers import parallel_job
from benday.tools import terminal


class AgreedExit(SystemExit):
    """One that all ranks make together, so that none is left waiting."""


def join_job() -> Any:
    """The communicator of all ranks, or None if this process is alone."""
    if (job := parallel_job()) is None:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise benday.UnsupportedError(
            f"this is a task of a parallel job, as {job.variable} says, and needs mpi4py: {error}",
            hint="install Benday with its `mpi` extra",
        ) from error
    return MPI.COMM_WORLD


@contextlib.contextmanager
def ending_job_on_failure() -> Iterator[None]:
    """A rank that failed alone would wait at its exit for others that are waiting for it."""
    try:
        yield
    except AgreedExit:
        raise
    except SystemExit as stop:
        if stop.code:
            _end_job(stop.code if isinstance(stop.code, int) else 1)
        raise
    except BaseException:
        terminal.complain(traceback.format_exc().rstrip())
        _end_job(1)
        sys.exit(1)


def _end_job(status: int) -> None:
    terminal.flush_or_discard(sys.stderr)
    try:
        # This rank may have failed before it joined, and the others are waiting for that.
        join_job()
        from mpi4py.run import set_abort_status

        set_abort_status(status)
    except BaseException:
        # MPICH's launcher overlooks the exit status of a task that never joined, but not a signal.
        signal.raise_signal(signal.SIGKILL)
