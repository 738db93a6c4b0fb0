"""Half-precision values between segments, where they stay float32 as they do inside one.

Such an array has a structured type whose one field is float32 and is named for the declared type.
So it can be sliced and stacked like any other, and cannot be taken for a tensor of float32. The
elements of a sequence are all such arrays, or none is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benday.ir.constants import Constant, Unrounded
from benday.ir.graph import Graph, Tensor
from benday.ir.types import FLOAT32, Array, DType, TensorType, as_dtype, is_float, is_half


def carrier(dtype: DType) -> DType:
    """The type of an unrounded array that is declared as `dtype`."""
    return np.dtype([(dtype.name, FLOAT32)])


def declared(dtype: DType) -> DType:
    return as_dtype(dtype.names[0]) if dtype.names else dtype


def array_of(type: TensorType, data: Constant) -> Array:
    if isinstance(data, Unrounded):
        return data.wide.read().view(carrier(type.dtype))
    return data.read()


def constant_of(graph: Graph, array: Array) -> Tensor:
    if not np.asarray(array).dtype.names:
        return graph.constant(array)
    type = TensorType(declared(array.dtype), array.shape)
    return graph.stored(type, Unrounded(Constant.of(np.array(array.view(FLOAT32))), type.dtype))


def _mapped(function: Callable[[Array], Array], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, element) for element in value)
    return function(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _rounded(array: Array) -> Array:
    if not array.dtype.names:
        return array
    with np.errstate(over="ignore"):
        return array.view(FLOAT32).astype(declared(array.dtype))


def rounded(value: Any) -> Any:
    """Arrays, or sequences of them, in their declared types."""
    return _mapped(_rounded, value)


def _widened(array: Array) -> Array:
    if array.dtype.names:
        return array.view(FLOAT32)
    return array.astype(FLOAT32) if is_half(array.dtype) else array


def call(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """The result of a NumPy function that knows nothing of unrounded arrays."""
    firsts = (x[0] if type(x) is list and x else x for x in operands)
    dtypes = {x.dtype for x in firsts if isinstance(x, np.ndarray)}
    if not any(dtype.names for dtype in dtypes):
        return function(*operands)
    half, *others = filter(is_float, set(map(declared, dtypes)))
    if others:
        # It is for the function to say whether the types go together.
        return function(*rounded(operands))
    results = function(*_mapped(_widened, operands))
    return _mapped(lambda x: x.view(carrier(half)) if x.dtype == FLOAT32 else x, results)


def alike(elements: Sequence[Any]) -> list[Any]:
    """The elements of a sequence or a stack, all unrounded if any is."""
    return list(call(lambda *given: given, elements))
