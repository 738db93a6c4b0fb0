"""The operators of ai.onnx.ml that scale, mend, choose and join numeric features."""

from __future__ import annotations

import numpy as np

from benday import ops
from benday.errors import ModelError
from benday.ir.dimensions import pin, product
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, FLOAT64, Array, is_float, is_integer
from benday.onnx_io.importer.registry import ML, lowers, runs_on_text
from benday.onnx_io.lowerings.common import along, check_choice, check_rank
from benday.onnx_io.lowerings.ml_common import NO_FLOATS, NO_INTEGERS, check_count
from benday.onnx_io.lowerings.string_tensors import check_indices
from benday.ops.folding import constant_value


def _by_feature(attribute: str, values: Array, x: Tensor) -> Tensor:
    """One number for all features, or one for each."""
    check_rank(x, 1)
    if values.size == 1:
        return x.graph.constant(values[0], x.dtype)
    check_count(attribute, values, 1, pin(x.shape[-1]))
    return along(x.graph.constant(values, x.dtype), -1, x.rank)


@lowers("Scaler", domain=ML)
def scaler(x: Tensor, *, offset: Array | None = None, scale: Array | None = None) -> Tensor:
    x = x if x.dtype == FLOAT64 else ops.cast(x, FLOAT32)
    x = x if offset is None else x - _by_feature("offset", offset, x)
    x = x if scale is None else x * _by_feature("scale", scale, x)
    return ops.cast(x, FLOAT32)


@lowers("Normalizer", domain=ML)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    check_rank(x, 1, 2)
    x = ops.cast(x, FLOAT32)
    if norm == "MAX":
        # The largest element, whatever its sign. ONNX Runtime passes over a NaN.
        numbers = ops.where(ops.equal(x, x), x, float(np.finfo(FLOAT32).min))
        total = ops.reduce_max(numbers, -1, keepdims=True)
    else:
        total = ops.reduce_sum(abs(x) if norm == "L1" else x * x, -1, keepdims=True)
    divisor = ops.where(ops.equal(total, 0), 1, total)
    if norm != "L2":
        return x / divisor
    size = ops.sqrt(x * x / divisor)
    return ops.where(ops.equal(total, 0), x, ops.where(x < 0, -size, size))


@lowers("Imputer", domain=ML)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Array = NO_FLOATS,
    imputed_value_int64s: Array = NO_INTEGERS,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if not is_float(x.dtype):
        missing = ops.equal(ops.cast(x, "int64"), replaced_value_int64)
        return ops.where(missing, _by_feature("imputed_value_int64s", imputed_value_int64s, x), x)
    is_nan = np.isnan(replaced_value_float)
    missing = ~ops.equal(x, x) if is_nan else ops.equal(x, replaced_value_float)
    return ops.where(missing, _by_feature("imputed_value_floats", imputed_value_floats, x), x)


@lowers("Binarizer", domain=ML)
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return ops.cast((x if is_float(x.dtype) else ops.cast(x, FLOAT64)) > threshold, x.dtype)


@lowers("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    check_rank(x, 1)
    if not is_integer(indices.dtype):
        raise ModelError(f"the indices, {indices.describe()}, must be integers")
    flat, known = ops.reshape(indices, [indices.size]), constant_value(indices)
    if known is None or (known < 0).any():
        flat = ops.require(flat, flat >= 0, "the index of a feature is negative")
    return ops.take(x if x.rank > 1 else ops.unsqueeze(x, 0), flat, -1)


@runs_on_text("ArrayFeatureExtractor", domain=ML)
def extract_strings(x: Array, indices: Array) -> Array:
    rows = np.atleast_2d(x)
    check_indices(indices, 0, rows.shape[-1])
    return rows.take(indices.ravel(), -1)


@lowers("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Array = NO_INTEGERS) -> Tensor:
    """Each input's rows are cut or filled with zeros to their given length."""
    check_count("inputdimensions", inputdimensions, len(inputs))
    pieces = []
    for x, length in zip(inputs, inputdimensions.tolist()):
        check_rank(x, 1)
        if length < 0:
            raise ModelError(f"inputdimensions holds {length}, which is no length")
        count, *others = x.shape if x.rank > 1 else (1, *x.shape)
        width = pin(product(others))
        rows = ops.cast(ops.reshape(x, [count, width]), FLOAT32)
        pieces.append(rows if width == length else ops.pad(rows, [0, 0], [0, length - width]))
    return ops.concat(pieces, 1)
