"""Any call of an op gives a `benday.Error`, or native code that agrees with its NumPy meaning.

For a longer hunt: PYTHONPATH=tests/support python tests/fuzz/test_fuzzed_ops.py FIRST COUNT
"""

import collections
import inspect
import random
import sys

import numpy as np
import pytest

import benday
from benday import ops
from hunting import fenced, hunt, outcomes
from reference import interpret

FUNCTIONS = [name for name in ops.__all__ if name not in ("call", "cond", "loop")]
# Element-wise functions share their checks, and the others have arguments to get wrong.
WEIGHTS = [1 if getattr(ops, name).__module__.endswith("elementwise") else 6 for name in FUNCTIONS]
TYPES = ["float32"] * 6 + ["float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"]

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


class Arguments:
    """Arguments of the right Python types, whose values nearly fit together."""

    def __init__(self, chance):
        self.chance, self.ir, self.feeds = chance, benday.Ir(), {}
        self.shape = chance.choices([0, 1, 1, 2, 2, 2, 3, 3, 4, 5], k=chance.randrange(5))
        if self.shape and chance.random() < 0.4:
            # Whole vectors and a remainder.
            self.shape[chance.randrange(len(self.shape))] = chance.choice([9, 17, 18, 31, 33])
        self.dtype, self.length = chance.choice(TYPES), chance.randint(0, len(self.shape))

    def usually(self, usual, others):
        return usual if self.chance.random() < 0.8 else self.chance.choice(others)

    def number(self):
        return self.usually(self.chance.choice([0, 1, 1, 2]), [-5, -2, -1, -1, 3, 4, 9])

    def numbers(self):
        return [self.number() for _ in range(self.usually(self.length, range(5)))]

    def tensor(self, dtype=None):
        shape = [self.usually(extent, range(4)) for extent in self.shape]
        shape = shape[self.usually(0, range(4)) :]
        values = np.random.default_rng(self.chance.getrandbits(32)).integers(-2, 3, shape)
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(values).astype(self.usually(dtype or self.dtype, TYPES))
        return self.ir.main.input(name, self.feeds[name].dtype, shape)

    def value(self, name, annotation):
        chance = self.chance
        if "Tensor" in annotation or name in ("left", "right"):
            dtype = {"indices": "int64", "key": "int64", "condition": "bool"}.get(name)
            if "Sequence" in annotation:
                return [self.tensor(dtype) for _ in range(chance.randrange(4))]
            return self.tensor(dtype)
        if name == "pads":
            return [(low, self.number()) for low in self.numbers()]
        if name == "follows":
            return [chance.choice([None, axis, self.number()]) for axis in range(len(self.shape))]
        if annotation == "Axes" or "[" in annotation:
            return self.numbers()
        named = {"dtype": TYPES, "graph": [self.ir.main], "reduction": ["none", "add", "max", ""]}
        flag = [True, False] if annotation == "bool" else None
        return chance.choice(named.get(name) or flag or [self.number()])

    def call(self, function):
        if "conv" in function.__name__:
            self.length = max(len(self.shape) - 2, 0)
        given = {
            name: self.value(name, str(parameter.annotation))
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.default is parameter.empty or self.chance.random() < 0.5
        }
        results = function(**given)
        self.ir.main.outputs = results if isinstance(results, list | tuple) else [results]


def attempt(seed):
    chance = random.Random(seed)
    (name,), arguments = chance.choices(FUNCTIONS, WEIGHTS), Arguments(chance)
    try:
        arguments.call(getattr(ops, name))
    except benday.Error:
        return "refused"
    feeds = {key: fenced(array, seed % 2) for key, array in arguments.feeds.items()}
    session = benday.InferenceSession(arguments.ir, options=benday.Options(poison=True))
    try:
        results = session.run(None, feeds)
    except benday.InputError:
        # A graph that could be built fails only on values that its meaning refuses too.
        with pytest.raises(benday.InputError):
            interpret(arguments.ir, feeds)
        return "refused"
    try:
        meant = interpret(arguments.ir, feeds)
    except benday.InputError:
        # Native code need not report an index into an empty axis if it is unchecked or idle.
        assert not feeds["x0"].size and not results[0].any(), name
        return "ran"
    for actual, expected in zip(results, meant, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        tolerance = 10 * np.finfo(actual.dtype).eps if actual.dtype.kind == "f" else 0
        assert np.allclose(actual, expected, tolerance, tolerance, equal_nan=True), name
    return "ran"


def test_calls_of_ops_are_right_or_refused():
    found = dict(outcomes(attempt, range(1000), seconds=10))
    assert {seed: text for seed, text in found.items() if text.startswith("FAULT")} == {}
    counts = collections.Counter(found.values())
    assert counts["ran"] > 300 and counts["refused"] > 300


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.narrow(x, 0, -1, 1), "has no 1 element"),
        (lambda x: ops.narrow(x, 0, 2, 3), "has no 3 element"),
        (lambda x: ops.narrow(x, 0, 2, -1), "has no -1 element"),
        (lambda x: ops.pad(x, [0], [9], interior=[-1]), "cannot be negative"),
        (lambda x: ops.cumsum(x > 0), "takes numbers"),
        (lambda x: ops.gather(x, [], [1], [4]), "names an axis"),
        (lambda x: ops.gather(x, [], [0], [4, -1]), "is no shape"),
        (lambda x: x.graph.ir.dimension("n", example=0), "no example"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(benday.ModelError, match=message):
        call(benday.Ir().main.input("x", "float32", [4]))


def test_a_range_of_an_open_size_is_checked_for_each_feed():
    ir = benday.Ir()
    x = ir.main.input("x", "int64", [ir.dimension("n", example=50)])
    ir.main.outputs = [ops.narrow(x, 0, 38, 2)]
    session = benday.InferenceSession(ir)
    assert session.run(None, {"x": np.arange(40)})[0].tolist() == [38, 39]
    with pytest.raises(benday.InputError, match="'x'"):
        session.run(None, {"x": np.arange(39)})


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    sys.exit(hunt(attempt, range(first, first + count), seconds=10))
