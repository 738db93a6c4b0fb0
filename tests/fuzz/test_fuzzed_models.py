"""Damaged models give a result or a `benday.Error`: never a crash, a hang or another exception.

For a longer hunt, also over the standard's cases:
PYTHONPATH=tests/support python tests/fuzz/test_fuzzed_models.py FIRST COUNT
"""

import collections
import functools
import random
import resource
import sys
import traceback

import numpy as np
import pytest

import benday
from benday import machine
from hunting import TimeIsUp, fenced, hunt, outcomes
from mutations import mutated, standard_models, valid_models

SECONDS = 10
"""Of processor time, for one model."""
MACHINE_BYTES = 64 << 20
"""What Benday is told that the machine has, so that it accepts no model that takes long."""
ADDRESS_BYTES = 3 << 30
"""What the child may map beyond what it inherits."""

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@functools.cache
def limit_memory():
    import psutil

    most = psutil.Process().memory_info().vms + ADDRESS_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    machine.machine_memory = lambda: MACHINE_BYTES


def damaged(makers, seed):
    chance = random.Random(seed)
    model, feeds = chance.choice(makers)()
    return mutated(chance, model, feeds), feeds


def bits(value):
    if isinstance(value, list):
        return [bits(each) for each in value]
    if value is None:
        return None
    return value.shape, value.tolist() if value.dtype == object else value.tobytes()


def attempt(makers, seed):
    limit_memory()
    data, feeds = damaged(makers, seed)
    feeds = {name: fenced(value, at_end=seed % 3 > 0) for name, value in feeds.items()}

    def results(poison):
        options = benday.Options(poison=poison)
        session = benday.InferenceSession(data, threads=1, options=options, seed=0)
        return bits(session.run(None, feeds))

    try:
        poisoned = results(poison=True)
    except benday.Error as error:
        # The cap stood in for a check that Benday should have made.
        assert not isinstance(error.__cause__, MemoryError), error
        return "refused"
    except TimeIsUp as error:
        # A model may ask for 2**40 trips. It is enough that the running loop can be interrupted.
        inside = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if b"Loop" in data and not inside.isdisjoint({"_run_poisoned", "_loop"}):
            return "interrupted"
        raise
    # Without poison the buffers have other neighbours, so a read beyond one changes the result.
    assert results(poison=False) == poisoned, "the result depends on poison"
    return "ran"


@pytest.mark.parametrize(
    "seeds", [range(400), pytest.param(range(400, 1000), marks=pytest.mark.whole)]
)
def test_damaged_models_run_or_are_refused(seeds):
    found = dict(outcomes(functools.partial(attempt, valid_models()), seeds, SECONDS))
    assert {seed: text for seed, text in found.items() if text.startswith("FAULT")} == {}
    counts = collections.Counter(found.values())
    assert min(counts["ran"], counts["refused"]) > len(seeds) / 5


def test_the_hunt_reports_an_exception_a_hang_and_a_stray_read_and_goes_on():
    def misbehave(seed):
        while seed == 1:
            pass
        beyond = np.lib.stride_tricks.as_strided(fenced(np.ones(3), at_end=True), (4,))
        return beyond[3] if seed == 2 else f"fine {1 // seed}"

    found = dict(outcomes(misbehave, range(4), seconds=0.3))
    assert found[0].startswith("FAULT ZeroDivisionError")
    assert found[1].startswith("FAULT TimeIsUp")
    assert [found[2], found[3]] == ["FAULT exit status -11", "fine 0"]


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    makers = valid_models() + standard_models()
    sys.exit(hunt(functools.partial(attempt, makers), range(first, first + count), SECONDS))
