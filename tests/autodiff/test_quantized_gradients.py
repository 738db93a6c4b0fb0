"""Gradients pass straight through every quantized operator, within its range."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import benday
from onnx_text import POISONED, floats, parse
from sampling import sampled

_random = np.random.default_rng(0)


def model_of(nodes, x, functions="", **constants):
    """`nodes` lead from the input `x` to `y`. Those of the constants that they name are stored."""
    text = f"g (float{list(x.shape)} x) => (float[] y) {{ {nodes} }} {functions}"
    model = parse(text, 23)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    return model


def gradient(nodes, x, functions="", **constants):
    model = model_of(nodes, x, functions, **constants)
    session = benday.TrainingSession(model, "y", trainable=[], options=POISONED)
    return session.gradients({"x": x}, ["x"])["x"]


def typed(name, value):
    return np.array(value).astype(helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name)))


def test_a_weight_is_trained_through_its_quantization():
    model = model_of(
        "q = QuantizeLinear(w, s, z) d = DequantizeLinear(q, s, z) y = Mul(x, d)",
        x := floats(1, 2, 4),
        w=floats(0.5, -0.25, 9),
        s=np.float32(1 / 64),
        z=np.int8(0),
    )
    session = benday.TrainingSession(model, "y", benday.SGD(lr=0.125))
    assert {name: g.tolist() for name, g in session.gradients({"x": x}).items()} == {"w": [1, 2, 0]}
    assert session.step({"x": x}) == 0.5 - 0.5 + 4 * 127 / 64
    assert session.weights()["w"].tolist() == [0.375, -0.5, 9]


@pytest.mark.parametrize(
    ("name", "zero", "low", "high"),
    [
        ("INT8", 3, -128, 127),
        ("UINT8", 100, 0, 255),
        ("INT16", -5, -32768, 32767),
        ("UINT16", 9, 0, 65535),
        ("INT4", 1, -8, 7),
        ("UINT4", 8, 0, 15),
        ("FLOAT8E4M3FN", 0, -448, 448),
        ("FLOAT8E5M2", 0, -57344, 57344),
        ("FLOAT4E2M1", 0, -6, 6),
    ],
)
@pytest.mark.parametrize(
    ("attributes", "scale", "spread"),
    [
        ("", 0.5, 0.5),
        ("<axis = 0>", [0.5, 4], [[0.5], [4]]),
        ("<block_size = 3>", [[1, 2], [4, 8]], [[1, 1, 1, 2, 2], [4, 4, 4, 8, 8]]),
    ],
)
def test_only_what_saturates_gets_no_gradient(name, zero, low, high, attributes, scale, spread):
    levels = np.array([[low - 1, low, zero + 0.3, high, high + 1]] * 2)
    x, seed = np.float32((levels - zero) * spread), floats(1, 2, 3, 4, 5)
    nodes = f"""q = QuantizeLinear {attributes} (x, s, z)
        d = DequantizeLinear {attributes} (q, s, z)
        y = Mul(d, seed)"""
    zeros = typed(name, np.full(np.shape(scale), zero))
    found = gradient(nodes, x, s=np.float32(scale), z=zeros, seed=seed)
    assert found.tolist() == [[0, 2, 3, 4, 0]] * 2


def test_a_scale_gets_the_rounding_error_or_the_bound():
    nodes = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    model = model_of(nodes, x := floats(0.625, 1000), s=np.float32(0.5), z=np.int8(7))
    found = benday.TrainingSession(model, "y").gradients({"x": x}, ["s"])["s"]
    assert found == (1 - 1.25) + (127 - 7)


def test_a_cast_to_integers_still_has_no_gradient():
    nodes = "q = Cast <to = 3> (x) y = DequantizeLinear(q, s)"
    assert gradient(nodes, floats(1.5, 2), s=np.float32(2)).tolist() == [0, 0]


def codes(*shape):
    return _random.integers(-60, 60, shape).astype(np.int8)


STEP, COARSE = 1 / 64, 1 / 8
MATRIX, FILTERS, GROUPED, TRIPLE = codes(4, 5), codes(3, 2, 3, 2), codes(2, 1, 3, 2), codes(4, 12)
COLUMNS, CHANNELS = floats(1, 2, 1, 0.5, 1) / 64, floats(1, 2, 0.5) / 64
NIBBLES = _random.integers(0, 16, (5, 1, 16)).astype(np.uint8)
CONSTANTS = {
    "s": np.float32(STEP),
    "z": np.uint8(120),
    "t": np.float32(COARSE),
    "u": np.uint8(131),
    "w": MATRIX,
    "ws": COLUMNS,
    "wz": np.int8(3),
    "wf": (MATRIX - 3) * COLUMNS,
    "f": FILTERS,
    "fs": CHANNELS,
    "ff": (FILTERS - 3) * CHANNELS.reshape(3, 1, 1, 1),
    "g": GROUPED,
    "gf": np.float32((GROUPED - 3) * STEP),
    "one": floats(STEP),
    "a": TRIPLE,
    "af": np.float32((TRIPLE - 3) * STEP),
    "ab": np.zeros(12, np.float32),
    "column_scales": CHANNELS.reshape(3, 1, 1),
    "bias": np.int32([5, -9, 70]),
    "packed": NIBBLES[..., ::2] | NIBBLES[..., 1::2] << 4,
    "nf": (NIBBLES[:, 0, :4].T - np.float32(8)) * COLUMNS,
    "picks": np.int32([2, 0, 2]),
    "pads": np.array([1, 0, 0, 2]),
    "two": np.array(2),
    "twice": floats(1, 1, 2, 2),
    "chosen": np.array([True, False, False, True]),
    "yes": np.array(True),
    "start": np.array([1]),
    "end": np.array([3]),
}
ROWS, TOKENS, IMAGE = (3, 4), (2, 3, 4), (1, 2, 5, 4)
WINDOW = "<pads = [1, 0, 1, 1], strides = [2, 1]>"
MS = "com.microsoft"


def static(nodes):
    return f"q = QuantizeLinear(x, s, z) {nodes} v = DequantizeLinear(r, t, u)"


def moved(shape, nodes):
    """Nodes from `q` to `r` that take integers as they take floats."""
    quantized = f"q = QuantizeLinear(x, s, z) {nodes} v = DequantizeLinear(r, s, z)"
    return shape, quantized, f"q = Identity(x) {nodes} v = Identity(r)"


def dynamic(nodes, scales):
    return f"""q, step, zero = DynamicQuantizeLinear(x) {nodes}
        real = Cast <to = 1> (r) both = Mul(step, {scales}) v = Mul(real, both)"""


def unary(shape, operator, attributes=""):
    quantized = static(f"r = {MS}.QLinear{operator} {attributes} (q, s, z, t, u)")
    return shape, quantized, f"v = {operator} {attributes.replace('<opset = 13>', '')} (x)"


# The input's shape, nodes that quantize on their way from `x` to `v`, and their float form.
PAIRS = {
    "views": moved(TOKENS, "b = Transpose(q) c = Flatten(b) r = Slice(c, start, end)"),
    "MaxPool": moved(IMAGE, "r = MaxPool <kernel_shape = [3, 2], pads = [1, 0, 1, 1]> (q)"),
    "Gather": moved(ROWS, "r = Gather(q, picks)"),
    "Concat": moved(
        ROWS, "b, c = Split <axis = 1, num_outputs = 2> (q) r = Concat <axis = 1> (c, q)"
    ),
    "Pad": moved(ROWS, "r = Pad(q, pads)"),
    "Where": moved(ROWS, "b = Gather(q, picks) r = Where(chosen, q, b)"),
    "Clip and Max": moved(
        ROWS,
        "b = Gather(q, picks) c = Max(q, b) low = ReduceMin <keepdims = 0> (c) r = Clip(q, low)",
    ),
    "TopK": moved(ROWS, "r, places = TopK(q, end)"),
    "ReduceMax": moved(ROWS, "r = ReduceMax(q, start)"),
    "nearest Resize": moved(IMAGE, 'r = Resize(q, "", twice)'),
    "linear Resize": moved(IMAGE, 'r = Resize <mode = "linear"> (q, "", twice)'),
    "function": moved(ROWS, "r = local.Turned(q)"),
    "Loop": moved(
        ROWS,
        """r = Loop (two, yes, q) <body = l (int64 i, bool go, c) => (bool on, d) {
            on = Identity(go) d = Gather(c, picks) }>""",
    ),
    "If": moved(
        ROWS,
        """top = ReduceMax(x) low = Less(top, s)
        r = If (low) <then_branch = a () => (b) { b = Identity(q) },
                      else_branch = c () => (d) { d = Gather(q, picks) }>""",
    ),
    "MatMulInteger": (
        TOKENS,
        dynamic("r = MatMulInteger(q, w, zero, wz)", "ws"),
        "v = MatMul(x, wf)",
    ),
    "MatMulInteger of two activations": (
        ROWS,
        dynamic("b = Transpose(q) r = MatMulInteger(q, b, zero, zero)", "step"),
        "b = Transpose(x) v = MatMul(x, b)",
    ),
    "ConvInteger": (
        IMAGE,
        dynamic(f"r = ConvInteger {WINDOW} (q, f, zero, wz)", "column_scales"),
        f"v = Conv {WINDOW} (x, ff)",
    ),
    "grouped ConvInteger": (
        IMAGE,
        dynamic("r = ConvInteger <group = 2> (q, g, zero, wz)", "s"),
        "v = Conv <group = 2> (x, gf)",
    ),
    "QLinearMatMul": (
        TOKENS,
        static("r = QLinearMatMul(q, s, z, w, ws, wz, t, u)"),
        "v = MatMul(x, wf)",
    ),
    "QLinearConv": (
        IMAGE,
        static(f"r = QLinearConv {WINDOW} (q, s, z, f, fs, wz, t, u, bias)"),
        f"v = Conv {WINDOW} (x, ff)",
    ),
    "channels last": (
        (1, 5, 4, 2),
        static(
            f"""b = {MS}.NhwcMaxPool <kernel_shape = [2, 1]> (q)
            r = {MS}.QLinearConv <channels_last = 1> (b, s, z, f, fs, wz, t, u)"""
        ),
        """b = Transpose <perm = [0, 3, 1, 2]> (x) c = MaxPool <kernel_shape = [2, 1]> (b)
        d = Conv(c, ff) v = Transpose <perm = [0, 2, 3, 1]> (d)""",
    ),
    "float16": (
        ROWS,
        """b = Cast <to = 10> (x) step = Cast <to = 10> (s) q = QuantizeLinear(b, step, z)
        d = DequantizeLinear(q, step, z) v = Cast <to = 1> (d)""",
        "v = Identity(x)",
    ),
    "QGemm": (
        ROWS,
        static(f'r = {MS}.QGemm <alpha = 0.5> (q, s, z, w, ws, wz, "", t, u)'),
        "v = Gemm <alpha = 0.5> (x, wf)",
    ),
    "QAttention": (
        TOKENS,
        f"""q = QuantizeLinear(x, s, z)
        v = {MS}.QAttention <num_heads = 2> (q, a, ab, s, s, "", z, wz)""",
        f"v = {MS}.Attention <num_heads = 2> (x, af, ab)",
    ),
    "DynamicQuantizeMatMul": (
        TOKENS,
        f"v = {MS}.DynamicQuantizeMatMul(x, w, ws, wz)",
        "v = MatMul(x, wf)",
    ),
    "MatMulIntegerToFloat": (
        TOKENS,
        f"q = QuantizeLinear(x, s, z) v = {MS}.MatMulIntegerToFloat(q, w, s, ws, z, wz)",
        "v = MatMul(x, wf)",
    ),
    **{
        f"MatMulNBits at level {level}": (
            TOKENS,
            f"""v = {MS}.MatMulNBits <K = 4, N = 5, block_size = 16, accuracy_level = {level}>
                (x, packed, ws)""",
            "v = MatMul(x, nf)",
        )
        for level in (0, 4)
    },
    **{
        f"QLinear{name}": (
            ROWS,
            static(f"b = Gather(q, picks) r = {MS}.QLinear{name}(q, s, z, b, s, z, t, u)"),
            f"b = Gather(x, picks) v = {name}(x, b)",
        )
        for name in ("Add", "Mul")
    },
    "QLinearConcat": (
        ROWS,
        static(f"r = {MS}.QLinearConcat <axis = 0> (t, u, q, s, z, q, s, z)"),
        "v = Concat <axis = 0> (x, x)",
    ),
    "QLinearWhere": (
        ROWS,
        static(f"b = Gather(q, picks) r = {MS}.QLinearWhere(chosen, q, s, z, b, s, z, t, u)"),
        "b = Gather(x, picks) v = Where(chosen, x, b)",
    ),
    "QLinearSigmoid": unary(ROWS, "Sigmoid"),
    "QLinearLeakyRelu": unary(ROWS, "LeakyRelu", "<alpha = 0.25>"),
    "QLinearSoftmax": unary(ROWS, "Softmax", "<opset = 13>"),
    "QLinearAveragePool": unary(IMAGE, "AveragePool", "<kernel_shape = [2, 3]>"),
    "QLinearGlobalAveragePool": unary(IMAGE, "GlobalAveragePool"),
}


@pytest.mark.parametrize("name", sampled(PAIRS, 2))
def test_the_gradient_is_that_of_the_float_form(name):
    shape, quantized, real = PAIRS[name]
    # Whole steps from -120 to 135 lose nothing in either kind of quantization.
    random = np.random.default_rng(1)
    steps = random.choice(np.arange(-119, 135), shape, replace=False)
    steps.flat[:2] = -120, 135
    x, function = np.float32(steps * STEP), "<function> Turned (a) => (b) { b = Transpose(a) }"
    session = benday.InferenceSession(model_of(f"{real} y = Identity(v)", x, function, **CONSTANTS))
    seed = np.float32(random.normal(size=session.run(None, {"x": x})[0].shape))
    found, expected = (
        gradient(f"{nodes} y = Mul(v, seed)", x, function, seed=seed, **CONSTANTS)
        for nodes in (quantized, real)
    )
    assert expected.any()
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


def test_a_saturated_product_passes_nothing_back():
    nodes = static("r = QLinearMatMul(q, s, z, w, ws, wz, t, u)") + " y = Identity(v)"
    x = np.float32(np.random.default_rng(2).integers(-120, 135, ROWS) * STEP)
    constants = {**CONSTANTS, "t": np.float32(1 / 256)}
    level = np.rint(x @ CONSTANTS["wf"] * 256) + 131
    inside = (level >= 0) & (level <= 255)
    assert inside.any() and not inside.all()
    np.testing.assert_allclose(gradient(nodes, x, **constants), inside @ CONSTANTS["wf"].T, 1e-5)


def test_recomputation_changes_no_gradient():
    layer = "q{0} = QLinearMatMul(q{1}, s, z, w, ws, wz, s, z)"
    layers = " ".join(layer.format(n + 1, n) for n in range(12))
    nodes = f"q0 = QuantizeLinear(x, s, z) {layers} y = DequantizeLinear(q12, s, z)"
    x = np.float32(np.random.default_rng(3).normal(size=(256, 5)))
    model = model_of(nodes, x, **{**CONSTANTS, "w": codes(5, 5)})
    plain = benday.TrainingSession(model, "y", options=POISONED)
    expected = plain.gradients({"x": x}, ["x"])["x"]
    ir = benday.load(model)
    nodes = {node for op in ir.main.ops for node in op.nodes}
    ir.main.outputs = benday.grad(ir.main["y"], [ir.main["x"]], recompute=nodes)
    assert expected.any()
    (found,) = benday.InferenceSession(ir, options=POISONED).run(None, {"x": x})
    np.testing.assert_allclose(found, expected, 1e-4, 1e-6)


def test_inference_computes_no_surrogate():
    shape, quantized, _ = PAIRS["QLinearMatMul"]
    model = model_of(f"{quantized} y = Identity(v)", np.zeros(shape), **CONSTANTS)
    ir = benday.InferenceSession(model, options=benday.Options(fuse=False)).compile().ir
    assert ir.ops_of_type("PackedInt8MatMul") and not ir.ops_of_type("MatMul")
