"""Ops that read or write at positions which only a run knows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from benday import ops
from popart import popart_exception
from popxl import dtypes
from popxl.op import Native, compute
from popxl.ops.elementwise import where
from popxl.ops.meanings import as_in_popart, graphcore, onnx
from popxl.ops.shapes import sliced
from popxl.tensor import Constant, Tensor, Variable, as_tensor
from popxl.utils import integers, is_array


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def indexed(t: Tensor, key: Any) -> Tensor:
    """`t[key]`."""
    if isinstance(key, Tensor | list) or is_array(key):
        chosen = as_tensor(key)
        if chosen.dtype.is_int:
            return gather(t, chosen)
        if chosen.dtype is dtypes.bool:
            return where(chosen, t, 0)
    parts = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(part, slice) or _is_integer(part) for part in parts):
        raise TypeError(f"an index is ints and slices, or integers or booleans; not {key!r:.80}")
    picked = {axis: part for axis, part in enumerate(parts) if not isinstance(part, slice)}
    if len(parts) > t.rank or not all(-t.shape[at] <= x < t.shape[at] for at, x in picked.items()):
        raise IndexError(f"the index {key!r} is out of the range of {t}")
    ranges = [x if isinstance(x, slice) else slice(x, int(x) + 1 or None) for x in parts]
    return compute("slice", lambda x: ops.squeeze(sliced(x, ranges), list(picked)), t)


def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """With several groups, axis 0 of both tensors runs over them."""
    places = as_tensor(indices)
    if not (places.dtype.is_int and -t.rank <= axis < t.rank):
        raise popart_exception(f"cannot gather at {places} on axis {axis} of {t}")
    along, grouped = axis % t.rank, int(group_size > 1)

    def function(x: Native, index: Native) -> Native:
        index = ops.cast(index, "int64")
        valid = (index >= 0) & (index < x.shape[along])
        if grouped:
            safe = ops.where(valid, index, 0)
            taken = graphcore("GroupedGather", x, safe, axis=along, group_size=group_size)
        else:
            taken = ops.take(x, index, along, checked=False)
        if not zero_OOR:
            return taken
        before, after = [1] * (along - grouped), [1] * (x.rank - along - 1)
        spread = [*index.shape[:grouped], *before, *index.shape[grouped:], *after]
        return ops.where(ops.reshape(valid, spread), taken, 0)

    return compute("gather", function, t, places)


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """`numpy.take`, but no index fails: one out of range gives zeros with `zero_OOR`."""
    return groupedgather(t, indices, axis, zero_OOR=zero_OOR)


tied_gather = gather


def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
) -> Tensor:
    inputs = t, as_tensor(indices), as_tensor(values, t.dtype)
    return compute("scatter", lambda *xs: as_in_popart("ScatterElements", *xs, axis=axis), *inputs)


def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: str,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """By default the result is as long on `axis` as `initial_values`, or else as `data`."""
    if reduction not in ("sum", "min", "max", "mul", "none"):
        raise ValueError(f'reduction is "sum", "min", "max" or "none", not {reduction!r}')
    if not -data.rank <= axis < data.rank:
        raise popart_exception(f"{data} has no axis {axis}")
    size = (initial_values or data).shape[axis] if axis_size is None else axis_size

    def function(*xs: Native) -> Native:
        return graphcore("ScatterReduce", *xs, axis_size=size, axis=axis, reduction=reduction)

    initial = [] if initial_values is None else [initial_values]
    return compute("scatter_reduce", function, data, as_tensor(indices), *initial)


def onehot(t: Tensor, num_classes: Tensor | int, values: Tensor, axis: int) -> Tensor:
    """`values` holds off and on. `num_classes` decides a shape, so it must be known now."""
    classes = as_tensor(num_classes)
    if not (isinstance(classes, Constant | Variable) and classes._data.size == 1):
        raise popart_exception(f"num_classes must be one constant, not {classes}")
    count = int(classes._data.item())

    def function(x: Native, given: Native, pair: Native) -> Native:
        same = ops.reshape(ops.equal(given, count), ())
        x = ops.require(x, same, f"num_classes was {count} when onehot was made, and has changed")
        return onnx("OneHot", x, x.graph.constant(count, "int64"), pair, axis=axis)

    return compute("onehot", function, t, classes, as_tensor(values))


def _window(axes: Sequence[int], sizes: Sequence[int]) -> dict[str, Any]:
    return {"axes": integers(axes), "sizes": integers(sizes)}


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    window = _window(axes, sizes)
    return compute(
        "dynamic_slice", lambda *xs: graphcore("DynamicSlice", *xs, **window), t, as_tensor(index)
    )


def _update(type: str, window: dict[str, Any], t: Tensor, index: Tensor, update: Tensor) -> Tensor:
    def function(*xs: Native) -> Native:
        return graphcore("DynamicUpdate", *xs, **window)

    into = t if type.endswith("_") else None
    return compute(type, function, t, as_tensor(index), update, into=into)


def dynamic_update(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    return _update("dynamic_update", _window(axes, sizes), t, index, t_update)


def dynamic_update_(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    return _update("dynamic_update_", _window(axes, sizes), t, index, t_update)
