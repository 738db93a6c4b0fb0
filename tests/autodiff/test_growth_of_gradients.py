"""A step's bytes, arithmetic and arena grow as its problem does."""

import pytest

import benday
from benchmarks.growing_problems import PROBLEMS, check_gradients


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
