"""Strings and maps, which only Python holds. A start from the disk cache imports this."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from benday.ir.types import STRING, Array, DType


class Map(dict[Any, Any]):
    """A map that was fed. Even an empty one knows the type of its values."""

    dtype: DType


def is_text(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == STRING


def strings(items: Iterable[str], shape: Sequence[int] = (-1,)) -> Array:
    return np.fromiter(items, STRING).reshape(shape)


def strings_at(table: Array, positions: Array) -> Array:
    return table[positions] if positions.ndim else np.array(table[positions], STRING)


def rows_as_maps(keys: Sequence[Any], rows: Array) -> list[dict[Any, float]]:
    return [dict(zip(keys, row)) for row in rows.tolist()]


def spelled(numbers: Array) -> Array:
    """Numbers as ONNX Runtime writes them, floats with eight digits."""
    if numbers.dtype.kind != "f":
        return strings(map("{:d}".format, numbers.ravel().tolist()), numbers.shape)
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    texts = map("{:.8g}".format, numbers.ravel().tolist())
    return strings((special.get(text, text) for text in texts), numbers.shape)
