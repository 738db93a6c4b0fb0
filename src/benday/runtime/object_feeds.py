"""Checking the strings and maps that are fed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from benday.errors import InputError
from benday.ir.types import STRING, Array, DType, is_whole
from benday.onnx_io.objects import Map, strings


def fed_strings(name: str, value: Any) -> Array:
    """As in ONNX Runtime, an array's other objects count by their `str`, so NaN is "nan"."""
    is_python = isinstance(value, list | tuple | str | bytes)
    try:
        array = np.asarray(value, STRING if is_python else None)
        items = array.ravel().tolist()
        if array.dtype.kind in "OSUT" and set(map(type, items)) <= {str}:
            return strings(items, array.shape)
        if array.dtype.kind not in "OSUT" or not hasattr(value, "__array__"):
            for item in items:
                if not isinstance(item, str | bytes):
                    raise ValueError(f"it holds {item!r:.40}")
        return strings((x.decode() if isinstance(x, bytes) else str(x) for x in items), array.shape)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"input {name!r} must hold strings: {error}",
            hint="feed an array or a rectangular nested list of str, or of bytes in UTF-8",
        ) from None


def check_map(name: str, value: Any, keys: DType) -> None:
    kind = "str" if keys == STRING else "int"
    hint = f"feed one dict whose keys are of type {kind}"
    if not isinstance(value, Mapping):
        raise InputError(f"input {name!r} is a map, not a {type(value).__name__}", hint)
    for key in value:
        if not (isinstance(key, str) if keys == STRING else is_whole(key)):
            raise InputError(f"input {name!r} has the key {key!r:.40}", hint)


def typed_map(name: str, keys: Mapping[Any, Any], values: Array) -> Map:
    if values.ndim != 1:
        raise InputError(f"input {name!r} has several values for a key", "give each key one")
    result = Map(zip(keys, values.tolist()))
    result.dtype = values.dtype
    return result
