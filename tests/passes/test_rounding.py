"""Rewrites that change rounding keep away from results whose last bit matters, and only those."""

import numpy as np
import onnx
import pytest

import benday
from benday import ops
from benday.compiler import prepare
from benday.cpu import jit
from onnx_text import POISONED, parse

F = np.float32
IMAGE = "float[1, 64, 26, 26] x"
RANDOM = np.random.default_rng(0)
MASK = (RANDOM.random((1, 1, 26, 26)) < 0.1).repeat(64, 1).astype(F)
ONES = np.ones((64, 64, 3, 3), F)
LEARNED = RANDOM.standard_normal((64, 64, 3, 3)).astype(F)


def model(text, **constants):
    made = parse(text)
    for name, value in constants.items():
        made.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return made


def result(text, x, **constants):
    session = benday.InferenceSession(model(text, **constants), options=POISONED)
    return session.run(None, {"x": x})[0]


def convolved(x, filters):
    windows = np.lib.stride_tricks.sliding_window_view(x, filters.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows.astype(float), filters)


def test_a_mean_of_15s_is_15():
    text = """g (float[1, 3, 8, 8] x) => (uint8[] y) {
        c = Conv(x, w)  q = Div(c, n)  y = Cast<to = 2>(q) }"""
    y = result(text, np.full((1, 3, 8, 8), 15, F), w=np.ones((4, 3, 3, 3), F), n=F(27))
    assert (y == 15).all()


TRUE = "on = Constant<value = bool {1}>()"
UNKNOWN = "top = ReduceMax<keepdims = 0>(x)  on = Cast<to = 9>(top)"
THRICE = "trips = Constant<value_int = 3>()"
FULL_WINDOWS = {
    "at once": "q = Div(c, n)  y = Equal(q, one)",
    "through views": "q = Div(c, n)  t = Transpose(q)  f = Flatten(t)  y = Equal(f, one)",
    "through arithmetic": "q = Div(c, n)  r = Relu(q)  s = Sqrt(r)  y = GreaterOrEqual(s, one)",
    "through a Clip": "q = Div(c, n)  r = Clip(q, zero, n)  y = Equal(r, one)",
    "through a Log": "q = Div(c, n)  r = Log(q)  y = Equal(r, zero)",
    "floored": "q = Div(c, n)  y = Floor(q)",
    "to choose": "q = Div(c, n)  e = Equal(q, one)  y = Where(e, one, zero)",
    "in a function": "q = Div(c, n)  y = local.same(q, one)",
    "after a function": "q = local.mean(x, w, n)  y = Equal(q, one)",
    "in a branch": f"""q = Div(c, n)  {UNKNOWN}  y = If(on) <
        then_branch = a () => (bool[] e) {{ e = Equal(q, one) }},
        else_branch = b () => (bool[] e) {{ e = Less(c, zero) }}>""",
    "after a branch": f"""{UNKNOWN}  q = If(on) <
        then_branch = a () => (float[] r) {{ s = Conv(x, w)  r = Div(s, n) }},
        else_branch = b () => (float[] r) {{ t = Neg(x)  r = Conv(t, w) }}>  y = Equal(q, one)""",
    "two trips later": f"""q = Div(c, n)  z = Mul(x, zero)  o = Conv(z, w)  {TRUE}  {THRICE}
        u, v, y = Loop(trips, on, q, o, o) <body = b (int64 i, bool go, float[] a, float[] b,
            float[] d) => (bool on2, float[] a2, float[] b2, float[] d2) {{
            on2 = Identity(go)  a2 = Abs(a)  b2 = Relu(a)  d2 = Floor(b) }}>""",
    "out of a loop": f"""z = Mul(x, zero)  o = Conv(z, w)  {TRUE}  {THRICE}
        q = Loop(trips, on, o) <body = b (int64 i, bool go, float[] a) => (bool on2, float[] a2) {{
            on2 = Identity(go)  s = Conv(x, w)  r = Div(s, n)  a2 = Max(a, r) }}>
        y = Equal(q, one)""",
    "after a cut": """q = Div(c, n)  places = NonZero(x)  count = Size(places)
        k = Cast<to = 1>(count)  least = Min(k, one)  y = Equal(q, least)""",
}
FUNCTIONS = """
    <function> same (a, b) => (e) { e = Equal(a, b) }
    <function> mean (a, b, n) => (q) { c = Conv(a, b)  q = Div(c, n) }"""


@pytest.mark.parametrize("size", [7, 11])
@pytest.mark.parametrize("way", FULL_WINDOWS)
def test_the_mean_of_a_full_window_is_one(way, size):
    text = f"g (float[1, 1, 12, 12] x) => (y) {{ c = Conv(x, w)  {FULL_WINDOWS[way]} }}{FUNCTIONS}"
    constants = {"w": np.ones((1, 1, size, size), F), "n": F(size**2), "one": F(1), "zero": F(0)}
    assert result(text, np.ones((1, 1, 12, 12), F), **constants).all()


