"""Matrix products and convolutions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import Dim, Shape, ceiling_divide, guard, pin, product
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import BOOL, Array, DType, TensorType, as_dtype, is_float
from benday.ops import views
from benday.ops.aliases import written
from benday.ops.apply import apply, as_dims, as_tensors, as_whole, broadcast_shapes, common_dtype
from benday.ops.elementwise import widened
from benday.ops.reductions import sum_to
from benday.ops.sliding import Steps, window_array, window_count

Pads = tuple[tuple[Dim, Dim], ...]


def _number_dtype(left: Tensor, right: Tensor) -> DType:
    if common_dtype(left, right) == BOOL:
        raise ModelError(f"cannot multiply booleans such as {left.describe()}")
    return left.dtype


def _exact(array: Array) -> Array:
    return array.astype(np.float64) if is_float(array.dtype) else widened(array)


def rounded_to(array: Array, precision: str | None) -> Array:
    if precision == "tf32":
        # A GPU's matrix instructions ignore the last 13 bits.
        return (array.astype(np.float32).view(np.int32) & -(1 << 13)).view(np.float32)
    return array if precision is None else array.astype(as_dtype(precision))


def product_shape(left: Tensor, right: Tensor) -> Shape:
    if not guard(left.shape[-1], "==", right.shape[-2]):
        raise ShapeError(
            f"cannot multiply {left.describe()} by {right.describe()}: "
            f"the inner sizes {left.shape[-1]} and {right.shape[-2]} differ",
            hint="if the weight is stored as [out, in], transpose it first",
        )
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return (*batch, left.shape[-2], right.shape[-1])


@primitive("Narrow", Kind.ELEMENTWISE, differentiable=False, shown_as="Cast")
def NARROW(x: Tensor, *, precision: str) -> TensorType:
    """A Cast of a product's operand to its precision. Subnormal numbers may become zero."""
    return TensorType(as_dtype(precision), x.shape)


NARROW.meaning(rounded_to)


@primitive("MatMul", Kind.PRODUCT)
def MATMUL(left: Tensor, right: Tensor, *, precision: str | None = None) -> TensorType:
    """[..., M, K] by [..., K, N]; the leading axes broadcast.

    Both are first rounded to the type that `precision` names: see `passes/precision.py`.
    """
    shape = product_shape(left, right)
    return TensorType(_number_dtype(left, right), shape)


@MATMUL.meaning
def _(left: Array, right: Array, *, precision: str | None = None) -> Array:
    sums = _exact(rounded_to(left, precision)) @ _exact(rounded_to(right, precision))
    return np.asarray(sums.astype(left.dtype if precision is None else np.float32))


def last_two_swapped(rank: int) -> tuple[int, ...]:
    return *range(rank - 2), rank - 1, rank - 2


def swap_last(x: Tensor) -> Tensor:
    return views.transpose(x, last_two_swapped(x.rank))


