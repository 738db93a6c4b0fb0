"""The operators of ai.onnx.ml that look categories up: natively for numbers, else in Python."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from benday import ops
from benday.errors import InputError, ModelError
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT64, STRING, Array, is_float
from benday.machine import require_memory
from benday.onnx_io.importer.registry import ML, Deferred, lowers, runs_on_text
from benday.onnx_io.lowerings.ml_common import (
    NO_FLOATS,
    NO_INTEGERS,
    NO_STRINGS,
    check_count,
    entries,
    one_of,
)
from benday.onnx_io.lowerings.string_tensors import check_text
from benday.onnx_io.objects import strings_at


class _Table(NamedTuple):
    keys: Array
    values: Array
    """One for each key, and then the default."""

    @staticmethod
    def of(keys: Array, values: Array, default: Any) -> _Table:
        check_count("its list of values", values, keys.size)
        return _Table(keys, np.append(values, np.array([default], values.dtype)))


def _position_among(keys: Array, x: Tensor) -> Tensor:
    """Of the last key that equals each element, or else the number of keys. NaN equals NaN."""
    if keys.dtype == STRING or is_float(keys.dtype) != is_float(x.dtype):
        kind = "strings" if keys.dtype == STRING else keys.dtype.name
        raise ModelError(f"its keys are {kind}, but it is given {x.describe()}", "cast the input")
    common = np.promote_types(keys.dtype, x.dtype)
    x, constant, absent = ops.cast(x, common), x.graph.constant, len(keys)
    ordered, from_end = np.unique(keys[::-1].astype(common), return_index=True)
    places, is_number = absent - 1 - from_end, ordered == ordered
    found = ops.broadcast(constant(absent, INT64), x.shape)
    if count := int(is_number.sum()):
        # A binary search, whose steps are the same for every element.
        table, at = constant(ordered[:count]), x.graph.zeros(INT64, x.shape)
        while half := count // 2:
            at = ops.where(ops.take(table, at + half, checked=False) <= x, at + half, at)
            count -= half
        is_there = ops.equal(ops.take(table, at, checked=False), x)
        found = ops.where(is_there, ops.take(constant(places, INT64), at, checked=False), found)
    return found if is_number.all() else ops.where(ops.equal(x, x), found, int(places[-1]))


def _numbered(keys: Array) -> dict[str, int]:
    if keys.dtype != STRING:
        raise ModelError(f"its keys are {keys.dtype.name}, but it is given strings")
    return dict(zip(keys.tolist(), itertools.count()))


def _positions(numbers: Mapping[str, int], absent: int, x: Array) -> Array:
    check_text(x)
    found = map(numbers.get, x.ravel().tolist(), itertools.repeat(absent))
    return np.fromiter(found, INT64, x.size).reshape(x.shape)


def _looked_up(numbers: Mapping[str, int], values: Array, x: Array) -> Array:
    at = _positions(numbers, len(values) - 1, x)
    return strings_at(values, at) if values.dtype == STRING else values[at]


def _encoder(operator: str) -> Callable[[Callable[..., _Table]], None]:
    """Registers an operator by its table, which depends on whether it is given strings."""

    def register(table_of: Callable[..., _Table]) -> None:
        @lowers(operator, domain=ML)
        def from_numbers(x: Tensor, **attributes: Any) -> Tensor | Deferred:
            keys, values = table_of(False, **attributes)
            return entries(values, _position_among(keys, x))

        @runs_on_text(operator, domain=ML, prepares=True)
        def from_strings(**attributes: Any) -> Callable[[Array], Array]:
            keys, values = table_of(True, **attributes)
            return functools.partial(_looked_up, _numbered(keys), values)

    return register


@_encoder("CategoryMapper")
def _category_table(
    given_strings: bool,
    *,
    cats_int64s: Array = NO_INTEGERS,
    cats_strings: Array = NO_STRINGS,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> _Table:
    if given_strings:
        return _Table.of(cats_strings, cats_int64s, default_int64)
    return _Table.of(cats_int64s, cats_strings, default_string)


@_encoder("LabelEncoder")
def _label_table(
    given_strings: bool,
    *,
    classes_strings: Array | None = None,
    keys_floats: Array = NO_FLOATS,
    keys_int64s: Array = NO_INTEGERS,
    keys_strings: Array = NO_STRINGS,
    keys_tensor: Array | None = None,
    values_floats: Array = NO_FLOATS,
    values_int64s: Array = NO_INTEGERS,
    values_strings: Array = NO_STRINGS,
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
) -> _Table:
    if classes_strings is not None:
        # Version 1 maps a class to its position, or a position to its class.
        keys, values = np.arange(len(classes_strings)), classes_strings
        keys, values = (values, keys) if given_strings else (keys, values)
    else:
        keys = one_of(
            keys_floats=keys_floats,
            keys_int64s=keys_int64s,
            keys_strings=keys_strings,
            keys_tensor=keys_tensor,
        )
        values = one_of(
            values_floats=values_floats,
            values_int64s=values_int64s,
            values_strings=values_strings,
            values_tensor=values_tensor,
        )
    if default_tensor is None:
        number = default_float if is_float(values.dtype) else default_int64
        return _Table.of(keys, values, default_string if values.dtype == STRING else number)
    check_count("default_tensor", default_tensor, 1)
    if default_tensor.dtype != values.dtype:
        raise ModelError("default_tensor must have the type of the values")
    return _Table.of(keys, values, default_tensor.item())


@lowers("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: Tensor, *, cats_int64s: Array = NO_INTEGERS, cats_strings: Array = NO_STRINGS, zeros: int = 1
) -> Tensor:
    categories = one_of(cats_int64s=cats_int64s, cats_strings=cats_strings)
    at = _position_among(categories, ops.cast(x, INT64))
    if is_float(x.dtype):
        # The cast makes 0 of a NaN, which is no category.
        at = ops.where(ops.equal(x, x), at, len(categories))
    if not zeros:
        at = ops.require(at, at < len(categories), "a category is unknown, and zeros is 0")
    return ops.cast(ops.equal(ops.unsqueeze(at, -1), ops.iota(x.graph, len(categories))), FLOAT32)


@runs_on_text("OneHotEncoder", domain=ML, prepares=True)
def one_hot_strings(
    *, cats_int64s: Array = NO_INTEGERS, cats_strings: Array = NO_STRINGS, zeros: int = 1
) -> Callable[[Array], Array]:
    categories = one_of(cats_int64s=cats_int64s, cats_strings=cats_strings)
    return functools.partial(_one_hot, _numbered(categories), len(categories), zeros)


def _one_hot(numbers: Mapping[str, int], count: int, zeros: int, x: Array) -> Array:
    at = _positions(numbers, count, x)
    if not zeros and (at == count).any():
        raise InputError(
            f"the category {x[at == count][0]!r:.60} is unknown, and zeros is 0",
            hint="feed a category that the model was trained on",
        )
    require_memory(5 * x.size * count, "the one-hot rows")
    return np.asarray(at[..., None] == np.arange(count), FLOAT32)
