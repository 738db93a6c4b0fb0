"""Weights stay at the file's size on a GPU: each format, and a decoder that runs and learns."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.numpy_helper import from_array

import benday
from benday.onnx_io.lowerings.gguf import _FORMATS
from gpus import DEVICE
from quantized_models import in_blocks, in_gguf, model_of, node, packed, rows_of
from sampling import sampled

RANDOM = np.random.default_rng(0)
POISON = benday.Options(poison=True)


def session_of(model, options=POISON):
    return benday.InferenceSession(model, device=DEVICE, options=options)


def assert_close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, 0, tolerance * abs(expected).max())


def assert_product(session, weights):
    """By one row, and by a block of them."""
    for rows in 1, 7:
        x = RANDOM.standard_normal((rows, len(weights)), np.float32)
        assert_close(session.run(None, {"x": x})[0], x.astype(float) @ weights)
    assert session.compilations == 1


@pytest.mark.parametrize("format", sampled(_FORMATS, every=5))
def test_gguf_formats(format):
    model, weights, size = in_gguf(format, depth=256, columns=32)
    assert_product(session := session_of(model), weights)
    assert session.program.memory.weight_bytes <= size + weights.size * 0.7 / 8


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "precision"),
    sampled(
        [
            (4, 16, "packed", "float32"),
            (4, 32, None, "bfloat16"),
            (2, 64, "packed", "float32"),
            (8, 256, "floats", "float32"),
            (8, 32, None, "tf32"),
        ],
        every=3,
    ),
)
def test_a_product_and_its_gradient_read_the_same_panels(bits, block, zeros, precision):
    model, weights = in_blocks(bits, block, zeros, 4, depth=137, columns=45)
    ir = benday.load(model)
    (x,), (y,) = ir.main.inputs, ir.main.outputs
    ir.main.outputs = [y, *benday.grad(y, [x], seed=ir.main.input("seed", "float32", y.shape))]
    session = session_of(ir, benday.Options(poison=True, precision=precision))
    for rows in 2, 37:
        arrays = [RANDOM.standard_normal((rows, n), np.float32) for n in weights.shape]
        results = session.run(None, dict(zip(["x", "seed"], arrays, strict=True)))
        for found, left, right in zip(results, arrays, (weights, weights.T), strict=True):
            assert_close(found, left @ right, 1e-5 if precision == "float32" else 1e-2)
    # Panels are filled up to 64 columns and 256 terms at most.
    assert session.program.memory.weight_bytes < 64 * 256 * (bits / 8 + 0.2)


def test_a_codebook():
    codes, scales = RANDOM.integers(256, size=32 * 64, dtype=np.uint8), RANDOM.random(64, "f")
    nodes = [node("MatMulBnb4", "x b s", "y", K=128, N=32, block_size=64, quant_type=1)]
    model = model_of(nodes, rows_of(128), ["y"], b=codes, s=scales)
    (weights,) = benday.InferenceSession(model).run(None, {"x": np.eye(128, dtype="f")})
    assert_product(session := session_of(model), weights)
    assert session.program.memory.weight_bytes == codes.nbytes + scales.nbytes


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_tied_table_is_stored_once(dtype):
    table = RANDOM.normal(size=(64, 96)).astype(dtype)
    nodes = [node("Gather", "w ids", "x"), node("Transpose", "w", "t"), node("MatMul", "x t", "y")]
    model = model_of(nodes, {"ids": (TensorProto.INT64, ["rows"])}, ["y"], w=table)
    session, wide = session_of(model), table.astype(float)
    for ids in [5], [-1, 0, 7, 63, -64]:
        assert_close(session.run(None, {"ids": ids})[0].astype(float), wide[ids] @ wide.T, 4e-3)
    assert session.program.memory.weight_bytes == table.nbytes
    with pytest.raises(benday.InputError, match=r"'x': index 64 is out of the range \[-64"):
        session.run(None, {"ids": [64]})


_CACHES = [
    ", ".join(f'float[batch, 2, {rows}, 16] "{name}.0.{part}"' for part in ("key", "value"))
    for name, rows in [("past_key_values", "past"), ("present", "total")]
]
_MATRICES = {"table": (80, 64), "q": (64, 64), "k": (32, 64), "v": (32, 64), "o": (64, 64)}


def _times(x, name):
    columns, depth = _MATRICES[name]
    given = f"K = {depth}, N = {columns}, block_size = 32"
    return f"com.microsoft.MatMulNBits <{given}> ({x}, {name}_codes, {name}_scales)"


DECODER = f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
g (int64[batch, new] input_ids, int64[batch, total] attention_mask, {_CACHES[0]})
    => (float[batch, new, 80] logits, {_CACHES[1]}) {{
    flat = Constant <value = int64[2] {{80, 32}}> ()
    rows = Reshape(table_codes, flat)
    x = com.microsoft.GatherBlockQuantized <block_size = 32> (rows, input_ids, table_scales)
    one = Constant <value = int64[1] {{1}}> ()
    counts = ReduceSum <keepdims = 0> (attention_mask, one)
    last = Sub(counts, one)
    lengths = Cast <to = 6> (last)
    width = Shape <start = 1> (attention_mask)
    total = Cast <to = 6> (width)
    q = {_times("x", "q")}
    k = {_times("x", "k")}
    v = {_times("x", "v")}
    attended, "present.0.key", "present.0.value" =
        com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
        (q, k, v, "past_key_values.0.key", "past_key_values.0.value", lengths, total)
    o = {_times("attended", "o")}
    bounded = Tanh(o)
    logits = {_times("bounded", "table")}
}}"""


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """In the form of onnxruntime-genai's builder: int4, with a tied table and shared key heads."""
    model, folder = onnx.parser.parse_model(DECODER), tmp_path_factory.mktemp("decoder")
    random = np.random.default_rng(1)
    for name, (columns, depth) in _MATRICES.items():
        codes = packed(random.integers(16, size=(columns, depth)), 4).reshape(columns, -1, 16)
        scales = random.normal(0, 0.2 if name == "table" else 0.04, codes.shape[:2]).astype("f")
        fields = from_array(codes, f"{name}_codes"), from_array(scales, f"{name}_scales")
        model.graph.initializer.extend(fields)
    onnx.save(model, folder / "model.onnx")
    settings = {"context_length": 400, "eos_token_id": [], "decoder": {"filename": "model.onnx"}}
    (folder / "genai_config.json").write_text(json.dumps({"model": settings}))
    return folder


