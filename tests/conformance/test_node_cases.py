"""Every node case of the onnx package, through a session, at the case's own tolerance."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

import benday
from node_cases import as_value, feeds_of, node_cases
from sampling import sampled

SHARDS = 32
GROUPS = tomllib.loads(Path(__file__).with_name("known_failures.toml").read_text())["failures"]
KNOWN = {name: group for group in GROUPS for name in group["cases"]}
OUTCOMES = {"refused": benday.UnsupportedError, "differs": AssertionError}


def compare(actual, expected, rtol, atol):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert isinstance(actual, list)
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            compare(*pair, rtol, atol)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biuO":
            np.testing.assert_array_equal(actual, expected)
            return
        if expected.dtype.name == "bfloat16":
            # Two units in the last place, as onnx's own runner allows.
            rtol = max(rtol, 2**-6)
        if expected.dtype.type.__module__ != "numpy":
            actual, expected = actual.astype(np.float32), expected.astype(np.float32)
        np.testing.assert_allclose(actual, expected, rtol, atol)


def failure_of(case):
    try:
        options = benday.Options(poison=True, cache=False)
        session = benday.InferenceSession(case.model, threads=1, options=options, seed=0)
        for inputs, outputs in case.data_sets:
            actual = session.run(None, feeds_of(case, inputs))
            compare(actual, as_value(list(outputs)), case.rtol, case.atol)
    except Exception as error:
        return error
    return None


@pytest.mark.parametrize("shard", sampled(range(SHARDS), 2))
def test_exactly_the_known_cases_fail(shard):
    cases, surprises = node_cases(), []
    for name in sorted(cases)[shard::SHARDS]:
        failure = failure_of(cases[name])
        if name in KNOWN and failure is None:
            surprises.append(f"{name} passes: take it off the list of known failures")
        elif not isinstance(
            failure, OUTCOMES[KNOWN[name]["outcome"]] if name in KNOWN else type(None)
        ):
            surprises.append(f"{name}: {type(failure).__name__}: {failure}")
    assert not surprises, "\n\n".join(surprises)


def test_at_least_96_percent_pass():
    assert KNOWN.keys() <= node_cases().keys()
    assert len(KNOWN) <= 0.04 * len(node_cases())
