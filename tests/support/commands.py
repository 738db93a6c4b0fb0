"""Running the `benday` command inside a test, and the small models that its tests share."""

import contextlib
import io
import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from benday.tools.cli import main

HOSTILE = "a=b \"q\" 'r' 100%s [bold]$x\n\x1b[2J</script><img src=x onerror=alert(1)>名"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


def benday_command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main(list(map(str, arguments)))
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())


def save_model(path, text, weights=None, rename=None):
    """A graph in ONNX's text form. Each node is named `make_` and then its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "my": 1]> {text}')
    graph, rename = model.graph, rename or {}
    graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in (weights or {}).items()
    )
    for value in (*graph.input, *graph.output):
        value.name = rename.get(value.name, value.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [rename.get(name, name) for name in names]
        node.name = f"make_{node.output[0]}"
    onnx.save(model, path)
    return path


def save_network(path, rename=None):
    """Two layers from 8 features to 3 classes, and the same function in NumPy."""
    random = np.random.default_rng(0)
    first, second = (
        0.3 * random.standard_normal(shape, np.float32) for shape in [(8, 32), (32, 3)]
    )
    text = """g (float[batch, 8] x) => (float[batch, 3] logits) {
        product = MatMul(x, first)
        hidden = Tanh(product)
        logits = MatMul(hidden, second)
    }"""
    save_model(path, text, {"first": first, "second": second}, rename)
    return lambda x: np.tanh(x @ first) @ second
