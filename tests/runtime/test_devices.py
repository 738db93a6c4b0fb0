"""Sessions on a second back end, whose memory the runtime cannot read in place."""

import pickle

import numpy as np
import onnx
import pytest

import benday
from benday import device, ops
from benday.cpu import jit
from numpy_backend import NumpyBackend

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "table": RANDOM.standard_normal((9, 6), np.float32),
    "w": RANDOM.standard_normal((6, 4), np.float32),
    "b": RANDOM.standard_normal(4, np.float32),
}
BATCH = {"ids": np.array([3, 0, 8, 3, 5]), "labels": np.array([1, 0, 3, 1, 2])}
LOSS = benday.CrossEntropy("y", "labels")


@pytest.fixture(autouse=True)
def numpy_device(monkeypatch):
    monkeypatch.setitem(device.DEVICES, "numpy", f"{NumpyBackend.__module__}:NumpyBackend")


@pytest.fixture
def no_native_code(monkeypatch):
    monkeypatch.delattr(jit, "Library")


def parsed(text, **initializers):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in initializers.items()
    )
    return model


def classifier():
    text = """g (int64[n] ids) => (float[n, 4] y) {
        [lookup] e = Gather(table, ids) t = Tanh(e) p = MatMul(t, w) y = Add(p, b) }"""
    return parsed(text, **WEIGHTS)


def logits(ids):
    return np.tanh(WEIGHTS["table"][ids]) @ WEIGHTS["w"] + WEIGHTS["b"]


def test_an_unknown_device_is_named_beside_the_known_ones():
    with pytest.raises(benday.InputError, match=r"(?s)'gpu'.*'cpu' or .*'numpy'"):
        benday.InferenceSession(classifier(), device="gpu")
    with pytest.raises(benday.InputError, match="device"):
        benday.TrainingSession(classifier(), LOSS, device=["cpu"])


@pytest.mark.usefixtures("no_native_code")
def test_inference_at_changing_sizes_with_checks_and_a_profile():
    session = benday.InferenceSession(classifier(), device="numpy")
    for ids in (BATCH["ids"], np.arange(9)):
        np.testing.assert_allclose(session.run(None, {"ids": ids})[0], logits(ids), atol=1e-6)
    assert session.compilations == 1
    assert {(x.kernel.kind, x.launches) for x in session.profile({"ids": ids})} == {("numpy", 1)}
    with pytest.raises(benday.InputError, match=r"'lookup'.* 9"):
        session.run(None, {"ids": [1, 9]})
    copy = pickle.loads(pickle.dumps(session))
    np.testing.assert_allclose(copy.run(None, {"ids": ids})[0], logits(ids), atol=1e-6)


def test_the_disk_cache_keeps_each_device_s_program(tmp_path, monkeypatch):
    onnx.save(classifier(), path := tmp_path / "model.onnx")
    for is_cached in (False, True):
        for name in ("cpu", "numpy"):
            session = benday.InferenceSession(path, device=name)
            (y,) = session.run(None, {"ids": BATCH["ids"]})
            np.testing.assert_allclose(y, logits(BATCH["ids"]), atol=1e-6)
            assert (session.program.kernels[0].kind == "numpy") == (name == "numpy")
        if not is_cached:
            monkeypatch.delattr("benday.compiler.prepare")


@pytest.mark.usefixtures("no_native_code")
def test_a_loop_with_a_branch_that_stops_early():
    model = parsed("""g (int64 n, float[k] x) => (float[k] y, float[m, k] all) {
      yes = Constant <value = bool {1}> ()
      y, all = Loop(n, yes, x) <body = b (int64 i, bool c, float[k] p)
                                       => (bool d, float[k] q, float[k] row) {
        top = ReduceMax <keepdims = 0> (p)  limit = Constant <value = float {20}> ()
        two = Constant <value = int64 {2}> ()  early = Less(i, two)  d = Less(top, limit)
        q = If(early) <then_branch = t () => (float[k] s) { s = Add(p, x) },
                       else_branch = e () => (float[k] u) { u = Mul(p, x) }>
        row = Neg(p)
      }>
    }""")
    session = benday.InferenceSession(model, device="numpy")
    y, rows = session.run(None, {"n": 100, "x": np.float32([1, 2])})
    assert y.tolist() == [3, 48]
    assert (-rows).tolist() == [[1, 2], [2, 4], [3, 6], [3, 12], [3, 24]]
    assert session.run(None, {"n": 0, "x": np.float32([1, 2])})[0].tolist() == [1, 2]


@pytest.mark.usefixtures("no_native_code")
def test_variables_are_read_and_written_through_the_back_end():
    ir = benday.Ir()
    total = ir.main.variable("total", np.float32([1, 2]))
    ops.assign(total, total + ir.main.input("x", "float32", [2]))
    ir.main.outputs = [total * 2]
    session = benday.InferenceSession(ir, device="numpy")
    session.run(None, {"x": [10, 20]})
    assert session.variables()["total"].tolist() == [11, 22]
    session.set_variables({"total": [5, 6]})
    assert session.run(None, {"x": [1, 1]})[0].tolist() == [12, 14]


def trainer(name):
    return benday.TrainingSession(
        classifier(), LOSS, benday.Adam(lr=0.1), accumulate=2, clip_norm=1.0, device=name
    )


def assert_same_weights(first, second, tolerance):
    assert first.weights().keys() == WEIGHTS.keys()
    for name, value in first.weights().items():
        assert not np.allclose(value, WEIGHTS[name])
        np.testing.assert_allclose(value, second.weights()[name], 0, tolerance)


def test_training_steps_agree_with_the_cpu_s():
    sessions = trainer("numpy"), trainer("cpu")
    for _ in range(4):
        assert sessions[0].step(BATCH) == pytest.approx(sessions[1].step(BATCH), rel=1e-5)
    assert_same_weights(*sessions, tolerance=1e-5)


@pytest.mark.parametrize(("other", "tolerance"), [("numpy", 0), ("cpu", 1e-5)])
def test_a_checkpoint_resumes_in_the_middle_of_an_accumulation(other, tolerance, tmp_path):
    first, second = trainer("numpy"), trainer(other)
    for _ in range(3):
        first.step(BATCH)
    first.save_checkpoint(tmp_path / "run.safetensors")
    second.load_checkpoint(tmp_path / "run.safetensors")
    for session in (first, second) * 3:
        session.step(BATCH)
    assert_same_weights(first, second, tolerance)
