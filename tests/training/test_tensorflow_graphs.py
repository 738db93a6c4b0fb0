"""The forms in which tf2onnx writes Keras' layers."""

import numpy as np
import onnxruntime
import pytest

import benday
from onnx_text import parse
from test_weights import FILTERS, IMAGE, ROWS, W, model_of, normal, trained

BELOW_THE_LENGTH = "a = Cast<to = 1>(next) b = Cast<to = 1>(bound) going = Less(a, b)"


def recurrence(condition=BELOW_THE_LENGTH, count="", start=0, step=1, first="started"):
    """The counter, its bound and the weight are carried. Counters are compared as floats."""
    return parse(
        f"""
        g (float[T, 2] x) => (float[S, 2] y)
            <int32 start = {{{start}}}, int32 step = {{{step}}}, int32 three = {{3}},
             int64 two = {{2}}, int64 many = {{{2**63 - 1}}}, int64 zero = {{0}}, float f0 = {{0}},
             bool no = {{0}}, float[2] h0 = {{0, 0}}, float[2] w = {{0.5, -0.25}}> {{
          shape = Shape(x)  length = Gather(shape, zero)  n = Cast<to = 6>(length)
          f = Cast<to = 1>(n)  started = Less(f0, f)
          t1, n1, w1, h1, y = Loop("{count}", "{first}", start, n, w, h0) <body = b (
              int64 i, bool c, int32 t, int32 bound, float[2] v, float[2] h)
              => (bool going, int32 next, int32 bound, float[2] v, float[2] s, float[2] out) {{
            next = Add(t, step)
            at = Mod(i, length)  row = Gather(x, at)  m = Mul(h, v)  s = Add(m, row)
            out = Identity(s)
            {condition}
          }}>
        }}""",
        21,
    )


def by_hand(x, trips):
    """The states, and the gradient of their sum."""
    w, state, slope, states, total = np.float32([0.5, -0.25]), np.zeros(2), np.zeros(2), [], 0
    for trip in range(trips):
        state, slope = state * w + x[trip % len(x)], slope * w + state
        states, total = [*states, state], total + slope
    return np.array(states), total


COUNTING = {
    "Keras 2": {},
    "Keras 3": {
        "count": "length",
        "condition": """j = Cast<to = 1>(i) a = Cast<to = 1>(next) b = Cast<to = 1>(bound)
            p = Less(j, b) q = Less(a, b) going = And(p, q)""",
    },
    "a smaller count": {"count": "two"},
    "the largest count": {"count": "many"},
    "a constant bound": {"condition": "going = LessOrEqual(next, three)"},
    "long steps": {"start": -3, "step": 2},
    "past the bound from the start": {"start": 20},
    "downwards": {"start": 11, "step": -3, "condition": "going = Greater(t, bound)"},
    "a difference": {"condition": "d = Sub(next, three) p = Less(d, bound) going = And(c, p)"},
    "the trip number": {"condition": "going = Less(i, length)"},
}


@pytest.mark.parametrize("case", COUNTING)
def test_a_loop_that_only_counts_trains_at_every_length(case):
    model = recurrence(**COUNTING[case])
    session = benday.TrainingSession(model, "y")
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    for length in (5, 1, 8):
        feeds = {"x": normal(length, 2)}
        (expected,) = peer.run(None, feeds)
        states, gradient = by_hand(feeds["x"], len(expected))
        np.testing.assert_allclose(states, expected, atol=1e-6)
        np.testing.assert_allclose(session.run(["y"], feeds)[0], expected, atol=1e-6)
        np.testing.assert_allclose(session.gradients(feeds)["w"], gradient, atol=1e-5)