@MATMUL.gradient
def _(gradient: Tensor, result: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    of_left = sum_to(matmul(gradient, swap_last(right)), left.shape)
    if all(extent == 1 for extent in right.shape[:-2]):
        # One product over all rows, in place of one for each batch entry and their sum.
        count = product(left.shape[:-1])
        left, gradient = (views.reshape(x, (count, x.shape[-1])) for x in (left, gradient))
        of_right = matmul(swap_last(left), gradient)
        return of_left, of_right if right.rank == 2 else views.reshape(of_right, right.shape)
    return of_left, sum_to(matmul(swap_last(left), gradient), right.shape)


def matmul(left: Any, right: Any, *, inplace: bool = False) -> Tensor:
    """The matrix product, as `numpy.matmul`."""
    first, second = as_tensors(left, right)
    if first.rank == 0 or second.rank == 0:
        raise ShapeError(f"cannot multiply {first.describe()} by {second.describe()} as matrices")
    added = [axis for axis, operand in ((-2, first), (-1, second)) if operand.rank == 1]
    first = views.unsqueeze(first, 0) if first.rank == 1 else first
    second = views.unsqueeze(second, 1) if second.rank == 1 else second
    result = apply(MATMUL, *views.aligned([first, second], keep=2))
    return written(left, views.squeeze(result, added) if added else result, inplace)


@primitive("Conv", Kind.PRODUCT)
def CONV(
    x: Tensor,
    filters: Tensor,
    *,
    strides: Steps,
    dilations: Steps,
    pads: Pads,
    groups: int,
    precision: str | None = None,
) -> TensorType:
    """[N, C, *extents] with [O, C / groups, *sizes]. Negative pads crop."""
    rank = x.rank - 2
    if rank < 1 or not filters.rank - 2 == len(strides) == len(dilations) == len(pads) == rank:
        raise ShapeError(
            f"cannot convolve {x.describe()} with {filters.describe()}: the filters, strides, "
            "dilations and pads must all have the input's number of spatial axes"
        )
    fits = groups > 0 and guard(x.shape[1], "==", filters.shape[1] * groups)
    if not fits or not guard(filters.shape[0] % groups, "==", 0):
        raise ShapeError(
            f"cannot convolve {x.describe()} with {filters.describe()} in {groups} group(s)",
            hint="the input is [batch, channels, ...], the filters [out, channels / groups, ...]",
        )
    extents = convolved_extents(x, filters.shape[2:], strides, dilations, pads)
    return TensorType(_number_dtype(x, filters), (x.shape[0], filters.shape[0], *extents))


def convolved_extents(
    x: Tensor, sizes: Shape, strides: Steps, dilations: Steps, pads: Pads
) -> Shape:
    padded = [n + low + high for n, (low, high) in zip(x.shape[2:], pads, strict=True)]
    return tuple(map(window_count, padded, sizes, strides, dilations))


def padded_image(x: Tensor, pads: Pads, value: int = 0) -> Tensor:
    """[N, C, ...] with a Conv's padding."""
    lows, highs = ([0, 0, *side] for side in zip(*pads))
    return views.pad(x, lows, highs, value)


def _patches(x: Array, sizes: Steps, groups: int, pads: Any, **steps: Steps) -> Array:
    """[N, group, channel, position, tap], with the positions' own shape."""
    grown = np.pad(_exact(x), [(0, 0), (0, 0), *((max(a, 0), max(b, 0)) for a, b in pads)])
    ends = zip(pads, grown.shape[2:], strict=True)
    kept = [slice(max(-a, 0), max(n - max(-b, 0), 0)) for (a, b), n in ends]
    cropped = grown[(slice(None), slice(None), *kept)]
    framed = window_array(cropped, sizes=sizes, **steps)
    counts = framed.shape[2 : x.ndim]
    return framed.reshape(len(x), groups, x.shape[1] // groups, *counts, math.prod(sizes))


@CONV.meaning
def _(
    x: Array, filters: Array, *, groups: int, precision: str | None = None, **geometry: Any
) -> Array:
    dtype = x.dtype if precision is None else np.float32
    x, filters = rounded_to(x, precision), rounded_to(filters, precision)
    patches = _patches(x, filters.shape[2:], groups, **geometry)
    shape = (groups, len(filters) // groups, filters.shape[1], patches.shape[-1])
    result = np.einsum("ngc...t,goct->ngo...", patches, _exact(filters).reshape(shape))
    return np.asarray(result.reshape(len(x), len(filters), *result.shape[3:]), dtype=dtype)


@CONV.gradient
def _(
    gradient: Tensor, result: Tensor, x: Tensor, filters: Tensor, **geometry: Any
) -> tuple[Tensor, Tensor]:
    of_filters = apply(CONV_FILTER_GRADIENT, x, gradient, sizes=filters.shape[2:], **geometry)
    return _data_gradient(gradient, filters, x, **geometry), of_filters


def _data_gradient(
    gradient: Tensor, filters: Tensor, x: Tensor, *, pads: Pads, **geometry: Any
) -> Tensor:
    crops = [low for low, _ in pads]
    return conv_transpose(gradient, filters, x.shape[2:], crops=crops, **geometry)


def conv(
    x: Tensor,
    filters: Tensor,
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[tuple[Dim, Dim]] | None = None,
    groups: int = 1,
) -> Tensor:
    """Convolve [N, C, ...] with [O, C / groups, ...]. `pads` has a (low, high) pair an axis."""
    rank = x.rank - 2
    pads = list(pads or [(0, 0)] * rank)
    if not all(isinstance(pair, Sized) and len(pair) == 2 for pair in pads):
        raise ShapeError(
            f"cannot convolve {x.describe()} with the pads {pads}",
            hint="give a (low, high) pair for each spatial axis",
        )
    # Kernels are generated for one window size.
    fixed = (*filters.shape[:2], *map(pin, filters.shape[2:]))
    if fixed != filters.shape:
        filters = views.reshape(filters, fixed)
    return apply(
        CONV,
        x,
        filters,
        strides=as_dims(strides or [1] * rank),
        dilations=as_dims(dilations or [1] * rank),
        pads=tuple(as_dims(pair) for pair in pads),
        groups=as_whole("groups", groups),
    )


class _Phases(NamedTuple):
    """Neighbouring phases of a stride, and those of their flipped taps that are no filling."""

    phases: range
    taps: range


def _runs_of_phases(span: int, gap: int, stride: int) -> list[_Phases]:
    real: dict[int, list[int]] = {}
    for place in reversed(range(0, span, gap + 1)):
        real.setdefault(place % stride, []).append((span - 1) // stride - place // stride)
    runs: list[_Phases] = []
    edges = sorted({0, stride, *real, *(phase + 1 for phase in real)})
    for start, stop in itertools.pairwise(edges):
        own = real.get(start, [])
        step = own[1] - own[0] if len(own) > 1 else 1
        taps = range(own[0], own[-1] + 1, step) if own else range(0)
        first = runs.pop().phases.start if runs and runs[-1].taps == taps else start
        runs.append(_Phases(range(first, stop), taps))
    return runs


def conv_transpose(
    x: Tensor,
    filters: Tensor,
    extents: Sequence[Dim],
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    crops: Sequence[Dim],
    groups: int = 1,
) -> Tensor:
    """Spread [N, C, ...] with [C, O / groups, ...]; keep `extents` elements from `crops` on.

    The outputs at one phase of the stride are a plain convolution with every stride-th tap. All
    phases are computed as extra channels and then interleaved, so no zero is ever multiplied,
    which would carry a NaN beyond its window.
    """
    rank = x.rank - 2
    if rank < 1 or {filters.rank - 2, *map(len, (extents, strides, dilations, crops))} != {rank}:
        raise ShapeError(f"{filters.describe()} and the attributes do not fit {x.describe()}")
    if groups < 1 or min(*strides, *dilations) < 1 or not guard(filters.shape[0] % groups, "==", 0):
        raise ShapeError(f"the groups, strides or dilations do not fit {filters.describe()}")
    gaps = [d - 1 if s > 1 else 0 for s, d in zip(strides, dilations, strict=True)]
    dilations = [1 if s > 1 else d for s, d in zip(strides, dilations, strict=True)]
    spans = [(pin(n) - 1) * (gap + 1) + 1 for n, gap in zip(filters.shape[2:], gaps, strict=True)]
    taps = [-(-span // stride) for span, stride in zip(spans, strides, strict=True)]
    extra = [n * stride - span for n, stride, span in zip(taps, strides, spans, strict=True)]
    filled = views.pad(filters, [0] * x.rank, [0, 0, *extra], interior=[0, 0, *gaps])
    inputs, outputs = filters.shape[0] // groups, filters.shape[1]
    pairs = [extent for pair in zip(taps, strides, strict=True) for extent in pair]
    phased = views.reshape(filled, [groups, inputs, outputs, *pairs])
    tap_axes, phase_axes = range(3, phased.rank, 2), range(4, phased.rank, 2)
    ordered = views.transpose(views.flip(phased, tap_axes), [0, *phase_axes, 2, 1, *tap_axes])

    pads, counts, skips = [], [], []
    for axis in range(rank):
        first, skip = crops[axis] // strides[axis], crops[axis] % strides[axis]
        count = ceiling_divide(skip + extents[axis], strides[axis])
        reach = (taps[axis] - 1) * dilations[axis]
        pads.append((reach - first, count + first - x.shape[2 + axis]))
        counts.append(count)
        skips.append(skip)
    runs = [_runs_of_phases(*each) for each in zip(spans, gaps, strides, strict=True)]

    def phases_of(chosen: Sequence[_Phases]) -> Tensor:
        """[N, groups, *phases, outputs, *counts], with only these phases on the first axes."""
        if len(chosen) < rank:
            pieces = [phases_of([*chosen, run]) for run in runs[len(chosen)]]
            return views.concat(pieces, 2 + len(chosen)) if len(pieces) > 1 else pieces[0]
        shape = [x.shape[0], groups, *(len(run.phases) for run in chosen), outputs, *counts]
        if not all(run.taps for run in chosen):
            return views.broadcast(x.graph.constant(0, x.dtype), shape)
        ranges = [run.phases for run in chosen] + [run.taps for run in chosen]
        starts, stops, steps = zip(*((each.start, each.stop, each.step) for each in ranges))
        axes = [*range(1, 1 + rank), *range(3 + rank, ordered.rank)]
        part = views.slice(ordered, starts, stops, axes, steps)
        channels = product(part.shape[: 2 + rank])
        merged = views.reshape(part, [channels, inputs, *part.shape[3 + rank :]])
        apart = [run.taps.step * dilation for run, dilation in zip(chosen, dilations)]
        trimmed = [
            (low - run.taps[0] * dilation, high - (count - 1 - run.taps[-1]) * dilation)
            for run, (low, high), count, dilation in zip(chosen, pads, taps, dilations)
        ]
        return views.reshape(conv(x, merged, dilations=apart, pads=trimmed, groups=groups), shape)

    result = phases_of([])
    if math.prod(strides) == 1:
        return views.reshape(result, [x.shape[0], groups * outputs, *counts])
    woven = [axis for a in range(rank) for axis in (3 + rank + a, 2 + a)]
    result = views.transpose(result, [0, 1, 2 + rank, *woven])
    full = [count * stride for count, stride in zip(counts, strides, strict=True)]
    result = views.reshape(result, [x.shape[0], groups * outputs, *full])
    shape = (*result.shape[:2], *as_dims(extents))
    if shape == result.shape:
        return result
    return apply(views.SLICE, result, starts=(0, 0, *skips), steps=(1,) * x.rank, shape=shape)


@primitive("ConvFilterGradient", Kind.PRODUCT)
def CONV_FILTER_GRADIENT(
    x: Tensor, gradient: Tensor, *, sizes: Shape, groups: int, **_: Any
) -> TensorType:
    """The gradient of Conv's filters, from its input and the gradient of its result."""
    return TensorType(x.dtype, (gradient.shape[1], x.shape[1] // groups, *sizes))


@CONV_FILTER_GRADIENT.meaning
def _(
    x: Array,
    gradient: Array,
    *,
    sizes: Steps,
    groups: int,
    precision: str | None = None,
    **geometry: Any,
) -> Array:
    dtype = x.dtype if precision is None else np.float32
    x, gradient = rounded_to(x, precision), rounded_to(gradient, precision)
    patches = _patches(x, sizes, groups, **geometry)
    count, outputs = math.prod(gradient.shape[2:]), gradient.shape[1]
    flat = patches.reshape(*patches.shape[:3], count, patches.shape[-1])
    grouped = _exact(gradient).reshape(len(x), groups, outputs // groups, count)
    result = np.einsum("ngcpt,ngop->goct", flat, grouped)
    return np.asarray(result.reshape(outputs, patches.shape[2], *sizes), dtype=dtype)


@CONV_FILTER_GRADIENT.gradient
def _(
    seed: Tensor, result: Tensor, x: Tensor, gradient: Tensor, *, sizes: Shape, **geometry: Any
) -> tuple[Tensor, Tensor]:
    return _data_gradient(gradient, seed, x, **geometry), apply(CONV, x, seed, **geometry)
