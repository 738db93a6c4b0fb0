"""Attention that stores no scores, against the gradients of its plain form in float64."""

import numpy as np
import pytest

import benday
from benday import ops
from benday.ops.attention import attend_in_blocks
from benday.ops.products import swap_last
from benday.passes.blocked_attention import block_attention
from differences import by_numpy, natively
from sampling import sampled

RANDOM = np.random.default_rng(0)
BATCH, HEADS, QUERIES, KEYS = 2, 4, 150, 70
FLOATS = {
    "query": (BATCH, HEADS, QUERIES, 12),
    "key": (BATCH, 2, KEYS, 12),
    "value": (BATCH, 2, KEYS, 20),
    "bias": (HEADS, 1, KEYS),
    "sink": (HEADS,),
}
VALUES = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in FLOATS.items()}
KEPT = RANDOM.random((QUERIES, KEYS)) < 0.7
KEPT[5] = False


def results(function, dtype, run, prepare=lambda ir: None):
    """The function's result and its gradients for all inputs, and the primitives that gave them."""
    ir = benday.Ir()
    ir.recomputes_scores, lengths = True, {QUERIES: "queries", KEYS: "keys"}
    for size, name in lengths.items():
        ir.dimension(name, size)
    inputs = {x: ir.main.input(x, dtype, [lengths.get(n, n) for n in FLOATS[x]]) for x in FLOATS}
    kept = ir.main.input("kept", "bool", ["queries", "keys"])
    with ir.main:
        ir.main.outputs = [result := function(kept=kept, **inputs)]
        prepare(ir)
        ir.main.outputs = [result, *benday.grad(ops.sin(result), list(inputs.values()))]
    feeds = {"kept": KEPT} | {name: x.astype(dtype) for name, x in VALUES.items()}
    return run(ir)(feeds), {op.primitive.name for op in ir.main.ops}


def assert_close(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 0, 2e-5 * np.nanmax(abs(wanted)))


def repeated(x):
    batch, shared, *rest = x.shape
    copies = ops.broadcast(ops.unsqueeze(x, 2), [batch, shared, HEADS // shared, *rest])
    return ops.reshape(copies, [batch, HEADS, *rest])


def span(query):
    """Some queries see no key."""
    places = ops.iota(query.graph, query.shape[2])
    return places % 7, places / 2


@pytest.mark.parametrize("run", [by_numpy, natively])
def test_every_operand_gets_its_gradient(run):
    def blocked(query, key, value, **others):
        found = attend_in_blocks(query, key, value, *span(query), scale=0.4, softcap=2.0, **others)
        return ops.move_axis(found, 1, 2)

    def plain(query, key, value, bias, sink, kept):
        scores = ops.tanh(query @ swap_last(repeated(key)) * 0.2) * 2
        first, stop = (ops.unsqueeze(end, 1) for end in span(query))
        positions = ops.iota(query.graph, key.shape[2])
        seen = (first <= positions) & (positions < stop)
        weights = ops.where(seen, ops.exp(ops.where(kept, scores, 0) + bias), 0)
        total = ops.reduce_sum(weights, -1, keepdims=True) + ops.exp(ops.reshape(sink, [-1, 1, 1]))
        return weights / total @ repeated(value)

    assert_close(results(blocked, "float32", run)[0], results(plain, "float64", by_numpy)[0])


def guarded(weights):
    return ops.where(~ops.equal(weights, weights), 0, weights)


SPELLINGS = {
    "unmasked": lambda scores, bias, kept: ops.softmax(scores / 3),
    "added": lambda scores, bias, kept: ops.softmax(bias + scores * 0.3),
    "capped": lambda scores, bias, kept: ops.softmax(ops.tanh(scores / 5) * 2),
    "filled": lambda scores, bias, kept: ops.softmax(ops.where(~kept, -1e4, scores)),
    "least": lambda scores, bias, kept: ops.softmax(ops.where(kept, scores + bias, -3e38)),
    "guarded": lambda scores, bias, kept: guarded(ops.softmax(ops.where(kept, scores, -np.inf))),
}


@pytest.mark.parametrize("name", sampled(SPELLINGS, 3))
def test_spelled_out_attention_is_found(name):
    def attention(query, key, value, bias, sink, kept):
        return SPELLINGS[name](query @ swap_last(repeated(key)), bias, kept) @ repeated(value)

    found, primitives = results(attention, "float32", natively, block_attention)
    assert "AttentionGradient" in primitives
    with np.errstate(invalid="ignore"):
        assert_close(found, results(attention, "float64", by_numpy)[0])


def test_weights_that_are_returned_keep_their_gradient():
    ir = benday.Ir()
    ir.recomputes_scores = True
    x = ir.main.input("x", "float32", [1, 2, "length", 8])
    weights = ops.softmax(x @ swap_last(x))
    ir.main.outputs = [result := weights @ x, weights]
    block_attention(ir)
    ir.main.outputs = benday.grad(result, [weights])
    value = RANDOM.standard_normal((1, 2, 5, 8), np.float32)
    expected = np.broadcast_to(value.sum(-1)[:, :, None], (1, 2, 5, 5))
    np.testing.assert_allclose(natively(ir)({"x": value})[0], expected, 1e-5, 1e-6)


def test_a_bias_behind_a_cast_keeps_its_gradient():
    def gradient(prepare):
        ir = benday.Ir()
        ir.recomputes_scores = True
        x = ir.main.input("x", "float32", [1, 2, "length", 8])
        bias = ops.cast(ir.main.input("bias", "float16", ["length"]), "float32")
        ir.main.outputs = [result := ops.softmax(x @ swap_last(x) + bias) @ x]
        prepare(ir)
        ir.main.outputs = benday.grad(result, [bias])
        feeds = {"x": VALUES["key"][:1, :, :5, :8] / 2, "bias": np.arange(5, dtype="float16")}
        return natively(ir)(feeds)

    assert_close(gradient(block_attention), gradient(lambda ir: None))


def test_a_second_derivative_is_refused():
    ir = benday.Ir()
    x, ends = ir.main.input("x", "float32", [1, 1, 4, 4]), ir.main.constant([0, 4])
    first = benday.grad(attend_in_blocks(x, x, x, *ops.split(ends, [1, 1]), scale=1.0), [x])
    with pytest.raises(benday.UnsupportedError, match="AttentionGradient"):
        benday.grad(first, [x])
