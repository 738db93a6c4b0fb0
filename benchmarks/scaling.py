"""Rows that hold a job ten times the usual size to fifteen times the time and the memory."""

import statistics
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
    # The samples are forked from this process, which thus pays for their imports.
    job, check = prepare(max(usual // FACTOR, 1), settings)
    check(job())
    seconds, memory = {}, {}
    for size in (FACTOR * usual, usual):
        turns = range(1 if settings.quick else 3)
        samples = [isolated(_sample, prepare, size, settings, repeatable) for _ in turns]
        seconds[f"{size:,}"], memory[f"{size:,}"] = map(statistics.median, zip(*samples))
    times = {size: 1e3 * time for size, time in seconds.items()}
    yield cost(f"{name} time", "ms", times, at_most=MOST_GROWTH)
    yield cost(f"{name} peak memory", "MiB", memory, at_most=MOST_GROWTH)


def _sample(prepare, size, settings, repeatable):
    """The job's seconds, and how far its first call raises the memory that the process holds."""
    job, check = prepare(size, settings)
    Path("/proc/self/clear_refs").write_text("5")
    before, results = peak_mebibytes(), []
    seconds = seconds_of(lambda: results.append(job()))
    memory = max(peak_mebibytes() - before, LEAST_MEBIBYTES)
    check(results.pop())
    return statistics.median(one_turn(job)) if repeatable else seconds, memory
