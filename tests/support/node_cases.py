"""The node cases of the installed onnx package."""

import functools
import warnings

import numpy as np
import onnx
from onnx import numpy_helper


@functools.cache
def node_cases():
    """By name. Making them takes seconds, so it must not happen while tests are collected."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_value(item) for item in value]
    return None if value is None else np.asarray(value)


def feeds_of(case, inputs):
    return {given.name: as_value(x) for given, x in zip(case.model.graph.input, inputs)}
