"""MoE and QMoE, against ONNX Runtime and, where it refuses a form, against NumPy."""

import numpy as np
import pytest

import benday
from single_nodes import Case, Fed, between, peer_session, poisoned_session

EXPERTS, HIDDEN, INNER = 5, 32, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CAPPED = SWIGLU | {"swiglu_limit": 0.8, "activation_alpha": 1.7, "activation_beta": 1.0}
TOKENS = [("T", HIDDEN), ("T", EXPERTS)]


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.2, shape).astype(np.float32)


def codes(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def model_of(operator, inputs, attributes, real="float32"):
    case = Case(operator, 21, inputs, attributes)
    model = case.model(real)
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.add(domain="com.microsoft", version=1)
    return model, [case.feeds({"B": 2, "S": n, "T": 2 * n}, real) for n in (3, 1, 20)]


def assert_agrees(model, all_feeds, tolerance=2e-5, reference=None):
    session, peer = poisoned_session(model), peer_session(reference or model)
    for feeds in all_feeds:
        (ours,), (theirs,) = session.run(None, feeds), peer.run(None, feeds)
        np.testing.assert_allclose(ours, theirs, atol=tolerance * abs(theirs).max(), strict=True)


def float_layers(halves=1):
    first = normal(EXPERTS, halves * INNER, HIDDEN), normal(EXPERTS, halves * INNER)
    return [*first, normal(EXPERTS, HIDDEN, INNER), normal(EXPERTS, HIDDEN)]


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"k": 2, "activation_type": "gelu"},
        {"k": 3, "activation_type": "silu", "normalize_routing_weights": 1},
        {"k": EXPERTS, "activation_type": "identity"},
        {"k": 2} | SWIGLU,
        {"k": 2} | CAPPED,
    ],
    ids=str,
)
def test_experts_of_floats(attributes):
    layers = float_layers(1 + ("swiglu_fusion" in attributes))
    assert_agrees(*model_of("MoE", [*TOKENS, *layers], attributes))


def test_a_batch_in_half_precision_without_biases():
    first, _, second, _ = float_layers()
    inputs = [("B", "S", HIDDEN), ("T", EXPERTS), first, None, second]
    assert_agrees(*model_of("MoE", inputs, {"k": 2}, "float16"), tolerance=3e-3)


