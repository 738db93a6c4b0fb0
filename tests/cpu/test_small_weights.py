"""Weights stay at the file's size, and their products match NumPy on every kind of processor."""

import dataclasses

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import benday
from benday.cpu import jit
from benday.onnx_io.lowerings.gguf import _FORMATS
from benday.runtime.compile import compile_program
from cpu_targets import memory_for
from lanes import plain_target
from quantized_models import in_blocks, in_gguf, model_of, node, packed, rows_of

RANDOM = np.random.default_rng(0)
POISON = benday.Options(poison=True)


def rounded(x, block):
    """To eight bits, with a scale for each block."""
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
    peaks = np.maximum(abs(blocks).max(-1, keepdims=True), np.float32(1e-30))
    steps = np.rint(blocks * (np.float32(127) / peaks))
    return (steps * (peaks / 127.0)).reshape(len(x), -1)[:, : x.shape[1]]


def assert_product(run, weights, prepare=lambda x: x, dtype=np.float32, tolerance=1e-5):
    for rows in (1, 2, 7, 150):
        x = RANDOM.normal(size=(rows, len(weights))).astype(dtype)
        # The largest inputs meet the largest codes, where a sum in 16 bits would saturate.
        x[0] = 3
        expected = prepare(x).astype(float) @ weights
        np.testing.assert_allclose(run(x), expected, 0, tolerance * abs(expected).max())


def runner(session):
    return lambda x: session.run(None, {"x": x})[0]


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [
        (4, 32, None),
        (4, 16, "packed"),
        (4, 256, "floats"),
        (2, 16, None),
        (2, 64, "packed"),
        (8, 128, None),
        (8, 32, "packed"),
    ],
)
def test_blocks_of_each_width(bits, block, zeros, level):
    model, weights = in_blocks(bits, block, zeros, level)
    session = benday.InferenceSession(model, options=POISON)
    assert_product(runner(session), weights, lambda x: rounded(x, min(block, 128)) if level else x)
    assert session.compilations == 1


def without(*features, **changes):
    host = jit.host_target()
    kept = [
        x.replace("+", "-") if any(word in x for word in features) else x
        for x in host.features.split(",")
    ]
    return dataclasses.replace(host, cpu="x86-64", features=",".join(kept), **changes)


on_x86 = pytest.mark.skipif(not jit.host_target().has("avx2"), reason="it is a form of x86")


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    "target",
    [
        pytest.param(without("vnni"), marks=on_x86),
        pytest.param(without("vnni", "avx512", "avx10", lanes=8, registers=16), marks=on_x86),
        dataclasses.replace(plain_target(), registers=16),
    ],
    ids=["without VNNI", "AVX2", "portable"],
)
def test_integer_sums_are_exact_with_any_instructions(bits, target):
    model, weights = in_blocks(bits, 64, None, 4)
    program = compile_program(benday.load(model), POISON, memory_for(target, 1))
    assert_product(
        lambda x: program.run(program.bind([x]), [x])[0], weights, lambda x: rounded(x, 64)
    )


def test_a_row_has_the_same_bits_alone_and_a_nan_stays_in_it():
    run = runner(benday.InferenceSession(in_blocks(4, 32, "packed", 4)[0]))
    x = RANDOM.normal(size=(9, 200)).astype(np.float32)
    x[1], x[2, 5], x[3, 199], x[4] = 0, np.nan, np.inf, 1e-42
    y = run(x)
    np.testing.assert_array_equal(y, np.concatenate([run(row[None]) for row in x]))
    assert np.isfinite(y).all(1).tolist() == [True, True, False, False, *[True] * 5]


