"""Several processes that train one model, over an MPI communicator."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numpy as np

from benday import errors
from benday.errors import Error, InputError, UnsupportedError
from benday.ir.types import Array
from benday.launchers import parallel_job

Result = TypeVar("Result")

_BUCKET_BYTES = 1 << 20
"""MPI sums a bucket through a buffer of its own, which should stay in the cache."""
_SPIN_SECONDS = 2e-3
_NAP_SECONDS = 2e-4
_POLL_SECONDS = 5e-4
"""MPI moves data only while it is called, and each call interrupts a computing thread."""


class Replicas:
    """Every method is collective: all ranks must call it, in the same order."""

    def __init__(self, communicator: Any) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise UnsupportedError(
                f"replicas need mpi4py and an MPI library: {error}",
                hint="pip install 'benday[mpi]', and also mpich if the machine has no MPI",
            ) from error
        if not isinstance(communicator, MPI.Intracomm) or communicator == MPI.COMM_NULL:
            raise InputError(
                f"replicas must be an mpi4py communicator, not {communicator!r}",
                hint="pass mpi4py.MPI.COMM_WORLD, and start the script with mpiexec",
            )
        job = parallel_job()
        if job and communicator == MPI.COMM_WORLD and communicator.size < job.tasks:
            raise InputError(
                f"the launcher started {job.tasks} tasks or more, as {job.variable} says, but MPI "
                f"joined only {communicator.size}, so each would train alone",
                hint="use the mpiexec of the library that mpi4py loads, or srun with --mpi=",
            )
        if communicator.Get_attr(_channel_key()) is None:
            communicator.Set_attr(_channel_key(), _Channel(MPI, communicator))
        self._channel = cast(_Channel, communicator.Get_attr(_channel_key()))
        self._mpi, self._communicator = MPI, self._channel.communicator
        self.rank, self.size = communicator.rank, communicator.size
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        threaded = MPI.Query_thread() >= MPI.THREAD_SERIALIZED
        places = self._communicator.allgather((platform.node(), cpus, threaded))
        self.sharers = sum(host == platform.node() and bool(cpus & own) for host, own, _ in places)
        """The ranks that have CPUs in common with this one, itself included."""
        self.may_overlap = len({host for host, _, _ in places}) > 1 and all(x for *_, x in places)
        """Whether summing while computing can pay. Within one machine both need the same cores."""

    def together(self, task: str, action: Callable[[], Result]) -> list[Result]:
        """Each rank's result of `action`. If it fails on any rank, this raises on all."""
        result = failure = None
        try:
            result = action()
        except Exception as error:
            failure = error
        self._wait_for_all(task)
        reports = self._communicator.allgather((task, failure and _describe(failure), result))
        for rank, (other, _, _) in enumerate(reports):
            if other != task:
                raise InputError(
                    f"rank {self.rank} is at {task}, but rank {rank} is at {other}",
                    hint="every rank must make the same calls, in the same order",
                )
        if failure is not None:
            raise failure
        for rank, (_, described, _) in enumerate(reports):
            if described:
                kind, message, hint = described
                raise getattr(errors, kind)(f"on rank {rank}: {message}", hint)
        return [result for _, _, result in reports]

    def require_equal(self, settings: list[Mapping[str, Any]], hint: str | None = None) -> None:
        """`settings` has an entry for each rank. This alone is not collective."""
        for rank, own in enumerate(settings):
            for name in {**settings[0], **own}:
                if own.get(name) != settings[0].get(name):
                    raise InputError(
                        f"ranks 0 and {rank} differ in {name}: {settings[0].get(name)} "
                        f"against {own.get(name)}",
                        hint=hint or "give every rank the same model and the same settings",
                    )

    def add_up(self, arrays: Iterable[Array]) -> None:
        """Replace each dense array by its sum over the ranks."""
        for bucket in buckets(arrays):
            self._communicator.Allreduce(self._mpi.IN_PLACE, bucket)

    @contextlib.contextmanager
    def adding_up(self, pieces: Sequence[Array], ready: Callable[[int], bool]) -> Iterator[None]:
        """Sum each bucket in turn, once its position is `ready` or the block has ended.

        That goes for a block that fails, too: the other ranks are waiting for its buckets.
        """
        ended = threading.Event()

        def add_up() -> None:
            for position, bucket in enumerate(pieces):
                while not (ready(position) or ended.wait(_POLL_SECONDS)):
                    pass
                request = self._communicator.Iallreduce(self._mpi.IN_PLACE, bucket)
                while not request.Test():
                    ended.wait(_POLL_SECONDS)

        with ThreadPoolExecutor(1) as helper:
            try:
                summing = helper.submit(add_up)
                yield
            finally:
                ended.set()
        summing.result()

    def broadcast(self, arrays: Iterable[Array]) -> None:
        """Overwrite each dense array with rank 0's."""
        for bucket in buckets(arrays):
            self._communicator.Bcast(bucket.view("uint8"))

    def gather(self, array: Array) -> list[Array]:
        """Each rank's dense array on rank 0, and nothing on the others."""
        found = [] if self.rank else [np.empty_like(array) for _ in range(self.size)]
        # One message holds at most 2**31 elements.
        for own, *pieces in zip(*(buckets([each]) for each in (array, *found)), strict=True):
            rows = np.empty((len(pieces), own.size), own.dtype)
            self._communicator.Gather(own, rows if pieces else None)
            for piece, row in zip(pieces, rows, strict=True):
                piece[:] = row
        return found

    def scatter(self, arrays: list[Array], into: Array) -> None:
        """Fill a dense array with this rank's entry of rank 0's list. Other ranks' are empty."""
        for own, *pieces in zip(*(buckets([each]) for each in (into, *arrays)), strict=True):
            self._communicator.Scatter(np.stack(pieces) if pieces else None, own)

    def _wait_for_all(self, task: str) -> None:
        # A blocking call would spin on a core that a slower rank may need, and ignore Ctrl-C.
        request, patience = self._communicator.Ibarrier(), time.monotonic() + _SPIN_SECONDS
        while not request.Test():
            if time.monotonic() > patience:
                if (rank := self._channel.departed()) is not None:
                    raise InputError(
                        f"rank {self.rank} is at {task}, but the script of rank {rank} has ended",
                        hint="every rank must make the same calls; `fit` evens out their batches",
                    )
                time.sleep(_NAP_SECONDS)


