"""Convolutions, and the geometry of windows that pooling shares with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from benday import ops
from benday.errors import ShapeError
from benday.ir.dimensions import Dim, ceiling_divide, guard, maximum, pin, product
from benday.ir.graph import Tensor
from benday.onnx_io.importer.registry import lowers, sizes
from benday.onnx_io.lowerings import qdq
from benday.onnx_io.lowerings.common import (
    check_choice,
    check_length,
    check_rank,
    check_shape,
    integers,
)
from benday.ops.apply import apply
from benday.ops.sliding import OVERLAP_ADD, window_count

Ints = Sequence[int] | None


class Geometry(NamedTuple):
    """How windows lie on the spatial axes."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Dim, Dim], ...]

    @property
    def conv_attributes(self) -> dict[str, Any]:
        """All but the sizes, which a convolution takes from its filters."""
        return {"strides": self.strides, "dilations": self.dilations, "pads": self.pads}

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.sizes, self.dilations)]

    def padded(self, extents: Sequence[Dim]) -> tuple[Dim, ...]:
        return tuple(extent + low + high for extent, (low, high) in zip(extents, self.pads))

    def counts(self, extents: Sequence[Dim]) -> list[Dim]:
        """How many windows lie along each axis of an image."""
        return list(
            map(window_count, self.padded(extents), self.sizes, self.strides, self.dilations)
        )


def geometry(
    extents: Sequence[Dim],
    kernel_shape: Sequence[Dim],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
) -> Geometry:
    """The attributes of a window operator, checked, with their defaults and `auto_pad` resolved."""
    rank = len(extents)
    check_choice("auto_pad", auto_pad or "NOTSET", ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"))
    steps = {
        "kernel_shape": tuple(map(pin, kernel_shape)),
        "strides": tuple(strides or [1] * rank),
        "dilations": tuple(dilations or [1] * rank),
    }
    for name, values in steps.items():
        check_length(name, values, rank)
        if any(value < 1 for value in values):
            raise ShapeError(f"{name} must be positive, not {list(values)}")
    amounts = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    check_length("pads", amounts, 2 * rank)
    window, strides, dilations = steps.values()
    result = Geometry(window, strides, dilations, tuple(zip(amounts, amounts[rank:])))
    if not auto_pad.startswith("SAME"):
        return result
    halves = []
    for extent, span, stride in zip(extents, result.spans, result.strides):
        total = (ceiling_divide(extent, stride) - 1) * stride + span - extent
        # Intervals cannot show that a window as long as its stride never needs a negative total.
        halves.append(_halves(total if span >= stride else maximum(total, 0), auto_pad))
    return result._replace(pads=tuple(halves))


def _halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return low, total - low


def _check_filters(x: Tensor, filters: Tensor, kernel_shape: Ints) -> None:
    check_rank(x, 3)
    check_rank(filters, x.rank, x.rank)
    if kernel_shape:
        check_shape("by kernel_shape, the filters", filters, [*filters.shape[:2], *kernel_shape])


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    check_shape("the bias", bias, x.shape[1:2])
    return ops.add_bias(x, bias)


@lowers("Conv")
def conv(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    _check_filters(x, filters, kernel_shape)
    window = geometry(x.shape[2:], filters.shape[2:], strides, dilations, pads, auto_pad)
    usual = ops.conv(x, filters, groups=group, **window.conv_attributes)
    return _biased(qdq.convolution(usual, x, filters, groups=group, **window.conv_attributes), bias)


@lowers("ConvTranspose")
def conv_transpose(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    _check_filters(x, filters, kernel_shape)
    check_shape("the filters", filters, x.shape[1:2] + filters.shape[1:])
    rank = x.rank - 2
    window = geometry(x.shape[2:], filters.shape[2:], strides, dilations, pads, auto_pad)
    extra = output_padding or [0] * rank
    check_length("output_padding", extra, rank)
    if output_shape:
        # Some exporters include the batch and the channels.
        output_shape = output_shape[2:] if len(output_shape) == x.rank else output_shape
        check_length("output_shape", output_shape, rank)
    extents, crops = [], []
    for axis, (extent, stride) in enumerate(zip(x.shape[2:], window.strides)):
        full = (extent - 1) * stride + window.spans[axis] + extra[axis]
        low, high = window.pads[axis]
        wanted = full - low - high
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis] if output_shape else extent * stride
            low, _ = _halves(maximum(full - wanted, 0), auto_pad)
        if not guard(wanted, ">=", 0):
            raise ShapeError(f"the pads crop more than the {full} elements of axis {2 + axis}")
        extents.append(wanted)
        crops.append(low)
    result = ops.conv_transpose(
        x,
        filters,
        extents,
        strides=window.strides,
        dilations=window.dilations,
        crops=crops,
        groups=group,
    )
    return _biased(result, bias)


@lowers("Col2Im", since=18)
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    check_rank(x, 3, 3)
    extents = sizes(image_shape)
    window, rank = geometry(extents, integers(block_shape), strides, dilations, pads), len(extents)
    padded, counts = window.padded(extents), window.counts(extents)
    batch, channels = x.shape[0], x.shape[1] // product(window.sizes)
    check_shape("the columns", x, [batch, channels * product(window.sizes), product(counts)])
    blocks = ops.reshape(x, [batch, channels, *window.sizes, *counts])
    framed = ops.transpose(blocks, [0, 1, *range(2 + rank, blocks.rank), *range(2, 2 + rank)])
    image = apply(
        OVERLAP_ADD, framed, extents=padded, strides=window.strides, dilations=window.dilations
    )
    return ops.slice(
        image,
        [low for low, _ in window.pads],
        [low + extent for (low, _), extent in zip(window.pads, extents)],
        range(2, image.rank),
    )
