"""The gradients of random ONNX graphs agree with finite differences, and none is refused.

For a longer hunt:
PYTHONPATH=tests/support python tests/fuzz/test_gradients_of_random_graphs.py FIRST COUNT
"""

import collections
import contextlib
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import benday
from benday.ir.primitive import PRIMITIVES
from graph_recipes import CONVEX_OR_CONCAVE, RECIPES
from hunting import hunt
from random_graphs import RandomGraph, model_of
from reference import interpret

NAMES = list(RECIPES)
STEP = 1e-6
TOLERANCES = {np.float64: 2e-6, np.float32: 5e-4}
"""Of the sum of the terms' magnitudes in a directional derivative, plus 1."""
OPTIONS = benday.Options(poison=True, cache=False)


def generate(seed):
    """A graph, and whether it sits on a corner. Consecutive seeds go through all the recipes."""
    graph = RandomGraph(seed)
    name = NAMES[seed % len(NAMES)]
    on_a_corner = name in CONVEX_OR_CONCAVE and graph.maybe()
    if on_a_corner:
        graph.ties, names = [0, 0.5, -0.5], [name]
    else:
        names = graph.choices(NAMES, k=graph.randrange(4))
        names.insert(graph.randint(0, len(names)), name)
    for each in names:
        graph.grow(RECIPES[each])
    if not graph.results:
        graph.grow(RECIPES["Mul"])
    graph.finish(positive=on_a_corner)
    return graph, on_a_corner


def gradients_of(graph, wrt, dtype):
    """From a session, in which some sources are stored and some sizes are open."""
    sources = {name: x.astype(dtype) for name, x in graph.sources.items()}
    stored = {name: x for name, x in sources.items() if graph.maybe(0.3)}
    feeds = {name: x for name, x in sources.items() if name not in stored} | graph.fed
    sizes = sorted({n for x in feeds.values() for n in x.shape})
    open_sizes = [n for n in sizes if graph.maybe(0.7)] if graph.maybe() else []
    model = model_of(graph.nodes, feeds, stored | graph.settings, ["loss"], open_sizes)
    session = benday.TrainingSession(model, "loss", dropout=False, threads=1, options=OPTIONS)
    if open_sizes and graph.maybe():
        # A program for other sizes, if the graph has one, must serve these or be passed over.
        others = {
            name: np.zeros([n + 2 * (n in open_sizes) for n in x.shape], x.dtype)
            for name, x in feeds.items()
        }
        with contextlib.suppress(benday.Error):
            session.gradients(others, wrt)
    return session.gradients(feeds, wrt)


def loss_function(graph):
    """The float64 loss as a function of the sources, and who computes it.

    That is the `onnx` package's evaluator, unless it fails on this graph, rounds to float32 or has
    another meaning for a node. Then it is the NumPy meaning of the imported primitives.
    """
    feeds = graph.sources | graph.fed
    model = model_of(graph.nodes, feeds, graph.settings, ["loss"])
    ir = benday.load(model, examples=feeds)

    def by_primitives(sources):
        return float(interpret(ir, feeds | sources)[0])

    def by_onnx(sources):
        return float(evaluator.run(None, feeds | sources)[0])

    with contextlib.suppress(Exception):
        evaluator = ReferenceEvaluator(model)
        if np.isclose(by_onnx({}), by_primitives({}), 1e-12, 1e-12):
            nearby = {name: x * (1 + STEP) for name, x in graph.sources.items()}
            if np.isclose(by_onnx(nearby), by_primitives(nearby), 1e-12, 1e-12):
                return by_onnx, "onnx"
    return by_primitives, "primitives"


def directions(graph, wrt, on_a_corner):
    if graph.ties and not on_a_corner:
        # Equal elements move together and zeros stay, so the loss is smooth along these.
        for rate, phase in graph.numbers.uniform(1, 9, (3, 2)):
            yield {name: x * np.sin(rate * x + phase) for name, x in graph.sources.items()}
        return
    for name in wrt * (8 if on_a_corner else 1):
        shape = graph.sources[name].shape
        # Moving few elements keeps the interval between the two slopes of a corner narrow.
        moved = graph.numbers.random(shape) < (graph.choice([0.1, 1]) if on_a_corner else 1)
        yield {name: graph.numbers.normal(size=shape) * moved}


