"""The formulas of SGD, Adam and Adaptive.

Each takes a weight, the `total` of its gradients over micro-batches and replicas, and the `divisor`
that turns this into the gradient: the loss scale, times the number of terms for a mean.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benday import Tensor, ops
from benday.training.updates.gradients import accumulated, finite_part, trust_ratio
from benday.training.updates.loss_scaling import unscaled
from popart import ids
from popart.enums import AdamMode, AdaptiveMode, SGDAccumulatorAndMomentum, WeightDecayMode
from popart.lowerings.table import wide
from popart.optimizers import SGD, Adam
from popart.updates.state import Variables, Weight


class Step(NamedTuple):
    measured: Tensor
    """What clipping acts on."""
    finish: Callable[[Tensor], Tensor]
    """From its clipped form to the new weight."""


def step_of(weight: Weight, total: Tensor, divisor: Tensor) -> Step:
    optimizer = weight.held.optimizer
    if isinstance(optimizer, SGD):
        return _sgd(weight, total, divisor)
    formula = _adam if isinstance(optimizer, Adam) else _adaptive
    gradient = _decayed(weight, unscaled(total, divisor), WeightDecayMode.L2Regularization)
    return Step(gradient, lambda clipped: formula(weight, clipped))


def is_combined(weight: Weight) -> bool:
    """Whether each micro-batch's gradient goes straight into the velocity."""
    combined = weight.form["mode"] == SGDAccumulatorAndMomentum.Combined
    return isinstance(weight.held.optimizer, SGD) and combined and not weight.is_off("momentum")


def add_to_velocity(weight: Weight, total: Tensor, divisor: Tensor) -> None:
    """Each update leaves the next one's weight decay in it, so it starts with the first one's."""
    given = {key: value for key, (value, _) in weight.held.optimizer._of(weight.name).items()}
    share = given["velocityScaling"] * (1 - given["dampening"]) * given["weightDecay"]
    assert weight.variable.data is not None
    initial = weight.variable.data.read().astype(np.float64)
    velocity = weight.accl(0, share * np.where(np.isfinite(initial), initial, 0))
    gain = weight.scalar("velocityScaling") / divisor * (1 - weight.scalar("dampening"))
    weight.held.accumulate(velocity, accumulated(velocity, total * weight.number(gain)))


def anchorable_scalars(held: Variables) -> dict[str, Tensor]:
    """By the prefix of their ids, the optimiser's own numbers that may change."""
    given = held.optimizer._of(None)

    def single(key: str) -> Tensor:
        return ops.cast(held.scalar(None, key), "float32")

    found = {}
    if not given["lossScaling"].constant:
        found[ids.LOSS_SCALING] = single("lossScaling")
    if isinstance(held.optimizer, SGD) and given["momentum"] == (0, True):
        if not (given["learningRate"].constant and given["lossScaling"].constant):
            found[ids.SCALED_RATE] = single("learningRate") / single("lossScaling")
        if not (given["learningRate"].constant and given["weightDecay"].constant):
            found[ids.DECAY_FACTOR] = 1 - single("learningRate") * single("weightDecay")
    return found


def _decayed(weight: Weight, x: Tensor, mode: WeightDecayMode | None = None) -> Tensor:
    """`x` plus the weight decay, if the optimiser adds it at this point."""
    if weight.is_off("weightDecay") or weight.form.get("weight_decay_mode") != mode:
        return x
    return x + finite_part(weight.variable) * weight.number("weightDecay")


def _descend(weight: Weight, direction: Tensor) -> Tensor:
    return wide(weight.variable) - direction * weight.number("learningRate")


def _average(weight: Weight, state: Tensor, key: str, new: Tensor) -> Tensor:
    value = wide(state) * weight.number(key) + new * weight.complement(key)
    return weight.held.update(state, value)


