"""Gradients where a mask leaves nothing, a power has its pole, or an axis has length 1."""

import numpy as np
import pytest

import benday
from onnx_text import POISONED, floats, parse

LOWEST = np.finfo(np.float32).min


def gradients(text, opset=21, **feeds):
    """Of the sum of `y`, for each float input."""
    session = benday.TrainingSession(parse(text, opset), "y", options=POISONED)
    return session.gradients(feeds, [name for name, x in feeds.items() if x.dtype.kind == "f"])


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def left_padded(filler):
    """A causal mask whose first key is padding, so that the first query sees nothing."""
    seen = np.tri(4, dtype=bool) & (np.arange(4) > 0)
    return np.where(seen, 0, filler).astype(np.float32)


@pytest.mark.parametrize(
    "nodes",
    [
        "p = Softmax(x)",
        "p = LogSoftmax(x)",
        "p = local.Normalized(x)",
        "wide = Cast <to = 11> (x) q = Softmax(wide) p = Cast <to = 1> (q)",
    ],
)
def test_a_discarded_row_of_minus_infinity_gets_no_gradient(nodes):
    text = f"""g (float[4, 4] w, float[4, 4] mask, float[4, 4] seed) => (float[] y) {{
        x = Add(w, mask)
        {nodes}
        zero = Constant <value = float {{0}}> ()
        lost = IsNaN(p)
        kept = Where(lost, zero, p)
        y = Mul(kept, seed)
    }}
    <function> Normalized (x) => (p) {{ p = Softmax(x) }}"""
    (w, seed), mask = normal((4, 4), (4, 4)), left_padded(-np.inf)
    found = gradients(text, w=w, mask=mask, seed=seed)["w"]
    p, g = softmax((w + mask)[1:]), seed[1:]
    if "Log" in nodes:
        expected = g - p * g.sum(-1, keepdims=True)
    else:
        expected = p * (g - (g * p).sum(-1, keepdims=True))
    assert found[0].tolist() == [0] * 4
    np.testing.assert_allclose(found[1:], expected, atol=1e-6)


def test_a_score_that_is_nan_still_shows_in_the_gradient():
    text = "g (float[2] x) => (float[] y) { p = Softmax(x) y = Mul(p, p) }"
    assert np.isnan(gradients(text, x=floats(1, np.nan))["x"]).all()


def test_an_ignored_label_may_have_no_finite_score():
    text = """g (float[2, 3] x, int64[2] labels) => (float[] y) {
        y = SoftmaxCrossEntropyLoss <ignore_index = -100> (x, labels)
    }"""
    x = floats([-np.inf] * 3, [1, -np.inf, 2])
    found = gradients(text, x=x, labels=np.array([-100, 2]))["x"]
    np.testing.assert_allclose(found, [[0, 0, 0], softmax(x[1]) - [0, 0, 1]], atol=1e-6)


SPELLED_OUT = """
    turned = Transpose <perm = [0, 1, 3, 2]> (k)
    scores = MatMul(q, turned)
    x = Add(scores, mask)
    p = Softmax(x)
    zero = Constant <value = float {0}> ()
    lost = IsNaN(p)
    kept = Where(lost, zero, p)
    result = MatMul(kept, v)
"""


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("filler", [-np.inf, LOWEST])
@pytest.mark.parametrize("nodes", [SPELLED_OUT, "result = Attention <scale = 1.0> (q, k, v, mask)"])
def test_attention_on_a_batch_padded_on_the_left(nodes, filler, heads):
    kind = f"float[1, {heads}, 4, 3]"
    text = f"""g ({kind} q, {kind} k, {kind} v, float[4, 4] mask, {kind} seed) => (float[] y) {{
        {nodes}
        y = Mul(result, seed)
    }}"""
    (q, k, v, seed), mask = normal(*[(1, heads, 4, 3)] * 4), left_padded(filler)
    found = gradients(text, 23, q=q, k=k, v=v, mask=mask, seed=seed)
    with np.errstate(invalid="ignore"):
        p = np.nan_to_num(softmax(q @ k.swapaxes(2, 3) + mask))
    of_p = seed @ v.swapaxes(2, 3)
    of_scores = p * (of_p - (of_p * p).sum(-1, keepdims=True))
    np.testing.assert_allclose(found["q"], of_scores @ k, atol=1e-5)
    np.testing.assert_allclose(found["k"], of_scores.swapaxes(2, 3) @ q, atol=1e-5)
    np.testing.assert_allclose(found["v"], p.swapaxes(2, 3) @ seed, atol=1e-5)


@pytest.mark.parametrize("left", [(3, 4), (1, 3, 4), (2, 3, 4), (1, 1, 3, 4), (2, 2, 3, 4), (4,)])
@pytest.mark.parametrize("right", [(1, 4, 5), (1, 1, 4, 5), (1, 1, 5)])
def test_a_product_whose_right_operand_has_leading_ones(left, right):
    a, b = normal((*left[:-1], right[-2]), right)
    text = f"""g (float{list(a.shape)} a, float{list(b.shape)} b) => (float[] y) {{
        product = MatMul(a, b)
        y = Sin(product)
    }}"""
    found = gradients(text, a=a, b=b)
    rows, matrix = a.reshape(-1, right[-2]), b.reshape(right[-2:])
    seed = np.cos(rows @ matrix)
    np.testing.assert_allclose(found["a"], (seed @ matrix.T).reshape(a.shape), atol=1e-5)
    np.testing.assert_allclose(found["b"], (rows.T @ seed).reshape(b.shape), atol=1e-5)


def test_the_gradient_of_an_exponent_at_a_base_of_zero():
    text = "g (float[4] a, float[4] b) => (float[] y) { y = Pow(a, b) }"
    found = gradients(text, a=floats(0, 0, 0, 2), b=floats(-1.5, 0, 2, -1))
    np.testing.assert_allclose(found["b"], [-np.inf, 0, 0, np.log(2) / 2], 1e-6)
