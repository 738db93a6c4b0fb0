"""The process's one copy of the driver, and its worker threads (see `workers` for what they do)."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Mapping

import numpy as np

from benday.cpu.driver.abi import Shared
from benday.cpu.jit import Library

_ADDRESS = ctypes.c_void_p


class Pool:
    def __init__(self, objects: Mapping[str, bytes]) -> None:
        self._library = library = Library(objects)
        self.drive = ctypes.CFUNCTYPE(ctypes.c_int, *[_ADDRESS] * 3)(library["benday_drive_arrays"])
        self._prepare = ctypes.CFUNCTYPE(None, _ADDRESS)(library["benday_prepare"])
        self._work = ctypes.CFUNCTYPE(None, _ADDRESS, ctypes.c_int64)(library["benday_work"])
        room = np.zeros(Shared.SIZE + 16, np.int64)
        self._words = room[-room.ctypes.data % 128 // 8 :]
        self.address: int = self._words.ctypes.data
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """A forked child has none of the workers, and perhaps the remains of a job."""
        self._words[:] = 0
        self._prepare(self.address)
        self._growing = threading.Lock()
        self.threads = 1
        """The workers, and a caller."""

    def grow(self, threads: int) -> None:
        with self._growing:
            while self.threads < threads:
                # Counted first: an interrupt may cost a worker, but never starts one twice.
                number, self.threads = self.threads, self.threads + 1
                worker = threading.Thread(
                    target=self._live, args=(number,), name=f"benday-{number}", daemon=True
                )
                # Callers wait for chunks, never for threads, so a refused thread costs only time.
                with contextlib.suppress(RuntimeError):
                    worker.start()

    def _live(self, number: int) -> None:
        # This frame keeps the pool's words and code alive while the interpreter shuts down.
        self._work(self.address, number)


_pools: dict[int, Pool] = {}


def the_pool(objects: Mapping[str, bytes]) -> Pool:
    """The pool, made on first use from the driver's object code."""
    return _pools[0] if _pools else _pools.setdefault(0, Pool(objects))
