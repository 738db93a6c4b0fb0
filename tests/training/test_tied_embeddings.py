"""An embedding table and its copy in the output product are one weight."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import benday
from first_release.problems import HERE, TABLE, TIED, tied
from training_models import assert_close, assert_same_bits, trainer

FEEDS = TIED.batch


def gradient_of_table(table):
    ids, labels = FEEDS["ids"], FEEDS["labels"]
    hidden = np.tanh(table[ids])
    chances = np.exp(hidden @ table.T)
    outer = (chances / chances.sum(1, keepdims=True) - np.eye(len(table))[labels]) / len(ids)
    gradient = outer.T @ hidden
    np.add.at(gradient, ids, outer @ table * (1 - hidden**2))
    return gradient


def saved(session, path):
    session.save(path)
    return {x.name: numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("trainable", [None, ["table"], ["copy"]])
@pytest.mark.parametrize("transposed", [True, False])
def test_they_train_as_one_and_both_are_saved(transposed, trainable, tmp_path):
    session = trainer(benday.SGD(0.5), tied(transposed), trainable=trainable)
    expected = TABLE.astype(np.float64)
    for _ in range(3):
        session.step(FEEDS)
        expected -= 0.5 * gradient_of_table(expected)
    assert_close(session.weights(), {"table": expected})
    table, both = session.weights()["table"], saved(session, tmp_path / "tuned.onnx")
    assert_same_bits(both, {"table": table, "copy": table.T if transposed else table})
    peer = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"ids": FEEDS["ids"]})
    np.testing.assert_allclose(session.run(None, FEEDS)[0], peer[0], atol=1e-5)


def test_a_matrix_that_differs_in_one_element_is_a_weight_of_its_own():
    model, other = tied(), TABLE.T.copy()
    other[-1, -1] += 1e-6
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(other, "copy"))
    assert list(trainer(model=model).weights()) == ["table", "copy"]


def test_a_run_of_the_first_release_keeps_them_apart(tmp_path):
    session, later = (trainer(benday.AdamW(0.03), tied()) for _ in range(2))
    session.save_checkpoint(tmp_path / "start")
    session.step(FEEDS)
    session.load_checkpoint(HERE / "tied.safetensors")
    weights = session.weights()
    assert (weights["copy"] != weights["table"].T).any()
    assert_same_bits(saved(session, tmp_path / "tuned.onnx"), weights)
    session.save_checkpoint(tmp_path / "again")
    later.load_checkpoint(tmp_path / "again")
    assert [later.step(FEEDS) for _ in "12"] == [session.step(FEEDS) for _ in "12"]
    session.load_checkpoint(tmp_path / "start")
    assert_close(session.gradients(FEEDS), {"table": gradient_of_table(TABLE)})


def test_a_copy_that_the_loss_does_not_read_follows_its_table(tmp_path):
    session = trainer(benday.SGD(0.5), tied(), loss="hidden")
    session.step({"ids": FEEDS["ids"]})
    both = saved(session, tmp_path / "tuned.onnx")
    assert (both["table"] != TABLE).any()
    assert_same_bits(both, {"table": both["table"], "copy": both["table"].T})
