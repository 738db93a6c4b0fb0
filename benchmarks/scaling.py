"""Rows that hold a job ten times the usual size to fifteen times the time and the memory."""

import statistics
import tracemalloc
from pathlib import Path

from benchmarks.isolation import isolated
from benchmarks.probes import peak_mebibytes
from benchmarks.rows import cost, row
from benchmarks.timing import one_turn, seconds_of

FACTOR = 10
MOST_GROWTH = 15
# The heap grows in steps, so a smaller rise says nothing about the job.
LEAST_MEBIBYTES = 1


def axis(name, usual, repeatable=True):
    """Register the row `growth-<name>` for a function of a size and the settings.

    That function returns the job, which takes no arguments, and a check for the job's first result.
    A job that is not `repeatable`, such as compiling, is timed on its first call.
    """

    def register(prepare):
        row(f"growth-{name}", prepare, usual, repeatable)(_figures)
        return prepare

    return register


def _figures(name, settings, prepare, usual, repeatable):
    cases = {size: (prepare, usual, size, settings) for size in (FACTOR * usual, usual)}
    turns = [
        {size: isolated(_sample, case, repeatable) for size, case in cases.items()}
        for _ in range(1 if settings.quick else 5 if repeatable else 3)
    ]
    times, memory = {}, {}
    for size, case in cases.items():
        seconds, resident = map(statistics.median, zip(*(turn[size] for turn in turns)))
        times[f"{size:,}"] = 1e3 * seconds
        # The resident size misses what reuses freed memory, and tracing what native code takes.
        memory[f"{size:,}"] = max(resident, isolated(_traced_mebibytes, case), LEAST_MEBIBYTES)
    yield cost(f"{name} time", "ms", times, at_most=MOST_GROWTH)
    yield cost(f"{name} peak memory", "MiB", memory, at_most=MOST_GROWTH)


def _prepared(prepare, usual, size, settings):
    # A small job pays for the imports, which would otherwise hide the growth.
    warm_up, _ = prepare(max(usual // FACTOR, 1), settings)
    warm_up()
    return prepare(size, settings)


def _sample(case, repeatable):
    """The job's seconds, and the MiB by which its first call raises the resident size."""
    job, check = _prepared(*case)
    Path("/proc/self/clear_refs").write_text("5")
    before, results = peak_mebibytes(), []
    seconds = seconds_of(lambda: results.append(job()))
    resident = peak_mebibytes() - before
    check(results.pop())
    return statistics.median(one_turn(job)) if repeatable else seconds, resident


def _traced_mebibytes(case):
    job, _ = _prepared(*case)
    tracemalloc.start()
    job()
    return tracemalloc.get_traced_memory()[1] / 2**20
