"""`snapshot`, and the weights that `set_weights` gives to a frozen part of a model."""

import pickle
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import benday
from first_release.problems import TABLE, TIED, mixed
from training_models import assert_close, assert_same_bits, batch, by_hand, perceptron, trainer

FEEDS = {"x": batch(seed=9)["x"]}


def logits(session):
    return session.run(["logits"], FEEDS)[0]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (perceptron(dropout=0.5, batch_norm=True), {"batch_norm": "live"}),
        (perceptron(), {"adapters": benday.LoRA("*weight", rank=2)}),
        (perceptron(), {"accumulate": 2}),
        (benday.load(perceptron(), training=True), {}),
    ],
    ids=["statistics", "adapters", "pending", "ir"],
)
def test_a_snapshot_keeps_the_weights_of_its_moment(model, settings):
    session = trainer(benday.Adam(0.1), model, **settings)
    start = logits(session)
    for seed in range(3):
        session.step(batch(seed=seed))
    snapshot, expected = session.snapshot(), logits(session)
    for seed in range(3):
        session.step(batch(seed=seed))
    assert isinstance(snapshot, benday.InferenceSession)
    assert ([x.name for x in snapshot.get_inputs()], snapshot.threads) == (["x"], 1)
    np.testing.assert_allclose(logits(snapshot), expected, atol=1e-5)
    assert min(abs(other - expected).max() for other in (start, logits(session))) > 0.01


def test_a_snapshot_has_a_table_in_its_copy_too():
    session, feeds = TIED.session(), {"ids": np.arange(5)}
    session.step(TIED.batch)
    (table,) = session.weights().values()
    (found,) = session.snapshot().run(None, feeds)
    np.testing.assert_allclose(found, np.tanh(table) @ table.T, atol=1e-6)


def test_another_thread_gets_whole_steps():
    """Every weight counts the updates, so a copy that straddles one has unequal elements."""
    builder = benday.Builder(opset=21)
    x = builder.input("x", "float32", [1])
    weights = [builder.weight(f"{n}.weight", np.zeros(20_000, np.float32)) for n in range(4)]
    builder.output(builder.op.Mul(builder.op.Concat(*weights, axis=0), x), "y")
    session, done = benday.TrainingSession(builder.model, "y", benday.SGD(1)), threading.Event()
    session.step({"x": [-1]})

    def train():
        while not done.wait(1e-4):
            session.step({"x": [-1]})

    thread = threading.Thread(target=train)
    thread.start()
    try:
        for _ in range(3):
            before = session.steps
            (count,) = np.unique(session.snapshot().run(None, {"x": [1]})[0])
            assert before <= count <= session.steps
    finally:
        done.set()
        thread.join()


def test_a_frozen_weight_is_set_and_only_the_first_time_compiles(tmp_path):
    session, everything = trainer(benday.SGD(0), frozen="first.*"), trainer().weights()
    session.step(batch())
    for factor in (2, 3, 4):
        new = {"first.weight": everything["first.weight"] * factor}
        session.set_weights(new)
        loss, gradients = by_hand(everything | new, batch())
        assert session.step(batch()) == pytest.approx(loss, 1e-5)
        assert session.compilations == 2
    assert_close(session.gradients(batch()), {"second.weight": gradients["second.weight"]})
    session.save(tmp_path / "model.onnx")
    peer = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for each in (session, session.snapshot(), pickle.loads(pickle.dumps(session))):
        np.testing.assert_allclose(logits(each), logits(peer), atol=1e-5)


def test_a_frozen_table_takes_its_copy_along():
    session = TIED.session(frozen="copy")
    session.set_weights({"table": TABLE * 2})
    (found,) = session.run(None, {"ids": np.arange(5)})
    np.testing.assert_allclose(found, np.tanh(TABLE * 2) @ TABLE.T * 2, atol=1e-5)
    with pytest.raises(benday.InputError, match="'copy' is a copy"):
        session.set_weights({"copy": TABLE.T})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"codes": np.zeros((2, 2), np.int8)}, "'codes' cannot be set: it holds int8"),
        ({"third": np.zeros((3, 2), np.float32)}, "third"),
        ({"thrid": np.zeros((2, 2), np.float32)}, "no weight named 'thrid'(.|\n)*third"),
    ],
)
def test_a_refused_value_sets_no_other(values, message):
    session, feeds = trainer(model=mixed(), trainable="head.bias"), {"x": [[1, 2]]}
    before = session.run(None, feeds)
    with pytest.raises(benday.InputError, match=message):
        session.set_weights({"nameless": np.ones((2, 2), np.float32), **values})
    assert_same_bits({0: session.run(None, feeds)[0]}, {0: before[0]})


def test_a_constant_that_decides_a_shape_cannot_be_set():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[4] y)
        <float[1] scales = {2}> { y = Resize(x, "", scales) }""")
    with pytest.raises(benday.InputError, match=r"'scales' cannot be set: .*Resize"):
        benday.TrainingSession(model, "y").set_weights({"scales": [3.0]})
