"""Random programs as native code, against a plain model of their meaning.

For a longer hunt: PYTHONPATH=tests/support python tests/fuzz/test_random_programs.py FIRST COUNT
"""

import sys

import numpy as np
import pytest

import benday
from benday.ir.verifier import faults
from benday.memory import storage
from benday.passes.simplify import simplify
from every_option import EVERY_OPTION
from hunting import hunt
from random_programs import generate, runs
from reference import interpret
from sampling import sampled

ONCE_WRONG = [208]


def assert_equal(actual, expected, what):
    for one, other in zip(actual, expected, strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape), what
        tolerance = 1e-8 * (1 + abs(other)) if other.dtype.kind == "f" else 0
        assert (abs(one.astype(float) - other) <= tolerance).all(), f"values differ: {what}"


def check_natively(seed, every=EVERY_OPTION):
    program = generate(seed, square=seed % 2 == 1)
    variables, expected = dict(program.variables), []
    for feeds in runs(program):
        expected.append([*program.run(feeds, variables), *variables.values(), *feeds.values()])
    ir, listing = program.build(), str(program)
    for options in every:
        session, results = benday.InferenceSession(ir, threads=2, options=options), []
        for feeds in runs(program):
            fed = {name: array.copy() for name, array in feeds.items()}
            outputs, held = session.run(None, fed), session.variables()
            results.append([*outputs, *(held[name] for name in variables), *fed.values()])
        # Only now, so that a run which changes the results of an earlier one shows.
        for actual, wanted in zip(results, expected, strict=True):
            assert_equal(actual, wanted, f"seed {seed}, {options}\n{listing}")
        try:
            session.run(None, {**program.feeds, "count": np.array(-99)})
        except benday.InputError:
            held = session.variables()
            kept = [held[name] for name in variables]
            assert_equal(kept, variables.values(), f"failed run, seed {seed}, {options}")


@pytest.mark.parametrize("seed", [*sampled(range(40), 3), *ONCE_WRONG])
def test_native_code_under_every_option(seed):
    check_natively(seed)


@pytest.mark.parametrize("first", range(1000, 1120, 40))
def test_writes_and_rewrites_keep_the_meaning(first):
    for seed in range(first, first + 40):
        program = generate(seed)
        source = program.build()
        forms = [simplify(source, benday.Options(rewrites=each)) for each in (None, [])]
        assert faults(source) == []
        assert [faults(ir, simplified=True) for ir in forms] == [[], []]
        for ir in (source, *forms):
            variables, held = dict(program.variables), {}
            for feeds in runs(program)[:2]:
                expected = program.run(feeds, variables)
                assert_equal(interpret(ir, feeds, held), expected, f"seed {seed}\n{program}")


def assert_is_caught():
    with pytest.raises(AssertionError, match="values differ"):
        for seed in range(400):
            check_natively(seed, EVERY_OPTION[:1])


def test_a_planted_fault_in_the_inplace_rule_is_caught(monkeypatch):
    """An operand is overwritten although the kernel also reads it at other indices."""
    monkeypatch.setattr(storage, "reads_in_step", lambda group, operand: True)
    assert_is_caught()


def test_a_planted_fault_in_the_copy_back_is_caught(monkeypatch):
    """A loop's carried values are copied back one after another, whoever still reads them."""
    deliver = storage._Frame._deliver

    def deliver_in_turn(frame):
        if not any(each.reason == "a carried value" for each in frame.deliveries):
            deliver(frame)
            return
        for frame.deliveries in [[each] for each in frame.deliveries]:  # noqa: B020
            deliver(frame)

    monkeypatch.setattr(storage._Frame, "_deliver", deliver_in_turn)
    assert_is_caught()


def attempt(seed):
    """Every combination of inplace, zero_copy and fuse. One program in three has no rewrites."""
    check_natively(seed, [x for x in EVERY_OPTION if (x.rewrites is None) == (seed % 3 > 0)])
    return "equal"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    sys.exit(hunt(attempt, range(first, first + count), seconds=60))
