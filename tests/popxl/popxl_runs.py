"""Running PopXL functions on arrays."""

import numpy as np

import popxl
from popxl import ops


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def store(t):
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def load(array, feeds, leading=0):
    """A tensor that comes from a new stream, whose array goes into `feeds`."""
    array = np.asarray(array)
    stream = popxl.h2d_stream(array.shape[leading:], popxl.dtype.as_dtype(array))
    feeds[stream] = array
    return ops.host_load(stream)


def evaluate(function, *arrays, replicas=1):
    """The values of what `function` returns. With replicas, all arrays have an axis for them."""
    ir, feeds = popxl.Ir(replicas), {}
    with ir.main_graph, popxl.in_sequence():
        results = function(*(load(array, feeds, replicas > 1) for array in arrays))
        single = isinstance(results, popxl.Tensor)
        streams = [store(t) for t in ([results] if single else results)]
    with popxl.Session(ir) as session:
        outputs = session.run(feeds)
    return outputs[streams[0]] if single else [outputs[stream] for stream in streams]


def graph_of(function, *args, **kwargs):
    return popxl.gir().create_graph(function, *args, **kwargs)


def gradients_of(function):
    """A function from the operands and then the results' gradients to the operands' gradients."""

    def backward(*tensors, count):
        graph = graph_of(function, *tensors[:count])
        info = popxl.transforms.autodiff(graph)
        site = ops.call_with_info(graph, *tensors[:count])
        return ops.call(info.graph, *tensors[count:], inputs_dict=info.inputs_dict(site))

    return backward


def assert_close(actual, expected, tolerance=1e-5):
    if isinstance(actual, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
        return
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
