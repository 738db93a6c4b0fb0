"""ONNX Loops, where a runtime's cost for each trip shows."""

import functools

import numpy as np
import onnx

from benchmarks.engines import ORACLE, bind, check_outputs, open_engines
from benchmarks.rows import cost, row, speedup
from benchmarks.timing import take_turns

RECURRENCE = """
<ir_version: 8, opset_import: ["": 17]>
recurrence (float[1000, 1, 32] x, float[1, 64] start) => (float[1, 64] last)
<int64 trips = {1000}, bool always = {1}> {
    last = Loop(trips, always, start) <body = step (int64 t, bool more, float[1, 64] h)
        => (bool still, float[1, 64] next) {
        still = Identity(more)
        xt = Gather(x, t)
        xw = MatMul(xt, W)
        hu = MatMul(h, U)
        sum = Add(xw, hu)
        biased = Add(sum, b)
        next = Tanh(biased)
    }>
}
"""

ROW_UPDATES = """
<ir_version: 8, opset_import: ["": 17]>
row_updates (float[4096, 1024] start, int64 trips) => (float[4096, 1024] last)
<bool always = {1}, int64[2] both = {0, 1}, int64[1] first = {0}> {
    last = Loop(trips, always, start) <body = step (int64 t, bool more, float[4096, 1024] table)
        => (bool still, float[4096, 1024] next) {
        still = Identity(more)
        index = Unsqueeze(t, first)
        old = Gather(table, index)
        new = Tanh(old)
        indices = Unsqueeze(t, both)
        next = ScatterND(table, indices, new)
    }>
}
"""


@row("loop-recurrence")
def recurrence(name, settings):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(RECURRENCE)
    for weight, shape in {"W": (32, 64), "U": (64, 64), "b": (64,)}.items():
        values = 0.1 * random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, weight))
    feeds = {
        "x": random.standard_normal((1000, 1, 32), np.float32),
        "start": np.zeros((1, 64), np.float32),
    }
    _, runners = open_engines(model.SerializeToString(), settings.threads)
    check_outputs(runners, feeds)
    yield speedup(name, take_turns(bind(runners, feeds), settings), at_least=8)


@row("loop-row-updates")
def row_updates(name, settings):
    model = onnx.parser.parse_model(ROW_UPDATES).SerializeToString()
    table = np.random.default_rng(0).standard_normal((4096, 1024), np.float32)
    feeds = {f"{trips} trips": {"start": table, "trips": np.array(trips)} for trips in (300, 3)}
    _, runners = open_engines(model, settings.threads, openvino=False)
    for feed in feeds.values():
        check_outputs(runners, feed)
    for engine, limit in [("Benday", 1.5), (ORACLE, None)]:
        calls = {label: functools.partial(runners[engine], feed) for label, feed in feeds.items()}
        seconds = take_turns(calls, settings, rounds=3)
        times = {label: 1e3 * time for label, time in seconds.items()}
        yield cost(f"{name}, {engine}", "ms", times, at_most=limit)