def test_rounding_can_be_switched_off_and_is_never_trained_through():
    model, weights = in_blocks(4, 32, None, 4)
    options = benday.Options(rewrites=set(benday.rewrite_names()) - {"int8_inputs"})
    assert_product(runner(benday.InferenceSession(model, options=options)), weights)
    ir = benday.load(model)
    ir.main.outputs = [ir.main.outputs[0] * ir.main.variable("gain", np.float32(1))]
    assert_product(runner(benday.InferenceSession(ir)), weights)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("shape", "axis", "block"), [((), 1, 0), ((96,), 1, 0), ((7, 96), 0, 40), ((256, 32), 1, 3)]
)
def test_dequantize_linear_before_a_product(dtype, shape, axis, block):
    limits = ml_dtypes.iinfo(dtype)
    codes, zero = (RANDOM.integers(limits.min, limits.max + 1, x) for x in ((256, 96), shape))
    scale = np.asarray(RANDOM.normal(size=shape), np.float32)
    nodes = [
        node("DequantizeLinear", "q s z", "w", axis=axis, block_size=block),
        node("MatMul", "x w", "y"),
    ]
    model = model_of(
        nodes, rows_of(256), ["y"], q=codes.astype(dtype), s=scale, z=np.asarray(zero).astype(dtype)
    )
    zero, scale = (x.repeat(block, axis)[:256] if block else x for x in (zero, scale))
    session = benday.InferenceSession(model, options=POISON)
    assert_product(runner(session), (codes - zero) * scale.astype(float))
    # Blocks that run across the sum are expanded.
    assert session.program.memory.weight_bytes <= codes.size * (
        4 if block == 3 else limits.bits / 8 + 0.7
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_tied_halves_are_stored_once(dtype):
    table = RANDOM.normal(size=(320, 96)).astype(dtype)
    nodes = [node("Gather", "w ids", "x"), node("Transpose", "w", "t"), node("MatMul", "x t", "y")]
    model = model_of(nodes, {"ids": (TensorProto.INT64, ["rows"])}, ["y"], w=table)
    session, wide = benday.InferenceSession(model, options=POISON), table.astype(float)
    for ids in [5], [-1, 0, 7, 319]:
        expected = wide[ids] @ wide.T
        np.testing.assert_allclose(
            session.run(None, {"ids": ids})[0].astype(float), expected, 1e-2, 1e-3
        )
    assert session.program.memory.weight_bytes == table.nbytes
    with pytest.raises(benday.InputError, match=r"'x': index 320 is out of the range \[-320"):
        session.run(None, {"ids": [320]})


def test_a_tied_int4_table_is_stored_once_with_scales_as_small_as_they_can_be():
    codes = RANDOM.integers(16, size=(320, 64))
    scales = RANDOM.normal(size=(320, 2)).astype(ml_dtypes.bfloat16).astype(np.float32)
    nodes = [
        node("Reshape", "b shape", "flat"),
        node("GatherBlockQuantized", "flat ids s", "x", block_size=32),
        node("MatMulNBits", "x b s", "y", K=64, N=320, block_size=32),
    ]
    weights = {"b": packed(codes, 4).reshape(320, 2, 16), "s": scales, "shape": np.array([320, 32])}
    session = benday.InferenceSession(
        model_of(nodes, {"ids": (TensorProto.INT64, [3])}, ["y"], **weights)
    )
    table = (codes - 8) * scales.repeat(32, 1).astype(float)
    expected = table[[3, -2, 0]] @ table.T * [[1], [1], [0]]
    np.testing.assert_allclose(session.run(None, {"ids": [3, -2, 999]})[0], expected, 1e-5, 1e-3)
    assert session.program.memory.weight_bytes < codes.size * 4.6 / 8


def test_bitsandbytes_codes_stay_four_bits():
    codes, scales = (
        RANDOM.integers(256, size=96 * 64, dtype=np.uint8),
        RANDOM.random(192, np.float32),
    )
    nodes = [node("MatMulBnb4", "x b s", "y", K=128, N=96, block_size=64, quant_type=1)]
    fed = rows_of(128) | {"s": (TensorProto.FLOAT, [192])}
    expanding = benday.InferenceSession(model_of(nodes, fed, ["y"], b=codes))
    (weights,) = expanding.run(None, {"x": np.eye(128, dtype=np.float32), "s": scales})
    session = benday.InferenceSession(model_of(nodes, rows_of(128), ["y"], b=codes, s=scales))
    assert_product(runner(session), weights)
    assert session.program.memory.weight_bytes == codes.nbytes + scales.nbytes


@pytest.mark.parametrize("format", _FORMATS)
def test_gguf_formats_stay_near_their_size(format):
    model, weights, size = in_gguf(format)
    session = benday.InferenceSession(model)
    assert_product(runner(session), weights)
    assert session.program.memory.weight_bytes <= size + weights.size * 0.7 / 8


def test_weights_that_cross_a_cut_stay_small_in_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path / "cache"))
    codes = RANDOM.integers(-128, 128, (512, 512), np.int8)
    nodes = [
        node("DequantizeLinear", "q s", "w"),
        helper.make_node("Compress", ["x", "keep"], ["rows"], axis=0),
        node("MatMul", "rows w", "y"),
    ]
    inputs = rows_of(512) | {"keep": (TensorProto.BOOL, ["rows"])}
    onnx.save(model_of(nodes, inputs, ["y"], q=codes, s=np.float32(0.5)), tmp_path / "m.onnx")
    x = np.eye(2, 512, dtype=np.float32)
    # The second session compiles its last segment from what the first one cached.
    for keep in [False, False], [False, True]:
        session = benday.InferenceSession(tmp_path / "m.onnx")
        (y,) = session.run(None, {"x": x, "keep": keep})
        np.testing.assert_array_equal(y, codes[:2][keep] / 2)
    assert sum(x.stat().st_size for x in (tmp_path / "cache").rglob("*")) < 3 * codes.size


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("bits", "block", "zeros", "lanes"),
    [(4, 32, None, 16), (4, 16, "packed", 8), (8, 256, "floats", 4), (2, 64, "packed", 16)],
)
def test_a_gradient_reads_the_same_panels(bits, block, zeros, lanes, precision, monkeypatch):
    """A variable makes it a training program, whose small products may round."""
    model, weights = in_blocks(bits, block, zeros, 0, depth=329, columns=1731)
    ir = benday.load(model)
    (x,), (y,) = ir.main.inputs, ir.main.outputs
    seed = ir.main.input("seed", "float32", y.shape)
    shift = ir.main.variable("shift", np.float32(0))
    ir.main.outputs = [y + shift, *benday.grad(y, [x], seed=seed)]
    host = jit.host_target()
    features = host.features if lanes == 16 else host.features.replace("+avx512bf16", "-avx512bf16")
    registers = 16 if lanes == 8 else 32
    target = dataclasses.replace(
        host, lanes=lanes, registers=registers, features=features, bfloat16=True
    )
    options = benday.Options(poison=True, precision=precision)
    monkeypatch.setattr("benday.ops.quantized.expanded", lambda *_: pytest.fail("expanded"))
    program = compile_program(ir, options, memory_for(target, 2))
    assert program.memory.weight_bytes < weights.size * (bits / 8 + 0.5)

    def narrowed(array):
        return array.astype(np.float32).astype(getattr(ml_dtypes, precision, "f4")).astype(float)

    for rows in (1, 37):
        arrays = [RANDOM.standard_normal((rows, n), np.float32) for n in weights.shape]
        results = program.run(program.bind(arrays), arrays)
        for found, left, right in zip(results, arrays, (weights, weights.T), strict=True):
            expected = narrowed(left) @ narrowed(right)
            np.testing.assert_allclose(found, expected, 0, 2e-4 * abs(expected).max())
