"""Keras' recurrent layers as tf2onnx writes them, against Keras' own results and gradients.

`make test-keras` writes the cases, which takes TensorFlow, and runs this file on them.
"""

import os
from pathlib import Path

import numpy as np
import pytest

import benday

FOLDER = Path(os.environ.get("BENDAY_KERAS_CASES", Path(__file__).parents[2] / "build/keras"))
CASES = sorted(path.parent.name for path in FOLDER.glob("*/model.onnx"))


def by_keras_weight(session, gradients, weights):
    """The flat gradients in Keras' order. Every element of a trained weight must be Keras'."""
    places = {value: place for place, value in enumerate(weights.tolist())}
    total, found = np.zeros(len(weights)), set()
    for name, weight in session.weights().items():
        # ONNX's own recurrent operators have a second bias, which the converter fills with zeros.
        own = (weight != 0) | (not weight.any())
        at = [places[value] for value in weight[own].tolist()]
        total[at] = gradients[name][own]
        found.update(at)
    assert len(found) == len(weights)
    return total


@pytest.mark.parametrize("case", CASES)
def test_a_recurrent_layer_trains_as_in_keras(case):
    path = FOLDER / case / "model.onnx"
    (output,) = benday.InferenceSession(path).get_outputs()
    loss = benday.MeanSquaredError(output.name, "target")
    session = benday.TrainingSession(path, loss, benday.SGD(lr=0.01))
    for sample in map(np.load, sorted(path.parent.glob("*.npz"))):
        feeds = {"x": sample["x"], "target": sample["target"]}
        np.testing.assert_allclose(session.run(None, feeds)[0], sample["y"], atol=1e-5)
        gradients = by_keras_weight(session, session.gradients(feeds), sample["weights"])
        np.testing.assert_allclose(gradients, sample["gradients"], atol=1e-5)
    assert session.step(feeds) > session.step(feeds)
