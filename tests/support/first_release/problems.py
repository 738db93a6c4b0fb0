"""Runs for which the first release trained other constants than are trained now."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import benday

HERE = Path(__file__).parent


class Problem(NamedTuple):
    model: Callable[[], onnx.ModelProto]
    batch: dict
    settings: dict

    def session(self, model=None, **settings):
        loss, settings = benday.CrossEntropy("logits", "labels"), self.settings | settings
        return benday.TrainingSession(model or self.model(), loss, benday.AdamW(0.03), **settings)


def llama():
    return onnx.load(HERE / "llama.onnx")


def mixed():
    """A scale for each channel, a matrix that only its node's module names, and one in a node."""
    return onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]> g (float[n, 2] x) => (float[n, 2] logits)
        <int8[2, 2] codes = {30, -20, 10, 50}, float[2] scales = {0.5, 0.25},
         float[2, 2] nameless = {0.5, -0.2, 0.3, 0.8}, float[2] "head.bias" = {0.1, -0.1}> {
            first = DequantizeLinear(codes, scales)
            third = Constant<value = float[2, 2] {0.9, 0.4, -0.6, 0.7}>()
            a = MatMul(x, first)
            b = MatMul(a, third)
            ["/head/MatMul"] c = MatMul(b, nameless)
            logits = Add(c, "head.bias")
        }""")


TABLE = np.sin(np.arange(15, dtype=np.float32) ** 2).reshape(5, 3)


def tied(transposed=True):
    product = "MatMul" if transposed else "Gemm<transB = 1>"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]> g (int64[n] ids) => (float[n, 5] logits) {{
            rows = Gather(table, ids)
            hidden = Tanh(rows)
            logits = {product}(hidden, copy)
        }}""")
    for name, value in {"table": TABLE, "copy": TABLE.T if transposed else TABLE}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


IDS = np.arange(10).reshape(2, 5) * 3 % 8
ROWS = {"x": np.float32([[0.1, -0.2], [0.05, 0.1]]), "labels": np.array([0, 1])}

TIED = Problem(tied, {"ids": np.array([0, 3, 3, 1]), "labels": np.array([3, 1, 4, 0])}, {})
PROBLEMS = {
    "llama": Problem(llama, {"ids": IDS, "labels": (IDS + 1) % 8}, {"accumulate": 2}),
    "mixed": Problem(mixed, ROWS, {"accumulate": 2}),
    "head": Problem(mixed, ROWS, {"trainable": ["head.*"]}),
}
