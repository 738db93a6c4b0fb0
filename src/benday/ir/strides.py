"""Where a tensor's elements lie inside the storage of another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from benday.ir.dimensions import Dim, Shape, nominal, product

if TYPE_CHECKING:
    from benday.ir.graph import Tensor


@dataclass(frozen=True)
class Strided:
    """Element `index` lies `offset + index . strides` elements into the storage of `root`.

    The stride of an axis of extent 1 is 0, so that equal placements compare equal.
    """

    root: Tensor
    offset: Dim
    strides: Shape


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, with the axes in `order` from outermost to innermost."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        if shape[axis] != 1:
            strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def axis_order(strides: Shape) -> tuple[int, ...]:
    """The axes from outermost to innermost. One without a stride follows the axis before it."""
    sizes: list[float] = []
    for stride in strides:
        sizes.append(abs(nominal(stride)) or (sizes[-1] if sizes else float("inf")))
    return tuple(sorted(range(len(strides)), key=lambda axis: -sizes[axis]))


def placement(tensor: Tensor) -> Strided:
    assert tensor.strided is not None, tensor
    return tensor.strided


def apparent_strides(tensor: Tensor) -> Shape:
    """The tensor's strides or, if it has none, ones that rank its axes as its sources do."""
    if tensor.strided is not None:
        return tensor.strided.strides
    op = tensor.producer
    assert op is not None
    source = op.inputs[0]
    strides = apparent_strides(source)
    if op.primitive.strides_rule is None:
        return dense_strides(tensor.shape, axis_order(strides))
    placed = op.primitive.strides_rule(Strided(source, 0, strides), source, **op.attributes)
    if placed is not None:
        return tuple(placed.strides)
    whole = whole_innermost_axis(source, strides, tensor.shape)
    return dense_strides(tensor.shape, sorted(range(tensor.rank), key=lambda axis: axis == whole))


def whole_innermost_axis(source: Tensor, strides: Shape, shape: Shape) -> int | None:
    """Where the innermost axis by these strides is after a reshape, if that leaves it whole."""
    inner = innermost_axis(strides)
    if inner is None:
        return None
    place = product(source.shape[:inner]), source.shape[inner]
    return next((a for a, n in enumerate(shape) if (product(shape[:a]), n) == place), None)


def innermost_axis(strides: Shape) -> int | None:
    return next((axis for axis in reversed(axis_order(strides)) if strides[axis] != 0), None)
