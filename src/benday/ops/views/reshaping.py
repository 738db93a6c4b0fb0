"""Views of all the elements under other axes: Reshape, Transpose and Broadcast."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized

import numpy as np

from benday.errors import ShapeError
from benday.ir.dimensions import (
    Dim,
    Shape,
    canonical,
    guard,
    product,
    prove,
)
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.strides import Strided
from benday.ir.types import LARGEST_RANK, TensorType
from benday.ops.aliases import view
from benday.ops.apply import (
    as_dims,
    broadcast_shapes,
    normalize_axes,
    normalize_axis,
    same_shape,
)
from benday.ops.views.identities import unchanged


def placed(root: Tensor, offset: Dim, strides: Iterable[Dim], shape: Shape) -> Strided:
    pairs = zip(strides, shape, strict=True)
    return Strided(root, offset, tuple(0 if extent == 1 else stride for stride, extent in pairs))


def check_shape(shape: Shape) -> None:
    if len(shape) > LARGEST_RANK or not all(guard(extent, ">=", 0) for extent in shape):
        raise ShapeError(
            f"{list(shape[: LARGEST_RANK + 1])} is no shape",
            hint=f"sizes cannot be negative, and the rank is at most {LARGEST_RANK}",
        )


@primitive("Reshape", Kind.VIEW)
def RESHAPE(x: Tensor, *, shape: Shape) -> TensorType:
    check_shape(shape)
    if not guard(x.size, "==", product(shape)):
        raise ShapeError(f"cannot reshape {x.describe()} to {list(shape)}: the sizes differ")
    return TensorType(x.dtype, shape)


RESHAPE.meaning(lambda x, *, shape: x.reshape(shape))
RESHAPE.gradient(lambda gradient, result, x, *, shape: (reshape(gradient, x.shape),))


@RESHAPE.strides
def _(strided: Strided, x: Tensor, *, shape: Shape) -> Strided | None:
    runs: list[tuple[Dim, Dim]] = []
    for extent, stride in zip(x.shape, strided.strides, strict=True):
        if extent == 1:
            continue
        if runs and runs[-1][1] == extent * stride:
            extent *= runs.pop()[0]
        runs.append((extent, stride))
    strides: list[Dim] = []
    taken: Dim = 1
    for extent in reversed(shape):
        length, stride = runs[-1] if runs and x.size != 0 else (0, 0)
        strides.append(stride * taken)
        taken *= extent
        # The outermost run holds whatever is left, even where structure cannot show it.
        if len(runs) > 1 and x.size != 0:
            if prove(taken, "==", length):
                runs.pop()
                taken = 1
            elif taken == 0 or length % taken != 0:
                return None
    return placed(strided.root, strided.offset, reversed(strides), shape)


def reshape(x: Tensor, shape: Iterable[Dim], *, inplace: bool = False) -> Tensor:
    """`x` with another shape, in which one extent may be -1."""
    dims = as_dims(shape)
    if dims.count(-1) == 1:
        rest = canonical(product(extent for extent in dims if extent != -1))
        if rest == 0:
            raise ShapeError(f"cannot reshape {x.describe()} to {list(dims)}: -1 is ambiguous")
        dims = tuple(canonical(x.size) // rest if extent == -1 else extent for extent in dims)
    return view(RESHAPE, x, inplace=inplace, shape=dims)


def unsqueeze(x: Tensor, axes: int | Sequence[int]) -> Tensor:
    """`x` with axes of extent 1 at these positions of the result."""
    rank = x.rank + (len(axes) if isinstance(axes, Sized) else 1)
    added, extents = normalize_axes(axes, rank), iter(x.shape)
    return reshape(x, [1 if axis in added else next(extents) for axis in range(rank)])


def squeeze(x: Tensor, axes: int | Sequence[int]) -> Tensor:
    removed = normalize_axes(axes, x.rank)
    if not all(guard(x.shape[axis], "==", 1) for axis in removed):
        raise ShapeError(f"cannot squeeze axes {list(removed)} of {x.describe()}: not all are 1")
    return reshape(x, [n for axis, n in enumerate(x.shape) if axis not in removed])


def aligned(tensors: Sequence[Tensor], keep: int = 0) -> list[Tensor]:
    """The tensors, spelled so that each extent is either the broadcast's or the integer 1.

    The last `keep` axes take no part.
    """
    heads = [tensor.shape[: tensor.rank - keep] for tensor in tensors]
    common = broadcast_shapes(*heads)
    result = []
    for tensor, head in zip(tensors, heads, strict=True):
        spelled = tuple(
            extent if extent == full or (extent != 1 and guard(extent, "==", full)) else 1
            for extent, full in zip(head, common[len(common) - len(head) :], strict=True)
        )
        wanted = spelled + tensor.shape[len(head) :]
        result.append(tensor if spelled == head else reshape(tensor, wanted))
    return result


@primitive("Transpose", Kind.VIEW)
def TRANSPOSE(x: Tensor, *, order: tuple[int, ...]) -> TensorType:
    if sorted(order) != list(range(x.rank)):
        raise ShapeError(f"{list(order)} is no permutation of the axes of {x.describe()}")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in order))


TRANSPOSE.meaning(lambda x, *, order: x.transpose(order))
TRANSPOSE.gradient(lambda gradient, result, x, *, order: (transpose(gradient, np.argsort(order)),))


@TRANSPOSE.strides
def _(strided: Strided, x: Tensor, *, order: tuple[int, ...]) -> Strided:
    return Strided(strided.root, strided.offset, tuple(strided.strides[axis] for axis in order))


def transpose(x: Tensor, order: Iterable[int] | None = None, *, inplace: bool = False) -> Tensor:
    """`x` with its axes in `order`, by default reversed."""
    axes = normalize_axes(reversed(range(x.rank)) if order is None else order, x.rank)
    return view(TRANSPOSE, x, inplace=inplace, order=axes)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    moved = order.pop(normalize_axis(source, x.rank))
    order.insert(normalize_axis(destination, x.rank), moved)
    return unchanged(x) if order == sorted(order) else transpose(x, order)


@primitive("Broadcast", Kind.VIEW)
def BROADCAST(x: Tensor, *, shape: Shape) -> TensorType:
    check_shape(shape)
    if not same_shape(broadcast_shapes(x.shape, shape), shape):
        raise ShapeError(f"cannot broadcast {x.describe()} to {list(shape)}")
    return TensorType(x.dtype, shape)


BROADCAST.meaning(lambda x, *, shape: np.broadcast_to(x, shape))


@BROADCAST.strides
def _(strided: Strided, x: Tensor, *, shape: Shape) -> Strided:
    strides = (0,) * (len(shape) - x.rank) + strided.strides
    return placed(strided.root, strided.offset, strides, shape)


@BROADCAST.gradient
def _(gradient: Tensor, result: Tensor, x: Tensor, *, shape: Shape) -> tuple[Tensor]:
    from benday.ops.reductions import sum_to

    return (sum_to(gradient, x.shape),)


def aligned_to(x: Tensor, shape: Shape, *, inplace: bool = False) -> Tensor:
    """`x`, with each extent that broadcasts to `shape` spelled as the integer 1."""
    spelled = tuple(
        1 if a not in (1, b) and not guard(a, "==", b) and guard(a, "==", 1) else a
        for a, b in zip(reversed(x.shape), reversed(shape), strict=False)
    )[::-1]
    return x if x.rank > len(shape) or spelled == x.shape else reshape(x, spelled, inplace=inplace)


def broadcast(x: Tensor, shape: Iterable[Dim], *, inplace: bool = False) -> Tensor:
    """`x` repeated to fill `shape`."""
    dims = as_dims(shape)
    if x.shape == dims and not inplace:
        return unchanged(x)
    return view(BROADCAST, aligned_to(x, dims, inplace=inplace), inplace=inplace, shape=dims)
