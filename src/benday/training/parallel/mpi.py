"""`Collectives` over an MPI communicator."""

from __future__ import annotations

import atexit
import functools
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from benday import errors
from benday.errors import Error, InputError, UnsupportedError
from benday.ir.types import Array, DType
from benday.launchers import parallel_job
from benday.training.parallel.collectives import Collectives, Result, SingleProcess

_Report: TypeAlias = tuple[str, tuple[str, str, str | None] | None, Any]
"""A rank's task, its failure and its result."""

_BUCKET_BYTES = 1 << 20
"""MPI sums a bucket through a buffer of its own, which should stay in the cache."""
_SMALL_BYTES = 1 << 16
_SPIN_SECONDS = 2e-3
_NAP_SECONDS = 2e-4


def launched() -> Collectives:
    """The processes that a launcher such as mpiexec started, or else only this one."""
    return SingleProcess() if parallel_job() is None else Mpi(_library().COMM_WORLD)


def _library() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(
            f"replicas need mpi4py and an MPI library: {error}",
            hint="pip install 'benday[mpi]', and also mpich if the machine has no MPI",
        ) from error
    return MPI


class Mpi(Collectives):
    def __init__(self, communicator: Any) -> None:
        MPI = _library()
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
        self.may_overlap = len({host for host, _, _ in places}) > 1 and all(x for *_, x in places)

    def together(self, task: str, action: Callable[[], Result]) -> list[Result]:
        result = failure = None
        try:
            result = action()
        except Exception as error:
            if error is self._channel.disorder:
                raise
            failure = error
        self._wait_for_all(task)
        reports = self._communicator.allgather((task, failure and _describe(failure), result))
        if any(other != task for other, _, _ in reports):
            self._raise_disorder(task, reports, failure)
        if failure := failure or _first_failure(reports):
            raise failure
        return [result for _, _, result in reports]

    def _raise_disorder(self, task: str, reports: Sequence[_Report], own: Exception | None) -> None:
        """A rank that failed before an exchange is at another task than those that wait in it."""
        rank = next(rank for rank, report in enumerate(reports) if report[0] != task)
        self._channel.disorder = (
            own
            or _first_failure(reports)
            or InputError(
                f"rank {self.rank} is at {task}, but rank {rank} is at {reports[rank][0]}",
                hint="every rank must make the same calls, in the same order",
            )
        )
        raise self._channel.disorder

    def all_reduce(self, arrays: Iterable[Array]) -> None:
        for bucket in buckets(arrays):
            self._communicator.Allreduce(self._mpi.IN_PLACE, bucket)

    def start_all_reduce(self, array: Array) -> Callable[[], bool]:
        request = self._communicator.Iallreduce(self._mpi.IN_PLACE, array)
        return lambda: bool(request.Test())

    def reduce_scatter(self, arrays: Iterable[Array]) -> None:
        # MPI's own takes a buffer as large as the array, and leaves the sum in the first row.
        others = [rank for rank in range(self.size) if rank != self.rank]
        room = np.empty(_BUCKET_BYTES, np.uint8)
        for rows in self._joined(arrays):
            length, step = rows.shape[1], _BUCKET_BYTES // (rows.itemsize * self.size)
            for start in range(0, length, step):
                own = rows[self.rank, start : start + step]
                terms = np.ndarray((self.size, own.size), own.dtype, room)
                counts = [own.size * (rank != self.rank) for rank in range(self.size)]
                self._communicator.Alltoallv(
                    [rows, (counts, range(start, rows.size, length))],
                    [terms, (counts, range(0, terms.size, own.size))],
                )
                with np.errstate(all="ignore"):
                    for rank in others:
                        own += terms[rank]

    def all_gather(self, arrays: Iterable[Array]) -> None:
        for rows in self._joined(arrays):
            # MPI has no small floats.
            self._communicator.Allgather(self._mpi.IN_PLACE, rows.view(f"u{rows.itemsize}"))

    def _joined(self, arrays: Iterable[Array]) -> Iterator[Array]:
        """As matrices. Small ones go in one message, and get its changes afterwards."""
        small: dict[DType, list[Array]] = {}
        for array in arrays:
            rows = array.reshape(self.size, array.size // self.size)
            if rows.nbytes < _SMALL_BYTES:
                small.setdefault(rows.dtype, []).append(rows)
            else:
                yield rows
        for parts in small.values():
            yield (joined := np.concatenate(parts, axis=1))
            end = 0
            for part in parts:
                part[:] = joined[:, end : (end := end + part.shape[1])]

    def broadcast(self, arrays: Iterable[Array]) -> None:
        for bucket in buckets(arrays):
            self._communicator.Bcast(bucket.view("uint8"))

    def gather(self, array: Array) -> list[Array]:
        found = [] if self.rank else [np.empty_like(array) for _ in range(self.size)]
        # One message holds at most 2**31 elements.
        for own, *pieces in zip(*(buckets([each]) for each in (array, *found)), strict=True):
            rows = np.empty((len(pieces), own.size), own.dtype)
            self._communicator.Gather(own, rows if pieces else None)
            for piece, row in zip(pieces, rows, strict=True):
                piece[:] = row
        return found

    def scatter(self, arrays: list[Array], into: Array) -> None:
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
        self.disorder: Exception | None = None
        """The last error for ranks at different tasks. All know it, so none reports it again."""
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
    return int(_library().Comm.Create_keyval())


def buckets(arrays: Iterable[Array], size: int = _BUCKET_BYTES) -> Iterable[Array]:
    for array in arrays:
        flat, step = array.reshape(-1), size // array.itemsize
        yield from (flat[start : start + step] for start in range(0, flat.size, step))


def _first_failure(reports: Sequence[_Report]) -> Error | None:
    for rank, (_, described, _) in enumerate(reports):
        if described:
            kind, message, hint = described
            return cast(Error, getattr(errors, kind)(f"on rank {rank}: {message}", hint))
    return None


def _describe(error: Exception) -> tuple[str, str, str | None]:
    if isinstance(error, Error) and hasattr(errors, type(error).__name__):
        return type(error).__name__, error.message, error.hint
    return "Error", f"{type(error).__name__}: {error}", None
