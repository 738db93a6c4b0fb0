"""What the operators of ai.onnx.ml share: their rows, labels and transforms of scores."""

from __future__ import annotations

import functools
import math

import numpy as np

from benday import ops
from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import guard
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT64, STRING, Array
from benday.onnx_io.importer.registry import Deferred
from benday.onnx_io.lowerings.common import check_choice, check_rank
from benday.onnx_io.objects import strings_at
from benday.ops.reductions import first_position

NO_FLOATS, NO_INTEGERS, NO_STRINGS = (np.zeros(0, dtype) for dtype in (FLOAT32, INT64, STRING))
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order of TreeEnsemble's numbers for them."""


def one_of(**lists: Array | None) -> Array:
    """The one attribute among these that has elements."""
    given = [x for x in lists.values() if x is not None and x.size]
    if len(given) != 1:
        raise ModelError(f"it needs exactly one of {', '.join(lists)}, but has {len(given)}")
    return given[0].ravel()


def check_count(attribute: str, values: Array, *counts: int) -> None:
    if values.size not in counts:
        wanted = " or ".join(map(str, dict.fromkeys(counts)))
        raise ModelError(
            f"{attribute} must have {wanted} element(s), not {values.size}",
            hint="convert the model again",
        )


def matrix(attribute: str, values: Array, rows: int) -> Array:
    if rows < 1 or not values.size or values.size % rows:
        raise ModelError(
            f"{attribute} has {values.size} element(s), which do not make {rows} rows",
            hint="convert the model again",
        )
    return values.reshape(rows, -1)


def as_rows(x: Tensor, features: int | None = None) -> Tensor:
    """A vector is one row."""
    check_rank(x, 1, 2)
    if features is not None and not guard(x.shape[-1], "==", features):
        raise ShapeError(f"it takes rows of {features} features, not {x.describe()}")
    return ops.reshape(x, [x.shape[0] if x.rank == 2 else 1, features or x.shape[-1]])


def entries(table: Array, positions: Tensor) -> Tensor | Deferred:
    """Of a vector of numbers or strings, at positions that are known to lie in it."""
    if table.dtype == STRING:
        return Deferred(positions, functools.partial(strings_at, table))
    if table.dtype == positions.dtype and (table == np.arange(len(table))).all():
        return positions
    return ops.take(positions.graph.constant(table), positions, checked=False)


def best(scores: Tensor) -> Tensor:
    """The first column with the highest score of each row. A NaN wins only in the first."""
    columns = ops.iota(scores.graph, scores.shape[1])
    ranked = ops.where(ops.equal(scores, scores), scores, ops.where(columns > 0, *_bounds(scores)))
    found = first_position(ranked, ops.reduce_max(ranked, 1, keepdims=True), [1])
    return ops.squeeze(ops.cast(found, INT64), 1)


def _bounds(x: Tensor) -> list[Tensor]:
    return [x.graph.constant(bound, x.dtype) for bound in (-np.inf, np.inf)]


def exceeds(column: Tensor, threshold: float) -> Tensor:
    """For each row of a matrix with one column, 1 or 0."""
    return ops.cast(ops.squeeze(column, 1) > threshold, INT64)


def beside(first: Tensor, second: Tensor) -> Tensor:
    """Two columns as a matrix. Unlike a Concat, this fuses with what makes them."""
    return ops.where(first.graph.constant([True, False]), first, second)


def transformed(scores: Tensor, transform: str) -> Tensor:
    check_choice("post_transform", transform, TRANSFORMS)
    if transform == "SOFTMAX":
        return ops.softmax(scores, -1)
    if transform == "LOGISTIC":
        return ops.sigmoid(scores)
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "SOFTMAX_ZERO":
        peak = ops.reduce_max(scores, -1, keepdims=True)
        weights = ops.where(abs(scores) > 1e-7, ops.exp(scores - peak), scores * ops.exp(-peak))
        return weights / ops.reduce_sum(weights, -1, keepdims=True)
    return scores


def finished(scores: Tensor, transform: str) -> Tensor:
    """ONNX Runtime leaves a lone score as it is, under any transform but PROBIT."""
    check_choice("post_transform", transform, TRANSFORMS)
    is_lone = scores.shape[1] == 1 and transform != "PROBIT"
    return scores if is_lone else transformed(scores, transform)


def both_classes(score: Tensor, transform: str, is_probability: bool) -> Tensor:
    """Two columns from the second class's one."""
    check_choice("post_transform", transform, TRANSFORMS)
    if transform == "LOGISTIC":
        return ops.sigmoid(beside(-score, score))
    if transform == "PROBIT":
        return beside(-(probit := _probit(score)), probit)
    return beside(1 - score if is_probability else -score, score)


def _probit(probability: Tensor) -> Tensor:
    """By Winitzki's approximation of erf's inverse, whose error ONNX Runtime's values have."""
    x, shape = 2 * probability - 1, 0.147
    logarithm = ops.log((1 - x) * (1 + x))
    middle = 2 / (3.14159 * shape) + logarithm / 2
    size = ops.sqrt(ops.sqrt(middle * middle - logarithm / shape) - middle) * math.sqrt(2)
    return ops.where(x < 0, -size, size)
