"""The words that Python and the native driver share. Every word is an int64.

A program's table is a list of entries (value, slot), each of which stands for `value` plus the
address in that slot. It starts with a `Header`; each step then has its `Opcode`, its length in
entries, and its operands.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any

MOST_THREADS = 256
PARALLEL_WORK = 10_000
"""Sharing a kernel out takes a few trips of a cache line between cores: below this many cycles,
that costs more than it saves."""


class Header(IntEnum):
    ARRAYS = 0
    """How many inputs and outputs there are."""
    COMMIT = 1
    """The position from which the driver does not pause."""
    POOL = 2
    THREADS = 3
    ARGUMENTS = 4
    """This and the next two are offsets in the workspace."""
    SCRATCH = 5
    ARENA = 6
    SCRATCH_BYTES = 7
    TIMERS = 8
    """Zero, or the address of (nanoseconds, launches) for each kernel."""


class Opcode(IntEnum):
    LAUNCH = 0
    """kernel's number, function, units, work, *arguments"""
    NEXT = 1
    """exit, trip, trips, condition, limit, reverse, *(row's slot, stack, row's size)"""
    BRANCH = 2
    """otherwise, condition"""
    JUMP = 3
    """target"""
    FILL = 4
    """address, size, byte"""
    CHECK = 5
    """buffer's number, address of its guard zone"""
    STOP = 6


class Slot(IntEnum):
    ZERO = 0
    ARENA = 1
    ARRAYS = 2
    """The inputs, then the outputs, then the rows of stacked results."""


class Workspace(IntEnum):
    """One call's memory: these words, the slots, a kernel's arguments, scratch, the arena."""

    POSITION = 0
    UNIT = 1
    """Where a paused run goes on."""
    CULPRIT = 2
    """The number of the kernel or buffer that failed."""
    FAILURE = 3
    """The three words of a kernel's failed check."""
    SLOTS = 8


def workspace_layout(
    slots: Any, most_arguments: Any, scratch: Any, threads: Any, aligned: Callable[[Any], Any]
) -> dict[Header, Any]:
    """The words that say where its parts lie, for Python's integers or for those of native code."""
    scratch, arguments = aligned(scratch), aligned((slots + Workspace.SLOTS) * 8)
    first_scratch = arguments + aligned(most_arguments * 8)
    return {
        Header.THREADS: threads,
        Header.ARGUMENTS: arguments,
        Header.SCRATCH: first_scratch,
        Header.SCRATCH_BYTES: scratch,
        Header.ARENA: first_scratch + scratch * threads,
    }


class Status(IntEnum):
    DONE = 0
    PAUSED = 1
    FAILED = 2
    OVERRUN = 3


class Shared(IntEnum):
    """The thread pool's words. Those that different threads write lie 128 bytes apart."""

    HELD = 0
    DONE = 16
    FUNCTION = 32
    ARGUMENTS = 33
    UNITS = 34
    CHUNKS = 35
    SCRATCH = 36
    SCRATCH_BYTES = 37
    FAILURE = 38
    FIRST = 39
    TENURE = 40
    """How many times a caller has taken the pool."""
    ENVIRONMENT = 41
    """That caller's `fenv_t`, in up to seven words. Those of x86-64 and Arm take four at most."""
    CLOSING = 48
    """Once it is set, the workers return."""
    MUTEX, CONDITION = 64, 80
    """A `pthread_mutex_t` and a `pthread_cond_t`, on which workers sleep."""
    ASLEEP = 96
    CLAIMS = ASLEEP + MOST_THREADS
    """For each thread, the word from which its share of the chunks is claimed. The word after it
    is the `TENURE` whose environment the thread has."""
    SIZE = CLAIMS + 16 * MOST_THREADS
