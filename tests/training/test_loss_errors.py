"""What `Loss`, `CTC` and the keywords of `CrossEntropy` refuse, and what they say."""

import ml_dtypes
import numpy as np
import pytest

import benday
from benday import ops
from training_models import batch, trainer

GOAL = {"goal": ("float32", ["rows", 3])}


def step(function, targets=None, **feeds):
    return trainer(loss=benday.Loss(function, targets)).step({"x": batch()["x"], **feeds})


def distance(tensors):
    return abs(tensors["logits"] - tensors["goal"])


def with_a_variable(tensors):
    logits = tensors["logits"]
    return logits * logits.graph.variable("gain", np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: benday.Loss("logits"), "takes a function"),
        (lambda: benday.Loss(distance, ["goal"]), "targets cannot be"),
        (lambda: benday.Loss(distance, {"goal": "float32"}), "target 'goal' cannot be"),
        (lambda: benday.Loss(distance, {"goal": ("real", [])}), "target 'goal' cannot be"),
        (lambda: step(distance, {"hidden": ("float32", [])}), "the name of a tensor of the model"),
        (lambda: step(lambda tensors: tensors["logit"]), "asks for 'logit'(.|\n)*logits"),
        (lambda: step(lambda tensors: 1.0), "returns 1.0"),
        (lambda: step(lambda tensors: tensors["logits"] > 0), "no float tensor"),
        (lambda: step(with_a_variable), "makes or writes a variable"),
        (lambda: step(distance, GOAL), "goal"),
        (lambda: step(distance, GOAL, goal=np.zeros((12, 4), np.float32)), "goal"),
        (lambda: step(distance, GOAL, goal=np.zeros((5, 3), np.float32)), "goal"),
        (lambda: step(lambda tensors: ops.log(tensors["logits"])), "loss is not finite"),
    ],
)
def test_functions(call, message):
    with pytest.raises(benday.Error, match=message):
        call()


def test_a_fault_in_the_function_reaches_its_author():
    with pytest.raises(ZeroDivisionError):
        step(lambda tensors: tensors["logits"] * (1 / 0))


def frames(loss):
    """The logits are the input, [2, 4, 3]."""
    builder = benday.Builder(opset=21)
    x = builder.input("x", "float32", ["batch", "time", 3])
    builder.output(builder.op.Add(x, builder.weight("bias", np.zeros(3, np.float32))), "logits")
    return trainer(model=builder.model, loss=loss)


@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ({"shift": -1}, None, "shift cannot be -1"),
        ({"weight": [1, -1, 1]}, None, "weight cannot be"),
        ({"weight": "balanced"}, None, "weight cannot be"),
        ({"weight": [1, 1]}, np.zeros((2, 4), int), "weight has 2 numbers, but .* 3 classes"),
        ({"weight": [1, 1, 1]}, np.full((2, 4), 3), "holds a label, 3"),
        ({"shift": 1}, np.zeros((2, 3), int), r"give it the shape \[2, 4\]"),
        ({"shift": 1}, [[9, 0, 0, 5]] * 2, "holds a label, 5"),
        ({}, np.full((2, 4, 3), 1 / 3), "soft=True"),
        ({"soft": True}, np.zeros((2, 4), int), "leave soft out"),
    ],
)
def test_cross_entropy(settings, labels, message):
    with pytest.raises(benday.InputError, match=message):
        frames(benday.CrossEntropy("logits", "labels", **settings)).step(
            {"x": np.zeros((2, 4, 3), np.float32), "labels": labels}
        )


@pytest.mark.parametrize(
    ("settings", "feeds", "message"),
    [
        ({"input_lengths": [4, 4]}, {}, "takes the names of the lengths"),
        ({"blank": 3}, {}, "blank is 3, but 'logits' has 3 classes"),
        ({}, {"labels": [[1, 3], [1, 2]]}, "no class"),
        ({}, {"labels": [[0, 1], [1, 2]]}, "padding belongs at the end"),
        ({}, {"labels": [[1, 1, 1], [1, 2, 1]]}, "more labels than its frames can spell"),
        ({}, {"labels": [1, 2, 1]}, "do not fit"),
        ({}, {"labels": [[1]] * 4, "x": np.zeros((4, 4, 3), np.float32)}, "batch_first"),
        ({"input_lengths": "frames"}, {"frames": [4, 5]}, "more than the number of frames"),
        ({"target_lengths": "counts"}, {"counts": [2]}, "a length for each of the 2 rows"),
    ],
)
def test_ctc(settings, feeds, message):
    usual = {"x": np.zeros((2, 4, 3), np.float32), "labels": [[1, 2], [2, -100]]}
    with pytest.raises(benday.InputError, match=message):
        frames(benday.CTC("logits", "labels", **settings)).step(usual | feeds)


@pytest.mark.parametrize("keyword", ["axis", "ignore_index", "label_smoothing"])
@pytest.mark.parametrize("value", [None, "1", 1.5, 2**70])
def test_keywords_that_are_no_fitting_numbers(keyword, value):
    with pytest.raises(benday.InputError, match=keyword):
        benday.CrossEntropy("logits", "labels", **{keyword: value})


@pytest.mark.parametrize("wrap", [np.array, ml_dtypes.bfloat16])
def test_keywords_may_be_numbers_of_numpy(wrap):
    given = benday.CrossEntropy("y", "labels", ignore_index=wrap(-1), label_smoothing=wrap(0.25))
    assert given == benday.CrossEntropy("y", "labels", ignore_index=-1, label_smoothing=0.25)
