"""Users' operators that NumPy computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benday.errors import ModelError, UnsupportedError
from benday.ir.dimensions import Shape
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import Array, DType, TensorType, as_dtype, is_float
from benday.ops.apply import apply, graph_of


class NumpyOperator:
    """An operator that is a pure function of NumPy arrays. It takes tensors, as a lowering does.

    - `function(*arrays, **attributes)` gives one array.
    - `result_type(*tensors, **attributes)` gives its (dtype, shape), from the operands' own.
    - `gradient(gradient, result, *arrays, **attributes)` gives an array, or None, for each operand.

    Without `result_type` the shapes may depend on data, and `function` may return a tuple;
    `gradient` then takes tuples of gradients and of results. Only a session can run such an
    operator, as a node of an ONNX model.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        result_type: Callable[..., tuple[Any, Sequence[Any]]] | None = None,
        gradient: Callable[..., Sequence[Array | None]] | None = None,
    ) -> None:
        self.function, self.result_type, self.gradient = function, result_type, gradient

    def __call__(self, *operands: Tensor, **attributes: Any) -> Tensor:
        if self.result_type is None:
            raise ModelError("an operator without a result_type cannot be part of a graph")
        dtype, shape = self.result_type(*operands, **attributes)
        type = graph_of(operands)._type(as_dtype(dtype), shape)
        return _on_host(Invocation(self, attributes), operands, type)


class Invocation:
    """An operator with its attributes. With a `position`, it is the gradient of that operand."""

    is_ordered = False

    def __init__(
        self, operator: NumpyOperator, attributes: dict[str, Any], position: int | None = None
    ) -> None:
        self.operator, self.attributes, self.position = operator, attributes, position

    def __call__(self, arrays: Sequence[Array], dtype: DType, shape: tuple[int, ...]) -> Array:
        function = self.operator.function if self.position is None else self.operator.gradient
        assert function is not None
        try:
            # Copies, which the function may keep or change.
            result = function(*map(np.array, arrays), **self.attributes)
            if self.position is not None:
                result = result[self.position]
                result = np.zeros(shape, dtype) if result is None else result
            array = np.asarray(result).astype(dtype, casting="same_kind", copy=False)
        except Exception as error:
            raise ModelError(f"its NumPy function failed: {error!r}") from error
        if array.shape != shape:
            raise ModelError(
                f"its NumPy function gave the shape {list(array.shape)}, not {list(shape)}",
                hint="make it agree with result_type",
            )
        return array


class Exchange(Invocation):
    """A linear function of one array that other processes take part in.

    It is never folded, and the exchanges of a graph keep their order. `transposed` makes the ops
    for its gradient.
    """

    is_ordered = True

    def __init__(
        self,
        function: Callable[[Array], Array],
        transposed: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(NumpyOperator(function), {})
        self.transposed = transposed

    def __call__(self, arrays: Sequence[Array], dtype: DType, shape: tuple[int, ...]) -> Array:
        return np.asarray(self.operator.function(*arrays), dtype)

    def of(self, operand: Tensor, type: TensorType) -> Tensor:
        return _on_host(self, [operand], type)


def _on_host(invocation: Invocation, operands: Sequence[Tensor], type: TensorType) -> Tensor:
    given = {"dtype": type.dtype, "shape": type.shape}
    return apply(HOST, *operands, invocation=invocation, checked=True, **given)


@primitive("Host", Kind.OPAQUE)
def HOST(
    *_: Tensor, invocation: Invocation, dtype: DType, shape: Shape, checked: bool
) -> TensorType:
    """Native code calls back into Python."""
    return TensorType(dtype, shape)


@HOST.meaning
def _(*arrays: Array, invocation: Invocation, dtype: DType, shape: Any, checked: bool) -> Array:
    return invocation(arrays, dtype, shape)


@HOST.gradient
def _(
    gradient: Tensor, result: Tensor, *operands: Tensor, invocation: Invocation, **_: Any
) -> list[Tensor | None]:
    if isinstance(invocation, Exchange) and invocation.transposed:
        return [invocation.transposed(gradient)]
    operator = invocation.operator
    if operator.gradient is None or invocation.position is not None:
        nodes = result.producer.nodes if result.producer else ()
        raise UnsupportedError(
            f"the NumPy operator{''.join(f' of node {x!r}' for x in nodes[:1])} has no gradient",
            hint="give it gradient=; that gradient cannot be differentiated again",
        )
    given = [gradient, result, *operands]
    return [
        _on_host(Invocation(operator, invocation.attributes, position), given, operand.type)
        if is_float(operand.dtype)
        else None
        for position, operand in enumerate(operands)
    ]
