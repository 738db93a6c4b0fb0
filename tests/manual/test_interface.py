"""The spellings that programs written against the manual rely on."""

import numpy as np
import pytest

import benday
from training_models import batch, perceptron, trainer


@pytest.mark.parametrize("make", [trainer, lambda: benday.InferenceSession(perceptron())])
def test_run_takes_its_own_keywords_and_those_of_onnx_runtime(make):
    session, feeds = make(), {"x": batch()["x"]}
    _, logits = session.run(None, feeds)
    for (result,) in [
        session.run(names=["logits"], feeds=feeds),
        session.run(output_names=["logits"], input_feed=feeds),
        session.run(["logits"], input_feed=feeds),
    ]:
        np.testing.assert_allclose(result, logits, atol=1e-6)
    assert isinstance(session.program, benday.Program)
    with pytest.raises(benday.InputError, match="has no feeds"):
        session.run(feeds)
    with pytest.raises(benday.InputError, match="twice"):
        session.run(["logits"], feeds, output_names=["hidden"])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32"])
def test_operators_on_tensors_mean_what_they_do_on_arrays(dtype):
    def formulas(x, y):
        shifts = [] if dtype == "float32" else [1 << x % 7, 100 >> x % 7]
        return [x // y, x // 3, 100 // y, x % y, +x, *shifts]

    x = np.array([-128, -7, -7, 7, 7, 6, 0, 127]).astype(dtype)
    y = np.array([3, 2, -2, -2, 2, -3, 5, -128]).astype(dtype)
    ir = benday.Ir()
    ir.main.outputs = formulas(*(ir.main.input(name, dtype, x.shape) for name in "xy"))
    results = benday.InferenceSession(ir).run(None, {"x": x, "y": y})
    for result, expected in zip(results, formulas(x, y), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
