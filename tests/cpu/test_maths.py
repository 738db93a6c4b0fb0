import itertools
import math

import numpy as np
import pytest

from benday.cpu.codegen import maths
from lanes import assert_same, mapped, plain_target

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UNARY = {
    "exp": (np.exp, 3),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 3),
    "sigmoid": (lambda x: np.exp(-np.logaddexp(0, -x)), 4),
    "erf": (np.vectorize(math.erf), 7),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
}
"""Each function's meaning and its largest error in units of the last place."""
BINARY = {"pow": (np.power, 0.6), "atan2": (np.arctan2, 3)}
TARGETS = pytest.mark.parametrize("target", [None, plain_target()], ids=["host", "plain"])

_SIZES = [0, 1e-45, 1e-39, 1e-20, 0.5, 1, 2, 2.5, 3, 88.72, 88.73, 104, 1e4, 2**24 - 1, 3e38]
SPECIAL = np.float32([np.nan, np.inf, -np.inf, *_SIZES, *-np.float32(_SIZES)])


def samples(seed=0):
    random = np.random.default_rng(seed)
    patterns = random.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    ranges = [random.uniform(-size, size, 50_000) for size in (1, 5, 110, 6e5)]
    zeros_of_sines = np.arange(1, 340_000, 3) * (np.pi / 2)
    return np.concatenate([SPECIAL, patterns, *ranges, zeros_of_sines], dtype=np.float32)


def assert_within(actual, exact, ulps):
    nearest = exact.astype(np.float32)
    special = ~np.isfinite(nearest) | (exact == 0)
    assert_same(actual[special], nearest[special])
    errors = np.abs(actual - exact)[~special] / np.spacing(np.abs(nearest[~special]))
    assert errors.max() <= ulps, exact[~special][errors.argmax()]


def evaluate(name, *arrays, **options):
    function = getattr(maths, name)
    return mapped(lambda *values: [function(*values)], arrays, [arrays[0].dtype], **options)[0]


@TARGETS
@pytest.mark.parametrize("name", UNARY)
def test_error_of_unary_functions(name, target):
    (meaning, ulps), x = UNARY[name], samples()
    assert_within(evaluate(name, x, target=target), meaning(x.astype(np.float64)), ulps)


@TARGETS
@pytest.mark.parametrize("name", BINARY)
def test_error_of_binary_functions(name, target):
    (meaning, ulps), random = BINARY[name], np.random.default_rng(1)
    pairs = np.float32(list(itertools.product(SPECIAL, SPECIAL))).T
    near_one = random.normal([[1], [0]], [[1e-3], [3e4]], (2, 20_000))
    whole = random.normal(0, 9, (2, 20_000)).round()
    left, right = np.hstack([pairs, near_one, whole, [samples(2), samples(3)]], dtype=np.float32)
    # A signalling NaN does not stay one on its way to the float64 meaning.
    exact = meaning(left.astype(np.float64), right.astype(np.float64))
    assert_within(evaluate(name, left, right, target=target), exact, ulps)


def test_the_short_exponential_gives_the_same_bits():
    x = -np.abs(samples())
    assert_same(evaluate("exp_of_nonpositive", x), evaluate("exp", x))


@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid"])
def test_bounded_functions_reach_their_bound_and_stay_within_it(name):
    x = np.abs(samples())
    y = evaluate(name, x)
    assert np.nanmax(y) == 1
    assert (y[x > 18] == 1).all()
