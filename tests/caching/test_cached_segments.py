"""Models that are cut, and those that draw random numbers, start from the cache."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import benday
from onnx_text import floats, parse, run

pytestmark = pytest.mark.usefixtures("folder")

CUT = """g (float[n] x) => (float[m, 40] y) {
    doubled = Add(x, x)  turned = Transpose(w)  two = Constant <value_float = 2.0> ()
    scaled = Mul(turned, two)
    [find] places = NonZero(doubled)
    axes = Constant <value_ints = [0]> ()  rows = Squeeze(places, axes)  y = Gather(scaled, rows)
}"""
WEIGHT = np.arange(40 * 128, dtype=np.float32).reshape(40, 128)


def saved(folder, text, **initializers):
    model = parse(text)
    for name, value in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def test_no_start_imports_onnx_and_a_second_parses_nothing(tmp_path):
    script = (
        "import sys, benday\n"
        "print(benday.InferenceSession(sys.argv[1]).run(None, {'x': [0., 1.]})[0].sum())\n"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, saved(tmp_path, CUT, w=WEIGHT)]
    cold, cached = (subprocess.check_output(command, text=True).split() for _ in range(2))
    assert float(cold[0]) == float(cached[0]) == 2 * WEIGHT[:, 1].sum()
    assert not {"onnx", "ml_dtypes"} & {*cold, *cached}
    assert {"benday.compiler", "benday.onnx_io.file.model"} <= {*cold} - {*cached}


def test_a_segment_is_compiled_after_one_from_the_cache(tmp_path, planned):
    path = saved(tmp_path, CUT, w=WEIGHT)
    assert run(benday.InferenceSession(path), x=floats(0, 0)) == [[]]
    for _ in range(2):
        session = benday.InferenceSession(path)
        assert run(session, x=floats(1, 0, 1)) == [(2 * WEIGHT.T[[0, 2]]).tolist()]
        assert (len(planned), session.compilations) == (3, 2)
    assert "Add" in str(session.program.ir)
    assert "host" in [timing.kernel.kind for timing in session.profile({"x": floats(1)})]


def test_the_error_of_a_cached_host_op_names_its_node(tmp_path):
    path = saved(tmp_path, "g (float[n, m] x) => (float y) { [volume] y = Det(x) }")
    assert run(benday.InferenceSession(path), x=[[2.0]]) == [2]
    with pytest.raises(benday.Error, match="node 'volume'"):
        run(benday.InferenceSession(path), x=[[1.0, 2.0]])


def test_bodies_that_python_runs_are_told_apart(tmp_path, planned):
    text = """g (float[n] x, bool c) => (int64[1, m] y, float[1] k) <float[1] k = {5}> {
        y = If(c) <
            then_branch = a () => (int64[1, m] z) { t = Relu(x)  z = NonZero(t) },
            else_branch = a () => (int64[1, m] z) { t = Floor(x)  z = NonZero(t) }>
    }"""
    path, counts = saved(tmp_path, text), []
    for order in (True,), (False, True), (True, False):
        session = benday.InferenceSession(path)
        for c in order:
            assert run(session, x=floats(0.5, -1), c=c) == [[[0 if c else 1]], [5]]
        counts.append(len(planned))
    assert counts[0] < counts[1] == counts[2]


def test_random_operators_draw_as_they_did_when_compiled(tmp_path, planned):
    path = saved(tmp_path, "g (float[4] x) => (float[4] y) { y = RandomNormalLike(x) }")

    def draws(seed):
        session = benday.InferenceSession(path, seed=seed)
        return [run(session, x=floats(0, 0, 0, 0)) for _ in range(2)]

    first = draws(1)
    assert first == draws(1) != draws(2)
    assert first[0] != first[1]
    assert draws(None) != draws(None)
    assert len(planned) == 1
