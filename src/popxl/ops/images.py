"""Convolutions, pools and resampling, of tensors [N, C, *extents]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from popart.lowerings.layers import bordered, dilated
from popxl.op import Function, Native, compute
from popxl.ops.meanings import as_in_popart, onnx
from popxl.tensor import Tensor
from popxl.utils import integers

Ints: TypeAlias = Sequence[int] | None

_PADDINGS = ("not_set", "same_upper", "same_lower", "valid")


def _given(values: Ints, neutral: int) -> list[int] | None:
    """None if they change nothing, so that the defaults serve any number of axes."""
    listed = [] if values is None else list(integers(values))
    return listed if set(listed) - {neutral} else None


def _window(stride: Ints, padding: Ints, dilation: Ints, pad_type: str) -> dict[str, Any]:
    if pad_type not in _PADDINGS:
        raise ValueError(f"the kind of padding is one of {_PADDINGS}, not {pad_type!r}")
    return {
        "strides": _given(stride, 1),
        "pads": _given(padding, 0),
        "dilations": _given(dilation, 1),
        "auto_pad": pad_type.replace("not_set", "notset").upper(),
    }


def convolution(
    stride: Ints = (1, 1),
    padding: Ints = (0, 0, 0, 0),
    dilation: Ints = (1, 1),
    groups: int = 1,
    pad_type: str = "not_set",
    available_memory_proportions: Any = None,
    partials_types: Any = None,
    enable_conv_dithering: Any = None,
) -> Function:
    window = _window(stride, padding, dilation, pad_type)
    return lambda x, filters: onnx("Conv", x, filters, group=groups, **window)


def transposed_convolution(
    stride: Ints = (1, 1),
    padding: Ints = (0, 0, 0, 0),
    dilation: Ints = (1, 1),
    groups: int = 1,
    pad_type: str = "not_set",
    output_padding: Ints = (),
    output_shape: Ints = (),
    available_memory_proportions: Any = None,
    partials_types: Any = None,
    enable_conv_dithering: Any = None,
) -> Function:
    window = _window(stride, padding, dilation, pad_type)
    window |= {"output_padding": _given(output_padding, 0), "output_shape": _given(output_shape, 0)}
    return lambda x, filters: as_in_popart("ConvTranspose", x, filters, group=groups, **window)


def conv(t: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The other parameters are `convolution`'s. Padding lists all starts, then all ends."""
    return compute("conv", convolution(*args, **kwargs), t, weight)


def conv_transpose(t: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The other parameters are `transposed_convolution`'s."""
    return compute("conv_transpose", transposed_convolution(*args, **kwargs), t, weight)


def _pool(
    kind: str,
    t: Tensor,
    kernel_size: Sequence[int],
    window: dict[str, Any],
    out_pads: Ints,
    in_dilations: Ints,
    ceil_mode: bool,
) -> Tensor:
    window = window | {"kernel_shape": integers(kernel_size), "ceil_mode": int(ceil_mode)}
    spacing, border = _given(in_dilations, 1), _given(out_pads, 0)

    def function(x: Native) -> Native:
        pooled = onnx(f"{kind.title()}Pool", dilated(x, spacing) if spacing else x, **window)
        return bordered(pooled, border) if border else pooled

    return compute(f"{kind}_pool", function, t)


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Ints = None,
    padding: Ints = None,
    out_pads: Ints = None,
    dilation: Ints = None,
    in_dilations: Ints = None,
    auto_pad: str = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """Padding is not counted."""
    window = _window(stride, padding, dilation, auto_pad)
    return _pool("average", t, kernel_size, window, out_pads, in_dilations, ceil_mode)


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Ints = None,
    padding: Ints = None,
    out_pads: Ints = None,
    dilation: Ints = None,
    in_dilations: Ints = None,
    auto_pad: str = "not_set",
    ceil_mode: bool = False,
    storage_order: str = "row",
) -> Tensor:
    """`storage_order` concerns only indices, which it does not give."""
    if storage_order not in ("row", "column"):
        raise ValueError(f'storage_order is "row" or "column", not {storage_order!r}')
    window = _window(stride, padding, dilation, auto_pad)
    return _pool("max", t, kernel_size, window, out_pads, in_dilations, ceil_mode)


def interpolate(
    t: Tensor,
    scale_factor: Sequence[float] = (1, 1, 1, 1),
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    scales = list(scale_factor)
    method = {
        "mode": mode,
        "nearest_mode": nearest_mode,
        "coordinate_transformation_mode": coordinate_transformation_mode,
    }

    def function(x: Native) -> Native:
        return as_in_popart("Resize", x, None, x.graph.constant(scales, "float32"), **method)

    return compute("interpolate", function, t)


def roi_align(
    t: Tensor,
    rois: Tensor,
    batch_index: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    height, width = integers(output_size)
    settings: dict[str, Any] = {"output_height": height, "output_width": width}
    settings |= {"spatial_scale": spatial_scale, "sampling_ratio": max(sampling_ratio, 0)}

    def function(*xs: Native) -> Native:
        return onnx("RoiAlign", *xs, **settings)

    return compute("roi_align", function, t, rois, batch_index)
