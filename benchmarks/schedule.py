"""Estimates of the speed on more cores than are at hand, from the measured time of each unit.

The units are timed one by one on one thread, and then dealt out as the driver does it. The model
has no limit on the memory's bandwidth, and no cost for reading what another core wrote.
"""

import dataclasses
import heapq
from unittest import mock

import numpy as np

import benday
from benchmarks import engines, models
from benchmarks.rows import Figure, row
from benchmarks.timing import take_turns
from benday.cpu import kernels
from benday.cpu.codegen.builder import Routine
from benday.cpu.driver.abi import PARALLEL_WORK
from benday.cpu.driver.atomics import Words, nanoseconds
from benday.cpu.driver.workers import CHUNK_WORK, CHUNKS_PER_THREAD
from benday.device import open_device
from benday.ir.types import INT64

NANOSECONDS_PER_THREAD = 80
"""Assumed, for each thread that takes part in a launch: a cache line goes to it and back."""


def logging(kernel, log):
    """The kernel, which now appends its units' number, its work, and each unit's nanoseconds."""

    def body(code, arguments, first, last, *rest):
        for position, symbol in enumerate(kernel.symbols, len(kernel.pointers)):
            code.bind(symbol, code.load(arguments, INT64, position))
        words = Words(code.index(log.ctypes.data))

        def append(value):
            words[0] = words[0] + 1
            words[words[0].minimum(log.size - 1)] = value

        append(last - first)
        append(code.index(kernel.work))
        with code.loop(last, first) as unit:
            start = nanoseconds(code)
            code.call(kernel.routine.name, arguments, unit, unit + 1, *rest)
            append(nanoseconds(code) - start)

    name = f"logging_{log.ctypes.data}_{kernel.routine.name}"
    routine = Routine(name, kernel.routine.parameters, body, (kernel.routine,))
    return dataclasses.replace(kernel, routine=routine)


def launches(model, feeds, threads, expected):
    """Each launch's work and its units' nanoseconds, in a program that is cut up for `threads`."""
    log, generate, runs = np.zeros(1 << 22, np.int64), kernels.generate, []
    with (
        mock.patch.object(kernels, "generate", lambda *given: logging(generate(*given), log)),
        mock.patch(
            "benday.runtime.session_memory.open_device", lambda x, _: open_device(x, threads)
        ),
    ):
        session = benday.InferenceSession(model, threads=1, options=benday.Options(cache=False))
        for _ in range(7):
            log[0] = 0
            np.testing.assert_array_equal(session.run(None, feeds)[0], expected)
            runs.append(log[1 : log[0] + 1].copy())
    words = np.median(runs, axis=0)
    while words.size:
        end = 2 + int(words[0])
        yield words[1], words[2:end]
        words = words[end:]


def duration(work, units, threads):
    """Each chunk goes to the thread that is free first."""
    chunks = int(min(work // CHUNK_WORK, threads * CHUNKS_PER_THREAD, units.size))
    if work < PARALLEL_WORK or chunks < 2:
        return units.sum()
    ends = [0.0] * min(threads, chunks)
    for chunk in np.array_split(units, chunks):
        heapq.heapreplace(ends, ends[0] + chunk.sum())
    return max(ends) + NANOSECONDS_PER_THREAD * len(ends)


@row("schedule-mobilenet-v2", "mobilenet")
@row("schedule-resnet50", "resnet50")
@row("schedule-vit-base", "vit")
@row("schedule-minilm-8x256", "minilm", batch=8, length=256)
@row("schedule-minilm-1x128", "minilm", length=128)
def estimate(name, settings, model, **shape):
    """The score is the estimated speed-up of 64 cores over one. Two cores test the estimate."""
    file, feeds = models.path(model), models.feeds(model, **shape)
    sessions = {f"{n} measured": engines.benday_session(file, n) for n in (1, settings.threads)}
    calls = {key: lambda x=x: x.run(None, feeds) for key, x in sessions.items()}
    expected = calls["1 measured"]()[0]
    times = {key: 1e3 * seconds for key, seconds in take_turns(calls, settings).items()}
    for threads in (settings.threads, 16, 64):
        logged = launches(file, feeds, threads, expected)
        times[f"{threads} estimated"] = sum(duration(*x, threads) for x in logged) / 1e6
    yield Figure(name, "ms", times, times["1 measured"] / times["64 estimated"])
