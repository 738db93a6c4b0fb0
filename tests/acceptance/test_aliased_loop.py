"""A loop whose carried values alias each other, a body input and themselves."""

import numpy as np
import pytest

import benday
from benday import ops
from every_option import EVERY_OPTION, option_id

START = np.arange(8, dtype=np.float32).reshape(2, 4)


def doubling_loop():
    ir = benday.Ir()
    body = ir.create_graph("body")
    body.input("trip", "int64", ())
    keep_going = body.input("keep_going", "bool", ())
    a, _ = body.input("A", "float32", (2, 4)), body.input("B", "float32", (2, 8))
    doubled = ops.scale(a, 2.0, inplace=True)
    body.outputs = [keep_going, doubled, ops.concat([doubled, a], axis=1, inplace=True)]
    start = ir.main.variable("A", START)
    d, c = ops.loop(body, [start, ir.main.zeros("float32", (2, 8))], trips=5)
    ir.main.outputs = [c.named("C"), d.named("D")]
    return ir


@pytest.mark.parametrize("options", EVERY_OPTION, ids=option_id)
def test_values_on_two_runs(options):
    session = benday.InferenceSession(doubling_loop(), options=options)
    for _ in range(2):
        c, d = session.run(None, {})
        assert d.tolist() == [[0, 32, 64, 96], [128, 160, 192, 224]]
        assert c.tolist() == [row * 2 for row in d.tolist()]
    np.testing.assert_array_equal(session.variables()["A"], START)


@pytest.mark.parametrize("zero_copy", [True, False])
def test_the_body_scales_and_joins_in_place(zero_copy):
    session = benday.InferenceSession(doubling_loop(), options=benday.Options(zero_copy=zero_copy))
    types = [op.type for op in session.compile({}).ir.graphs["body"].ops]
    assert (types.count("ScaleInplace"), types.count("ConcatInplace")) == (1, 1)
