"""Random programs as native code, against a plain model of their meaning.

For a longer hunt: python tests/test_random_programs.py FIRST_SEED LAST_SEED
"""

import sys

import numpy as np
import pytest

import benday
from benday.ir.verifier import faults
from benday.memory import storage
from benday.passes.simplify import simplify
from every_option import EVERY_OPTION
from random_programs import generate, runs
from reference import interpret

ONCE_WRONG = [208]


def assert_equal(actual, expected, what):
    for one, other in zip(actual, expected, strict=True):
        tolerance = 1e-8 if other.dtype.kind == "f" else 0
        np.testing.assert_allclose(one, other, tolerance, tolerance, err_msg=what, strict=True)


def check_natively(seed, every=EVERY_OPTION):
    program = generate(seed)
    variables, expected = dict(program.variables), []
    for feeds in runs(program):
        expected.append([*program.run(feeds, variables), *variables.values(), *feeds.values()])
    ir = program.build()
    for options in every:
        session, results = benday.InferenceSession(ir, threads=2, options=options), []
        for feeds in runs(program):
            fed = {name: array.copy() for name, array in feeds.items()}
            outputs, held = session.run(None, fed), session.variables()
            results.append([*outputs, *(held[name] for name in variables), *fed.values()])
        # Only now, so that a run which changes the results of an earlier one shows.
        for actual, wanted in zip(results, expected, strict=True):
            assert_equal(actual, wanted, f"seed {seed}, {options}\n{program}")


@pytest.mark.parametrize("seed", [*range(3, 15), *ONCE_WRONG])
def test_native_code_under_every_option(seed):
    check_natively(seed)


@pytest.mark.parametrize("first", range(1000, 1120, 40))
def test_writes_and_rewrites_keep_the_meaning(first):
    for seed in range(first, first + 40):
        program = generate(seed)
        source = program.build()
        forms = [simplify(source, benday.Options(rewrites=each), None) for each in (None, [])]
        assert faults(source) == []
        assert [faults(ir, simplified=True) for ir in forms] == [[], []]
        for ir in (source, *forms):
            variables, held = dict(program.variables), {}
            for feeds in runs(program)[:2]:
                expected = program.run(feeds, variables)
                assert_equal(interpret(ir, feeds, held), expected, f"seed {seed}\n{program}")


def assert_is_caught():
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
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


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        check_natively(number)
    print("no mismatch")
