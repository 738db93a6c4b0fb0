"""A step's bytes, arithmetic and arena grow as its problem does."""

import numpy as np
import pytest

import benday
from benchmarks.growing_problems import PROBLEMS, check_gradients, floats, problem
from onnx_text import parse
from sampling import sampled
from small_graphs import repeat


def costs(model, feeds):
    session = benday.TrainingSession(model, "loss", benday.SGD(), threads=1)
    timings = session.profile(feeds, 1)
    spent = [sum(x.bytes for x in timings), sum(x.flops for x in timings)]
    return session, timings, [*spent, session.program.memory.arena_bytes]


@pytest.mark.parametrize("name", sampled(PROBLEMS, 3))
def test_five_times_the_size_costs_at_most_six_times_as_much(name):
    build, usual = PROBLEMS[name]
    model, feeds = build(usual // 5)
    session, _, small = costs(model, feeds)
    check_gradients(model, feeds, session)
    _, timings, large = costs(*build(usual))
    assert all(after <= 6 * before for before, after in zip(small, large)), (small, large)
    if name == "table-rows":
        assert large == small
    elif name == "lookups-in-a-loop":
        assert large[2] < session.weights()["table"].nbytes * 5
    if name in ("lstm-length", "rnn-length", "scan-length", "lookups-in-a-loop"):
        # Only the recurrence is left in each loop.
        assert sum(x.launches > 1 and x.flops > 0 for x in timings) == 2


@pytest.mark.parametrize(("trips", "expected"), [(100, 2.0**-100), (110, 0), (130, 0)])
def test_a_fading_gradient_becomes_zero_before_it_is_subnormal(trips, expected):
    ir = benday.Ir()
    start, half = ir.main.input("start", "float32", [2, 2]), np.eye(2, dtype=np.float32) / 2
    (last,) = repeat(lambda trip, going, h: [going, h @ half], [start], trips)
    ir.main.outputs = [benday.grad(last, start)]
    (gradient,) = benday.InferenceSession(ir).run(None, {"start": half})
    np.testing.assert_array_equal(gradient, np.full((2, 2), expected, np.float32))


@pytest.mark.parametrize("choice", ["r = ArgMax <axis = 1> (s)", "v, r = TopK(s, five)"])
def test_a_loop_that_goes_row_by_row_never_holds_all_its_scores(choice):
    model = parse(f"""g (float[T, 64] q, float[64, N] k) => (int64[T, 1, n] y)
        <int64[1] five = {{5}}, int64[1] zero = {{0}}> {{
        trips = Shape <end = 1> (q)
        y = Loop(trips, "") <body = step (int64 i, bool more) => (bool still, int64[1, n] r) {{
            still = Identity(more)  t = Gather(q, i)  u = Unsqueeze(t, zero)  s = MatMul(u, k)
            {choice}
        }}>
    }}""")
    program = benday.InferenceSession(model).compile({"q": (10_000, 64), "k": (64, 10_000)})
    assert program.memory.arena_bytes < 10_000_000


def solver(limit, stops):
    """A small state, and a wide layer in each trip."""
    nodes = f"""n = Constant <value_int = {limit}> ()  e = Constant <value_float = 1e-3> ()
    y = Loop(n, "", x) <body = step (int64 i, bool more, float[32, 16] h)
        => (bool still, float[32, 16] next) {{
        a = MatMul(h, W)  t = Tanh(a)  u = MatMul(t, V)  small = Mul(u, tenth)  next = Add(small, x)
        d = Sub(next, h)  size = Abs(d)  most = ReduceMax <keepdims = 0> (size)
        still = {"Greater(most, e)" if stops else "Identity(more)"}
    }}>"""
    nodes = f"tenth = Constant <value_float = 0.1> ()  {nodes}"
    return problem("float[32, 16] x", nodes, {"x": floats(32, 16)}, W=(16, 1024), V=(1024, 16))


@pytest.mark.parametrize(
    ("limit", "stops", "memory_limit"),
    [(2000, True, None), (10**7, True, None), (200, False, 5_000_000)],
)
def test_a_generous_bound_or_a_memory_limit_stacks_only_the_state(limit, stops, memory_limit):
    model, feeds = solver(limit, stops)
    session = benday.TrainingSession(model, "loss", memory_limit=memory_limit)
    check_gradients(model, feeds, session)
    assert session.program.memory.arena_bytes < 20_000_000
