"""Small ONNX models from text, and sessions on them."""

import numpy as np
import onnx.parser

import benday

POISONED = benday.Options(poison=True)


def parse(text, opset=21):
    """`text` is a graph, followed by any functions. Their domain is "local"."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    functions = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text.replace("<function>", functions))


def session_of(text, opset=21, **arguments):
    return benday.InferenceSession(parse(text, opset), **{"options": POISONED, **arguments})


def floats(*values):
    return np.array(values, np.float32)


def listed(value):
    """Results as nested lists, for comparing."""
    if isinstance(value, list):
        return [listed(each) for each in value]
    return None if value is None else value.tolist()


def run(session, **feeds):
    return listed(session.run(None, feeds))
