"""The optimizer steps of ONNX's training preview, as pure functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from benday import ops
from benday.errors import ModelError
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT64
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings.common import check_choice, scalar

_DOMAIN = "ai.onnx.preview.training"


def _for_each_weight(
    update: Callable[..., list[Tensor]], tensors: Sequence[Tensor], kinds: int
) -> list[Tensor]:
    """Inputs and outputs both list all tensors of one kind, then all of the next."""
    count, extra = divmod(len(tensors), kinds)
    if extra or not count:
        raise ModelError(f"it needs {kinds} tensors for each weight, but has {len(tensors)} in all")
    updated = [update(*tensors[first::count]) for first in range(count)]
    return [tensor for kind in zip(*updated) for tensor in kind]


def _double(x: Tensor) -> Tensor:
    return ops.cast(scalar(x), FLOAT64)


@lowers("Momentum", domain=_DOMAIN)
def momentum(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Tensor]:
    check_choice("mode", mode, ("standard", "nesterov"))

    def update(weight: Tensor, gradient: Tensor, velocity: Tensor) -> list[Tensor]:
        gradient = gradient + weight * norm_coefficient
        velocity = velocity * alpha + ops.where(scalar(step) > 0, gradient * beta, gradient)
        direction = gradient + velocity * alpha if mode == "nesterov" else velocity
        return [weight - ops.cast(scalar(rate), weight.dtype) * direction, velocity]

    return _for_each_weight(update, tensors, 3)


@lowers("Adagrad", domain=_DOMAIN)
def adagrad(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Tensor]:
    decayed = _double(rate) / (1 + _double(step) * decay_factor)

    def update(weight: Tensor, gradient: Tensor, squares: Tensor) -> list[Tensor]:
        gradient = gradient + weight * norm_coefficient
        squares = squares + gradient * gradient
        change = ops.cast(decayed, weight.dtype) * gradient / (ops.sqrt(squares) + epsilon)
        return [weight - change, squares]

    return _for_each_weight(update, tensors, 3)


@lowers("Adam", domain=_DOMAIN)
def adam(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Tensor]:
    count = _double(step)
    corrected = _double(rate) * ops.where(
        count > 0, ops.sqrt(1 - beta**count) / (1 - alpha**count), 1
    )

    def update(weight: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor) -> list[Tensor]:
        gradient = gradient + weight * norm_coefficient
        mean = mean * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        change = ops.cast(corrected, weight.dtype) * mean / (ops.sqrt(squares) + epsilon)
        return [(weight - change) * (1 - norm_coefficient_post), mean, squares]

    return _for_each_weight(update, tensors, 4)