class _Channel:
    """Benday's own copy of a communicator, on which a rank says farewell when its script ends.

    Otherwise that rank would wait in MPI_Finalize for others that are waiting for it.
    """

    def __init__(self, mpi: Any, given: Any) -> None:
        self._mpi, self.communicator = mpi, given.Dup()
        self._others = [rank for rank in range(given.size) if rank != given.rank]
        self._farewells = [self.communicator.Irecv(bytearray(), rank) for rank in self._others]
        atexit.register(self._leave)

    def departed(self) -> int | None:
        # A finished request stays finished.
        return next((rank for rank, x in zip(self._others, self._farewells) if x.Test()), None)

    def _leave(self) -> None:
        # Python keeps the traceback of the exception that ended the script. Test runners and
        # consoles keep those that they caught in the same place, but theirs have a caller.
        trace = getattr(sys, "last_traceback", None)
        if self._others and trace is not None and trace.tb_frame.f_back is None:
            from mpi4py.run import set_abort_status

            # Otherwise this rank would wait for the others, while they wait for it.
            set_abort_status(1)
        if not self._mpi.Is_finalized():
            sent = [self.communicator.Isend(b"", rank) for rank in self._others]
            for request in filter(None, [*sent, *self._farewells]):
                request.Free()


@functools.cache
def _channel_key() -> int:
    """MPI has few communicators to give, so the sessions on one share its copy."""
    from mpi4py import MPI

    return int(MPI.Comm.Create_keyval())


def buckets(arrays: Iterable[Array], size: int = _BUCKET_BYTES) -> Iterable[Array]:
    for array in arrays:
        flat, step = array.reshape(-1), size // array.itemsize
        yield from (flat[start : start + step] for start in range(0, flat.size, step))


def _describe(error: Exception) -> tuple[str, str, str | None]:
    if isinstance(error, Error) and hasattr(errors, type(error).__name__):
        return type(error).__name__, error.message, error.hint
    return "Error", f"{type(error).__name__}: {error}", None