def _sgd(weight: Weight, total: Tensor, divisor: Tensor) -> Step:
    def pull(total: Tensor) -> Tensor:
        return _decayed(weight, unscaled(total, divisor))

    held, undamped = weight.held, weight.complement("dampening")
    if weight.is_off("momentum"):
        return Step(total, lambda clipped: _descend(weight, pull(clipped) * undamped))
    momentum, scale = weight.number("momentum"), weight.number("velocityScaling")
    combined, nesterov = is_combined(weight), not weight.is_off("nesterov")
    state = weight.accl(0 if combined else 1)
    pulled = None if combined and not nesterov else pull(total)
    if combined:
        velocity = wide(held.accumulated[state]) / scale
    else:
        velocity = wide(state) / scale * momentum + pulled * undamped
        held.update(state, velocity * scale)

    def finish(direction: Tensor) -> Tensor:
        new = _descend(weight, direction)
        if combined:
            decay = finite_part(new) * (undamped * weight.number("weightDecay"))
            held.update(state, (velocity * momentum + decay) * scale)
        return new

    if nesterov:
        chosen = weight.scalar("nesterov") > 0
        return Step(ops.where(chosen, pulled + velocity * momentum, velocity), finish)
    return Step(velocity, finish)


def _adam(weight: Weight, gradient: Tensor) -> Tensor:
    held, mode, epsilon = weight.held, weight.form["mode"], weight.number("eps")
    if weight.form["scaled_optimizer_state"]:
        scale = weight.number(held.scalar(None, "lossScaling"))
        gradient, epsilon = gradient * scale, epsilon * scale
    first = _average(weight, weight.accl(1), "beta1", gradient)
    state = weight.accl(2)
    if mode is AdamMode.AdaMax:
        peak = ops.maximum(wide(state) * weight.number("beta2"), abs(gradient))
        second = held.update(state, peak)
    else:
        second = _average(weight, state, "beta2", gradient * gradient)
    if "NoBias" not in mode.name:
        counter = weight.counter()
        steps = ops.cast(held.update(counter, counter + 1), "float64")
        corrections = [
            weight.number(1 / (1 - weight.scalar(key) ** steps)) for key in ("beta1", "beta2")
        ]
        first = first * corrections[0]
        second = second if mode is AdamMode.AdaMax else second * corrections[1]
    spread = second if mode is AdamMode.AdaMax else ops.sqrt(second)
    direction = _decayed(weight, first / (spread + epsilon), WeightDecayMode.Decay)
    if "Lamb" in mode.name:
        cap = weight.number("maxWeightNorm")
        direction = direction * trust_ratio(finite_part(weight.variable), direction, cap)
    return _descend(weight, direction)


def _adaptive(weight: Weight, gradient: Tensor) -> Tensor:
    held, mode, variant = weight.held, weight.form["mode"], weight.form["rmsprop_tf_variant"]
    epsilon, state = weight.number("eps"), weight.accl(1, int(variant))
    if mode is AdaptiveMode.AdaGrad:
        square = held.update(state, wide(state) + gradient * gradient)
    else:
        square = _average(weight, state, "alpha", gradient * gradient)
    if mode is AdaptiveMode.CenteredRMSProp:
        mean = _average(weight, weight.accl(2), "alpha", gradient)
        square = square - mean * mean
    if mode is AdaptiveMode.AdaDelta:
        past = weight.accl(2)
        x = gradient * ops.sqrt(wide(past) + epsilon) / ops.sqrt(square + epsilon)
        _average(weight, past, "alpha", x * x)
    else:
        x = gradient / (ops.sqrt(square + epsilon) if variant else ops.sqrt(square) + epsilon)
    if not weight.is_off("momentum"):
        velocity = weight.accl(3)
        x = x * weight.number("learningRate") if variant else x
        x = held.update(velocity, wide(velocity) * weight.number("momentum") + x)
        if variant:
            return wide(weight.variable) - _decayed(weight, x, WeightDecayMode.Decay)
    return _descend(weight, _decayed(weight, x, WeightDecayMode.Decay))
