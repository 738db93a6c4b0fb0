"""Operators between DequantizeLinear and QuantizeLinear, computed on the bytes themselves.

The importer remembers which bytes each dequantized tensor stands for. An operator that finds them
takes its value from exact integer arithmetic, and its gradient from its usual float32 form.
Activations are always remembered as uint8, which is what the processors multiply by int8.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from benday import ops
from benday.ir.dimensions import bounds
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT32, DType
from benday.onnx_io.lowerings.common import along
from benday.ops.folding import constant_value
from benday.ops.integers import LONGEST_SUM, byte_conv, byte_matmul
from benday.ops.products import swap_last
from benday.ops.views import CONCAT, straight_through

Function = TypeVar("Function", bound=Callable[..., Any])
Known = TypeVar("Known")

_MODEST = 1e18
"""Scales between this and its inverse lose no step to overflow or underflow, even in a product."""


class Activation(NamedTuple):
    """(bytes - zero) * scale."""

    bytes: Tensor
    scale: float
    zero: int

    def real(self) -> Tensor:
        steps = ops.cast(self.bytes, FLOAT32)
        return (steps - self.zero if self.zero else steps) * self.scale


class Weights(NamedTuple):
    """Constant int8 times scales that are one number, or a vector along `axis`."""

    bytes: Tensor
    scales: Tensor
    axis: int | None


def _known(kind: type[Known], x: Tensor) -> Known | None:
    known: Known | None = (x.graph.shared or {}).get((kind, x))
    return known


def _remember(x: Tensor, fact: object) -> Tensor:
    if x.graph.shared is not None:
        x.graph.shared[type(fact), x] = fact
    return x


def _real(activation: Activation, usual: Tensor) -> Tensor:
    return _remember(straight_through(activation.real(), usual), activation)


def _are_modest(scale: Tensor) -> bool:
    numbers = constant_value(scale) if scale.dtype == FLOAT32 and scale.size != 0 else None
    return numbers is not None and 1 / _MODEST < numbers.min() <= numbers.max() < _MODEST


def _parameters(dtype: DType, scale: Tensor, zero: Tensor | None) -> tuple[float, int] | None:
    """One known scale, and the zero point of the same bytes as uint8."""
    zeros = np.zeros(1, dtype) if zero is None else constant_value(zero)
    scales = constant_value(scale)
    if dtype.name not in ("int8", "uint8") or not _are_modest(scale):
        return None
    if (
        scales is None
        or zeros is None
        or zeros.dtype != dtype
        or not scales.size == zeros.size == 1
    ):
        return None
    return float(scales.flat[0]), int(zeros.flat[0]) + 128 * (dtype == np.int8)


def as_unsigned(x: Tensor) -> Tensor:
    """The uint8 that is 128 more than an int8."""
    if x.dtype == np.uint8:
        return x
    return _known(Tensor, x) or ops.bitcast(x, "uint8") ^ 128


def after_quantizing(usual: Tensor, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """QuantizeLinear's result, which is `usual`, as bytes that later operators can find."""
    parameters = _parameters(usual.dtype, scale, zero)
    if parameters is None or x.dtype != FLOAT32 or usual.role == "constant":
        return usual
    unsigned = _rounded(x, *parameters)
    if usual.dtype == np.uint8:
        return straight_through(unsigned, usual)
    return _remember(straight_through(ops.bitcast(unsigned ^ 128, usual.dtype), usual), unsigned)


def _rounded(x: Tensor, scale: float, zero: int) -> Tensor:
    known, joint = _known(Activation, x), x.produced_by(CONCAT)
    if known and known[1:] == (scale, zero):
        return known.bytes
    if joint and all(_known(Activation, piece) for piece in joint.inputs):
        pieces = [_rounded(piece, scale, zero) for piece in joint.inputs]
        return ops.concat(pieces, joint.attributes["axis"])
    level = ops.round(x / scale) + zero if zero else ops.round(x / scale)
    return ops.cast(level, "uint8")


def after_dequantizing(
    usual: Tensor, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int
) -> Tensor:
    """The result of a DequantizeLinear without blocks, which is `usual`, with its bytes noted."""
    if usual.dtype != FLOAT32:
        return usual
    if x.role != "constant":
        parameters = _parameters(x.dtype, scale, zero)
        return _real(Activation(as_unsigned(x), *parameters), usual) if parameters else usual
    zeros = np.zeros(1, x.dtype) if zero is None else constant_value(zero)
    if x.dtype.name not in ("int8", "uint8") or zeros is None or not _are_modest(scale):
        return usual
    if (zeros != 128 * (x.dtype == np.uint8)).any():
        return usual
    signed = x if x.dtype == np.int8 else ops.bitcast(x ^ 128, "int8")
    scales = ops.reshape(scale, [scale.size])
    return _remember(usual, Weights(signed, scales, None if scale.size == 1 else axis % x.rank))


def keeps_bytes(function: Function) -> Function:
    """For a lowering that only moves or compares the elements of its first input."""

    @functools.wraps(function)
    def lowering(x: Tensor, *inputs: Any, **attributes: Any) -> Any:
        usual, known = function(x, *inputs, **attributes), _known(Activation, x)
        if known is None:
            return usual
        moved = function(known.bytes, *inputs, **attributes)
        if isinstance(usual, Tensor):
            return _real(known._replace(bytes=moved), usual)
        return [_real(known._replace(bytes=moved[0]), usual[0]), *usual[1:]]

    return cast(Function, lowering)


def less_zero_point(
    total: Tensor, axis: int, zero: Tensor | int, weights: Tensor, weights_axis: int | None
) -> Tensor:
    """From a product of bytes by `weights`, that of (bytes - zero). The axes are the columns'."""
    summed = [each for each in range(weights.rank) if each != weights_axis]
    sums = ops.reduce_sum(ops.cast(weights, INT32), summed)
    return total - along(sums * zero, axis, total.rank)


def _scaled(total: Tensor, x: Activation, weights: Weights, axis: int) -> Tensor:
    """`total` is the product of the bytes, whose columns lie along `axis` as the weights' do."""
    if x.zero:
        total = less_zero_point(total, axis, x.zero, weights.bytes, weights.axis)
    return ops.cast(total, FLOAT32) * along(weights.scales * x.scale, axis, total.rank)


def _operands(x: Tensor, right: Tensor, axis: int) -> tuple[Activation, Weights] | None:
    activation, weights = _known(Activation, x), _known(Weights, right)
    if activation is None or weights is None or weights.axis not in (None, axis):
        return None
    fits = right.size != 0 and bounds(right.size // right.shape[axis])[1] <= LONGEST_SUM
    return (activation, weights._replace(axis=axis)) if fits else None


def product(usual: Tensor, left: Tensor, right: Tensor, transposed: bool = False) -> Tensor:
    """`usual`, which is `left @ right` or by the transpose of `right`."""
    operands = _operands(left, right, 1 - transposed) if left.rank >= right.rank == 2 else None
    if operands is None:
        return usual
    x, weights = operands
    total = byte_matmul(x.bytes, swap_last(weights.bytes) if transposed else weights.bytes)
    return straight_through(_scaled(total, x, weights, total.rank - 1), usual)


def convolution(usual: Tensor, image: Tensor, filters: Tensor, **geometry: Any) -> Tensor:
    """`usual`, which is their Conv."""
    operands = _operands(image, filters, 0)
    if operands is None:
        return usual
    x, weights = operands
    total = byte_conv(x.bytes, weights.bytes, padding=x.zero, **geometry)
    return straight_through(_scaled(total, x, weights, 1), usual)
