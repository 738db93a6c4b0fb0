"""Rules of ONNX that few files lean on."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import benday
import popart
from onnx_text import parse, session_of
from single_nodes import ints, peer_session, run_node

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
SOFTMAX = np.exp(X) / np.exp(X).sum(1, keepdims=True)
IMPORTS = [[("", 13), ("", 11)], [("ai.onnx", 13), ("", 11)], [("", 11), ("ai.onnx", 13)]]


def with_imports(proto, imports):
    del proto.opset_import[:]
    proto.opset_import.extend(helper.make_opsetid(*pair) for pair in imports)
    return proto


@pytest.mark.parametrize("imports", IMPORTS, ids=str)
def test_the_highest_import_of_a_domain_counts(imports):
    model = parse("g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax<axis = 1>(x) }")
    builder = benday.Builder(with_imports(model, imports))
    assert builder.opset == 13
    for session in (benday.InferenceSession(model), peer_session(builder.model)):
        np.testing.assert_allclose(session.run(None, {"x": X})[0], SOFTMAX, 1e-5)


@pytest.mark.parametrize("imports", IMPORTS, ids=str)
def test_the_highest_import_counts_in_a_function(imports):
    text = """g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = local.F(x) }
    <function> F (a) => (b) { b = Softmax<axis = 1>(a) }"""
    model = parse(text, 13)
    with_imports(model.functions[0], imports)
    np.testing.assert_allclose(benday.InferenceSession(model).run(None, {"x": X})[0], SOFTMAX, 1e-5)


@pytest.mark.parametrize(
    ("call", "declared"), [("F<k = 1>", "<k>"), ("F", "<k: int = 1>"), ("Outer<j = 1>", "<k>")]
)
def test_an_expanded_operator_takes_an_attribute_by_reference(call, declared):
    text = f"""g (float[2, 3, 4] x) => (float[2, 3, 4] y) {{ y = local.{call}(x) }}
    <function> F {declared} (a) => (b) {{ b = LogCumSumExp<axis: int = @k>(a) }}
    <function> Outer <j> (a) => (b) {{ b = local.F<k: int = @j>(a) }}"""
    (y,) = session_of(text, 29).run(None, {"x": X})
    np.testing.assert_allclose(y, np.logaddexp.accumulate(X, 1), 1e-5, 1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_bound_that_clip_lacks_is_the_last_finite_number(dtype):
    x, zero = np.array([np.inf, -np.inf, 1, np.nan], dtype), np.array(0, dtype)
    most = float(ml_dtypes.finfo(dtype).max)
    for y, expected in [
        (run_node("Clip", 21, x, zero), [most, 0, 1]),
        (run_node("Clip", 21, x, None, zero), [0, -most, 0]),
        (run_node("Clip", 21, x), [most, -most, 1]),
        (run_node("Clip", 21, x, zero, np.array(np.inf, dtype)), [np.inf, 0, 1]),
        (run_node("Clip", 6, x, min=0.0), [most, 0, 1]),
    ]:
        np.testing.assert_array_equal(y.astype(np.float64), [*expected, np.nan])


def test_clip_passes_a_square_beyond_half_precision_s_range():
    text = """g (float16[1] x, float16 low) => (float16[1] y) {
        square = Mul(x, x) held = Clip(square, low) y = Sqrt(held) }"""
    assert session_of(text).run(None, {"x": [300], "low": 0})[0].tolist() == [300]


@pytest.mark.parametrize("axes", [(1, 1), (1, -2)])
def test_an_axis_may_be_named_twice(axes):
    assert run_node("Squeeze", 21, X[:, :1], ints(*axes)).tolist() == X[:, 0].tolist()


@pytest.mark.parametrize("axes", [(1, 1), (1, -2)])
def test_a_reduction_counts_a_repeated_axis_once(axes):
    total = run_node("ReduceSum", 21, X, ints(*axes), keepdims=0)
    np.testing.assert_allclose(total, X.sum(1), 1e-5)
    mean = run_node("ReduceMean", 13, X, axes=axes)
    np.testing.assert_allclose(mean, X.mean(1, keepdims=True), 1e-5)


OLD_FILE = """<ir_version: 3, opset_import: ["": 8]>
g (float[2] w, float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }"""


def test_the_weights_of_an_old_file_stay_constants_in_a_builder():
    model = benday.Builder(onnx.parser.parse_model(OLD_FILE)).model
    onnx.checker.check_model(model)
    session = benday.InferenceSession(model)
    assert session.get_overridable_initializers() == []
    assert peer_session(model).get_overridable_initializers() == []
    assert session.run(None, {"x": [3, 4]})[0].tolist() == [3, 8]


def test_popart_lists_the_weights_of_an_old_file_among_its_inputs():
    builder = popart.Builder(onnx.parser.parse_model(OLD_FILE).SerializeToString())
    assert builder.getInputTensorIds() == ["w", "x"]
