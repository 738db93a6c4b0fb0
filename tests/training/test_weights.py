"""Which constants are weights, in files that carry no exporter's metadata."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import benday
from commands import benday_command
from onnx_text import parse
from training_models import assert_close, assert_same_bits, batch, by_hand, perceptron, trainer


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def model_of(inputs, nodes, functions="", **constants):
    model = parse(f"g ({inputs}) => (float y) {{ {nodes} }} {functions}", opset=23)
    model.ir_version = 11
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    for name, value in constants.items():
        value = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    return model


def in_constant_nodes(model, names=None):
    """The same model, as Paddle's converter would write it."""
    graph = model.graph
    moved = [x for x in graph.initializer if names is None or x.name in names]
    for tensor in moved:
        graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
        graph.initializer.remove(tensor)
    return model


def trained(model, **settings):
    return set(benday.TrainingSession(model, "y", **settings).weights())


ROWS, IMAGE = "float[4, 4] x", "float[1, 3, 4, 4] x"
W, FILTERS, CODES = normal(4, 4), normal(2, 3, 1, 1), np.ones((4, 4), np.int8)
FREQUENCIES = np.float32(100.0 ** -(np.arange(4) / 4))
ANGLES = np.float32(np.arange(6)[:, None] * FREQUENCIES)
ATTENTION = "q = MatMul(x, w) k = Transpose(q) s = MatMul(q, k)"

