"""The linear models of ai.onnx.ml. They compute in float32, whatever they are given."""

from __future__ import annotations

import numpy as np

from benday import ops
from benday.ir.dimensions import pin
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, Array
from benday.onnx_io.importer.registry import ML, Deferred, lowers
from benday.onnx_io.lowerings.ml_common import (
    NO_FLOATS,
    NO_INTEGERS,
    NO_STRINGS,
    as_rows,
    best,
    both_classes,
    check_count,
    entries,
    exceeds,
    finished,
    matrix,
    one_of,
)


def products(x: Tensor, vectors: Array) -> Tensor:
    """Of each row of `x` with each vector."""
    rows = ops.cast(as_rows(x, vectors.shape[1]), FLOAT32)
    return ops.matmul(rows, x.graph.constant(np.ascontiguousarray(vectors.T)))


def _scores(x: Tensor, coefficients: Array, intercepts: Array, count: int) -> Tensor:
    scores = products(x, matrix("coefficients", coefficients, count))
    check_count("intercepts", intercepts, 0, count)
    return scores + x.graph.constant(intercepts) if intercepts.size else scores


@lowers("LinearRegressor", domain=ML)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Array = NO_FLOATS,
    intercepts: Array = NO_FLOATS,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    return finished(_scores(x, coefficients, intercepts, targets), post_transform)


@lowers("LinearClassifier", domain=ML)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Array,
    classlabels_ints: Array = NO_INTEGERS,
    classlabels_strings: Array = NO_STRINGS,
    intercepts: Array = NO_FLOATS,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor | Deferred, Tensor]:
    labels = one_of(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    count = intercepts.size or coefficients.size // max(pin(as_rows(x).shape[1]), 1)
    scores = _scores(x, coefficients, intercepts, count)
    check_count("its list of labels", labels, max(count, 2))
    if count > 1:
        return entries(labels, best(scores)), finished(scores, post_transform)
    return entries(labels, exceeds(scores, 0)), both_classes(scores, post_transform, True)
