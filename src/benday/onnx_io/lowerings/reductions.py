"""Reductions, running totals and selection."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from benday import ops
from benday.errors import ShapeError
from benday.ir.dimensions import Dim, guard
from benday.ir.graph import Tensor
from benday.ir.types import INT64
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings.common import check_length, in_floats, integers, one_size, root
from benday.ops.apply import normalize_axes, normalize_axis
from benday.ops.elementwise import to_compute_type
from benday.ops.reductions import first_position

ReducedAxes = tuple[int, ...]
Reducer = Callable[[Tensor, ReducedAxes], Tensor]


def _reduction(operator: str, axes_input_since: int = 18) -> Callable[[Reducer], Reducer]:
    """Register a function that keeps the reduced axes, for both ways of giving them."""

    def register(reducer: Reducer) -> Reducer:
        def reduce(x: Tensor, axes: Sequence[int] | None, keepdims: int) -> Tensor:
            # An axis may be named twice, as 1 and as -1 for instance.
            distinct = None if axes is None else {normalize_axis(axis, x.rank) for axis in axes}
            reduced = normalize_axes(None if distinct is None else sorted(distinct), x.rank)
            result = ops.cast(reducer(to_compute_type(x), reduced), x.dtype)
            return result if keepdims else ops.squeeze(result, reduced)

        @lowers(operator, since=1)
        def by_attribute(
            x: Tensor, *, axes: Sequence[int] | None = None, keepdims: int = 1
        ) -> Tensor:
            return reduce(x, axes or None, keepdims)

        @lowers(operator, since=axes_input_since)
        def by_input(
            x: Tensor,
            axes: Tensor | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            listed = [] if axes is None or axes.size == 0 else integers(axes)
            return reduce(x, listed if listed or noop_with_empty_axes else None, keepdims)

        return reducer

    return register


@_reduction("ReduceSum", axes_input_since=13)
def _sum(x: Tensor, axes: ReducedAxes) -> Tensor:
    return ops.reduce_sum(x, axes, keepdims=True)


_reduction("ReduceMax")(lambda x, axes: ops.reduce_max(x, axes, keepdims=True))
_reduction("ReduceMin")(lambda x, axes: ops.reduce_min(x, axes, keepdims=True))
_reduction("ReduceProd")(lambda x, axes: ops.reduce_prod(x, axes, keepdims=True))
_reduction("ReduceMean")(lambda x, axes: ops.reduce_mean(x, axes, keepdims=True))
_reduction("ReduceSumSquare")(lambda x, axes: _sum(x * x, axes))
_reduction("ReduceL1")(lambda x, axes: _sum(abs(x), axes))
_reduction("ReduceL2")(in_floats(lambda x, axes: root(_sum(x * x, axes))))
_reduction("ReduceLogSum")(in_floats(lambda x, axes: ops.log(_sum(x, axes))))


@_reduction("ReduceLogSumExp")
@in_floats
def _log_sum_exp(x: Tensor, axes: ReducedAxes) -> Tensor:
    peak = ops.stop_gradient(ops.reduce_max(x, axes, keepdims=True))
    shift = ops.where(abs(peak) < np.inf, peak, 0)
    return ops.log(_sum(ops.exp(x - shift), axes)) + shift


def _position_of(operator: str, extreme: Callable[..., Tensor]) -> None:
    @lowers(operator)
    def position(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        axis = normalize_axis(axis, x.rank)
        if guard(x.shape[axis], "==", 0):
            raise ShapeError(f"axis {axis} of {x.describe()} has no element to choose")
        x = ops.flip(x, axis) if select_last_index else x
        found = ops.cast(first_position(x, extreme(x, axis, keepdims=True), [axis]), INT64)
        found = ops.sub(x.shape[axis] - 1, found) if select_last_index else found
        return found if keepdims else ops.squeeze(found, axis)


_position_of("ArgMax", ops.reduce_max)
_position_of("ArgMin", ops.reduce_min)


def _running(operator: str, since: int, scan: Callable[[Tensor, int], Tensor], start: int) -> None:
    @lowers(operator, since=since)
    def running(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        check_length("axis", listed := integers(axis), 1)
        along = normalize_axis(listed[0], x.rank)
        result = ops.flip(to_compute_type(x), along) if reverse else to_compute_type(x)
        if exclusive:
            shift = [int(each == along) for each in range(x.rank)]
            result = ops.pad(result, shift, [-amount for amount in shift], start)
        result = scan(result, along)
        return ops.cast(ops.flip(result, along) if reverse else result, x.dtype)


_running("CumSum", 11, ops.cumsum, 0)
_running("CumProd", 26, ops.cumprod, 1)


@lowers("TopK", since=1)
def top_1(x: Tensor, *, k: Dim, axis: int = -1, largest: int = 1) -> tuple[Tensor, Tensor]:
    indices = ops.top_indices(x, k, axis, largest=bool(largest))
    return ops.take_along_axis(x, indices, axis, checked=False), indices


@lowers("TopK", since=10)
def top_10(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    return top_1(x, k=one_size(k), axis=axis, largest=largest)
