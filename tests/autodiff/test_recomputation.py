import re

import numpy as np
import pytest

import benday
from training_models import assert_close, weight

ROWS, WIDTH, LAYERS = 256, 16, 10
FEEDS = {"x": np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)}


def blocks(layers):
    builder, random = benday.Builder(opset=20), np.random.default_rng(0)
    op, x = builder.op, builder.input("x", np.float32, ["rows", WIDTH])
    for layer in range(layers):
        normal = op.LayerNormalization(x, weight(builder, random, f"gain{layer}", WIDTH))
        wide = op.Gelu(op.MatMul(normal, weight(builder, random, f"up{layer}", WIDTH, 4 * WIDTH)))
        narrow = op.MatMul(wide, weight(builder, random, f"down{layer}", 4 * WIDTH, WIDTH))
        x = op.Add(x, op.Dropout(narrow, np.float32(0.25)))
    builder.output(op.ReduceMean(op.Mul(x, x)), "loss")
    return builder.model


def session(layers=LAYERS, **settings):
    return benday.TrainingSession(blocks(layers), "loss", benday.SGD(0.01), threads=1, **settings)


def arena(each, rows=ROWS):
    return each.compile({"x": (rows, WIDTH)}).memory.arena_bytes


def test_cheap_values_are_not_stored():
    """A layer keeps its centred input, both products' inputs, GELU's input and a mask of bytes."""
    layer = (arena(session(5)) - arena(session(3))) / 2
    assert layer <= ROWS * (4 * WIDTH * (1 + 1 + 4 + 4) + WIDTH + 4 * 4)


def test_a_slice_does_not_keep_the_rest_of_a_product():
    def gates(layers):
        builder, random = benday.Builder(opset=20), np.random.default_rng(0)
        op, x = builder.op, builder.input("x", np.float32, ["rows", WIDTH])
        for layer in range(layers):
            joint = op.MatMul(x, weight(builder, random, f"joint{layer}", WIDTH, 8 * WIDTH))
            parts = op.Split(joint, axis=1, num_outputs=8)
            last = op.MatMul(parts[0], weight(builder, random, f"last{layer}", WIDTH, WIDTH))
            x = op.Mean(last, *parts[1:])
        builder.output(op.ReduceMean(op.Mul(x, x)), "loss")
        return benday.TrainingSession(builder.model, "loss", benday.SGD(0.01), threads=1)

    assert (arena(gates(5)) - arena(gates(3))) / 2 <= ROWS * 4 * WIDTH * 2.5
    trainer = gates(1)
    joint, last = trainer.weights().values()
    first, *rest = np.split(FEEDS["x"] @ joint, 8, 1)
    expected = first.T @ (first @ last + sum(rest)) / (32 * ROWS * WIDTH)
    np.testing.assert_allclose(trainer.gradients(FEEDS)["last0"], expected, 1e-4, 1e-8)


def test_a_limit_is_met_with_the_same_gradients():
    free = session()
    limit = arena(free) // 2
    limited = session(memory_limit=limit, options=benday.Options(poison=True))
    small = {"x": FEEDS["x"][:8]}
    for feeds in (small, FEEDS):
        assert limited.step(feeds) == pytest.approx(free.step(feeds), 1e-6)
        assert limited.program.memory.arena_bytes <= limit
    assert_close(limited.weights(), free.weights(), 1e-6)
    products = [sum(x.flops for x in each.program.kernels) for each in (limited, free)]
    assert products[1] < products[0] < products[1] * 4 / 3


def test_a_refusal_gives_a_limit_that_works():
    with pytest.raises(benday.InputError, match="smallest plan") as refusal:
        arena(session(4, memory_limit=1000))
    smallest = int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])
    assert arena(session(4, memory_limit=smallest)) <= smallest < arena(session(4))
