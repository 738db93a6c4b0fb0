"""A step's bytes, arithmetic and arena grow as its problem does."""

import numpy as np
import pytest

import benday
from benchmarks.growing_problems import PROBLEMS, check_gradients
from small_graphs import repeat


def costs(model, feeds):
    session = benday.TrainingSession(model, "loss", benday.SGD(), threads=1)
    timings = session.profile(feeds, 1)
    spent = [sum(x.bytes for x in timings), sum(x.flops for x in timings)]
    return session, timings, [*spent, session.program.memory.arena_bytes]


@pytest.mark.parametrize("name", PROBLEMS)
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
