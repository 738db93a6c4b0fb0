"""Summing gradients over the ranks while the backward pass is still running.

The program stays one native call. Its kernels' launch counters show how far it has come, and its
plan says after which kernel a bucket is final. That hides a slow wire, but costs time where the
sums need the cores that are computing. The first updates try both ways; the bits are the same.
"""

from __future__ import annotations

import contextlib
import statistics
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benday.ir.types import Array
from benday.runtime.program import Call, Program
from benday.training.parallel.collectives import Collectives
from benday.training.parallel.mpi import buckets
from benday.training.programs import StepCall

_BUCKET_BYTES = 1 << 22
_TRIALS = 5
"""Updates that are timed each way."""
_POLL_SECONDS = 5e-4
"""MPI moves data only while it is called, and each call interrupts a computing thread."""


class Agreement(NamedTuple):
    order: Sequence[int]
    """Of the buckets."""
    early: bool
    """Whether a bucket leaves once it is final, or after the backward pass."""


class Overlap:
    """`storages` are the staged gradients' variables, which lie inside the arrays `flats`."""

    def __init__(
        self, replicas: Collectives, flats: Sequence[Array], storages: Mapping[str, Array]
    ) -> None:
        self._replicas, self._storages = replicas, storages
        self._buckets = list(buckets(flats, _BUCKET_BYTES))
        self._known: weakref.WeakKeyDictionary[Program, list[int]] = weakref.WeakKeyDictionary()
        self._seconds: dict[bool, list[float]] = {True: [], False: []}

    def agree(self, compiled: Callable[[], StepCall | None]) -> Agreement:
        """Ranks may have different programs and timings, so the first one with rows decides."""

        def propose() -> Agreement | None:
            call = compiled()
            if call is None:
                return None
            finals = self._finals(call)
            return Agreement(
                sorted(range(len(finals)), key=finals.__getitem__), self._prefers_early()
            )

        proposals = self._replicas.together("a step's program", propose)
        return next(filter(None, proposals), Agreement(range(len(self._buckets)), early=False))

    def run(
        self, call: StepCall | None, agreed: Agreement, run: Callable[[StepCall | None], None]
    ) -> None:
        """Stage this rank's gradients by `run`, and sum them."""
        started, timers, finals = time.perf_counter(), np.zeros((0, 2), np.int64), list[int]()

        def ready(position: int) -> bool:
            # No loop follows a write to a variable, so a later kernel shows that it is past.
            return bool(finals and timers[finals[agreed.order[position]] + 1 :, 1].any())

        # Whatever may fail lies inside, where the other ranks still get their buckets.
        with self._adding_up([self._buckets[number] for number in agreed.order], ready):
            if call is not None and agreed.early:
                program, binding, arrays = call.call
                binding, timers = program.timed(binding)
                finals = self._finals(call)
                call = call._replace(call=Call(program, binding, arrays))
            run(call)
        if len(self._seconds[agreed.early]) < _TRIALS:
            self._seconds[agreed.early].append(time.perf_counter() - started)

    @contextlib.contextmanager
    def _adding_up(self, pieces: Sequence[Array], ready: Callable[[int], bool]) -> Iterator[None]:
        """Sum each bucket in turn, once its position is `ready` or the block has ended.

        That goes for a block that fails, too: the other ranks are waiting for its buckets.
        """
        ended = threading.Event()

        def add_up() -> None:
            for position, bucket in enumerate(pieces):
                while not (ready(position) or ended.wait(_POLL_SECONDS)):
                    pass
                is_done = self._replicas.start_all_reduce(bucket)
                while not is_done():
                    ended.wait(_POLL_SECONDS)

        with ThreadPoolExecutor(1) as helper:
            try:
                summing = helper.submit(add_up)
                yield
            finally:
                ended.set()
        summing.result()

    def _prefers_early(self) -> bool:
        early, late = self._seconds[True], self._seconds[False]
        if min(len(early), len(late)) < _TRIALS:
            return len(early) <= len(late)
        return statistics.median(early) < statistics.median(late)

    def _finals(self, call: StepCall) -> list[int]:
        """For each bucket, the last kernel that writes or reads any of it."""
        program = call.call.program
        if program not in self._known:
            lasts = [(storage, call.last_uses[name]) for name, storage in self._storages.items()]
            self._known[program] = [
                max(
                    (last for storage, last in lasts if np.may_share_memory(storage, bucket)),
                    default=0,
                )
                for bucket in self._buckets
            ]
        return self._known[program]