def test_generation_gives_the_tokens_of_the_cpu(decoder):
    gpu, cpu = (benday.TextGenerator(decoder, device=x, options=POISON) for x in (DEVICE, "cpu"))
    prompt = RANDOM.integers(80, size=11).tolist()
    tokens = list(gpu.tokens(prompt, max_new_tokens=5))
    assert tokens == list(cpu.tokens(prompt, max_new_tokens=5)) and len(set(tokens)) > 2


@pytest.mark.parametrize("dtype", sampled(["float16", "float32"], every=2))
def test_a_state_gives_the_logits_of_the_cpu(decoder, dtype):
    sessions = session_of(decoder / "model.onnx"), benday.InferenceSession(decoder / "model.onnx")
    states = [session.new_state(capacity=300, dtype=dtype) for session in sessions]
    # The last lengths have their keys shared out among several blocks.
    for count in 9, 1, 1, 270 if dtype == "float32" else 3, 1, 2:
        mask = np.ones((1, states[0].length + count), np.int64)
        feeds = {"input_ids": RANDOM.integers(80, size=(1, count)), "attention_mask": mask}
        found, expected = (x.run(["logits"], feeds, state=y)[0] for x, y in zip(sessions, states))
        assert_close(found, expected, 2e-5 if dtype == "float32" else 2e-3)


def test_lora_steps_follow_the_cpu_and_expand_no_weight(decoder, monkeypatch):
    monkeypatch.setattr("benday.ops.quantized.expanded", lambda *_: pytest.fail("expanded"))
    gpu, cpu = (
        benday.TrainingSession(
            decoder / "model.onnx",
            loss=benday.CrossEntropy("logits", "labels", shift=1),
            optimizer=benday.SGD(lr=0.5),
            adapters=benday.LoRA(["q_codes", "v_codes", "o_codes"], rank=4),
            seed=0,
            device=device,
            options=POISON,
        )
        for device in (DEVICE, "cpu")
    )
    for length in 9, 21:
        ids = RANDOM.integers(80, size=(2, length))
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
        assert gpu.step(feeds) == pytest.approx(cpu.step(feeds), 1e-4)
    for name, expected in cpu.weights().items():
        assert abs(expected).max() > 1e-3
        assert_close(gpu.weights()[name], expected, 1e-4)
