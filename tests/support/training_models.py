"""Small models and data for the training tests."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import benday


def weight(builder, random, name, *shape, dtype=np.float32):
    return builder.weight(name, (random.normal(size=shape) / np.sqrt(shape[-1])).astype(dtype))


def perceptron(dtype=np.float32, dropout=0.0, batch_norm=False, rows="rows", seed=0):
    """x [rows, 6] to logits [rows, 3], with the weights `first.*` and `second.*`."""
    builder, random = benday.Builder(opset=17), np.random.default_rng(seed)
    op, x = builder.op, builder.input("x", dtype, [rows, 6])
    matrix = weight(builder, random, "first.weight", 8, 6, dtype=dtype)
    hidden = op.Gemm(x, matrix, weight(builder, random, "first.bias", 8, dtype=dtype), transB=1)
    if batch_norm:
        firsts = {"scale": 1.5, "shift": 0.1, "mean": 0.2, "variance": 2}
        stored = [builder.weight(f"norm.{n}", np.full(8, v, dtype)) for n, v in firsts.items()]
        hidden = op.BatchNormalization(hidden, *stored)
    hidden = op.Tanh(hidden)
    if dropout:
        hidden = op.Dropout(hidden, np.float32(dropout))
    builder.output(hidden, "hidden")
    builder.output(
        op.MatMul(hidden, weight(builder, random, "second.weight", 8, 3, dtype=dtype)), "logits"
    )
    return builder.model


def batch(rows=12, seed=0, dtype=np.float32):
    x = np.random.default_rng(seed).normal(size=(rows, 6)).astype(dtype)
    return {"x": x, "labels": x[:, :3].argmax(1)}


def trainer(optimizer=None, model=None, **settings):
    settings = {"threads": 1, "loss": benday.CrossEntropy("logits", "labels"), **settings}
    optimizer = optimizer or benday.Adam(lr=0.01)
    return benday.TrainingSession(model or perceptron(), optimizer=optimizer, **settings)


def by_hand(weights, feeds):
    """The perceptron's cross entropy and its gradients, in float64."""
    w = {name: value.astype(np.float64) for name, value in weights.items()}
    x, labels = feeds["x"].astype(np.float64), feeds["labels"]
    hidden = np.tanh(x @ w["first.weight"].T + w["first.bias"])
    chances = np.exp(hidden @ w["second.weight"])
    chances /= chances.sum(1, keepdims=True)
    outer = (chances - np.eye(3)[labels]) / len(x)
    inner = outer @ w["second.weight"].T * (1 - hidden**2)
    gradients = {
        "first.weight": inner.T @ x,
        "first.bias": inner.sum(0),
        "second.weight": hidden.T @ outer,
    }
    return -np.log(chances[np.arange(len(x)), labels]).mean(), gradients


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, tolerance, tolerance, err_msg=name)


def assert_same_bits(found, expected):
    assert {n: x.tobytes() for n, x in found.items()} == {
        n: x.tobytes() for n, x in expected.items()
    }


def mpiexec(ranks, *arguments, options=()):
    """Run Python on each rank, with the launcher of the `mpich` wheel. A hang ends the job."""
    launcher = Path(sys.executable).with_name("mpiexec")
    command = [launcher, *options, "-n", str(ranks), sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)
