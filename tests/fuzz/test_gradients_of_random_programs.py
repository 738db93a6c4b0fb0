"""Gradients of random programs with views, writes and control flow, against a NumPy model."""

import numpy as np
import pytest

import benday
from differences import by_numpy, natively
from random_programs import generate

STEP = 1e-6


def check(seed, runner):
    program, random = generate(seed, smooth=True), np.random.default_rng(seed)
    ir = program.build()
    seeds = [random.normal(size=np.shape(output)) for output in program.run()]
    given = {**program.feeds, **program.variables}
    names = [name for name, value in given.items() if np.asarray(value).dtype == np.float64]
    ir.main.outputs = benday.grad(list(ir.main.outputs), [ir.main[x] for x in names], seeds)

    def loss(name, change):
        moved = {**given, name: given[name] + change}
        feeds = {name: moved[name] for name in program.feeds}
        outputs = program.run(feeds, {name: np.array(moved[name]) for name in program.variables})
        return sum((output * seed).sum() for output, seed in zip(outputs, seeds, strict=True))

    for name, gradient in zip(names, runner(ir)(program.feeds), strict=True):
        direction = random.normal(size=gradient.shape)
        expected = (loss(name, STEP * direction) - loss(name, -STEP * direction)) / (2 * STEP)
        np.testing.assert_allclose(
            (gradient * direction).sum(), expected, 1e-5, 1e-6, err_msg=f"{name} in\n{program}"
        )


@pytest.mark.parametrize("seed", range(100))
def test_graph(seed):
    check(seed, by_numpy)


@pytest.mark.parametrize("seed", range(100, 108))
def test_native_code(seed):
    check(seed, natively)