def slopes(loss, sources, direction):
    """The derivatives from behind and from ahead, each to second order."""
    far_behind, behind, here, ahead, far_ahead = (
        loss({name: sources[name] + n * STEP * d for name, d in direction.items()})
        for n in range(-2, 3)
    )
    sides = 3 * here - 4 * behind + far_behind, 4 * ahead - 3 * here - far_ahead
    return sorted(side / (2 * STEP) for side in sides)


def check(graph, on_a_corner):
    """The outcome: how the graph was compared. A wrong gradient or a refusal raises."""
    dtype = graph.choice(list(TOLERANCES))
    wrt = [name for name in graph.sources if graph.ties or graph.maybe(0.8)] or list(graph.sources)
    found = gradients_of(graph, wrt, dtype)
    for name in wrt:
        assert (found[name].dtype, found[name].shape) == (dtype, graph.sources[name].shape), name
        assert np.isfinite(found[name]).all(), f"the gradient of {name} is not finite"
    loss, evaluator = loss_function(graph)
    outcome = f"differences-of-{evaluator}"
    for direction in directions(graph, wrt, on_a_corner):
        terms = np.concatenate([np.ravel(found[name] * d) for name, d in direction.items()])
        slack = TOLERANCES[dtype] * (abs(terms).sum() + 1)
        low, high = slopes(loss, graph.sources, direction)
        if high - low > slack:
            outcome = "subgradient" if on_a_corner else "uncompared"
            if not on_a_corner:
                continue
        assert low - slack <= terms.sum() <= high + slack, (
            f"{dtype.__name__} {list(direction)}: {terms.sum()} is not from {low} to {high}"
        )
    return outcome if any(x.any() for x in found.values()) else "all-zero"


def attempt(seed):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return check(*generate(seed))


@pytest.mark.whole
def test_a_graph_for_each_recipe():
    tally = collections.Counter()
    for seed in range(len(NAMES)):
        try:
            tally[attempt(seed)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert tally["uncompared"] <= 2 and tally["all-zero"] < 0.2 * len(NAMES), tally
    assert tally["differences-of-onnx"] > 0.4 * len(NAMES) and tally["subgradient"], tally


def test_every_operator_with_a_gradient_has_a_recipe():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    # Those of ai.onnx.ml are in test_classical_operators.py.
    listed = set(
        re.findall(r"^\| (?!ai.onnx.ml)(?:\S+\.)?(\w+) \|.*\| yes \|$", page, re.MULTILINE)
    )
    # Differences say nothing of a straight-through gradient: see test_quantized_gradients.py.
    quantized = {name for name in listed if re.search("uantize|QLinear|Integer", name)}
    sequences = {name for name in listed if "Sequence" in name}
    # Only a training session takes the gradient of these: see test_host_operators.py.
    hosted = {"Compress", "Det", "Unique"}
    assert len(listed) > 100
    assert listed - quantized - sequences - hosted - {"Scatter", "Upsample"} <= set(RECIPES)


def refused(*operands, **attributes):
    raise benday.UnsupportedError("planted")


@pytest.mark.parametrize(
    ("name", "rule", "caught"),
    [
        ("Tanh", lambda g, y, x: (g * (1 - 0.99 * y * y),), AssertionError),
        ("Transpose", lambda g, y, x, order: (benday.ops.reshape(g, x.shape),), AssertionError),
        # Right everywhere but at ties, where each element takes the whole gradient.
        ("ReduceMax", lambda g, y, x, **_: (benday.ops.where(x >= y, g, 0),), AssertionError),
        ("Concat", refused, benday.UnsupportedError),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, name, rule, caught):
    monkeypatch.setattr(PRIMITIVES[name], "gradient_rule", rule)
    with pytest.raises(caught, match=r"is not from|planted"):
        for turn in range(20):
            attempt(NAMES.index(name) + turn * len(NAMES))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    sys.exit(hunt(attempt, range(first, first + count), seconds=60))
