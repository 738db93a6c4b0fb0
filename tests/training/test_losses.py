import numpy as np
import pytest

import benday
from benday import ops

RANDOM = np.random.default_rng(0)
LOGITS, TARGET = RANDOM.normal(size=(2, 3, 4)), RANDOM.uniform(size=(2, 3, 4))
LOGITS[0, 0, :3] = 0, 60, -60


def evaluate(loss, prediction, target):
    """The loss and its gradient."""
    ir = benday.Ir()
    ir.main.outputs = [ops.identity(ir.main.variable("y", prediction))]
    session = benday.TrainingSession(ir, loss, benday.SGD(1), threads=1)
    return session.step({"goal": target}), prediction - session.weights()["y"]


def assert_gives(found, loss, gradient):
    np.testing.assert_allclose(found[0], loss, 1e-10)
    np.testing.assert_allclose(found[1], gradient, atol=1e-10)


@pytest.mark.parametrize(("reduction", "count"), [("mean", 24), ("sum", 1)])
def test_regression_losses(reduction, count):
    error = LOGITS - TARGET
    squared = evaluate(benday.MeanSquaredError("y", "goal", reduction=reduction), LOGITS, TARGET)
    assert_gives(squared, (error**2).sum() / count, 2 * error / count)
    absolute = evaluate(benday.L1("y", "goal", reduction=reduction), LOGITS, TARGET)
    assert_gives(absolute, abs(error).sum() / count, np.sign(error) / count)


def test_binary_cross_entropy():
    chances = 1 / (1 + np.exp(-LOGITS))
    loss = (np.logaddexp(0, LOGITS) - LOGITS * TARGET).mean()
    found = evaluate(benday.BinaryCrossEntropy("y", "goal"), LOGITS, TARGET)
    assert_gives(found, loss, (chances - TARGET) / 24)
    of_chances = benday.BinaryCrossEntropy("y", "goal", from_logits=False)
    assert_gives(evaluate(of_chances, np.array([0.5, 0.75]), [1, 0]), np.log(8) / 2, [-1, 2])
    with pytest.raises(benday.InputError, match="no probability"):
        evaluate(of_chances, np.array([0.5, 1.5]), [1, 0])


@pytest.mark.parametrize(("axis", "smoothing"), [(-1, 0), (1, 0), (1, 0.2)])
def test_cross_entropy(axis, smoothing):
    rows = np.moveaxis(LOGITS, axis, -1)
    classes, labels = rows.shape[-1], RANDOM.integers(3, size=rows.shape[:-1])
    wanted = np.eye(classes)[labels] * (1 - smoothing) + smoothing / classes
    labels[1, :2] = -100
    weights = (labels >= 0)[..., None] / (labels >= 0).sum()
    logs = rows - np.logaddexp.reduce(rows, -1, keepdims=True)
    loss = benday.CrossEntropy("y", "goal", axis=axis, label_smoothing=smoothing)
    gradient = np.moveaxis((np.exp(logs) - wanted) * weights, -1, axis)
    assert_gives(evaluate(loss, LOGITS, labels), -(logs * wanted * weights).sum(), gradient)


def test_a_batch_of_ignored_labels_has_no_loss():
    assert_gives(evaluate(benday.CrossEntropy("y", "goal"), LOGITS, np.full((2, 3), -100)), 0, 0)


def test_a_target_is_never_broadcast():
    loss, column = benday.MeanSquaredError("y", "goal"), np.array([[1.0], [2.0]])
    assert_gives(evaluate(loss, column, [1, 4]), 2, [[0], [-2]])
    with pytest.raises(benday.InputError, match=r"give it the shape \[2, 1\]"):
        evaluate(loss, column, [[1, 4]])


def test_the_target_may_be_a_tensor_of_the_model():
    ir = benday.Ir()
    x, gain = ir.main.input("x", "float32", [2]), ir.main.variable("gain", np.zeros(2, "f"))
    ir.main.outputs = [(x * gain).named("y")]
    session = benday.TrainingSession(ir, benday.MeanSquaredError("y", "x"))
    assert session.gradients({"x": [1, 2]})["gain"].tolist() == [-1, -4]


def test_a_certain_and_wrong_probability_still_has_a_gradient():
    """PyTorch's bounds: a logarithm is at least -100, and the slope's divisor at least 1e-12."""
    loss = benday.BinaryCrossEntropy("y", "goal", from_logits=False, reduction="sum")
    value, gradient = evaluate(loss, np.array([np.exp(-30), 0, 1, 1]), [1, 1, 0, 1])
    assert value == pytest.approx(230)
    np.testing.assert_allclose(gradient, [-1e12, -1e12, 1e12, 0])


def test_an_ignored_row_of_masked_logits_has_no_gradient():
    logits = np.array([[0.0, 0.0], [-np.inf, -np.inf]])
    ir = benday.Ir()
    ir.main.outputs = [ops.identity(ir.main.variable("y", logits))]
    session = benday.TrainingSession(ir, benday.CrossEntropy("y", "goal"))
    assert session.gradients({"goal": [0, -100]})["y"].tolist() == [[-0.5, 0.5], [0, 0]]
