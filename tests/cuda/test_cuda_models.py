"""Small whole models against the CPU: their results at changing sizes, and steps of training."""

import numpy as np
import onnx
import pytest

import benday
from gpus import DEVICE, TARGETS, compiled, sources_of
from sampling import sampled
from training_models import weight

POISON = benday.Options(poison=True)
WORDS, WIDTH, HEADS = 13, 16, 2
RANDOM = np.random.default_rng(0)


def transformer(layers=1, causal=False):
    """An encoder with a padding mask and dropout or, if `causal`, a decoder with tied weights."""
    builder, random = benday.Builder(opset=23), np.random.default_rng(1)
    op, ids = builder.op, builder.input("ids", np.int64, ["rows", "length"])

    def linear(x, name, inputs, outputs):
        product = op.MatMul(x, weight(builder, random, f"{name}.weight", inputs, outputs))
        return op.Add(product, weight(builder, random, f"{name}.bias", outputs))

    def normalized(x, name):
        scale = weight(builder, random, f"{name}.scale", WIDTH)
        if causal:
            return op.RMSNormalization(x, scale)
        return op.LayerNormalization(x, scale, weight(builder, random, f"{name}.shift", WIDTH))

    def heads(x, order):
        return op.Transpose(op.Reshape(x, np.int64([0, 0, HEADS, -1])), perm=order)

    def attention(query, key, value):
        if causal:
            return op.Attention(
                query, key, value, q_num_heads=HEADS, kv_num_heads=HEADS, is_causal=1
            )
        scores = op.MatMul(heads(query, [0, 2, 1, 3]), heads(key, [0, 2, 3, 1]))
        padding = op.Unsqueeze(op.Equal(ids, np.int64(0)), np.int64([1, 2]))
        weights = op.Softmax(op.Where(padding, np.float32(-1e4), op.Mul(scores, np.float32(0.35))))
        mixed = op.Transpose(op.MatMul(weights, heads(value, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return op.Reshape(mixed, np.int64([0, 0, WIDTH]))

    table = weight(builder, random, "table", WORDS, WIDTH)
    x = op.Gather(table, ids)
    for n in range(layers):
        mixed = attention(*(linear(x, f"{n}.{name}", WIDTH, WIDTH) for name in "qkv"))
        mixed = linear(mixed, f"{n}.out", WIDTH, WIDTH)
        x = normalized(
            op.Add(x, mixed if causal else op.Dropout(mixed, np.float32(0.2))), f"{n}.first"
        )
        hidden = op.Gelu(linear(x, f"{n}.up", WIDTH, 24))
        x = normalized(op.Add(x, linear(hidden, f"{n}.down", 24, WIDTH)), f"{n}.second")
    builder.output(
        op.MatMul(x, op.Transpose(table)) if causal else linear(x, "head", WIDTH, WORDS), "logits"
    )
    return builder.model


def tokens(rows, length):
    return {name: RANDOM.integers(0, WORDS, (rows, length)) for name in ("ids", "labels")}


def convolutional():
    """Plain, grouped and depthwise filters, with a batch normalization, pooling and a shortcut."""
    builder, random = benday.Builder(opset=17), np.random.default_rng(2)
    op, x = builder.op, builder.input("x", np.float32, ["rows", 3, 9, 8])

    def conv(x, name, *shape, **settings):
        filters = builder.weight(name, random.normal(0, 0.3, shape).astype(np.float32))
        return op.Conv(x, filters, pads=[shape[-1] // 2] * 4, **settings)

    firsts = {"scale": 1.5, "shift": 0.1, "mean": 0.2, "variance": 2}
    stored = [builder.weight(f"norm.{n}", np.full(8, v, np.float32)) for n, v in firsts.items()]
    x = op.Relu(op.BatchNormalization(conv(x, "stem", 8, 3, 3, 3), *stored))
    x = op.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = op.Add(x, op.HardSwish(conv(x, "depthwise", 8, 1, 3, 3, group=8)))
    x = op.Tanh(conv(x, "grouped", 20, 4, 3, 3, group=2, strides=[2, 1]))
    features = op.Flatten(op.GlobalAveragePool(x))
    builder.output(op.Gemm(features, weight(builder, random, "head", 4, 20), transB=1), "logits")
    return builder.model


def images(rows, _):
    return {
        "x": RANDOM.standard_normal((rows, 3, 9, 8), np.float32),
        "labels": RANDOM.integers(0, 4, rows),
    }


def recurrent():
    builder, random = benday.Builder(opset=17), np.random.default_rng(3)
    op, ids = builder.op, builder.input("ids", np.int64, ["rows", "length"])
    steps = op.Gather(weight(builder, random, "table", WORDS, 5), op.Transpose(ids))
    matrices = [weight(builder, random, name, 1, 18, n) for name, n in (("w", 5), ("r", 6))]
    states = op.GRU(steps, *matrices, hidden_size=6)
    states = op.Transpose(op.Squeeze(states, np.int64([1])), perm=[1, 0, 2])
    builder.output(op.MatMul(states, weight(builder, random, "head", 6, WORDS)), "logits")
    return builder.model


MODELS = {
    "encoder": (transformer, tokens),
    "decoder": (lambda: transformer(causal=True), tokens),
    "convolutional": (convolutional, images),
    "recurrent": (recurrent, tokens),
}


def sessions(model):
    return [benday.InferenceSession(model, options=POISON, device=x) for x in (DEVICE, "cpu")]


def assert_agree(pair, feeds):
    for found, expected in zip(*(session.run(None, feeds) for session in pair), strict=True):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5, strict=True)


def trainer(model, device):
    loss, optimizer = benday.CrossEntropy("logits", "labels"), benday.SGD(lr=0.1, momentum=0.9)
    return benday.TrainingSession(
        model, loss, optimizer, clip_norm=1.0, seed=0, options=POISON, device=device
    )


def inputs_of(batch):
    return {name: x for name, x in batch.items() if name != "labels"}


@pytest.mark.parametrize("name", MODELS)
def test_results_at_changing_sizes(name):
    model, batch = MODELS[name]
    pair = sessions(model())
    for sizes in (2, 5), (3, 7):
        assert_agree(pair, inputs_of(batch(*sizes)))
    assert pair[0].compilations == 1


@pytest.mark.parametrize("name", sampled(MODELS, 3))
def test_three_steps_of_training(name):
    model, batch = MODELS[name]
    gpu, cpu = (trainer(model(), device) for device in (DEVICE, "cpu"))
    start = cpu.weights()
    for sizes in (2, 5), (3, 4), (2, 5):
        feeds = batch(*sizes)
        assert gpu.step(feeds) == pytest.approx(cpu.step(feeds), rel=1e-4)
    found, expected = gpu.weights(), cpu.weights()
    assert sum(np.abs(expected[x] - start[x]).max() > 1e-3 for x in start) > len(start) // 2
    for weight_name, value in expected.items():
        np.testing.assert_allclose(found[weight_name], value, 1e-4, 1e-5, err_msg=weight_name)


@pytest.mark.whole
@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_of_a_step_compile(name):
    model, batch = MODELS[name]
    session = trainer(model(), DEVICE)
    session.step(batch(2, 5))
    for target in TARGETS:
        assert compiled(sources_of(session.program), target)


def test_twelve_equal_layers_compile_once():
    def program(layers):
        session = benday.InferenceSession(transformer(layers), device=DEVICE)
        session.run(None, inputs_of(tokens(2, 3)))
        return session.program

    few, many = program(2), program(12)
    assert len(many.kernels) > 4 * len(few.kernels)
    assert set(sources_of(many)) == set(sources_of(few))


def test_a_model_whose_sizes_depend_on_its_data():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (float[n, 6] x, float[6, 6] w) => (float[m, 2] best, int64[m, 2] places) {
        h = MatMul(x, w)
        axis = Constant <value = int64[1] {1}> ()
        sums = ReduceSum <keepdims = 0> (h, axis)
        zero = Constant <value = float {0}> ()
        positive = Greater(sums, zero)
        kept = Compress <axis = 0> (h, positive)
        weights = Softmax(kept)
        two = Constant <value = int64[1] {2}> ()
        best, places = TopK(weights, two)
    }""")
    pair, w = sessions(model), RANDOM.standard_normal((6, 6), np.float32)
    for rows in (9, 30):
        assert_agree(pair, {"x": RANDOM.standard_normal((rows, 6), np.float32), "w": w})
    assert_agree(pair, {"x": np.zeros((4, 6), np.float32), "w": w})
