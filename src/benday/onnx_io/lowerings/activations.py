"""Activation functions."""

from __future__ import annotations

import math

from benday import ops
from benday.ir.dimensions import product
from benday.ir.graph import Tensor
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings.common import (
    along,
    check_broadcast,
    check_choice,
    check_shape,
    clamp,
    in_floats,
)
from benday.ops import reductions
from benday.ops.apply import normalize_axis
from benday.ops.elementwise import to_compute_type


@lowers("Relu")
def relu(x: Tensor) -> Tensor:
    return ops.relu(x)


@lowers("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return ops.sigmoid(x)


@lowers("LeakyRelu")
@in_floats
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.where(x > 0, x, x * alpha)


@lowers("PRelu", since=1)
def parametric_relu_1(x: Tensor, slope: Tensor) -> Tensor:
    # Before opset 7, a vector of slopes runs along the channels.
    return parametric_relu_7(x, along(slope, 1, x.rank) if slope.rank == 1 < x.rank else slope)


@lowers("PRelu", since=7)
def parametric_relu_7(x: Tensor, slope: Tensor) -> Tensor:
    check_broadcast("the slope", slope, x.shape)
    return ops.where(x > 0, x, x * slope)


@lowers("ThresholdedRelu")
@in_floats
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


def _exponential_tail(x: Tensor, height: float, width: float = 1.0) -> Tensor:
    # An exponential that overflowed on the unchosen side would make the gradient NaN.
    tail = ops.where(x > 0, 0, x)
    return ops.where(x > 0, x, ops.expm1(tail if width == 1 else tail / width) * height)


@lowers("Elu")
@in_floats
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _exponential_tail(x, alpha)


@lowers("Celu", since=12)
@in_floats
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _exponential_tail(x, alpha, alpha)


@lowers("Selu")
@in_floats
def selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return _exponential_tail(x, alpha) * gamma


@lowers("HardSigmoid")
@in_floats
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clamp(x * alpha + beta, 0, 1)


@lowers("HardSwish", since=14)
@in_floats
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@lowers("Softplus")
@in_floats
def softplus(x: Tensor) -> Tensor:
    return ops.maximum(x, 0) + ops.log1p(ops.exp(-abs(x)))


@lowers("Softsign")
@in_floats
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@lowers("Mish", since=18)
@in_floats
def mish(x: Tensor) -> Tensor:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), and is 1 in every type beyond 20.
    growth = ops.exp(clamp(x, high=20))
    excess = growth * (growth + 2)
    return x * (excess / (excess + 2))


@lowers("Swish", since=24)
@in_floats
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * ops.sigmoid(x if alpha == 1 else x * alpha)


@lowers("Gelu", since=20)
@in_floats
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    check_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "none":
        return x * 0.5 * (1 + ops.erf(x * math.sqrt(0.5)))
    return x * 0.5 * (1 + ops.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


@lowers("SwiGLU", since=28)
@in_floats
def swish_gate(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    check_shape("the value", value, gate.shape)
    return swish(gate, alpha=alpha) * to_compute_type(value)


@lowers("GeGLU", since=29)
@in_floats
def gelu_gate(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    check_shape("the value", value, gate.shape)
    return gelu(gate, approximate=approximate) * to_compute_type(value)


@lowers("Shrink", since=9)
@in_floats
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0))


def _from_axis_on(x: Tensor, axis: int) -> tuple[int, ...]:
    """Before opset 13, all axes from `axis` onward are normalized together."""
    return tuple(range(normalize_axis(axis, x.rank), x.rank))


@lowers("Softmax", since=1)
def softmax_1(x: Tensor, *, axis: int = 1) -> Tensor:
    return ops.softmax(x, _from_axis_on(x, axis))


@lowers("Softmax", since=13)
def softmax_13(x: Tensor, *, axis: int = -1) -> Tensor:
    return ops.softmax(x, axis)


@lowers("LogSoftmax", since=1)
def log_softmax_1(x: Tensor, *, axis: int = 1) -> Tensor:
    return ops.log_softmax(x, _from_axis_on(x, axis))


@lowers("LogSoftmax", since=13)
def log_softmax_13(x: Tensor, *, axis: int = -1) -> Tensor:
    return ops.log_softmax(x, axis)


@lowers("Hardmax", since=1)
def hardmax_1(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    rows = ops.reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
    return ops.reshape(hardmax_13(rows), x.shape)


@lowers("Hardmax", since=13)
def hardmax_13(x: Tensor, *, axis: int = -1) -> Tensor:
    axes = [normalize_axis(axis, x.rank)]
    first = reductions.first_position(x, ops.reduce_max(x, axes, keepdims=True), axes)
    return ops.cast(ops.equal(reductions.positions(x, axes), first), x.dtype)
