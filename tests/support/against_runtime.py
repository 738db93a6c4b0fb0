"""Single nodes and whole models, run by Benday and by ONNX Runtime."""

import numpy as np
import onnxruntime
from onnx import TypeProto, helper

import benday

ML = "ai.onnx.ml"
POISONED = benday.Options(poison=True, cache=False)


def text(values):
    return np.array(values, object)


def model_of(nodes, feeds, outputs, ml=3, opset=21, initializers=()):
    """A feed may be a pair of its `TypeProto` and its value. An array's first axis is open."""
    inputs = [helper.make_value_info(name, _type_of(value)) for name, value in feeds.items()]
    results = [helper.make_value_info(name, TypeProto()) for name in outputs]
    for result in results:
        result.ClearField("type")
    graph = helper.make_graph(nodes, "graph", inputs, results, initializers)
    opsets = [helper.make_opsetid(*x) for x in [("", opset), (ML, ml), ("com.microsoft", 1)]]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _type_of(value):
    if isinstance(value, tuple):
        return value[0]
    shape = [None, *value.shape[1:]] if value.ndim else []
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def one_node(operator, *inputs, outputs=1, domain="", ml=3, **attributes):
    """The model and its feeds. The node's name is "tested"."""
    feeds = {f"x{n}": x for n, x in enumerate(inputs)}
    names = [f"y{n}" for n in range(outputs)]
    node = helper.make_node(operator, list(feeds), names, "tested", domain=domain, **attributes)
    values = {name: x[1] if isinstance(x, tuple) else x for name, x in feeds.items()}
    return model_of([node], feeds, names, ml), values


def peer_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def results_of(model, feeds):
    return benday.InferenceSession(model, threads=1, options=POISONED).run(None, feeds)


def check(model, feeds, tolerance=2e-5):
    assert_same(results_of(model, feeds), peer_of(model).run(None, feeds), tolerance)


def assert_same(actual, expected, tolerance=2e-5):
    """In types too, down to the elements of maps and of arrays of strings."""
    assert type(actual) is type(expected)
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair, tolerance)
    elif isinstance(expected, dict):
        assert [(x, type(x)) for x in actual] == [(x, type(x)) for x in expected]
        assert list(map(type, actual.values())) == list(map(type, expected.values()))
        assert_same(*(np.array(list(x.values())) for x in (actual, expected)), tolerance)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, tolerance, tolerance)
        else:
            assert actual.tolist() == expected.tolist()
            assert actual.dtype != object or set(map(type, actual.flat)) <= {str}
