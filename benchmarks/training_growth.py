"""How the cost of a training step grows with lengths, pieces and tables."""

import functools

import numpy as np

import benday
from benchmarks.growing_problems import PROBLEMS, check_gradients
from benchmarks.scaling import axis


def stepping(build, size, settings):
    model, feeds = build(size)
    session = benday.TrainingSession(model, "loss", benday.SGD(1e-4), threads=settings.threads)
    session.compile({name: feed.shape for name, feed in feeds.items()})
    return functools.partial(session.step, feeds), lambda _: check_gradients(model, feeds, session)


for name, (build, usual) in PROBLEMS.items():
    axis(name, usual)(functools.partial(stepping, build))


@axis("put-in-a-variable", 100_000)
def putting(rows, settings):
    ir = benday.Ir()
    table, ids = ir.main.variable("table", np.zeros((rows, 32), np.float32)), np.arange(64) * 99
    places = ir.main.input("ids", "int64", [64])
    benday.ops.put(table, places, ir.main.constant(1, "float32"), reduction="add", inplace=True)
    ir.main.outputs = [benday.ops.take(table, places, checked=False)]
    session = benday.InferenceSession(ir, threads=settings.threads)
    session.run(None, {"ids": ids})
    return lambda: session.run(None, {"ids": ids}), lambda x: np.testing.assert_equal(x[0], 2)
