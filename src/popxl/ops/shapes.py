"""Ops that rearrange elements. A trailing `_` gives a view, which passes writes on."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from benday import ops
from popart.tensors import Array
from popxl import dtypes
from popxl.op import Function, Native, compute, compute_all, operands, view
from popxl.tensor import Tensor, TensorSpec
from popxl.transfers import Transfer
from popxl.utils import integers

Bounds: TypeAlias = int | Sequence[int | None] | None


def _rearranged(type: str, function: Function, select: Callable[..., Array], *ts: Tensor) -> Tensor:
    return view(type, function, select, *ts) if type.endswith("_") else compute(type, function, *ts)


def _axes(t: Tensor, axes: int | Iterable[int]) -> list[int]:
    listed = integers(axes)
    found = [axis % t.rank for axis in listed if -t.rank <= axis < t.rank]
    if len(set(found)) != len(listed):
        raise ValueError(f"{list(listed)} are not distinct axes of {t}")
    return found


def _reshape(type: str, t: Tensor, shape: int | Iterable[int]) -> Tensor:
    sizes = integers(shape)
    if sizes.count(-1) > 1 or any(size == 0 or size < -1 for size in sizes):
        raise ValueError(f"the shape {sizes} must have sizes above 0, and at most one -1")
    return _rearranged(
        type, lambda x, **how: ops.reshape(x, sizes, **how), lambda x: x.reshape(sizes), t
    )


def reshape(t: Tensor, shape: int | Iterable[int]) -> Tensor:
    return _reshape("reshape", t, shape)


def reshape_(t: Tensor, shape: int | Iterable[int]) -> Tensor:
    return _reshape("reshape_", t, shape)


def flatten(t: Tensor) -> Tensor:
    return _reshape("flatten", t, [-1])


def flatten_(t: Tensor) -> Tensor:
    return _reshape("flatten_", t, [-1])


def _transpose(type: str, t: Tensor, permutation: Iterable[int] | None) -> Tensor:
    order = _axes(t, reversed(range(t.rank)) if permutation is None else permutation)
    if len(order) != t.rank:
        raise ValueError(f"{order} is no permutation of the axes of {t}")
    return _rearranged(
        type, lambda x, **how: ops.transpose(x, order, **how), lambda x: x.transpose(order), t
    )


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    return _transpose("transpose", t, permutation)


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    return _transpose("transpose_", t, permutation)


def squeeze(t: Tensor, axes: int | Iterable[int] | None = None) -> Tensor:
    units = [axis for axis, size in enumerate(t.shape) if size == 1]
    removed = units if axes is None else _axes(t, axes)
    if not set(removed) <= set(units):
        raise ValueError(f"the axes {removed} of {t} do not all have one element")
    return compute("squeeze", lambda x: ops.squeeze(x, removed), t)


def _concat(type: str, ts: Iterable[Tensor], axis: int) -> Tensor:
    pieces = operands(list(ts))
    if not pieces:
        raise ValueError("there is nothing to concatenate")
    if len({t.dtype for t in pieces}) > 1:
        raise TypeError(f"the tensors to concatenate must have one type: {pieces}")
    return _rearranged(
        type,
        lambda *xs, **how: ops.concat(xs, axis, **how),
        lambda *xs: np.concatenate(xs, axis),
        *pieces,
    )


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _concat("concat", ts, axis)


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _concat("concat_", ts, axis)


def split(t: Tensor, splits: int | Iterable[int], axis: int = 0) -> list[Tensor]:
    """Into so many equal parts, or into parts of these sizes."""
    sizes, length = integers(splits), t.shape[_axes(t, axis)[0]]
    if not np.iterable(splits):
        if sizes[0] < 1 or length % sizes[0]:
            raise ValueError(f"axis {axis} of {t} does not split into {splits} equal parts")
        sizes = (length // sizes[0],) * sizes[0]
    return compute_all("split", lambda x: ops.split(x, sizes, axis), t)


def sliced(x: Native, ranges: Sequence[builtins.slice], inplace: bool = False) -> Native:
    """By Python's rules, on the leading axes."""
    spans = [range(*each.indices(int(size))) or range(0) for each, size in zip(ranges, x.shape)]
    # Benday counts a negative end from the back, as Python does.
    ends = [span.stop if span.stop >= 0 else -int(size) - 1 for span, size in zip(spans, x.shape)]
    starts, steps = [span.start for span in spans], [span.step for span in spans]
    return ops.slice(x, starts, ends, steps=steps, inplace=inplace)


def _slice(type: str, t: Tensor, start: Bounds, stop: Bounds, step: Bounds, axis: Any) -> Tensor:
    if start is None and stop is None and step is None:
        return t
    given: list[Any] = [
        x if x is None else list(x) if np.iterable(x) else [x] for x in (start, stop, step, axis)
    ]
    count, *others = {len(each) for each in given if each is not None}
    if others:
        raise ValueError(f"start, stop, step and axis must be equally long, not {given}")
    ranges = [builtins.slice(None)] * t.rank
    bounds = zip(*(each or [None] * count for each in given[:3]))
    for at, each in zip(_axes(t, given[3] or range(count)), bounds):
        ranges[at] = builtins.slice(*each)
    return _rearranged(
        type, lambda x, **how: sliced(x, ranges, **how), lambda x: x[tuple(ranges)], t
    )


def slice(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    return _slice("slice", t, start, stop, step, axis)


def slice_(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    return _slice("slice_", t, start, stop, step, axis)


def subsample(t: Tensor, strides: int | Iterable[int]) -> Tensor:
    steps = integers(strides)
    if min(steps, default=1) < 1:
        raise ValueError(f"the strides {list(steps)} must be above 0")
    return _slice("subsample", t, None, None, steps, None)


def diagonal(t: Tensor) -> Tensor:
    if t.rank != 2:
        raise ValueError(f"{t} has no diagonal, since it is no matrix")
    step = t.shape[1] + 1
    ranges = [builtins.slice(0, min(t.shape) * step, step)]
    return compute("diag", lambda x: sliced(ops.reshape(x, [x.size]), ranges), t)


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: str = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Zeros, for either `init_type`."""
    if init_type not in ("zero", "undef"):
        raise ValueError(f'init_type is "zero" or "undef", not {init_type!r}')
    spec = TensorSpec(shape, dtype, meta_shape)
    op = Transfer("init", lambda scope, _: [scope.native.zeros(spec.dtype._native, spec.shape)], [])
    op.add_output(spec, name)
    return op.finish()[0]
