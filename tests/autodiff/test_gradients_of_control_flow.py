import numpy as np
import pytest

import benday
from benday import ops
from benday.autodiff import loops
from differences import by_numpy, check_gradients, natively
from reference import interpret
from small_graphs import graph, repeat

X, W = np.array([0.3, -0.7, 0.5]), np.array([0.9, 0.4, -1.1])


def called_twice(x, w, n):
    body = graph("f", [x], lambda a: [ops.tanh(a * w), a, a, ops.cast(a, "int32")])
    first = ops.call(body, x)
    return [*first[:3], ops.call(body, first[0])[0]]


def written_in_place(x, w, n):
    def body(a, b):
        ops.mul(a, ops.sin(b), inplace=True)
        return [a, ops.exp(a), b]

    return ops.call(graph("f", [x, w], body), x, w)


def branches(x, w, n):
    then = graph("then", [x], lambda a: [ops.exp(a * w), a])
    otherwise = graph("else", [x], lambda a: [a * a, a.graph.zeros(a.dtype, a.shape)])
    return ops.cond(n > 2, then, otherwise, x)


def recurrence(trip, going, a, w):
    return [going, ops.tanh(a * w + ops.cast(trip, a.dtype) * 0.1) + a * 0.5]


def stacking(x, w, n):
    return repeat(lambda *state: [*recurrence(*state, w), state[2] * w, state[2]], [x], 4)


def swapped_and_delayed(x, w, n):
    zeros = x.graph.zeros(x.dtype, x.shape)
    return repeat(lambda _, going, a, b, c: [going, b, c * w, ops.sin(a)], [x, zeros, w], 5)[:1]


def early_exit(x, w, n):
    return repeat(lambda trip, _, a: [trip < n - 1, ops.sin(a) * w, a * a], [x], 6, condition=n > 0)


def counted_at_run_time(x, w, n):
    return repeat(lambda *state: recurrence(*state, w), [x], n)


def until_done(x, w, n):
    return repeat(lambda trip, _, a: recurrence(trip, trip < n, a, w), [x])


def nested(x, w, n):
    def outer(trip, going, a):
        (inner,) = repeat(lambda *state: recurrence(*state, w), [a], trip + n)
        return [going, branches(inner, w, trip + 1)[0], inner]

    return repeat(outer, [x], 3)


def gathered_rows(x, w, n):
    return repeat(lambda trip, going, a: [going, ops.sin(a * ops.take(w, trip))], [x], 3)


PROGRAMS = [
    called_twice,
    written_in_place,
    branches,
    stacking,
    swapped_and_delayed,
    early_exit,
    counted_at_run_time,
    until_done,
    nested,
    gathered_rows,
]


@pytest.mark.parametrize("n", [0, 3])
@pytest.mark.parametrize("program", PROGRAMS)
def test_gradient(program, n):
    check_gradients(program, X, W, n, shapes=[["length"], ["length"], []])


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradient_in_native_code(program):
    check_gradients(program, X, W, 3, runner=natively)


@pytest.mark.parametrize("program", [p for p in PROGRAMS if p not in (nested, until_done)])
def test_gradient_of_gradient(program):
    check_gradients(program, X, W, 3, order=2)


@pytest.mark.parametrize("trips", [1, 3, 4, 9, 10, 23])
def test_trips_that_fill_blocks_and_checkpoints(trips, monkeypatch):
    monkeypatch.setattr(loops, "_LONGEST_BLOCK", 3)

    def undamped(x, w, n):
        def step(trip, going, a):
            return [going, a + 0.1 * ops.sin(a * w + ops.cast(trip, a.dtype))]

        return repeat(step, [x], n)

    check_gradients(undamped, X, W, trips)


@pytest.mark.parametrize("runner", [by_numpy, natively])
@pytest.mark.parametrize(("trips", "condition"), [(0, True), (4, False)])
def test_no_trips_pass_the_gradient_through(trips, condition, runner):
    ir = benday.Ir()
    x = ir.main.input("x", "float32", (3,))
    final, _ = repeat(lambda _, going, a: [going, a * 2, a], [x], trips, condition=condition)
    ir.main.outputs = benday.grad(final, [x])
    assert runner(ir)({"x": np.float32([1, 2, 3])})[0].tolist() == [1, 1, 1]


def test_a_carried_value_that_the_loss_ignores_adds_no_nan():
    ir = benday.Ir()
    x = ir.main.input("x", "float64", (1,))
    used, _ = repeat(lambda _, going, a, b: [going, a * 2, ops.sqrt(a * 0)], [x, x], 3)
    ir.main.outputs = benday.grad(used, [x])
    assert interpret(ir, {"x": np.ones(1)})[0] == [8]


def test_the_forward_loop_runs_once_and_a_body_is_differentiated_once():
    ir = check_gradients(stacking, X, W, 0)
    assert [op.type for op in ir.main.ops].count("Loop") == 2
    ir = benday.Ir()
    x = ir.main.input("x", "float32", (2,))
    body = graph("f", [x], lambda a: [ops.sin(a)])
    benday.grad(ops.call(body, *ops.call(body, x)), [x])
    assert sum("backward" in name for name in ir.graphs) == 1
