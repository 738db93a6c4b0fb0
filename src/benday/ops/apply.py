"""Making ops: the graph that they go to, their types, and folding."""

from __future__ import annotations

import contextlib
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import (
    Dim,
    Shape,
    Symbolic,
    abbreviated,
    canonical,
    guard,
    is_long,
    map_dimensions,
)
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import Primitive
from benday.ir.types import DType, TensorType, is_float
from benday.ops import folding


def graph_of(operands: Iterable[Any]) -> Graph:
    """The graph of the innermost `with` block, else the newest graph among the operands'."""
    graphs = [operand.graph for operand in operands if isinstance(operand, Tensor)]
    if not graphs:
        raise ModelError(
            "an op needs at least one tensor among its operands",
            hint="make one with graph.constant(value)",
        )
    scopes = graphs[0].ir._scopes
    return scopes[-1] if scopes else max(graphs, key=lambda graph: graph._serial)


def apply(primitive: Primitive, *operands: Tensor, **attributes: Any) -> Tensor:
    return apply_in(graph_of(operands), primitive, operands, attributes)[0]


def apply_in(
    graph: Graph, primitive: Primitive, operands: Sequence[Tensor], attributes: dict[str, Any]
) -> list[Tensor]:
    inputs = [graph.capture(operand) for operand in operands]
    if graph.ir.symbols.replacements:
        attributes = map_dimensions(attributes, canonical)
    typed = primitive.type_rule(*inputs, **attributes)
    types = typed if isinstance(typed, list) else [typed]
    if graph.ir.symbols.replacements:
        types = [TensorType(dtype, tuple(map(canonical, shape))) for dtype, shape in types]
    if graph.ir.symbols.symbols:
        types = [_shortened(type, inputs) for type in types]
    if graph.ir.folding and not isinstance(typed, list):
        folded = folding.fold(graph, primitive, inputs, attributes, types[0])
        if folded is not None:
            return [folded]
    outputs = [Tensor(graph, type) for type in types]
    graph.ops.append(Op(primitive, inputs, outputs, attributes, graph.ir.origin_nodes))
    return outputs


def _shortened(type: TensorType, inputs: Sequence[Tensor]) -> TensorType:
    """An extent that is an operand's keeps its spelling, by which passes see that they agree."""
    if not any(map(is_long, type.shape)):
        return type
    given = {canonical(extent) for tensor in inputs for extent in tensor.shape}
    return TensorType(type.dtype, tuple(n if n in given else abbreviated(n) for n in type.shape))


def as_tensor(value: Any, graph: Graph, dtype: DType) -> Tensor:
    """A tensor as it is; a number, array or dimension as a tensor of `dtype`."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Symbolic):
        return folding.from_dims(graph, np.array(value, dtype=object), dtype)
    array = np.asarray(value)
    # NumPy would read None as NaN, parse a string, and drop an imaginary part.
    if array.dtype.kind in "OSUc" and not all(isinstance(x, numbers.Real) for x in array.flat):
        raise ModelError(f"{value!r} is no operand", hint="give a tensor, or real numbers")
    converted = None
    with np.errstate(all="ignore"), contextlib.suppress(OverflowError):
        converted = array.astype(dtype)
    if converted is None or not (is_float(dtype) or np.array_equal(converted, array)):
        raise ModelError(
            f"{value!r} does not fit the other operand's type, {dtype.name}",
            hint="cast the tensor first",
        )
    return graph.constant(converted)


def as_tensors(*operands: Any) -> list[Tensor]:
    """Operands of one type: those that are no tensors take the type of the first that is."""
    graph = graph_of(operands)
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Tensor))
    return [as_tensor(operand, graph, dtype) for operand in operands]


def as_dims(values: Iterable[Any]) -> Shape:
    return tuple(n if isinstance(n, Symbolic) else operator.index(n) for n in values)


def as_whole(what: str, value: Any) -> int:
    """`int` alone would take 1.5 for 1."""
    if int(value) != value:
        raise ShapeError(f"{what} cannot be {value!r}", hint="give a whole number")
    return int(value)


def normalize_axis(axis: int, rank: int) -> int:
    if axis not in range(-rank, rank):
        raise ShapeError(
            f"axis {axis} is out of range for rank {rank}",
            hint=f"use an axis from {-rank} to {rank - 1}" if rank else "a scalar has no axes",
        )
    return int(axis) % rank


def normalize_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Distinct axes from 0, in the order given. None means all."""
    listed = range(rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    result = tuple(normalize_axis(axis, rank) for axis in listed)
    if len(set(result)) != len(result):
        raise ShapeError(f"the axes {list(result)} repeat an axis")
    return result


def same_shape(left: Sequence[Dim], right: Sequence[Dim]) -> bool:
    """Whether two shapes are equal, guarding where structure does not say."""
    return len(left) == len(right) and all(
        a == b or guard(a, "==", b) for a, b in zip(left, right, strict=True)
    )


def common_dtype(*tensors: Tensor) -> DType:
    for tensor in tensors[1:]:
        if tensor.dtype != tensors[0].dtype:
            raise ModelError(
                f"the types of {tensors[0].describe()} and {tensor.describe()} differ",
                hint="cast one to the type of the other",
            )
    return tensors[0].dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcast. A symbolic extent that is 1 by its example is guarded to be 1."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            held = result[axis]
            if extent == 1 or extent == held:
                continue
            if held == 1:
                result[axis] = extent
            elif guard(extent, "==", held):
                result[axis] = held if isinstance(extent, Symbolic) else extent
            elif guard(held, "==", 1):
                result[axis] = extent
            elif not guard(extent, "==", 1):
                listed = " and ".join(str(list(each)) for each in shapes)
                raise ShapeError(
                    f"the shapes {listed} do not broadcast",
                    hint="sizes on the same axis, counted from the end, must be equal or 1",
                )
    return tuple(map(canonical, result))
