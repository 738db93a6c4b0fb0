"""Slices, windows at run-time offsets, scatters, sorting and packed sequences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import benday
from benday import Tensor, ops
from popart.ids import HIDDEN
from popart.lowerings.table import along, axis_of, expect, lowers, sizes, wide

_COMBINE: dict[str, Any] = {"sum": "add", "max": "max", "min": "min", "mul": "mul", "none": "none"}

lowers("Slice")(lambda x, *, starts, ends, axes=(): ops.slice(x, starts, ends, axes or None))


@lowers("Reverse")
def reverse(x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    expect(
        len({*dimensions} & {*range(x.rank)}) == len(dimensions),
        f"the dimensions {list(dimensions)} must be axes of {x.describe()}, counted from 0, "
        "and each named once",
    )
    return ops.flip(x, dimensions)


@lowers("Reshape")
def reshape(x: Tensor, *, shape: Sequence[int], node: Any) -> Tensor:
    return benday.lower("Reshape", [x, node.graph.constant(shape, "int64")], {}, node, opset=11)[0]


@lowers("Subsample")
def subsample(x: Tensor, *, strides: Sequence[int]) -> Tensor:
    expect(min(strides, default=1) > 0, f"the strides {strides} must be above 0")
    return ops.slice(x, [0] * len(strides), x.shape[: len(strides)], steps=strides)


@lowers("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR", node: Any) -> Tensor:
    attributes = {"blocksize": blocksize, "mode": mode}
    return benday.lower("DepthToSpace", [x], attributes, node, opset=11)[0]


def _window(
    x: Tensor, offsets: Tensor, axes: Sequence[int], extents: Sequence[int]
) -> tuple[list[Tensor], list[int | None], list[int]]:
    """The indices, the axes that are followed and the shape, as `ops.gather` takes them."""
    fits = offsets.size == len(axes) == len(extents)
    expect(fits, f"the offsets {offsets.describe()}, the axes and the sizes must have one length")
    starts = ops.cast(ops.reshape(offsets, [len(axes)]), "int64")
    shape, indices = sizes(x), {}
    for position, (given, extent) in enumerate(zip(axes, extents)):
        axis = axis_of(x, given)
        expect(axis not in indices, f"the axes {axes} repeat an axis")
        expect(
            0 <= extent <= shape[axis], f"axis {axis} of {x.describe()} has no {extent} elements"
        )
        places = ops.iota(x.graph, extent) + ops.narrow(starts, 0, position, 1)
        shape[axis], indices[axis] = extent, along(places, axis, x.rank)
    follows = [None if axis in indices else axis for axis in range(x.rank)]
    return [indices[axis] for axis in sorted(indices)], follows, shape


@lowers("DynamicSlice")
def dynamic_slice(
    x: Tensor,
    offsets: Tensor,
    like: Tensor | None = None,
    *,
    axes: Sequence[int],
    sizes: Sequence[int],
) -> Tensor:
    window = ops.gather(x, *_window(x, offsets, axes, sizes))
    return window if like is None else ops.reshape(window, like.shape)


def _changing_a_window(reduction: Any) -> Any:
    def lowering(
        x: Tensor, offsets: Tensor, values: Tensor, *, axes: Sequence[int], sizes: Sequence[int]
    ) -> Tensor:
        indices, follows, shape = _window(x, offsets, axes, sizes)
        return ops.scatter(x, ops.reshape(values, shape), indices, follows, reduction=reduction)

    return lowering


lowers("DynamicUpdate")(_changing_a_window("none"))
lowers("DynamicAdd")(_changing_a_window("add"))


@lowers("DynamicZero")
def dynamic_zero(
    x: Tensor, offsets: Tensor, *, axes: Sequence[int], sizes: Sequence[int]
) -> Tensor:
    indices, follows, shape = _window(x, offsets, axes, sizes)
    return ops.scatter(x, x.graph.zeros(x.dtype, shape), indices, follows)


@lowers("ScatterReduce")
def scatter_reduce(
    source: Tensor,
    index: Tensor,
    initial: Tensor | None = None,
    *,
    axis_size: int,
    axis: int = -1,
    reduction: str = "sum",
    group_size: int = 1,
) -> Tensor:
    expect(reduction in _COMBINE, f"unknown reduction {reduction!r}")
    expect(axis_size > 0, f"axis_size must be above 0, not {axis_size}")
    expect(index.rank <= source.rank, f"{index.describe()} has more axes than {source.describe()}")
    axis, groups = axis_of(source, axis), int(group_size > 1)
    fits = not groups or (axis > 0 and sizes(source)[0] == group_size)
    expect(fits, f"axis 0 of {source.describe()} must hold {group_size} groups, and not be reduced")
    spelled = sizes(index)
    if index.rank == groups + 1 <= axis:
        spelled[groups:groups] = [1] * (axis - groups)
    index = ops.reshape(index, spelled + [1] * (source.rank - len(spelled)))
    shape = [axis_size if each == axis else n for each, n in enumerate(sizes(source))]
    # Where the index is shorter than the source and does not broadcast, the rest is left out.
    ends = [n if m == 1 else m for n, m in zip(sizes(source), sizes(index))]
    values = ops.slice(wide(source), [0] * source.rank, ends)
    follows = [None if each == axis else each for each in range(source.rank)]

    def scattered(base: Tensor, how: str) -> Tensor:
        return ops.scatter(base, values, [index], follows, reduction=_COMBINE[how])

    zeros = source.graph.zeros(values.dtype, shape)
    if initial is not None:
        expect(sizes(initial) == shape, f"{initial.describe()} must have the shape {shape}")
        base = wide(initial)
    elif reduction in ("max", "min"):
        # Each slot that is hit starts from the far side, so that its 0 neither wins nor ties.
        far = values.graph.constant(math.inf if reduction == "min" else -math.inf)
        hits = ops.broadcast(ops.cast(far, values.dtype), values.shape)
        base = ops.scatter(zeros, hits, [index], follows)
    else:
        base = zeros + int(reduction == "mul")
    return ops.cast(scattered(base, reduction), source.dtype)


@lowers("GroupedGather")
def grouped_gather(x: Tensor, index: Tensor, *, axis: int = 0, group_size: int = 1) -> Tensor:
    if group_size == 1:
        return ops.take(x, index, axis)
    axis, picks = axis_of(x, axis), sizes(index)[1:]
    fits = axis > 0 and sizes(x)[:1] == sizes(index)[:1] == [group_size]
    expect(fits, f"axis 0 of {x.describe()} and {index.describe()} must hold {group_size} groups")
    shape = [*sizes(x)[:axis], *picks, *sizes(x)[axis + 1 :]]
    spread = ops.reshape(index, [group_size, *[1] * (axis - 1), *picks, *[1] * (x.rank - axis - 1)])
    return ops.gather(
        x, [spread], [*range(axis), None, *range(axis + len(picks), len(shape))], shape
    )


@lowers("ReduceMedian")
def reduce_median(
    x: Tensor, *, axes: Sequence[int] | None = None, keepdims: int = 1
) -> list[Tensor]:
    reduced = sorted({axis_of(x, axis) for axis in (range(x.rank) if axes is None else axes)})
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    count, rest = math.prod(sizes(x)[axis] for axis in reduced), [sizes(x)[axis] for axis in kept]
    rows = ops.reshape(ops.transpose(x, kept + reduced), [*rest, count])
    middle = (count - 1) // 2
    index = ops.narrow(ops.top_indices(rows, middle + 1, largest=False), -1, middle, 1)
    shape = [1 if axis in reduced else n for axis, n in enumerate(sizes(x))] if keepdims else rest
    median = ops.take_along_axis(rows, index, -1, checked=False)
    return [ops.reshape(median, shape), ops.reshape(ops.cast(index, "int32"), shape)]


@lowers("Sort")
def sort(x: Tensor, *, axis: int = -1, descending: int = 0) -> list[Tensor]:
    """Always stable."""
    order = ops.top_indices(x, x.shape[axis_of(x, axis)], axis, largest=bool(descending))
    return [ops.take_along_axis(x, order, axis, checked=False), ops.cast(order, "int32")]


@lowers("Bucketize")
def bucketize(x: Tensor, boundaries: Tensor, *, right: int = 0) -> Tensor:
    expect(boundaries.rank == 1, f"the boundaries {boundaries.describe()} must be a vector")
    if x.dtype != boundaries.dtype:
        x, boundaries = ops.cast(x, "float64"), ops.cast(boundaries, "float64")
    (count,), low = sizes(boundaries), x.graph.zeros("int32", x.shape)
    high = low + count
    for _ in range(count.bit_length()):
        middle = ops.shift_right(low + high, 1)
        probed = ops.take(boundaries, ops.minimum(middle, count - 1), checked=False)
        # No comparison with a NaN holds, so it goes right each time.
        left = (probed > x if right else probed >= x) | (low >= high)
        low, high = ops.where(left, low, middle + 1), ops.where(left, middle, high)
    return low


def _placed(rows: Tensor, starts: Tensor, lengths: Tensor, targets: Tensor, base: Tensor) -> Tensor:
    """`base` with, for each i, `lengths[i]` rows from `starts[i]` on put at `targets[i]`."""
    starts, lengths, targets = (ops.cast(x, "int64") for x in (starts, lengths, targets))
    fits = (lengths <= 0) | ((starts >= 0) & (targets >= 0) & (targets + lengths <= base.shape[0]))
    lengths = ops.require(lengths, fits, "a sequence lies outside its source or its destination")
    within = ops.unsqueeze(ops.iota(base.graph, base.shape[0]), 1) - targets
    covered = (within >= 0) & (within < lengths)
    origin = ops.reduce_max(ops.where(covered, within + starts, -1), 1)
    taken = ops.take(rows, ops.maximum(origin, 0))
    return ops.where(along(origin >= 0, 0, base.rank), taken, base)


@lowers("SequenceSlice")
def sequence_slice(
    source: Tensor,
    destination: Tensor,
    lengths: Tensor,
    starts: Tensor,
    targets: Tensor,
    *,
    zeroUnused: int = 0,
) -> Tensor:
    base = source.graph.zeros(*destination.type) if zeroUnused else destination
    return _placed(source, starts, lengths, targets, base)


@lowers(HIDDEN + "Unpack")
def unpack(rows: Tensor, offsets: Tensor, lengths: Tensor, *, longest: int, batch: int) -> Tensor:
    """Packed sequences as [batches, batch, longest, ...], filled up with zeros."""
    count = int(offsets.size)
    expect(batch > 0 and count % batch == 0, f"{count} sequences do not form batches of {batch}")
    steps = ops.iota(rows.graph, longest)
    starts, ends = (ops.reshape(ops.cast(x, "int64"), [-1, batch, 1]) for x in (offsets, lengths))
    taken = ops.take(rows, ops.where(steps < ends, starts + steps, 0))
    present = ops.reshape(steps < ends, [*taken.shape[:3], *[1] * (rows.rank - 1)])
    return ops.where(present, taken, 0)


@lowers(HIDDEN + "Pack")
def pack(batches: Tensor, offsets: Tensor, lengths: Tensor, *, size: int) -> Tensor:
    _, _, longest, *rest = sizes(batches)
    starts = ops.iota(batches.graph, offsets.size) * longest
    base = batches.graph.zeros(batches.dtype, [size, *rest])
    return _placed(ops.reshape(batches, [-1, *rest]), starts, lengths, offsets, base)
