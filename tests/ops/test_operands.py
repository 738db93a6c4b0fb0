"""What the functions of `ops` accept as operands and attributes, and what they assume of sizes."""

import numpy as np
import pytest

import benday
from benday import ops

TRANSPOSED = {"strides": [1], "dilations": [1]}
REFUSED = {
    "missing operand": (lambda x: x + None, "None is no operand"),
    "missing element": (lambda x: x + [1, None, 3], "is no operand"),  # noqa: RUF005
    "text": (lambda x: x * "3", "'3' is no operand"),
    "complex": (lambda x: x * 1j, "1j is no operand"),
    "huge": (lambda x: ops.cast(x, "int64") + 2**70, "does not fit"),
    "fractional axis": (lambda x: ops.reduce_sum(x, 1.5), "axis 1.5"),
    "fractional step": (lambda x: ops.slice(x, [0], [3], [0], [1.5]), "step cannot be 1.5"),
    "fractional groups": (lambda x: ops.conv(x, x, groups=1.5), "groups cannot be 1.5"),
    "tensor as padding": (lambda x: ops.pad(x, [1] * 3, [1] * 3, x), "with the tensor 'x'"),
    "flat pads": (lambda x: ops.conv(x, x, pads=[1, 1]), r"\(low, high\) pair"),
    "no crops": (lambda x: ops.conv_transpose(x, x, [5], crops=[], **TRANSPOSED), "do not fit"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_wrong_argument_is_refused_and_not_misread(name):
    function, message = REFUSED[name]
    with pytest.raises(benday.Error, match=message):
        function(benday.Ir().main.input("x", "float32", [3, 3, 3]))


def test_numbers_of_any_type_are_taken():
    x = benday.Ir().main.input("x", "float32", [3])
    assert ops.unsqueeze(x * 2**70, np.int64(0)).shape == (1, 3)
    assert ops.slice(x, [0], [3], [0], [2.0]).shape == (2,)


def test_axes_and_pads_need_not_be_lists():
    x = benday.Ir().main.input("x", "float32", [3, 3, 3])
    assert ops.unsqueeze(x, {0, 2}).shape == (1, 3, 1, 3, 3)
    assert ops.conv(x, x, pads=zip([1], [2]), groups=1.0).shape == (3, 3, 4)


@pytest.mark.parametrize("given", [{"rewrites": False}, {"out_of_place": None}, {"rewrites": "a"}])
def test_options_take_lists_of_names(given):
    with pytest.raises(benday.Error, match="must be a list of names"):
        benday.Options(**given)


@pytest.mark.parametrize("first", [1, 4])
def test_one_program_takes_rows_of_any_width(first):
    ir = benday.Ir()
    x = ir.main.input("x", "float32", [5, ir.dimension("width", first)])
    rows = ir.main.input("rows", "int64", [2])
    ir.main.outputs = [ops.put(x, rows, ops.take(x, rows), reduction="add")]
    session = benday.InferenceSession(ir)
    for width in (1, 4, 19):
        data = np.arange(5 * width, dtype=np.float32).reshape(5, width)
        (result,) = session.run(None, {"x": data, "rows": np.array([3, 0])})
        np.testing.assert_array_equal(result, data * [[2], [1], [1], [2], [1]])
