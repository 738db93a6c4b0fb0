"""Experimental operators that ONNX withdrew. Old files hold them, and ONNX Runtime runs them."""

from __future__ import annotations

from collections.abc import Sequence

from benday import ops
from benday.errors import ShapeError
from benday.ir.dimensions import Dim, guard, pin
from benday.ir.graph import Tensor
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings import activations, normalizations, shapes
from benday.onnx_io.lowerings.common import along, check_length, check_rank, in_floats


@lowers("Affine")
@in_floats
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@lowers("Scale")
@in_floats
def scale(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@lowers("ImageScaler")
@in_floats
def image_scaler(x: Tensor, *, bias: Sequence[float] = (), scale: float = 1.0) -> Tensor:
    check_rank(x, 4, 4)
    if not bias:
        return x * scale
    check_length("bias", bias, pin(x.shape[1]))
    return x * scale + along(x.graph.constant(bias, x.dtype), 1, x.rank)


@lowers("ScaledTanh")
@in_floats
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return ops.tanh(x * beta) * alpha


@lowers("ParametricSoftplus")
@in_floats
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return activations.softplus(x * beta) * alpha


@lowers("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`scale` is the height and width of the result, in place of the bottom and right borders."""
    check_rank(x, 4, 4)
    check_length("border", border, 4)
    left, top, right, bottom = border
    kept: Sequence[Dim] = scale or [x.shape[2] - top - bottom, x.shape[3] - left - right]
    check_length("scale", kept, 2)
    for axis, start, extent in zip((2, 3), (top, left), kept):
        fits = guard(extent, ">=", 0) and guard(start + extent, "<=", x.shape[axis])
        if min(border) < 0 or not fits:
            raise ShapeError(f"border {border} and size {kept} do not fit in {x.describe()}")
        x = ops.narrow(x, axis, start, extent)
    return x


@lowers("DynamicSlice")
def dynamic_slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None) -> Tensor:
    return shapes.slice_10(x, starts, ends, axes)


@lowers("MeanVarianceNormalization", since=1)
@in_floats
def mean_variance_normalization_1(
    x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1
) -> Tensor:
    check_rank(x, 2)
    # ONNX Runtime reduces over the batch too, and over no axis past the fourth.
    axes = [axis for axis in range(min(x.rank, 4)) if across_channels or axis != 1]
    if normalize_variance:
        return normalizations.mean_variance_normalization(x, axes=axes)
    return x - ops.reduce_mean(x, axes, keepdims=True)
