"""Gradients of ONNX models, as a training session compiles them."""

import numpy as np
import onnx
import pytest

import benday
from onnx_text import POISONED, parse
from operator_cases import CASES
from reference import interpret
from single_nodes import peer_session
from training_models import assert_close

LAYERS = {"Conv", "ConvTranspose", "Resize", "MaxPool", "AveragePool", "Gather", "LSTM", "GRU"}
OF_LAYERS = [x for x in CASES if x.operator in LAYERS or x.operator.endswith("Normalization")]


@pytest.mark.parametrize("case", OF_LAYERS[::2], ids=str)
def test_native_gradients_equal_numpys_for_changing_sizes(case):
    """NumPy's are checked against finite differences, operator by operator."""
    wrt = [name for name, x in case.fed.items() if x.dtype is None]
    builder = benday.Builder(case.model())
    builder.output(builder.op.Sin("y0"), "loss")
    session = benday.TrainingSession(builder.model, "loss", trainable=[], options=POISONED)
    for sizes in ({"N": 2, "H": 7, "W": 9}, {"N": 3, "H": 6, "W": 20}):
        feeds = case.feeds(sizes)
        ir = benday.load(builder.model, examples=feeds)
        gradients = benday.grad(ir.main.outputs[-1], [ir.main[name] for name in wrt])
        expected = dict(zip(wrt, interpret(ir, feeds, outputs=gradients), strict=True))
        assert_close(session.gradients(feeds, wrt), expected, 2e-3)
    assert session.compilations == 1


NESTED = """
g (double[T, 3] x, int64 trips) => (double loss)
<double[3] start = {0.1, -0.2, 0.3}, double[3] gain = {0.5, 1.5, -1},
 double[3] shift = {1, 0, -2}> {
    state, states = Scan(start, x) <num_scan_inputs = 1, body = each (double[3] h, double[3] row)
        => (double[3] next, double[3] kept) {
        mixed = Add(h, row)
        next = Loop(trips, , mixed) <body = again (int64 i, bool going, double[3] v)
            => (bool still, double[3] w) {
            still = Identity(going)
            total = ReduceSum<keepdims = 0>(v)
            zero = Constant<value = double {0}>()
            positive = Greater(total, zero)
            w = If(positive) <
                then_branch = yes () => (double[3] a) { a = local.Squash(v, gain) },
                else_branch = no () => (double[3] b) { b = Add(v, shift) }>
        }>
        kept = Sin(next)
    }>
    both = Mul(states, state)
    loss = ReduceSum<keepdims = 0>(both)
}
<function>
Squash (v, by) => (r) { scaled = Mul(v, by)  r = Tanh(scaled) }
"""


def test_a_scan_of_a_loop_of_an_if_trains_by_the_peers_differences():
    model, random = parse(NESTED), np.random.default_rng(0)
    session = benday.TrainingSession(model, "loss", benday.SGD(0.01), options=POISONED)

    def peer_loss(weights, feeds):
        for tensor in model.graph.initializer:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
        return peer_session(model).run(None, feeds)[0]

    for length, trips in [(4, 3), (7, 0), (2, 5)]:
        before, feeds = session.weights(), {"x": random.normal(size=(length, 3))}
        feeds["trips"] = np.array(trips)
        assert session.step(feeds) == pytest.approx(peer_loss(before, feeds))
        for name, after in session.weights().items():
            step = 1e-6 * random.normal(size=3)
            ahead, behind = ({**before, name: before[name] + x} for x in (step, -step))
            change = (peer_loss(ahead, feeds) - peer_loss(behind, feeds)) / 2
            assert (before[name] - after) @ step / 0.01 == pytest.approx(change, 1e-5, 1e-13)
    assert session.compilations == 1
