"""A convolution's bias is added in place, or not, with the same bits either way."""

import numpy as np
import pytest

import benday
from every_option import EVERY_OPTION, option_id

SHAPES = {"image": (1, 1, 8, 8), "filters": (2, 1, 2, 2), "bias": (2,)}


def session(options):
    builder = benday.Builder(opset=9)
    inputs = [builder.input(name, "float32", shape) for name, shape in SHAPES.items()]
    convolved = builder.op.Conv(*inputs, strides=[2, 2], pads=[0, 0, 0, 0], group=1)
    builder.output(builder.op.Identity(convolved), "y")
    return benday.InferenceSession(builder.model, options=options)


@pytest.mark.parametrize("options", EVERY_OPTION, ids=option_id)
def test_values(options):
    feeds = {
        name: np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
        for name, shape in SHAPES.items()
    }
    (result,) = session(options).run(None, feeds)
    assert result[0, :, 0, 0].tolist() == [73, 162]
    windows = feeds["image"].reshape(4, 2, 4, 2)
    sums = np.einsum("yixj,oij->oyx", windows, feeds["filters"][:, 0])
    np.testing.assert_array_equal(result, [sums + feeds["bias"][:, None, None]], strict=True)


def test_the_ops_differ_and_the_bits_do_not():
    chance = np.random.default_rng(0)
    feeds = {name: chance.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    results = []
    for inplace in (False, True):
        compiled = session(benday.Options(inplace=inplace))
        results += compiled.run(None, feeds)
        assert len(compiled.program.ir.ops_of_type("AddBias")) == (not inplace)
        assert len(compiled.program.ir.ops_of_type("AddBiasInplace")) == inplace
    assert results[0].tobytes() == results[1].tobytes()
