"""Gradients checked against central differences in float64."""

import numpy as np

import benday
from benday import ops
from reference import interpret

STEP = 1e-6


def natively(ir):
    session = benday.InferenceSession(ir, threads=1, options=benday.Options(poison=True))
    return lambda feeds: session.run(None, feeds)


def by_numpy(ir):
    return lambda feeds: interpret(ir, feeds)


def project(results, random):
    """A scalar that changes with every element of every result."""
    total = 0
    for result in results:
        count = ops.reshape(ops.iota(result.graph, result.size, "float64"), result.shape)
        weights = ops.sin(count * random.uniform(1, 2) + random.uniform(1, 2))
        total = ops.reduce_sum(ops.cast(result, "float64") * weights) + total
    return total


def check_gradients(function, *arrays, order=1, shapes=None, runner=by_numpy):
    """`function` maps one tensor for each array to one tensor or several."""
    ir, random = benday.Ir(), np.random.default_rng(0)
    feeds = {f"x{index}": np.asarray(array) for index, array in enumerate(arrays)}
    shapes = shapes or [array.shape for array in feeds.values()]
    inputs = [ir.main.input(n, feeds[n].dtype, s) for n, s in zip(feeds, shapes, strict=True)]
    with ir.main:
        results = function(*inputs)
    wrt = [tensor for tensor in inputs if tensor.dtype == np.float64]
    results = [results] if isinstance(results, benday.Tensor) else results
    for _ in range(order):
        loss = project(results, random)
        results = benday.grad(loss, wrt)
    compare(ir, loss, wrt, results, feeds, runner)
    return ir


def compare(ir, loss, wrt, gradients, feeds, runner=by_numpy):
    """Along random directions, which no wrong element of a gradient is orthogonal to."""
    ir.main.outputs = gradients
    random = np.random.default_rng(1)
    for tensor, gradient in zip(wrt, runner(ir)(feeds), strict=True):
        value = feeds[tensor.name]
        assert gradient.shape == value.shape
        for direction in random.normal(size=(2, *value.shape)):
            moved = [{**feeds, tensor.name: value + step * direction} for step in (STEP, -STEP)]
            ahead, behind = (interpret(ir, each, outputs=[loss])[0] for each in moved)
            expected = (ahead - behind) / (2 * STEP)
            np.testing.assert_allclose((gradient * direction).sum(), expected, 2e-6, 2e-7)