# In each, `w` is a weight and `c` is none, for this reason.
NO_WEIGHTS = {
    "class weights": (
        f"{ROWS}, int64[4] t",
        "h = MatMul(x, w) y = SoftmaxCrossEntropyLoss(h, t, c)",
        {"w": W, "c": [1, 2, 3, 4]},
        "'weights' of node 'y'",
    ),
    "class weights through a function": (
        f"{ROWS}, int64[4] t",
        "h = MatMul(x, w) y = local.Loss(h, t, c)",
        {
            "w": W,
            "c": [1, 2, 3, 4],
            "functions": """<function> Loss (a, b, d) => (r) {
                r = NegativeLogLikelihoodLoss(a, b, d) }""",
        },
        "ONNX has no gradient",
    ),
    "scale of scores": (
        ROWS,
        f"{ATTENTION} t = Div(s, c) y = Softmax(t)",
        {"w": W, "c": [2]},
        "scale of a softmax",
    ),
    "scale of queries": (
        ROWS,
        "q = MatMul(x, w) r = Mul(q, c) s = MatMul(r, x) y = Softmax(s)",
        {"w": W, "c": [0.5]},
        "scale of a softmax",
    ),
    "additive mask": (
        ROWS,
        f"{ATTENTION} t = Add(s, c) y = Softmax(t)",
        {"w": W, "c": np.triu(np.full((4, 4), -np.inf, np.float32), 1)},
        "a mask",
    ),
    "mask of ones": (
        ROWS,
        f"{ATTENTION} y = Mul(s, c)",
        {"w": W, "c": np.tri(4, dtype="f")},
        "a mask",
    ),
    "base of a scatter": (
        f"{ROWS}, int64[4, 1] i",
        "h = MatMul(x, w) y = ScatterND(c, i, h)",
        {"w": W, "c": np.zeros((6, 4), np.float32)},
        "zeros that node 'y' starts from",
    ),
    "start of a sum": (
        f"{ROWS}, int64 n",
        """y = Loop(n, "", c) <body = b (int64 i, bool go, float[4, 4] s) => (bool go, float t) {
            h = MatMul(x, w) t = Add(s, h) }>""",
        {"w": W, "c": np.zeros((4, 4), np.float32)},
        "starts from",
    ),
    "first state": (
        "float[2, 1, 4] x",
        'y = RNN<hidden_size = 4>(x, w, w, "", "", c)',
        {"w": W[None], "c": np.zeros((1, 1, 4), np.float32)},
        "first state",
    ),
    "rescaling by channel": (
        "uint8[1, 4, 4, 3] x",
        "f = Cast<to = 1>(x) s = Mul(f, c) t = Transpose<perm = [0, 3, 1, 2]>(s) y = Conv(t, w)",
        {"w": FILTERS, "c": [0.01, 0.02, 0.03]},
        "normalizes an input",
    ),
    "deviation of an image": (
        IMAGE,
        "s = Sub(x, mean) t = Div(s, c) y = Conv(t, w)",
        {"w": FILTERS, "mean": normal(3, 1, 1), "c": normal(1, 3, 1, 1)},
        "normalizes an input",
    ),
    "rotary frequencies": (
        f"{ROWS}, int64[4, 1] p",
        """f = Cast<to = 1>(p) a = Mul(f, c) cos = Cos(a) sin = Sin(a)
        q = MatMul(x, w) l = Mul(q, cos) r = Mul(q, sin) y = Add(l, r)""",
        {"w": W, "c": FREQUENCIES},
        "frequencies",
    ),
    "rotary table": (
        f"{ROWS}, int64[4] p",
        "cos = Gather(c, p) q = MatMul(x, w) y = Mul(q, cos)",
        {"w": W, "c": np.cos(ANGLES)},
        "sines or cosines",
    ),
    "position table": (
        "int64[6] i",
        "e = Gather(w, i) y = Add(e, c)",
        {"w": normal(9, 8), "c": np.stack([np.sin(ANGLES), np.cos(ANGLES)], 2).reshape(1, 6, 8)},
        "sines or cosines",
    ),
    "cache of RotaryEmbedding": (
        "float[1, 1, 4, 4] x, int64[1, 4] p",
        "q = MatMul(x, w) y = RotaryEmbedding(q, c, c, p)",
        {"w": W, "c": normal(4, 2)},
        "table of positions",
    ),
    "epsilon": (
        ROWS,
        "h = Mul(x, w) s = Add(h, c) y = Sqrt(s)",
        {"w": W, "c": [1e-5]},
        "an epsilon",
    ),
    "threshold": (
        ROWS,
        "h = MatMul(x, w) m = Greater(h, c) y = Where(m, h, x)",
        {"w": W, "c": normal(4)},
        "no gradient reaches it through node 'm'",
    ),
    "scales of QDQ": (
        ROWS,
        "q = QuantizeLinear(w, c) d = DequantizeLinear(q, c) y = MatMul(x, d)",
        {"w": W, "c": [1, 2, 3, 4]},
        "a scale or a zero point",
    ),
    "scales of QLinearMatMul": (
        "int8[4, 4] x",
        """q = QuantizeLinear(w, c, z) p = QLinearMatMul(x, c, z, q, c, z, c, z)
        y = DequantizeLinear(p, c, z)""",
        {"w": W, "c": [0.1], "z": np.zeros(1, np.int8)},
        "a scale or a zero point",
    ),
    "scales of dynamic quantization": (
        ROWS,
        """q, s, z = DynamicQuantizeLinear(x) both = Mul(s, c) p = MatMulInteger(q, codes, z)
        f = Cast<to = 1>(p) h = Mul(f, both) y = Add(h, w)""",
        {"w": normal(4), "c": [1, 2, 3, 4], "codes": CODES},
        "a scale or a zero point",
    ),
    "scales of DynamicQuantizeMatMul": (
        ROWS,
        'y = com.microsoft.DynamicQuantizeMatMul(x, codes, c, "", w)',
        {"w": normal(4), "c": [1, 2, 3, 4], "codes": CODES},
        "a scale or a zero point",
    ),
    "zero points of MatMulNBits": (
        "float[1, 16] x",
        """y = com.microsoft.MatMulNBits<K = 16, N = 2, bits = 4, block_size = 16>(
            x, codes, scales, c, "", w)""",
        {"w": normal(2), "c": [8, 7], "scales": [1, 2], "codes": np.ones((2, 1, 8), np.uint8)},
        "a scale or a zero point",
    ),
}

