"""What this machine can do at best, measured with two loops that do nothing else."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from benday.cpu import jit
from benday.cpu.codegen.builder import Code, Routine, Variable
from benday.cpu.codegen.values import POINTER, Value
from benday.errors import InputError
from benday.ir.types import FLOAT32, INT64

_CHAINS = 12
"""Independent sums: enough to hide the latency of two FMA units, and they fit in 16 registers."""
_TRIPS = 8_000_000
_READ_BYTES = 2**28
"""What one attempt reads, and the largest working set: no cache holds more."""
_ATTEMPTS = 7


@dataclass(frozen=True)
class Limits:
    flops: float
    """Float32 operations a second, in fused multiply-adds on registers."""
    bandwidth: float
    """Bytes read a second."""


def _chains(code: Code, trips: Value, advance: Callable[..., Value]) -> Value:
    sums = [Variable(code.constant(n, FLOAT32, code.target.lanes)) for n in range(_CHAINS)]
    with code.loop(trips) as trip:
        for chain, total in enumerate(sums):
            total.set(advance(total.get(), trip * _CHAINS + chain))
    return sum((total.get() for total in sums[1:]), sums[0].get()).across(Value.__add__)


def _multiply_adds(code: Code, factor: Value, trips: Value) -> Value:
    return _chains(code, trips, lambda total, _: total.multiply_add(factor, factor))


def _reads(code: Code, data: Value, trips: Value) -> Value:
    lanes = code.target.lanes
    return _chains(
        code, trips, lambda total, index: total + code.load(data, FLOAT32, index * lanes, lanes)
    )


def measure_limits(threads: int, working_set: int = _READ_BYTES) -> Limits:
    """The machine's peak rates on so many threads, reading `working_set` bytes over and over."""
    if threads < 1:
        raise InputError(f"cannot measure on {threads} threads", hint="use 1 or more")
    lanes = jit.host_target().lanes
    multiply = jit.load(Routine("limit_fma", (FLOAT32, INT64), _multiply_adds, returns=FLOAT32))
    read = jit.load(Routine("limit_read", (POINTER, INT64), _reads, returns=FLOAT32))
    trips = max(min(working_set, _READ_BYTES), 2**20) // (threads * _CHAINS * lanes * 4) + 1
    data = np.ones((threads, trips, _CHAINS, lanes), np.float32)
    passes = _READ_BYTES // data.nbytes + 1

    def stream(thread: int) -> None:
        address = data[thread].ctypes.data
        for _ in range(passes):
            read(address, trips)

    with ThreadPoolExecutor(threads) as pool:
        # The pool would otherwise let one thread take several jobs in turn.
        barrier = threading.Barrier(threads)

        def seconds(job: Callable[[int], object]) -> float:
            start = time.perf_counter()
            list(pool.map(lambda _: job(barrier.wait()), range(threads)))
            return time.perf_counter() - start

        arithmetic = min(seconds(lambda _: multiply(0.5, _TRIPS)) for _ in range(_ATTEMPTS))
        memory = min(seconds(stream) for _ in range(_ATTEMPTS))
    return Limits(
        2 * threads * _TRIPS * _CHAINS * lanes / arithmetic, passes * data.nbytes / memory
    )
