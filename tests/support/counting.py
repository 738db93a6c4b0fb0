"""Costs that do not depend on how fast or how busy the machine is."""

import sys
import tracemalloc


def calls(job):
    """How many Python functions the job calls."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        job()
    finally:
        sys.setprofile(before)
    return count


def peak_bytes(job):
    """The most that Python and NumPy hold for the job at any time."""
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