# In each, every float constant is a weight, though it resembles one of those above.
WEIGHTS = {
    "one output's bias": (ROWS, "h = MatMul(x, w) y = Add(h, b)", {"w": normal(4, 1), "b": [0]}),
    "one slope": (ROWS, "h = MatMul(x, w) y = PRelu(h, a)", {"w": W, "a": [0.25]}),
    "a line": (ROWS, "h = Mul(x, a) y = Add(h, b)", {"a": [1], "b": [0]}),
    "gain of features": (ROWS, "h = Mul(x, g) y = MatMul(h, w)", {"w": W, "g": np.ones(4, "f")}),
    "gain and nothing else": (IMAGE, "y = Mul(x, g)", {"g": np.ones((3, 1, 1), "f")}),
    "layer scale": (
        IMAGE,
        "h = Conv(x, w) s = Mul(h, g) y = MatMul(s, v)",
        {"w": FILTERS, "v": W, "g": np.ones((2, 1, 1), "f")},
    ),
    "fresh token and positions": (
        ROWS,
        "h = Concat<axis = 0>(t, x) p = Add(h, e) y = MatMul(p, w)",
        {"t": np.zeros((1, 4), "f"), "e": np.zeros((5, 4), "f"), "w": np.eye(4, dtype="f")},
    ),
    "bias that forbids a class": (
        ROWS,
        "h = MatMul(x, w) l = Add(h, b) y = Softmax(l)",
        {"w": W, "b": [[0, 0, 0, -np.inf]]},
    ),
    "learned frequencies": (
        ROWS,
        "a = Mul(x, f) s = Sin(a) c = Cos(a) y = Add(s, c)",
        {"f": normal(4)},
    ),
    "layer behind a grid": (
        f"{IMAGE}, float[1, 4, 4, 4] p",
        "g = MatMul(p, w) y = GridSample(x, g)",
        {"w": normal(4, 2)},
    ),
    "layer behind a first state": (
        "float[1, 1, 4] x",
        'h = MatMul(x, v) y = RNN<hidden_size = 4>(x, w, w, "", "", h)',
        {"w": W[None], "v": W},
    ),
}


@pytest.mark.parametrize("hold", [lambda model: model, in_constant_nodes], ids=["plain", "nodes"])
@pytest.mark.parametrize("case", NO_WEIGHTS)
def test_buffers_and_settings_are_no_weights(case, hold):
    inputs, nodes, constants, reason = NO_WEIGHTS[case]
    model = hold(model_of(inputs, nodes, **constants))
    assert trained(model) == trained(model, trainable=["*"]) == {"w"}
    if hold is not in_constant_nodes:
        with pytest.raises(benday.InputError, match=f"matches no weight\n  'c': .*{reason}"):
            trained(model, trainable=["[c]"])


@pytest.mark.parametrize("hold", [lambda model: model, in_constant_nodes], ids=["plain", "nodes"])
@pytest.mark.parametrize("case", WEIGHTS)
def test_weights_that_resemble_buffers_are_trained(case, hold):
    inputs, nodes, constants = WEIGHTS[case]
    assert trained(hold(model_of(inputs, nodes, **constants))) == set(constants)


def test_a_full_name_trains_any_constant_that_has_a_gradient():
    inputs, nodes, constants, _ = NO_WEIGHTS["mask of ones"]
    session = benday.TrainingSession(model_of(inputs, nodes, **constants), "y", trainable=["c"])
    assert_close(session.gradients({"x": W}), {"c": (W @ W) @ (W @ W).T})
    inputs, nodes, constants, _ = NO_WEIGHTS["threshold"]
    with pytest.raises(benday.InputError, match="'c': no gradient reaches it"):
        trained(model_of(inputs, nodes, **constants), trainable=["c"])


def test_a_users_lowering_may_have_a_gradient_that_the_operator_lacks():
    model = model_of(ROWS, "r = Round(w) y = Mul(x, r)", w=W)
    assert trained(model) == set()
    through = {"Round": lambda x: x + benday.ops.stop_gradient(benday.ops.floor(x + 0.5) - x)}
    session = benday.TrainingSession(model, "y", lowerings=through)
    assert_close(session.gradients({"x": W}), {"w": W})


