"""Try many seeds in child processes, so that a crash or a hang is one seed's outcome."""

import collections
import ctypes
import faulthandler
import mmap
import multiprocessing
import signal
import traceback
from pathlib import Path

import numpy as np

_SEEDS_FOR_A_CHILD = 500
_STALLED_SECONDS = 1200
"""On the wall clock, for a deadlock, which uses no processor time."""


class TimeIsUp(BaseException):
    pass


def _time_is_up(*_):
    raise TimeIsUp


def _child(attempt, seeds, seconds, pipe):
    faulthandler.enable()
    signal.signal(signal.SIGVTALRM, _time_is_up)
    for seed in seeds:
        # The first timer interrupts Python. The others end a process that is stuck in native code.
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        signal.setitimer(signal.ITIMER_PROF, 2 * seconds)
        signal.alarm(_STALLED_SECONDS)
        try:
            pipe.send(attempt(seed))
        except (Exception, TimeIsUp) as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [x for x in frames if "benday" in x.filename] or frames
            where = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"
            pipe.send(f"FAULT {type(error).__name__} at {where}: {str(error)[:200]!r}")


def outcomes(attempt, seeds, seconds):
    """Each seed with the text that `attempt(seed)` returns, or with one that starts "FAULT".

    An attempt has `seconds` of processor time. Children are forked, so they start warm.
    """
    context, seeds = multiprocessing.get_context("fork"), collections.deque(seeds)
    while seeds:
        batch = list(seeds)[:_SEEDS_FOR_A_CHILD]
        reading, writing = context.Pipe(duplex=False)
        child = context.Process(target=_child, args=(attempt, batch, seconds, writing))
        child.start()
        writing.close()
        try:
            for _ in batch:
                outcome = reading.recv()
                yield seeds.popleft(), outcome
        except EOFError:
            child.join()
            yield seeds.popleft(), f"FAULT exit status {child.exitcode}"
        child.join()


def hunt(attempt, seeds, seconds):
    """Print the faults and a tally, and give the exit status for a script."""
    tally = collections.Counter()
    for count, (seed, outcome) in enumerate(outcomes(attempt, seeds, seconds), 1):
        tally[outcome.split()[0]] += 1
        if outcome.startswith("FAULT"):
            print(seed, outcome, flush=True)
        if count % 1000 == 0 or count == len(seeds):
            print(f"after {count}: {dict(tally)}", flush=True)
    return int(tally["FAULT"] > 0)


def fenced(array, at_end):
    """A copy that begins or ends at a page which cannot be read, so that a stray read crashes."""
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        return array
    page = mmap.PAGESIZE
    inside = -(-array.nbytes // page) * page
    room = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for start in (0, page + inside):
        fence = ctypes.c_void_p(room.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, room, page + (inside - array.nbytes) * at_end)
    copy[...] = array
    return copy
