"""Files in ONNX Runtime's QDQ form run on bytes, with the results and gradients of their floats."""

import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.numpy_helper import from_array
from onnxruntime import quantization

import benday
from benday.cpu import jit
from benday.onnx_io.lowerings import qdq
from benday.runtime.compile import compile_program
from cpu_targets import memory_for

RANDOM = np.random.default_rng(0)
NETWORK = """<ir_version: 9, opset_import: ["": 19]>
g (float[batch, 3, 12, 12] x) => (float[batch, 10] y) <int64[3] tokens = {0, 32, 36}> {
    a = Conv <pads = [1, 1, 1, 1]> (x, first, first_bias)  b = Relu(a)
    p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (b)
    c = Conv(p, square)
    d = Conv <group = 16, pads = [1, 1, 1, 1]> (c, depthwise)
    e = Conv <group = 2, pads = [1, 1, 1, 1]> (d, grouped)
    f = Conv(e, pointwise)  g = Add(f, c)  h = Concat <axis = 1> (g, f)
    m = Conv(h, mixing)
    i = Reshape(m, tokens)  j = Transpose <perm = [0, 2, 1]> (i)  k = MatMul(j, matrix)
    l = Flatten(k)  y = Gemm <transB = 1> (l, head, head_bias)
}"""
SHAPES = {
    "first": (16, 3, 3, 3),
    "first_bias": (16,),
    "depthwise": (16, 1, 3, 3),
    "grouped": (12, 8, 3, 3),
    "pointwise": (16, 12, 1, 1),
    "mixing": (32, 32, 1, 1),
    "square": (16, 16, 1, 1),
    "matrix": (32, 5),
    "head": (10, 180),
    "head_bias": (10,),
}


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": floats(8, 3, 12, 12)}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(
    scope="module",
    params=[("QInt8", "QInt8", True), ("QUInt8", "QInt8", False), ("QUInt8", "QUInt8", True)],
    ids=["signed", "unsigned, one scale", "unsigned weights"],
)
def model(request, tmp_path_factory):
    activations, weights, per_channel = request.param
    network, file = onnx.parser.parse_model(NETWORK), tmp_path_factory.mktemp("qdq") / "model.onnx"
    network.graph.initializer.extend(from_array(floats(*x) / 4, name) for name, x in SHAPES.items())
    quantization.quantize_static(
        network,
        file,
        Calibration(),
        per_channel=per_channel,
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
        extra_options={"WeightSymmetric": True},
    )
    return onnx.load(file)


def assert_as_in_floats(actual, model, x):
    """A tie may round the other way, which moves a few results by a few steps."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(
        None, {"x": x}
    )
    assert np.mean(np.isclose(actual, expected, 1e-5)) > 0.9
    assert abs(actual - expected).max() < 0.04 * abs(expected).max()


def test_products_are_in_integers_and_only_bytes_are_stored(model):
    session, x = (
        benday.InferenceSession(model, options=benday.Options(poison=True)),
        floats(20, 3, 12, 12),
    )
    assert_as_in_floats(session.run(None, {"x": x})[0], model, x)
    products = [
        op
        for kernel in session.program.kernels
        if kernel.kind != "depthwise"
        for op in kernel.ops
        if "Conv" in op or "MatMul" in op
    ]
    assert len(products) == 7 and all("Int8" in op for op in products)
    main = session.program.ir.main
    owners = {main[x.tensors[0][0]] for x in session.program.buffers if x.tensors[0][0] in main}
    assert [x for x in owners if x.dtype.itemsize > 2] == []
    assert session.program.memory.arena_bytes < 20 * 16 * 12 * 12 * 4


@pytest.mark.skipif(not jit.host_target().has("avx2"), reason="this is a form of x86")
def test_sums_are_the_same_without_vnni(model):
    host, x = jit.host_target(), floats(3, 3, 12, 12)
    older = dataclasses.replace(
        host, cpu="haswell", features="+avx2,+fma,+ssse3,+sse2", lanes=8, registers=16
    )
    results = []
    for target in host, older:
        program = compile_program(
            benday.load(model), benday.Options(poison=True), memory_for(target, 1)
        )
        results += program.run(program.bind([x]), [x])
    np.testing.assert_array_equal(*results)


def test_gradients_are_those_of_the_floats(model, monkeypatch):
    def gradient():
        ir = benday.load(model)
        ir.main.outputs = [benday.grad(ir.main["y"], ir.main["x"])]
        return benday.InferenceSession(ir).run(None, {"x": x})[0]

    x = floats(4, 3, 12, 12)
    actual = gradient()
    monkeypatch.setattr(qdq, "_are_modest", lambda _: False)
    expected = gradient()
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