@pytest.mark.parametrize("names", [None, ["first.bias"], ["second.weight"]])
def test_weights_in_constant_nodes_are_trained_and_saved(names, tmp_path):
    model = in_constant_nodes(perceptron(), names)
    session = trainer(benday.SGD(0.5), model)
    before = trainer().weights()
    gradients = by_hand(before, batch())[1]
    session.step(batch())
    assert_close(session.weights(), {x: before[x] - 0.5 * gradients[x] for x in before})
    session.save(tmp_path / "tuned.onnx")
    saved, feeds = onnx.load(tmp_path / "tuned.onnx"), {"x": batch()["x"]}
    assert [x.op_type for x in saved.graph.node] == [x.op_type for x in model.graph.node]
    (logits,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(["logits"], feeds)
    np.testing.assert_allclose(logits, session.run(["logits"], feeds)[0], atol=1e-5)
    assert_same_bits(trainer(model=saved).weights(), session.weights())


def test_large_tensors_and_plain_floats_in_nodes_are_saved(tmp_path):
    nodes = "b = Constant<value_floats = [1.0, 2.0]>() h = MatMul(x, w) y = Add(h, b)"
    model = in_constant_nodes(model_of("float[1, 40000] x", nodes, w=normal(40000, 2)))
    session = benday.TrainingSession(model, "y", benday.SGD(1))
    session.step({"x": np.ones((1, 40000), np.float32)})
    session.save(tmp_path / "tuned.onnx")
    saved = benday.TrainingSession(tmp_path / "tuned.onnx", "y").weights()
    assert_same_bits(saved, {"w": normal(40000, 2) - 1, "b": np.float32([0, 1])})


def test_literals_beside_weights_are_not_trained():
    builder = benday.Builder(opset=21)
    x = builder.input("x", "float32", [4, 4])
    builder.output(builder.op.MatMul(x, W), "y")
    assert trained(builder.model) == set()
    nodes = "c = Constant<value_floats = [1.0, 2.0, 3.0, 4.0]>() h = MatMul(x, w) y = Mul(h, c)"
    assert trained(model_of(ROWS, nodes, w=W)) == {"w"}


def test_a_run_with_nothing_to_train_is_refused(tmp_path, monkeypatch):
    nodes = "d = DequantizeLinear(codes, c) y = MatMul(x, d)"
    model = model_of("float[n, 4] x", nodes, codes=CODES, c=[1, 2, 3, 4])
    message = r"nothing to train(.|\n)*'c': it is a scale(.|\n)*'codes': it holds int8"
    with pytest.raises(benday.InputError, match=message):
        benday.TrainingSession(model, "y", benday.SGD()).fit({"x": W})
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "net.onnx")
    np.savez("data.npz", x=W)
    outcome = benday_command("train", "net.onnx", "--data", "data.npz", "--loss", "y", "-o", "new")
    assert outcome.status != 0
    assert "nothing to train" in outcome.err
    assert not list(tmp_path.glob("new*"))
    assert "no weight to train" in benday_command("check", "net.onnx").out


def test_check_finds_weights_in_constant_nodes(tmp_path):
    onnx.save(in_constant_nodes(perceptron()), tmp_path / "net.onnx")
    assert benday_command("check", tmp_path / "net.onnx", "--json").json["has_weights"]


@pytest.mark.parametrize("style", ["node names", "metadata", "bias"])
def test_patterns_match_module_paths(style):
    nodes = "a = MatMul(x, m1) b = Add(a, b1) c = MatMul(b, m2) y = Add(c, b2)"
    model = model_of(ROWS, nodes, m1=W, b1=W[0], m2=W, b2=W[0])
    for index, layer in enumerate(["1", "10"]):
        path, (product, sum_) = f"body.layer.{layer}.dense", model.graph.node[2 * index :][:2]
        model.graph.initializer[2 * index + 1].name = sum_.input[1] = f"{path}.bias"
        if style == "node names":
            product.name = f"/body/layer/layer.{layer}/dense/MatMul"
        elif style == "metadata":
            scopes = ["", "body", f"body.layer.{layer}", path, "linear"]
            product.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    assert trained(model, trainable=["body.layer.1.*"]) == {"m1", "body.layer.1.dense.bias"}
    assert trained(model, trainable=["*.dense.weight"]) == {"m1", "m2"}
    assert trained(model, trainable=["*.10.dense.bias"]) == {"body.layer.10.dense.bias"}