@pytest.mark.parametrize("shift", [1.5 * 2**23, 1.5 * 2**15])
@pytest.mark.parametrize("biased", [False, True])
def test_adding_and_subtracting_a_large_number_rounds(shift, biased):
    text = """g (float[4, 8] x) => (y) {
        p = MatMul(x, w)  b = Add(p, bias)  up = Add(b, k)  y = Sub(up, k) }"""
    x, w = (RANDOM.integers(-999, 999, shape).astype(F) / 256 for shape in [(4, 8), (8, 5)])
    bias = np.full(5, 0.3 * biased, F)
    y = result(text, x, w=w, bias=bias, k=F(shift))
    np.testing.assert_array_equal(y, x @ w + bias + F(shift) - F(shift))


def test_a_scale_stays_before_a_product_that_is_floored():
    text = """g (float[4, 4] x) => (y) { q = Div(x, n)  p = MatMul(q, x)  y = Floor(p) }"""
    x = np.eye(4, dtype=F) * 41
    np.testing.assert_array_equal(result(text, x, n=F(41)), x)


def test_a_power_that_is_compared_is_rounded_once():
    text = "g (float[1] x) => (y) { p = Pow(x, n)  y = Equal(p, expected) }"
    assert result(text, np.full(1, 10, F), n=F(-2), expected=F(0.01)).all()


def test_a_product_and_a_sum_are_not_contracted():
    x = RANDOM.standard_normal(64).astype(F)
    text = "g (float[64] x) => (y) { p = Mul(x, x)  y = Sub(p, squares) }"
    assert not result(text, x, squares=x * x).any()


@pytest.mark.parametrize("filters", [ONES, LEARNED], ids=["ones", "learned"])
def test_empty_windows_sum_to_zero(filters):
    text = f"g ({IMAGE}) => (y) {{ c = Conv(x, w)  y = Equal(c, zero) }}"
    y = result(text, MASK, w=filters, zero=F(0))
    np.testing.assert_array_equal(y, convolved(MASK, filters) == 0)


def test_counts_stay_whole_through_two_convolutions():
    text = f"g ({IMAGE}) => (y) {{ c = Conv(x, w)  d = Conv(c, w)  y = Cast<to = 6>(d) }}"
    np.testing.assert_array_equal(
        result(text, MASK, w=ONES), convolved(convolved(MASK, ONES), ONES)
    )


def test_the_first_of_equal_counts_is_the_largest():
    text = f"g ({IMAGE}) => (y) {{ c = Conv(x, w)  y = ArgMax<axis = 3, keepdims = 0>(c) }}"
    np.testing.assert_array_equal(result(text, MASK, w=ONES), convolved(MASK, ONES).argmax(3))


def ops_run(text, **constants):
    session = benday.InferenceSession(model(text, **constants))
    timings = session.profile({"x": MASK})
    return [op.removesuffix("Inplace") for timing in timings for op in timing.kernel.ops]


@pytest.mark.parametrize(
    "activation",
    [
        "y = Relu(s)",
        "y = LeakyRelu(s)",
        "y = PRelu(s, n)",
        "y = Clip(s, zero, n)",
        "y = HardSigmoid(s)",
        "y = MaxPool<kernel_shape = [2, 2]>(s)",
        "bad = IsNaN(s)  y = Where(bad, zero, s)",
        "y = IsInf(s)",
    ],
)
def test_activations_and_guards_keep_the_rewrites(activation):
    text = f"g ({IMAGE}) => (y) {{ c = Conv(x, w)  s = Div(c, n)  {activation} }}"
    run = ops_run(text, w=ONES, n=F(7), zero=F(0))
    assert "WinogradOutput" in run
    assert "Div" not in run


@pytest.mark.parametrize(
    ("ending", "transformed"),
    [
        ("y = ArgMax<axis = 1>(d)", 2),
        ("y = LogSoftmax<axis = 1>(d)", 2),
        ("y = QuantizeLinear(d, n)", 2),
        ("y = Elu(d)", 2),
        ("p = Sigmoid(d)  y = Greater(p, n)", 1),
    ],
)
def test_a_closing_decision_does_not_slow_the_layers_before_it(ending, transformed):
    text = f"""g ({IMAGE}) => (y) {{
        c = Conv(x, w)  s = Div(c, n)  r = Relu(s)  d = Conv(r, w)  {ending} }}"""
    run = ops_run(text, w=LEARNED, n=F(0.7))
    assert run.count("WinogradOutput") == transformed
    assert "Div" not in run[: run.index("Relu")]


def test_the_gradients_of_activations_keep_the_rewrites():
    ir = benday.Ir()
    x = ir.main.input("x", "float32", MASK.shape)
    first, second = (ir.main.variable(name, LEARNED) for name in "ab")
    y = ops.conv(ops.relu(ops.conv(x, first)), second)
    loss = ops.reduce_sum(ops.reduce_max(abs(y), [2, 3]))
    for weight, gradient in zip((first, second), benday.grad(loss, [first, second])):
        ops.sub(weight, gradient, inplace=True)
    lowered = prepare(ir, benday.Options(), jit.host_target()).ir
    assert not lowered.ops_of_type("Conv") + lowered.ops_of_type("ConvFilterGradient")
