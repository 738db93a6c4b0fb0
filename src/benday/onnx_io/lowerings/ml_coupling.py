"""Probabilities of classes from those of their pairs, by the second method of Wu, Lin and Weng.

It stops early, with an error of about 1e-3. To give the values of LIBSVM and ONNX Runtime, each
row takes the same steps and stops by the same rule.
"""

from __future__ import annotations

import numpy as np

from benday import ops
from benday.ir.graph import Graph, Tensor
from benday.ir.types import BOOL, FLOAT32, INT64

_MOST_SWEEPS, _TOLERANCE = 100, 0.005


def coupled(beats: Tensor, classes: int) -> Tensor:
    """`beats[row, a, b]` is the chance of class a against b. Its diagonal is ignored."""
    graph = beats.graph
    diagonal, loses = graph.constant(np.eye(classes, dtype=bool)), ops.transpose(beats, [0, 2, 1])
    squares = ops.reduce_sum(ops.where(diagonal, 0, loses * loses), 2, keepdims=True)
    form = ops.where(diagonal, squares, -loses * beats)
    uniform = ops.broadcast(graph.constant(1 / classes, FLOAT32), beats.shape[:2])
    body, _, (estimate,) = _body(graph, "coupling", uniform)
    with body:
        slopes = ops.reduce_sum(body.capture(form) * ops.unsqueeze(estimate, 1), 2)
        value = ops.reduce_sum(estimate * slopes, 1, keepdims=True)
        is_far = ops.reduce_max(abs(slopes - value), 1, keepdims=True) >= _TOLERANCE / classes
        improved = _swept(body.capture(form), estimate, slopes, value, classes)
        going = ops.reduce_sum(ops.cast(is_far, INT64)) > 0
        body.outputs = [going, ops.where(is_far, improved, estimate)]
    return ops.loop(body, [uniform], _MOST_SWEEPS)[0]


def _body(outer: Graph, name: str, *carried: Tensor) -> tuple[Graph, Tensor, list[Tensor]]:
    """A graph for `ops.loop`, its trip, and its carried values."""
    body = outer.ir.create_graph(name)
    trip = body.input(None, INT64, ())
    body.input(None, BOOL, ())
    return body, trip, [body.input(None, *each.type) for each in carried]


def _swept(form: Tensor, estimate: Tensor, slopes: Tensor, value: Tensor, classes: int) -> Tensor:
    """The estimate after the best step along each class in turn, and normalizing after each."""
    initial = [estimate, slopes, value]
    body, trip, (estimate, slopes, value) = _body(form.graph, "coupling sweep", *initial)
    with body:
        row, at = ops.take(body.capture(form), trip, 1, checked=False), ops.reshape(trip, [1])
        curvature, slope = (ops.take(x, at, 1, checked=False) for x in (row, slopes))
        step = (value - slope) / curvature
        total = 1 + step
        body.outputs = [
            body.inputs[1],
            ops.where(ops.equal(ops.iota(body, classes), trip), estimate + step, estimate) / total,
            (slopes + step * row) / total,
            (value + step * (step * curvature + 2 * slope)) / total / total,
        ]
    return ops.loop(body, initial, classes)[0]
