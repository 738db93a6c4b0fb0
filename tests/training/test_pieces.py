"""A loss over many classes, taken in pieces of rows, against NumPy on all logits."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import benday
from benday.training.losses import pieces

CLASSES, WIDTH = 2100, 24
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "table.weight": RANDOM.normal(size=(CLASSES, WIDTH)),
    "head.weight": RANDOM.normal(0, 0.3, (WIDTH, CLASSES)),
    "head.bias": RANDOM.normal(size=CLASSES),
}
MODEL = onnx.parser.parse_model(f"""
    <ir_version: 10, opset_import: ["": 21]>
    g (int64[batch, length] ids) => (float[batch, length, {CLASSES}] logits) {{
        hidden = Gather("table.weight", ids)
        product = MatMul(hidden, "head.weight")
        shifted = Add(product, "head.bias")
        logits = Tanh(shifted)
    }}""")
MODEL.graph.initializer.extend(
    numpy_helper.from_array(value.astype(np.float32), name) for name, value in WEIGHTS.items()
)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_LOGITS_IN_A_PIECE", 0)
    monkeypatch.setattr(pieces, "_FEWEST_ROWS", 16)


def batch_of(*shape):
    ids, labels = RANDOM.integers(0, CLASSES, (2, *shape))
    labels[:, 1::3] = -100
    return {"ids": ids, "labels": labels}


def by_numpy(ids, labels):
    table, head, bias = WEIGHTS.values()
    logits, counts = np.tanh(table[ids] @ head + bias), labels >= 0
    chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    of_logits = (chances - np.eye(CLASSES)[labels]) * counts[..., None] / counts.sum()
    slopes, of_table = of_logits * (1 - logits**2), np.zeros_like(table)
    np.add.at(of_table, ids, slopes @ head.T)
    of_head = np.einsum("blw,blc->wc", table[ids], slopes)
    loss = -np.log(chances[counts, labels[counts]]).mean()
    return loss, dict(zip([*WEIGHTS, "logits"], [of_table, of_head, slopes.sum((0, 1)), of_logits]))


def session_of(**settings):
    options = benday.Options(poison=True)
    loss = benday.CrossEntropy("logits", "labels")
    return benday.TrainingSession(MODEL, loss, benday.SGD(0), options=options, **settings)


def test_losses_and_gradients_are_those_of_all_logits_with_one_program():
    session, programs = session_of(), set()
    for shape in (3, 23), (1, 1), (2, 16), (1, 17):
        feeds = batch_of(*shape)
        loss, expected = by_numpy(**feeds)
        assert session.step(feeds) == pytest.approx(loss, 1e-5)
        programs.add(session.program)
        assert session.evaluate(feeds)["loss"] == pytest.approx(loss, 1e-5)
        for name, gradient in session.gradients(feeds).items():
            np.testing.assert_allclose(gradient, expected[name], 1e-4, 1e-7, err_msg=name)
    assert len(programs) == 1


def test_the_logits_of_all_rows_never_exist():
    session, rows = session_of(), 4000
    assert session.compile({"ids": (1, rows)}).memory.arena_bytes < rows * CLASSES * 4 / 10


def test_the_logits_keep_their_own_gradient_and_value():
    session, feeds = session_of(), batch_of(2, 20)
    found = session.gradients(feeds, wrt=["logits", "shifted"])
    np.testing.assert_allclose(found["logits"], by_numpy(**feeds)[1]["logits"], 1e-4, 1e-8)
    assert found["shifted"].any()
    np.testing.assert_array_equal(*session.step(feeds, ["logits"]), *session.run(None, feeds))


def test_no_gradient_passes_a_tensor_that_stops_it():
    session, feeds = session_of(stop_gradient=["product"]), batch_of(2, 20)
    found = session.gradients(feeds, wrt=["head.weight", "head.bias"])
    assert not found["head.weight"].any() and found["head.bias"].any()


def test_a_bad_label_in_a_later_piece_is_named():
    feeds = batch_of(2, 20)
    feeds["labels"][1, -1] = 7000
    with pytest.raises(benday.InputError, match="holds a label, 7000"):
        session_of().step(feeds)
