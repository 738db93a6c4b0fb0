"""Functions, branches and loops as ONNX Script writes them, against the same in PyTorch."""

import numpy as np
import pytest
import torch
from batches import peer
from onnxscript import FLOAT, INT64, script
from onnxscript import opset21 as op

import benday

Rows = FLOAT["batch", 4]


@script()
def scaled_softmax(x, axis: int, scale: float = 1.0):
    return op.Softmax(x * scale, axis=axis)


@script()
def gated(x, gate, axis: int):
    return scaled_softmax(gate, axis=axis, scale=0.5) * op.Tanh(x)


@script()
def nested_functions(x: Rows, w: FLOAT[4, 4]) -> Rows:
    hidden = gated(op.MatMul(x, w), x, axis=0)
    return gated(hidden, op.MatMul(hidden, w), axis=1)


def nested_functions_in_pytorch(x, w):
    hidden = (0.5 * x).softmax(0) * (x @ w).tanh()
    return (0.5 * hidden @ w).softmax(1) * hidden.tanh()


@script()
def branch(x: Rows, w: FLOAT[4, 4]) -> Rows:
    if op.ReduceSum(x, keepdims=0) > 0.0:
        y = op.Sigmoid(op.MatMul(x, w))
    else:
        y = x * op.ReduceMax(w, keepdims=0)
    return y


def branch_in_pytorch(x, w):
    return (x @ w).sigmoid() if x.sum() > 0 else x * w.max()


@script()
def loop_over_rows(x: Rows, w: FLOAT[4, 4]) -> FLOAT[4]:
    state = op.Identity(w[0])
    for row in range(op.Shape(x)[0]):
        state = op.Tanh(op.MatMul(state, w) + op.Gather(x, row))
    return state


def loop_over_rows_in_pytorch(x, w):
    state = w[0]
    for row in x:
        state = (state @ w + row).tanh()
    return state


@script()
def loop_with_break(x: Rows, w: FLOAT[4, 4]) -> Rows:
    y = op.Identity(x)
    for _turn in range(10):
        y = y * 2.0 + op.Tanh(op.MatMul(y, w))
        large = op.ReduceMax(op.Abs(y), keepdims=0) > 20.0
        if large:
            break
    return y


def loop_with_break_in_pytorch(x, w):
    for _ in range(10):
        x = x * 2 + (x @ w).tanh()
        if x.abs().max() > 20:
            break
    return x


@script()
def while_loop(x: Rows, w: FLOAT[4, 4]) -> Rows:
    y = op.MatMul(x, w)
    large = op.ReduceMax(y, keepdims=0) > 1.0
    while large:
        y = y * 0.75 + op.Sin(y) * 0.125
        large = op.ReduceMax(y, keepdims=0) > 1.0
    return y


def while_loop_in_pytorch(x, w):
    y = x @ w
    while y.max() > 1:
        y = y * 0.75 + y.sin() * 0.125
    return y


@script()
def branch_in_loops(x: Rows, w: FLOAT[4, 4]) -> Rows:
    y = op.Identity(x)
    for outer in range(3):
        for inner in range(outer + 1):
            if op.Mod(op.Cast(inner, to=INT64.dtype), 2) == 0:
                y = op.Tanh(op.MatMul(y, w))
            else:
                y = gated(y, x, axis=1)
    return y


def branch_in_loops_in_pytorch(x, w):
    y = x
    for outer in range(3):
        for inner in range(outer + 1):
            y = (y @ w).tanh() if inner % 2 == 0 else (0.5 * x).softmax(1) * y.tanh()
    return y


PROGRAMS = pytest.mark.parametrize(
    ("program", "reference"),
    [
        pytest.param(program, reference, id=program.name)
        for program, reference in [
            (nested_functions, nested_functions_in_pytorch),
            (branch, branch_in_pytorch),
            (loop_over_rows, loop_over_rows_in_pytorch),
            (loop_with_break, loop_with_break_in_pytorch),
            (while_loop, while_loop_in_pytorch),
            (branch_in_loops, branch_in_loops_in_pytorch),
        ]
    ],
)


def all_feeds():
    random = np.random.default_rng(0)
    w = 0.5 * random.standard_normal((4, 4), np.float32)
    for rows in (3, 5, 1):
        x = random.standard_normal((rows, 4), np.float32)
        yield from ({"x": x, "w": w}, {"x": -x, "w": w})


@PROGRAMS
def test_a_script_gives_the_result_of_its_source(program, reference):
    model = program.to_model_proto()
    sessions = benday.InferenceSession(model), peer(model.SerializeToString())
    for feeds in all_feeds():
        expected = reference(*map(torch.tensor, feeds.values()))
        for session in sessions:
            np.testing.assert_allclose(session.run(None, feeds)[0], expected, rtol=1e-4, atol=1e-5)


@PROGRAMS
def test_a_script_has_the_gradients_of_its_source(program, reference):
    model = program.to_model_proto()
    loss = benday.MeanSquaredError(model.graph.output[0].name, "target")
    session = benday.TrainingSession(model, loss, benday.SGD())
    for feeds in all_feeds():
        inputs = [torch.tensor(feed, requires_grad=True) for feed in feeds.values()]
        result = reference(*inputs)
        expected = torch.autograd.grad((result - 1).square().mean(), inputs)
        target = np.ones(result.shape, np.float32)
        actual = session.gradients({**feeds, "target": target}, wrt=list(feeds))
        for name, gradient in zip(feeds, expected):
            np.testing.assert_allclose(actual[name], gradient, atol=1e-4 * gradient.abs().max())