def quantized_layers(bits, block, zeros):
    layers, points = [], []
    for rows, depth in [(2 * INNER, HIDDEN), (HIDDEN, INNER)]:
        shape = (EXPERTS, rows, depth // block) if block else (EXPERTS, rows)
        scales = normal(*shape) / 2**bits
        layers += [codes(EXPERTS, rows, depth * bits // 8), scales, normal(EXPERTS, rows)]
        points.append(codes(*shape[:-1], -(-shape[-1] * bits // 8)) if zeros else None)
    return [*layers, None, None, None, *points, None]


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [
        (4, 32, False),
        (4, 16, True),
        (4, 0, False),
        (4, 0, True),
        (8, 0, True),
        (8, 32, False),
        (2, 16, True),
    ],
)
def test_quantized_experts(bits, block, zeros):
    attributes = CAPPED | {"k": 2, "expert_weight_bits": bits, "block_size": block or None}
    model, feeds = model_of("QMoE", [*TOKENS, *quantized_layers(bits, block, zeros)], attributes)
    # ONNX Runtime always rounds the inputs of eight-bit blocks to int8.
    assert_agrees(model, feeds, tolerance=2e-2 if bits == 8 and block else 2e-5)


@pytest.mark.parametrize("normalize", [0, 1])
def test_one_tensor_chooses_and_another_mixes(normalize):
    inputs = [*TOKENS, *quantized_layers(4, 32, False), between(0.1, 1, "T", EXPERTS)]
    attributes = SWIGLU | {"k": 2, "block_size": 32, "normalize_routing_weights": normalize}
    assert_agrees(*model_of("QMoE", inputs, attributes))


def test_each_layer_may_have_its_own_bits():
    """ONNX Runtime runs the same codes, widened to four bits."""
    mixed = quantized_layers(2, 16, False)[:3] + quantized_layers(4, 16, False)[3:]
    wide = (mixed[0][..., None] >> np.uint8([0, 2, 4, 6]) & 3) + 8 - 2
    plain = [(wide[..., ::2] | wide[..., 1::2] << 4).reshape(EXPERTS, 2 * INNER, -1), *mixed[1:]]
    attributes = SWIGLU | {"k": 2, "block_size": 16}
    model, feeds = model_of("QMoE", [*TOKENS, *mixed], attributes | {"fc1_expert_weight_bits": 2})
    assert_agrees(model, feeds, reference=model_of("QMoE", [*TOKENS, *plain], attributes)[0])


def swish(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("attributes", "gated"),
    [
        ({"activation_type": "silu"}, lambda gate, linear: swish(gate) * linear),
        ({"activation_type": "relu2"}, lambda gate, linear: gate.clip(0) ** 2 * linear),
        ({"activation_type": "swiglu"}, lambda gate, linear: swish(gate) * linear),
        (SWIGLU | {"swiglu_fusion": 2}, lambda gate, linear: swish(gate) * linear),
        (
            SWIGLU | {"swiglu_fusion": 2, "swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            lambda gate, linear: swish(gate).clip(None, 0.5) * linear.clip(-0.5, 0.5),
        ),
        (
            {"activation_type": "geglu", "swiglu_fusion": 2},
            lambda x, y: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) * y,
        ),
    ],
)
def test_gates_that_onnx_runtime_has_only_on_a_gpu(attributes, gated):
    both, biases, second, last_bias = layers = float_layers(halves=2)
    if "swiglu_fusion" not in attributes:
        gate, linear = zip(np.split(both, 2, 1), np.split(biases, 2, 1))
        layers = [*gate, second, last_bias, *linear]
    model, (feeds, *_) = model_of("MoE", [*TOKENS, *layers], attributes | {"k": 2})
    expected = np.zeros_like(feeds["x0"])
    for token, (x, logits) in enumerate(zip(feeds["x0"], feeds["x1"])):
        for expert in np.argsort(logits)[-2:]:
            inner = gated(*np.split(both[expert] @ x + biases[expert], 2))
            share = np.exp(logits[expert]) / np.exp(logits).sum()
            expected[token] += share * (second[expert] @ inner + last_bias[expert])
    np.testing.assert_allclose(poisoned_session(model).run(None, feeds)[0], expected, atol=1e-5)


def test_an_expert_that_is_not_chosen_has_no_effect():
    layers = float_layers()
    router = Fed(
        ("T", EXPERTS), lambda random, shape: random.normal(size=shape) - 50 * np.eye(EXPERTS)[0]
    )
    layers[0][0] = layers[2][0] = np.nan
    model, (feeds, *_) = model_of("MoE", [TOKENS[0], router, *layers], {"k": 2})
    assert np.isfinite(poisoned_session(model).run(None, feeds)[0]).all()


@pytest.mark.parametrize(
    ("operator", "attributes", "message"),
    [
        ("MoE", {"k": EXPERTS + 1}, "k is 6"),
        ("MoE", {"activation_type": "tanh"}, "activation_type cannot be 'tanh'"),
        ("MoE", {"activation_type": "swiglu"}, "linear half"),
        ("MoE", SWIGLU, "fc2's weights must have the shape"),
        ("MoE", {"use_sparse_mixer": 1}, "use_sparse_mixer"),
        ("MoE", {"unheard_of": 1}, "unheard_of"),
        ("QMoE", SWIGLU | {"block_size": 16}, "fc1's scales must have the shape"),
        ("QMoE", SWIGLU, "fc2's scales must have the shape"),
        ("QMoE", SWIGLU | {"expert_weight_bits": 3}, "3 bits"),
        ("QMoE", SWIGLU | {"quant_type": "fp4"}, "integers"),
        ("QMoE", SWIGLU | {"weights_prepacked": 1}, "packed for a GPU"),
    ],
)
def test_what_is_refused(operator, attributes, message):
    layers = float_layers() if operator == "MoE" else quantized_layers(4, 32, False)
    model, (feeds, *_) = model_of(operator, [*TOKENS, *layers], attributes)
    with pytest.raises(benday.Error, match=f"the_node.*{message}"):
        poisoned_session(model).run(None, feeds)
