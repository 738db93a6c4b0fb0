"""`x[mask] = number`, which PyTorch writes as a ScatterND at the NonZero of the mask."""

import numpy as np
import pytest

import benday
from onnx_text import POISONED, parse
from single_nodes import peer_session


def model_of(mask="bool[B, L] mask", row="3", reduction="none", number="float number = {-2.5}"):
    """`row` is the shape of what one index selects."""
    return parse(f"""
    g (float[N, M, 3] x, {mask}) => (float[] y, int64[] places)
      <{number}, int64[{len(row.split())}] row = {{{row}}}> {{
      found = NonZero(mask)
      places = Transpose <perm = [1, 0]> (found)
      count = Shape <end = 1> (places)
      shape = Concat <axis = 0> (count, row)
      updates = Expand(number, shape)
      written = ScatterND <reduction = "{reduction}"> (x, places, updates)
      y = Mul(written, x)
    }}""")


def feeds_of(mask_shape, dtype=bool):
    random = np.random.default_rng(0)
    mask = random.integers(-1, 2, mask_shape).astype(dtype)
    return {"x": random.standard_normal((4, 5, 3), np.float32), "mask": mask}


@pytest.mark.parametrize(
    ("settings", "shapes", "dtype"),
    [
        ({}, [(4, 5), (2, 5), (1, 1), (4, 0), (4, 5)], bool),
        ({"mask": "bool[B, L, 3] mask", "row": ""}, [(4, 5, 3)], bool),
        ({"mask": "float[B, L] mask"}, [(4, 5)], np.float32),
        ({"reduction": "add"}, [(4, 5)], bool),
        ({"number": "float[3] number = {1, 2, 3}"}, [(4, 5)], bool),
    ],
)
def test_results_are_those_of_onnx_runtime(settings, shapes, dtype):
    model = model_of(**settings)
    session = benday.InferenceSession(model, options=POISONED)
    for shape in shapes:
        feeds = feeds_of(shape, dtype)
        expected = peer_session(model).run(None, feeds)
        np.testing.assert_equal(session.run(None, feeds), expected)
        np.testing.assert_equal(session.run(["y"], feeds), expected[:1])


def test_no_gradient_passes_through_what_is_overwritten():
    feeds = feeds_of((4, 5))
    gradients = benday.TrainingSession(model_of(), "y", benday.SGD()).gradients(feeds, wrt=["x"])
    expected = np.where(feeds["mask"][..., None], -2.5, 2 * feeds["x"])
    np.testing.assert_allclose(gradients["x"], expected, rtol=1e-6)


def test_a_mask_that_is_too_large_is_refused():
    with pytest.raises(benday.Error, match=r"ScatterND.*the mask 'mask'.*does not fit"):
        benday.InferenceSession(model_of()).run(["y"], feeds_of((4, 6)))
