"""The operators of ai.onnx.ml that take or make maps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from benday import ops
from benday.errors import InputError, ModelError
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT64, STRING, Array, DType
from benday.machine import require_memory
from benday.onnx_io.importer.registry import ML, Deferred, lowers, runs_on_text
from benday.onnx_io.lowerings.common import check_choice
from benday.onnx_io.lowerings.ml_common import NO_INTEGERS, NO_STRINGS, as_rows, one_of
from benday.onnx_io.lowerings.string_tensors import converted
from benday.onnx_io.objects import Map, rows_as_maps, strings

_CASTS = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}


@lowers("ZipMap", domain=ML)
def zip_map(
    x: Tensor, *, classlabels_int64s: Array = NO_INTEGERS, classlabels_strings: Array = NO_STRINGS
) -> Deferred:
    keys = one_of(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    rows = ops.cast(as_rows(x, len(keys)), FLOAT32)
    # ONNX Runtime's maps are sorted by their keys.
    order = np.argsort(keys, kind="stable")
    if (np.diff(order) < 0).any():
        rows = ops.take(rows, x.graph.constant(order), 1, checked=False)
    return Deferred(rows, functools.partial(rows_as_maps, keys[order].tolist()))


def _checked(given: Any, keys: DType) -> Map:
    if not isinstance(given, Map):
        raise ModelError("its input must be a map")
    if given and isinstance(next(iter(given)), str) != (keys == STRING):
        raise ModelError(f"the map's keys must be {'strings' if keys == STRING else 'integers'}")
    return given


@runs_on_text("DictVectorizer", domain=ML, prepares=True)
def dict_vectorizer(
    *, int64_vocabulary: Array = NO_INTEGERS, string_vocabulary: Array = NO_STRINGS
) -> Callable[[Any], Array]:
    words = one_of(int64_vocabulary=int64_vocabulary, string_vocabulary=string_vocabulary)
    columns: dict[Any, list[int]] = {}
    for word, column in zip(words.tolist(), itertools.count()):
        columns.setdefault(word, []).append(column)
    return functools.partial(_vectorized, columns, len(words), words.dtype)


def _vectorized(columns: Mapping[Any, list[int]], width: int, keys: DType, given: Any) -> Array:
    dtype = _checked(given, keys).dtype
    row = np.full((1, width), "" if dtype == STRING else 0, dtype)
    for key, value in given.items():
        for column in columns.get(key, ()):
            row[0, column] = value
    return row


@runs_on_text("CastMap", domain=ML)
def cast_map(
    given: Any, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    check_choice("cast_to", cast_to, _CASTS)
    check_choice("map_form", map_form, ("DENSE", "SPARSE"))
    keys, dtype = sorted(_checked(given, INT64)), _CASTS[cast_to]
    if map_form == "SPARSE":
        if max_map < 1:
            raise ModelError(f"max_map is {max_map}, but must be positive")
        if keys and keys[0] < 0:
            raise InputError(f"the map has the key {keys[0]}", hint="use keys from 0 on")
        keys = [key for key in keys if key < max_map]
    values = np.array([given[key] for key in keys], given.dtype)
    if given.dtype == STRING:
        values = converted(values, dtype)
    else:
        values = strings(map("{:f}".format, values)) if dtype == STRING else values.astype(dtype)
    if map_form == "DENSE":
        return values[None]
    require_memory(max_map * dtype.itemsize, "the row of max_map elements")
    row = np.full((1, max_map), "0.f" if dtype == STRING else 0, dtype)
    row[0, keys] = values
    return row
