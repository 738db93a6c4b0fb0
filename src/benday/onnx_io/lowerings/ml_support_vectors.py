"""The support vector machines of ai.onnx.ml, whose attributes are laid out as in LIBSVM."""

from __future__ import annotations

import itertools

import numpy as np

from benday import ops
from benday.errors import ModelError
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT64, Array
from benday.onnx_io.importer.registry import ML, Deferred, lowers
from benday.onnx_io.lowerings.common import check_choice, clamp
from benday.onnx_io.lowerings.ml_common import (
    NO_FLOATS,
    NO_INTEGERS,
    NO_STRINGS,
    TRANSFORMS,
    as_rows,
    best,
    both_classes,
    check_count,
    entries,
    finished,
    matrix,
    one_of,
)
from benday.onnx_io.lowerings.ml_coupling import coupled
from benday.onnx_io.lowerings.ml_linear import products


def _kernel(x: Tensor, vectors: Array, kind: str, parameters: Array) -> Tensor:
    """Its value for each row of `x` and each vector."""
    check_choice("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    check_count("kernel_params", parameters, 0, 3)
    gamma, offset, degree = parameters.tolist() or (0.0, 0.0, 0.0)
    if kind == "RBF":
        # A product would lose the small distance between two large vectors.
        rows = ops.cast(as_rows(x, vectors.shape[1]), FLOAT32)
        gaps = ops.unsqueeze(rows, 2) - x.graph.constant(np.ascontiguousarray(vectors.T))
        return ops.exp(ops.reduce_sum(gaps * gaps, 1) * -gamma)
    if kind == "LINEAR":
        return products(x, vectors)
    inner = products(x, vectors) * gamma + offset
    return ops.tanh(inner) if kind == "SIGMOID" else inner**degree


@lowers("SVMRegressor", domain=ML)
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Array = NO_FLOATS,
    kernel_params: Array = NO_FLOATS,
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Array = NO_FLOATS,
    support_vectors: Array = NO_FLOATS,
) -> Tensor:
    """ONNX Runtime applies no transform here."""
    check_choice("post_transform", post_transform, TRANSFORMS)
    check_count("rho", rho, 1)
    if n_supports:
        vectors = matrix("support_vectors", support_vectors, n_supports)
        x = _kernel(x, vectors, kernel_type, kernel_params)
        check_count("coefficients", coefficients, n_supports)
    scores = products(x, matrix("coefficients", coefficients, 1)) + rho.item()
    return 2 * ops.cast(scores > 0, FLOAT32) - 1 if one_class else scores


def _duels(kernels: Tensor, counts: Array, coefficients: Array) -> Tensor:
    """For each pair of classes, the sum over the vectors of both."""
    classes, graph = len(counts), kernels.graph
    against_others = [
        products(ops.narrow(kernels, 1, start, end - start), coefficients[:, start:end])
        if end > start
        else graph.zeros(FLOAT32, [kernels.shape[0], classes - 1])
        for start, end in itertools.pairwise([0, *counts.cumsum().tolist()])
    ]
    sums, (first, second) = ops.concat(against_others, 1), np.triu_indices(classes, 1)
    places = first * (classes - 1) + second - 1, second * (classes - 1) + first
    return ops.add(*(ops.take(sums, graph.constant(each), 1, checked=False) for each in places))


def _by_pair(values: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """As [rows, classes, classes], with where a class is the first of its pair."""
    numbers, pairs = np.zeros((classes, classes), INT64), np.triu_indices(classes, 1)
    numbers[pairs] = np.arange(len(pairs[0]))
    square = ops.take(values, values.graph.constant(numbers + numbers.T), 1, checked=False)
    return square, values.graph.constant(~np.tri(classes, dtype=bool))


def _winner(duels: Tensor, classes: int) -> Tensor:
    square, is_first = _by_pair(duels, classes)
    won = ops.equal(square > 0, is_first) & duels.graph.constant(~np.eye(classes, dtype=bool))
    return best(ops.reduce_sum(ops.cast(won, FLOAT32), 2))


def _probabilities(duels: Tensor, classes: int, slopes: Array, offsets: Array) -> Tensor:
    constant = duels.graph.constant
    chances = 1 - ops.sigmoid(duels * constant(slopes) + constant(offsets))
    square, is_first = _by_pair(clamp(chances, 1e-7, 1 - 1e-7), classes)
    return coupled(ops.where(is_first, square, 1 - square), classes)


@lowers("SVMClassifier", domain=ML)
def svm_classifier(
    x: Tensor,
    *,
    classlabels_ints: Array = NO_INTEGERS,
    classlabels_strings: Array = NO_STRINGS,
    coefficients: Array = NO_FLOATS,
    kernel_params: Array = NO_FLOATS,
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Array = NO_FLOATS,
    prob_b: Array = NO_FLOATS,
    rho: Array = NO_FLOATS,
    support_vectors: Array = NO_FLOATS,
    vectors_per_class: Array = NO_INTEGERS,
) -> tuple[Tensor | Deferred, Tensor]:
    labels = one_of(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    classes, pairs = len(labels), len(labels) * (len(labels) - 1) // 2
    if not vectors_per_class.any():
        check_count("rho", rho, 1, classes, max(pairs, 1))
        scores = products(x, matrix("coefficients", coefficients, classes)) + rho[0].item()
        chosen = best(scores)
        if rho.size == 1 and classes == 2:
            # With one rho, ONNX Runtime takes the highest score for the second class's.
            top = ops.reduce_max(scores, 1)
            chosen = ops.where(top >= 0.5 if (coefficients >= 0).all() else top > 0, 1, chosen)
        return entries(labels, chosen), finished(scores, post_transform)

    check_count("vectors_per_class", vectors_per_class, classes)
    if classes < 2 or vectors_per_class.min() < 0:
        raise ModelError("it needs two classes or more, and no negative vectors_per_class")
    vectors = matrix("support_vectors", support_vectors, sum(vectors_per_class.tolist()))
    check_count("coefficients", coefficients, (classes - 1) * len(vectors))
    check_count("rho", rho, pairs)
    check_count("prob_a", prob_a, 0, pairs)
    check_count("prob_b", prob_b, prob_a.size)
    kernels = _kernel(x, vectors, kernel_type, kernel_params)
    duels = _duels(kernels, vectors_per_class, coefficients.reshape(classes - 1, -1))
    duels = duels + x.graph.constant(rho)
    scores = _probabilities(duels, classes, prob_a, prob_b) if prob_a.size else duels
    if scores.shape[1] == 1:
        results = both_classes(scores, post_transform, post_transform != "NONE")
    else:
        results = finished(scores, post_transform)
    return entries(labels, _winner(duels, classes)), results
