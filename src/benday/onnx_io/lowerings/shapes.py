"""Operators that only move elements, most of which are views."""

from __future__ import annotations

from collections.abc import Sequence

from benday import ops
from benday.errors import ShapeError
from benday.ir.dimensions import Dim, ceiling_divide, guard, product
from benday.ir.graph import Tensor
from benday.onnx_io.importer.registry import Node, lowers, sizes
from benday.onnx_io.lowerings.common import check_choice, check_length, check_rank, integers
from benday.onnx_io.lowerings.qdq import keeps_bytes
from benday.ops.apply import broadcast_shapes, normalize_axis
from benday.ops.caches import cache_of, joined


@lowers("Identity")
def identity(x: Tensor) -> Tensor:
    return ops.identity(x)


@lowers("Reshape", since=1)
def reshape_1(x: Tensor, *, shape: Sequence[int], consumed_inputs: Sequence[int] = ()) -> Tensor:
    return _reshape(x, list(shape), allowzero=0)


@lowers("Reshape", since=5)
@keeps_bytes
def reshape_5(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return _reshape(x, sizes(shape), allowzero)


def _reshape(x: Tensor, wanted: list[Dim], allowzero: int) -> Tensor:
    for axis, extent in enumerate(wanted):
        if guard(extent, "==", -1):
            wanted[axis] = -1
        elif not allowzero and guard(extent, "==", 0):
            if axis >= x.rank:
                raise ShapeError(f"the 0 in {wanted} copies an axis that {x.describe()} lacks")
            wanted[axis] = x.shape[axis]
    return ops.reshape(x, wanted)


@lowers("Flatten")
@keeps_bytes
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return ops.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@lowers("Squeeze", since=1)
def squeeze_1(x: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    return _squeeze(x, axes or [axis for axis, n in enumerate(x.shape) if guard(n, "==", 1)])


@lowers("Squeeze", since=13)
@keeps_bytes
def squeeze_13(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return squeeze_1(x) if axes is None else _squeeze(x, integers(axes))


def _squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    """An axis may be named twice."""
    return ops.squeeze(x, sorted({normalize_axis(axis, x.rank) for axis in axes}))


@lowers("Unsqueeze", since=1)
def unsqueeze_1(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return ops.unsqueeze(x, axes)


@lowers("Unsqueeze", since=13)
@keeps_bytes
def unsqueeze_13(x: Tensor, axes: Tensor) -> Tensor:
    return ops.unsqueeze(x, integers(axes))


@lowers("Transpose")
@keeps_bytes
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return ops.transpose(x, perm)


@lowers("Expand", since=8)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return ops.broadcast(x, broadcast_shapes(x.shape, tuple(sizes(shape))))


@lowers("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = sizes(repeats)
    check_length("repeats", counts, x.rank)
    return repeat(x, counts, whole=True)


def repeat(x: Tensor, counts: Sequence[Dim], *, whole: bool) -> Tensor:
    """Each axis repeated, as a `whole` or element by element."""
    spaced: list[Dim] = []
    filled: list[Dim] = []
    for extent, count in zip(x.shape, counts, strict=True):
        spaced += [extent] if count == 1 else [1, extent] if whole else [extent, 1]
        filled += [extent] if count == 1 else [count, extent] if whole else [extent, count]
    repeated = ops.broadcast(ops.reshape(x, spaced), filled)
    return ops.reshape(repeated, [extent * count for extent, count in zip(x.shape, counts)])


@lowers("Concat", since=4)
def concat(*pieces: Tensor, axis: int) -> Tensor:
    if len(pieces) == 2 and pieces[1].size != 0 and cache_of(pieces[0]):
        return joined(*pieces, normalize_axis(axis, pieces[0].rank))
    # Exporters join empty tensors whose other sizes do not fit, and other runtimes skip them.
    filled = [piece for piece in pieces if piece.size != 0]
    empty_on_axis = all(
        piece.shape[normalize_axis(axis, piece.rank)] == 0 for piece in pieces if piece.size == 0
    )
    return ops.concat(filled if filled and empty_on_axis else pieces, axis)


@lowers("Split", since=2)
def split_2(
    x: Tensor, *, axis: int = 0, split: Sequence[Dim] | None = None, node: Node
) -> list[Tensor]:
    count = len(node.outputs)
    if not split:
        split = [x.shape[normalize_axis(axis, x.rank)] // count] * count
    check_length("split", split, count)
    return ops.split(x, split, axis)


@lowers("Split", since=13)
def split_13(x: Tensor, split: Tensor | None = None, *, axis: int = 0, node: Node) -> list[Tensor]:
    return split_2(x, axis=axis, split=None if split is None else sizes(split), node=node)


@lowers("Split", since=18)
def split_18(
    x: Tensor,
    split: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    node: Node,
) -> list[Tensor]:
    if split is not None or num_outputs is None:
        return split_13(x, split, axis=axis, node=node)
    check_length("the list of outputs", node.outputs, num_outputs)
    extent = x.shape[normalize_axis(axis, x.rank)]
    leading = [ceiling_divide(extent, num_outputs)] * (num_outputs - 1)
    return ops.split(x, [*leading, extent - sum(leading)], axis)


@lowers("Slice", since=1)
def slice_1(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    return ops.slice(x, starts, ends, axes)


@lowers("Slice", since=10)
def slice_10(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    chosen, strides = (None if given is None else integers(given) for given in (axes, steps))
    return ops.slice(x, sizes(starts), sizes(ends), chosen, strides)


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    check_rank(x, 4, 4)
    check_choice("mode", mode, ("DCR", "CRD"))
    if blocksize < 1:
        raise ShapeError(f"blocksize is {blocksize}, but must be positive")


@lowers("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, [blocksize, blocksize]
    parts = [*block, channels] if mode == "DCR" else [channels, *block]
    order = [0, 3, 4, 1, 5, 2] if mode == "DCR" else [0, 1, 4, 2, 5, 3]
    moved = ops.transpose(ops.reshape(x, [batch, *parts, height, width]), order)
    return ops.reshape(moved, [batch, channels, height * blocksize, width * blocksize])


@lowers("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, channels = x.shape[:2]
    height, width = (extent // blocksize for extent in x.shape[2:])
    blocks = ops.reshape(x, [batch, channels, height, blocksize, width, blocksize])
    moved = ops.transpose(blocks, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return ops.reshape(moved, [batch, channels * blocksize**2, height, width])