@pytest.mark.hub
def test_a_pattern_selects_a_whole_layer_of_minilm():
    from benchmarks import models

    path, patterns = models.path("minilm"), ["encoder.layer.5.*"]
    weights = benday.TrainingSession(path, "last_hidden_state", trainable=patterns).weights()
    assert sum(value.size for value in weights.values()) == 1_774_464


def test_live_statistics_without_batch_normalization_are_warned_of():
    with pytest.warns(UserWarning, match="no BatchNormalization node.*optimize=False"):
        trainer(batch_norm="live")


STATISTICS = {"mean": np.zeros(4, np.float32), "variance": np.ones(4, np.float32)}


@pytest.mark.parametrize("mode", ["frozen", "live"])
@pytest.mark.parametrize(
    ("nodes", "statistics"),
    [
        ("y, m, v = BatchNormalization<training_mode = 1>(h, g, b, mean, variance)", STATISTICS),
        (
            """m = ReduceMean<keepdims = 0>(h, axes) d = Sub(h, m) s = Mul(d, d)
            v = ReduceMean<keepdims = 0>(s, axes) y = BatchNormalization(h, g, b, m, v)""",
            {"axes": np.array([0])},
        ),
    ],
    ids=["training mode", "computed"],
)
def test_batch_statistics_are_used_where_the_file_uses_them(nodes, statistics, mode, tmp_path):
    constants = {"w": W, "g": W[0], "b": W[1], **statistics}
    model = model_of("float[8, 4] x", f"h = MatMul(x, w) {nodes}", **constants)
    loss, feeds = benday.MeanSquaredError("y", "goal"), {"x": normal(8, 4) + 9}
    session = benday.TrainingSession(model, loss, benday.SGD(0.1), batch_norm=mode)
    rows, hidden = feeds | {"goal": normal(8, 4)}, feeds["x"] @ W
    expected = (hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-5) * W[0] + W[1]
    np.testing.assert_allclose(session.step(rows, ["y"])[0], expected, atol=1e-4)
    assert all((value != constants[name]).any() for name, value in session.weights().items())
    session.save(tmp_path / "tuned.onnx")
    (saved,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, feeds)
    np.testing.assert_allclose(session.run(None, feeds)[0], saved, atol=1e-4)
    np.testing.assert_allclose(session.step(rows, ["y"])[0], saved, atol=1e-4)


def test_live_statistics_in_constant_nodes_are_kept(tmp_path):
    nodes, x = "y = BatchNormalization(x, g, b, mean, variance)", normal(4, 4)
    model = in_constant_nodes(model_of(ROWS, nodes, g=W[0], b=W[1], **STATISTICS))
    session = benday.TrainingSession(model, "y", benday.SGD(0), batch_norm="live")
    session.step({"x": x})
    session.save(tmp_path / "tuned.onnx")
    (mean,) = (x for x in onnx.load(tmp_path / "tuned.onnx").graph.node if "mean" in x.output)
    np.testing.assert_allclose(numpy_helper.to_array(mean.attribute[0].t), 0.1 * x.mean(0), 1e-5)


def test_live_statistics_that_could_not_be_kept_are_refused():
    function = "<function> Norm (x, g, b, m, v) => (y) { y = BatchNormalization(x, g, b, m, v) }"
    nodes = "y = local.Norm(x, g, b, mean, variance)"
    model = model_of(ROWS, nodes, function, g=W[0], b=W[1], **STATISTICS)
    assert trained(model) == {"g", "b"}
    with pytest.raises(benday.UnsupportedError, match="cannot keep live statistics"):
        trained(model, batch_norm="live")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_setting_half_weights_to_their_values_keeps_small_updates(dtype):
    builder = benday.Builder(opset=17)
    x, gain = builder.input("x", dtype, [2]), builder.weight("gain", np.ones(2, dtype))
    builder.output(builder.op.Mul(x, gain), "y")
    session = benday.TrainingSession(builder.model, "y", benday.SGD(2.0**-13), threads=1)
    for _ in range(256):
        session.step({"x": np.array([1, -1], dtype)})
        session.set_weights({"gain": np.minimum(session.weights()["gain"], dtype(1 + 2**-6))})
    assert session.weights()["gain"].tolist() == [1 - 2**-5, 1 + 2**-6]