def test_a_bias_of_zeros_that_is_carried_unchanged_is_a_weight_and_a_first_state_is_none():
    model = parse("""
    g (float[T, 2] x) => (float[T, 2] y)
        <int64 three = {3}, bool yes = {1}, float[2] h0 = {0, 0}, float[2] b = {0, 0},
         float[2, 2] w = {1, 0, 0, 1}> {
      h1, w1, b1, y = Loop(three, yes, h0, w, b) <body = trip (
          int64 i, bool c, float[2] h, float[2, 2] v, float[2] a)
          => (bool c, float[2] s, float[2, 2] v, float[2] same, float[2] out) {
        row = Gather(x, i)  m = MatMul(h, v)  biased = Add(m, a)  s = Add(biased, row)
        same = Identity(a)  out = Identity(s)
      }>
    }""")
    gradients = benday.TrainingSession(model, "y").gradients({"x": np.ones((3, 2), np.float32)})
    assert {name: x.tolist() for name, x in gradients.items()} == {"b": [6, 6], "w": [[4, 4]] * 2}


def test_a_counting_loop_that_never_starts_stacks_nothing():
    (y,) = benday.InferenceSession(recurrence(first="no")).run(None, {"x": normal(3, 2)})
    assert y.shape == (0, 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"condition": "e = ReduceMax<keepdims = 0>(s) p = Less(e, f0) going = And(p, c)"},
        {"condition": "d = Add(next, next) going = Less(d, bound)"},
        {"count": "length", "step": -1},
        {"count": "length", "start": 2**31 - 3, "condition": "going = Greater(next, three)"},
        {
            "start": 2**24,
            "condition": """a = Cast<to = 1>(next) b = Constant<value_float = 16777220.0>()
                going = Less(a, b)""",
        },
    ],
    ids=["data", "a sum of counters", "away from the bound", "wraps", "rounds"],
)
def test_other_loops_stop_where_onnx_runtime_stops(settings):
    model, feeds = recurrence(**settings), {"x": normal(6, 2)}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    (actual,) = benday.InferenceSession(model).run(None, feeds)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def named(model, nodes, constant):
    """With names for the nodes, by their results, and for the constant `c`."""
    for node in model.graph.node:
        node.name = nodes.get(node.output[0], "")
        node.input[:] = [constant if name == "c" else name for name in node.input]
    next(x for x in model.graph.initializer if x.name == "c").name = constant
    return model


@pytest.mark.parametrize(
    ("node", "is_weight"),
    [
        ("model/conv2d/add", False),
        ("model/conv2d/Gelu/add_1", False),
        ("model/conv1d/BiasAdd", True),
        ("model/batch_normalization/batchnorm/add_1", True),
    ],
)
def test_a_scalar_with_an_image_s_axes_is_no_bias(node, is_weight):
    """Such as the 3 of a hard sigmoid."""
    model = model_of(IMAGE, "h = Conv(x, w) y = Add(h, c)", w=FILTERS[:1], c=[[[[3]]]])
    name = "const_fold_opt__7"
    assert trained(named(model, {"y": node}, name)) == ({"w", name} if is_weight else {"w"})


def test_batch_normalization_of_an_input_is_no_preprocessing():
    """The converter merges its gain with the deviation of a Normalization layer before it."""
    nodes = "d = Sub(x, mean) h = Mul(d, c) y = MatMul(h, w)"
    model = model_of(ROWS, nodes, w=W, mean=normal(1, 4), c=normal(1, 4))
    name, scale = "model/normalization/truediv:0", "model/batch_normalization/batchnorm/mul_1"
    assert trained(named(model, {"h": scale}, name)) == {"w", name}


def test_the_factor_of_a_batch_normalization_without_a_gain_is_a_statistic():
    model = model_of(ROWS, "h = MatMul(x, w) y = Mul(h, c)", w=W, c=normal(4))
    assert trained(named(model, {}, "model/batch_normalization/batchnorm/Rsqrt:0")) == {"w"}


def test_the_filter_of_zeros_that_makes_a_first_state_is_no_weight():
    """Keras 2 finds the shape of a ConvLSTM2D's state so."""
    model = model_of(IMAGE, "a = Conv(x, w) b = Conv(x, c) y = Add(a, b)", w=FILTERS, c=0 * FILTERS)
    assert trained(named(model, {}, "model/conv_lstm2d/zeros:0")) == {"w"}
