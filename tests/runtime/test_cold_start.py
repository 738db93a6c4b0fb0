"""A first compilation does equal work once, and keeps nothing on the way to a weight."""

import threading
import tracemalloc

import numpy as np
import pytest

import benday
from benday import ops
from benday.cpu import kernels
from benday.meanwhile import Meanwhile


def test_equal_layers_are_worked_out_once(monkeypatch):
    calls, generate = [], kernels.generate
    monkeypatch.setattr(kernels, "generate", lambda *given: calls.append(1) or generate(*given))
    ir, weights = benday.Ir(), np.random.default_rng(0).standard_normal((9, 8, 8), np.float32)
    x, expected = ir.main.input("x", "float32", ["n", 8]), np.ones((3, 8), np.float32)
    for weight in weights:
        x, expected = ops.tanh(x @ ir.main.constant(weight)), np.tanh(expected @ weight)
    ir.main.outputs = [x]
    session = benday.InferenceSession(ir)
    (actual,) = session.run(None, {"x": np.ones((3, 8), np.float32)})
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert (len(session.program.kernels), len(calls)) == (9, 1)


def test_a_long_folding_holds_few_of_its_steps_and_computes_each_once():
    ir, array = benday.Ir(), np.ones(1 << 18, np.float32)
    ir.folding, x = True, ir.main.constant(array)
    tracemalloc.start()
    try:
        for step in range(15):
            x = -x + ops.relu(x) * 2 if step % 3 == 0 else x * x
        assert tracemalloc.get_traced_memory()[1] < array.nbytes
        assert x.data.read()[0] == 1
        assert tracemalloc.get_traced_memory()[1] < 5 * array.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("has_threads", [True, False])
def test_work_meanwhile_gives_its_result_or_its_error(monkeypatch, has_threads):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    with Meanwhile(lambda: 7) as good, Meanwhile(lambda: 1 / 0) as bad:
        pass
    assert good.result() == 7
    with pytest.raises(ZeroDivisionError):
        bad.result()
