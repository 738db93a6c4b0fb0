"""Operators against NumPy and their definitions, where ONNX Runtime is no oracle."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

import benday
from benday import ops
from operator_cases import CASES
from reference import interpret
from single_nodes import Case, Fed, floats, ints, poisoned_session, run_node, whole

SIZES = floats(
    0, 1e-30, 1e-6, 0.3, 0.999999, 1, 1.000001, 7, 30, 89.2, 200, 1e9, 1e25, 3e38, np.inf
)
EXTREMES = np.concatenate([SIZES, -SIZES, floats(np.nan)])
DEFINITIONS = {
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "HardSigmoid": lambda x: np.clip(x * 0.2 + 0.5, 0, 1),
    "LeakyRelu": lambda x: np.where(x > 0, x, x * 0.01),
}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def gradient_of(case, feeds, **settings):
    ir = benday.load(case.model(), examples=feeds, **settings)
    results = [ir.main["y0"], *benday.grad(ops.reduce_sum(ir.main["y0"]), [ir.main["x0"]])]
    return interpret(ir, feeds, outputs=results)


@pytest.mark.parametrize("operator", DEFINITIONS)
def test_functions_are_accurate_at_the_extremes(operator):
    with np.errstate(all="ignore"):
        expected = DEFINITIONS[operator](EXTREMES.astype(np.float64)).astype(np.float32)
    assert_allclose(run_node(operator, 22, EXTREMES), expected, rtol=2e-6, atol=1e-37)


@pytest.mark.parametrize(
    ("operator", "x", "expected"),
    [
        ("Elu", [1000, -1000, 0], [1, 0, 1]),
        ("Softplus", [1000, -1000, 0], [1, 0, 0.5]),
        ("Mish", [1000, -1000, 0], [1, 0, 0.6]),
        ("Asinh", [1e30, -1e30, 0], [1e-30, 1e-30, 1]),
        ("ReduceL2", [0, 0, 0], [0, 0, 0]),
        ("ReduceLogSumExp", [1000, -np.inf, 1000], [0.5, 0, 0.5]),
    ],
)
def test_gradients_stay_finite(operator, x, expected):
    _, gradient = gradient_of(Case(operator, 22, [(3,)]), {"x0": floats(*x)})
    assert_allclose(gradient, expected, rtol=1e-6)


@pytest.mark.parametrize("case", [case for case in CASES if "N" in str(case.inputs)], ids=str)
def test_an_empty_batch_keeps_the_other_sizes(case):
    if case.operator in ("ArgMax", "ArgMin", "MaxRoiPool", "Reshape"):
        with pytest.raises(benday.Error):
            feeds = case.feeds({"N": 0, "H": 6, "W": 0})
            interpret(benday.load(case.model(), examples=feeds), feeds)
        return
    shapes = []
    for batch in (0, 2, 4):
        feeds = case.feeds({"N": batch, "H": 6, "W": 7})
        results = interpret(benday.load(case.model(), examples=feeds), feeds)
        shapes.append(np.array([extent for result in results for extent in result.shape]))
    assert_array_equal(shapes[0], 2 * shapes[1] - shapes[2])


def test_opset_6_lines_operands_up_at_an_axis():
    x, y = normal(2, 3, 4, 5), normal(3, 4)
    assert_array_equal(run_node("Sub", 6, x, y, broadcast=1, axis=1), x - y[..., None])
    assert_array_equal(run_node("Greater", 6, x, x[0, 0], broadcast=1), x > x[0, 0])
    slopes = floats(1, 2, 3)
    assert_array_equal(
        run_node("PRelu", 6, x, slopes), np.where(x > 0, x, x * slopes[:, None, None])
    )


def test_einsum_tells_capitals_apart_and_sorts_them_first():
    x, y = normal(2, 3), normal(3, 4)
    assert_allclose(run_node("Einsum", 12, x, y, equation="aA, AB"), (x @ y).T, rtol=1e-5)


@pytest.mark.parametrize("mode", ["reflect", "wrap", "edge"])
@pytest.mark.parametrize("length", [1, 3])
def test_padding_may_be_longer_than_its_source(mode, length):
    x = normal(2, length)
    result = run_node("Pad", 19, x, ints(0, 7, 0, 9), mode=mode)
    assert_array_equal(result, np.pad(x, [(0, 0), (7, 9)], mode))


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_batch_first_recurrences_are_transposed_ones(operator, gates):
    x, start = normal(5, 2, 4), normal(2, 2, 3)
    others = [normal(2, gates * 3, 4), normal(2, gates * 3, 3), None, np.int32([5, 2])]
    settings = {"direction": "bidirectional", "outputs": 2}
    every, last = run_node(operator, 14, x, *others, start, **settings)
    swapped = run_node(
        operator, 14, x.swapaxes(0, 1), *others, start.swapaxes(0, 1), layout=1, **settings
    )
    assert_allclose(swapped[0], every.transpose(2, 0, 1, 3), atol=1e-6)
    assert_allclose(swapped[1], last.swapaxes(0, 1), atol=1e-6)


def test_a_local_response_wider_than_the_channels_sums_them_all():
    x = normal(2, 3, 4)
    expected = x / (1 + (x * x).sum(1, keepdims=True))
    assert_allclose(run_node("LRN", 13, x, size=2**40, alpha=2.0**40, beta=1.0), expected, 1e-5)


def test_half_precision_is_computed_in_float32():
    x = np.float16([[300, 301, 302, 303], [0, 0, 0, 0]])
    result = run_node("LayerNormalization", 17, x, np.ones(4, np.float16), epsilon=1e-12)
    assert_allclose(result, [[-1.3416, -0.4472, 0.4472, 1.3416], [0] * 4], rtol=1e-3)
    assert run_node("ReduceL2", 18, np.float16([3000, 4000])) == [5000]


@pytest.mark.parametrize(
    ("round_mode", "saturate", "expected"),
    [
        ("up", 1, [-127, -126, 0, 1, 1, 127, np.nan]),
        ("down", 1, [-127, -127, 0, 0, 0, 127, np.nan]),
        ("nearest", 0, [np.nan, -127, 0, 0, 1, np.nan, np.nan]),
    ],
)
def test_rounding_to_powers_of_two(round_mode, saturate, expected):
    x = floats(0, 1.25 * 2.0**-127, 1, 1.25, 1.5, np.inf, np.nan)
    result = run_node(
        "Cast", 24, x, to=TensorProto.FLOAT8E8M0, round_mode=round_mode, saturate=saturate
    )
    assert result.dtype == ml_dtypes.float8_e8m0fnu
    assert_array_equal(np.log2(result.astype(np.float64)), expected)


@pytest.mark.parametrize(
    ("case", "mean", "deviation"),
    [
        (
            Case("RandomUniform", 22, [], {"shape": [40000], "low": 2.0, "high": 5.0}),
            3.5,
            0.75**0.5,
        ),
        (Case("RandomNormalLike", 22, [(40000,)], {"mean": 3.0, "scale": 2.0, "seed": 1.0}), 3, 2),
        (Case("RandomNormal", 22, [], {"shape": [40000], "dtype": TensorProto.DOUBLE}), 0, 1),
        (Case("Bernoulli", 22, [np.full(40000, 0.2, np.float32)]), 0.2, 0.4),
        (
            Case("Multinomial", 22, [floats(0, -np.inf, np.log(3))[None]], {"sample_size": 40000}),
            1.5,
            0.75**0.5,
        ),
        (Case("Dropout", 22, [np.ones(40000, np.float32), floats(0.2), np.array(True)]), 1, 0.5),
    ],
    ids=lambda value: getattr(value, "operator", ""),
)
def test_random_operators_have_their_moments_and_draw_anew(case, mean, deviation):
    session = benday.InferenceSession(case.model(), options=benday.Options(poison=True), seed=0)
    first, second = (session.run(None, case.feeds({}))[0] for _ in range(2))
    assert_allclose([first.mean(), first.std()], [mean, deviation], atol=deviation * 0.02)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize(
    "case", [Case("Dropout", 9, [(999,)]), Case("Dropout", 13, [(999,)])], ids=str
)
def test_dropout_drops_only_when_asked_and_its_gradient_uses_the_same_mask(case):
    feeds = {"x0": np.ones(999, np.float32)}
    assert (gradient_of(case, feeds)[0] == 1).all()
    result, gradient = gradient_of(case, feeds, dropout=True)
    assert set(result) == {0, 2}
    assert_array_equal(gradient, result)


def test_a_training_session_decides_on_dropout():
    x = normal(50, 2)
    model = Case("Dropout", 13, [x.shape, floats(0.5), np.array(True)]).model()
    assert not np.allclose(poisoned_session(model).run(None, {"x0": x})[0], x)
    session = benday.TrainingSession(model, loss="y0", optimizer=benday.SGD(lr=0.0))
    assert_array_equal(session.run(["y0"], {"x0": x})[0], x)


def test_batch_normalization_in_training_mode_trains_as_it_is_saved():
    x, stored = normal(50, 2) + 9, [floats(1, 1), floats(0, 0), floats(0, 0), floats(1, 1)]
    attributes = {"training_mode": 1, "epsilon": 0.0}
    model = Case("BatchNormalization", 15, [x.shape, *stored], attributes).model()
    session = benday.TrainingSession(model, loss="y0", optimizer=benday.SGD(lr=0.0))
    for (found,) in session.step({"x0": x}, ["y0"]), session.run(["y0"], {"x0": x}):
        assert_allclose(found, (x - x.mean(0)) / x.std(0), atol=1e-4)


def test_live_statistics_are_folded_into_the_stored_ones():
    x, stored = normal(6, 2, 5), [floats(1, 1), floats(0, 0), floats(1, 2), floats(3, 4)]
    model = Case("BatchNormalization", 15, [x.shape, *stored], {"momentum": 0.75}).model()
    ir, variables = benday.load(model, training=True, live_statistics=True), {}
    (result,) = interpret(ir, {"x0": x}, variables)
    assert_allclose(result.std((0, 2)), 1, rtol=1e-4)
    assert_allclose(variables["x3"], stored[2] * 0.75 + x.mean((0, 2)) * 0.25, rtol=1e-6)
    assert_allclose(variables["x4"], stored[3] * 0.75 + x.var((0, 2)) * 0.25, rtol=1e-6)


IMAGE, NO_LENGTH = (1, 2, 4, 4), Fed((1,), lambda *_: [9], "int32")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Conv", 11, [IMAGE, (2, 2, 3, 3)], {"kernel_shape": [2, 2]}), "kernel_shape"),
        (Case("Conv", 11, [IMAGE, (2, 2, 3, 3), (1,)]), "the bias must have the shape"),
        (Case("ConvTranspose", 11, [IMAGE, (2, 2, 3, 3)], {"pads": [9] * 4}), "crop"),
        (Case("MaxPool", 12, [IMAGE], {"kernel_shape": [2, 2], "strides": [0, 1]}), "positive"),
        (Case("AveragePool", 11, [IMAGE], {"kernel_shape": [2]}), "must have 2 element"),
        (
            Case("MaxPool", 12, [(1, 1, 4)], {"kernel_shape": [2**40], "auto_pad": "SAME_UPPER"}),
            "longer",
        ),
        (Case("Pad", 13, [IMAGE, ints(1, 1)]), "must have 8 element"),
        (Case("Pad", 13, [(0,), ints(1, 1)], {"mode": "edge"}), "nothing left"),
        (Case("Resize", 13, [IMAGE, None, floats(1, 1, 0, 2)]), "positive and finite"),
        (Case("Resize", 13, [IMAGE, None, floats(1, 1, 2, 2)], {"mode": "area"}), "use one of"),
        (Case("Range", 11, [np.array(0), np.array(5), np.array(0)]), "not 0"),
        (Case("Reshape", 13, [(4,), ints(2, 0)]), "copies an axis"),
        (Case("Einsum", 12, [(2, 3)], {"equation": "ij->k"}), "no input has"),
        (Case("Einsum", 12, [(2, 3)], {"equation": "i"}), "does not name the axes"),
        (Case("Gemm", 13, [(1, 3), (3, 2), (4, 2)]), "does not broadcast"),
        (Case("Cast", 13, [(2,)], {"to": 99}), "no ONNX element type"),
        (Case("Split", 13, [(5,)], outputs=2), "cannot split"),
        (Case("RNN", 14, [(2, 1, 3), (1, 2, 3), (1, 2, 2), None, NO_LENGTH]), "sequence length"),
        (Case("SoftmaxCrossEntropyLoss", 13, [(2, 3), whole(-1, 0, 2)]), "label is negative"),
        (Case("NegativeLogLikelihoodLoss", 13, [(2, 3), whole(3, 4, 2)]), "index 3"),
    ],
    ids=lambda value: getattr(value, "operator", ""),
)
def test_a_malformed_node_is_named_with_its_fault(case, message):
    with pytest.raises(benday.Error, match=f"(?s)the_node.*{message}"):
        poisoned_session(case.model()).run(None, case.feeds({}))
