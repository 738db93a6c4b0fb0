"""The optimisers' formulas, as ops in the graph of one micro-batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, numpy_helper

import benday
from benday import Tensor, ops
from popart import ids
from popart.dataflow import Factors
from popart.enums import (
    AdamMode,
    AdaptiveMode,
    DataType,
    MeanReductionStrategy,
    ReductionType,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)
from popart.errors import popart_exception
from popart.ids import HIDDEN
from popart.lowerings.table import sizes, wide
from popart.optimizers import SGD, Adam, Adaptive, Optimizer
from popart.options import SessionOptions
from popart.tensors import Array, numpy_type

MICRO_BATCH = HIDDEN + "micro_batch"
"""With accumulation, an input: the position of the micro-batch in its batch."""

Step: TypeAlias = tuple[Tensor, Callable[[Tensor], Tensor]]
"""The tensor that clipping acts on, and the function from its clipped form to the new weight."""


def _total(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(ops.add, map(wide, terms))


def _squared_norm(x: Tensor) -> Tensor:
    return ops.reduce_sum(x * x)


def _is_finite(x: Tensor) -> Tensor:
    return abs(x) < np.inf


def _all_finite(graph: benday.Graph, tensors: Sequence[Tensor]) -> Tensor:
    faults = [ops.reduce_sum(ops.cast(~_is_finite(x), "float32")) for x in tensors]
    return ops.equal(sum(faults, graph.constant(0, "float32")), 0)


def _decaying(weight: Tensor) -> Tensor:
    """Minus infinity in a bias is a mask, which has no part in a decay or a norm."""
    return ops.where(_is_finite(weight), wide(weight), 0)


def _rounded_at_random(x: Tensor, key: Tensor, stream: int) -> Tensor:
    """One of the two nearest float16 numbers, with the odds that make the mean `x`."""
    power = ops.bitcast(ops.bitcast(x, "uint32") & 0x7F800000, "float32")
    spacing = ops.minimum(ops.maximum(power, 2.0**-14), 2.0**15) * 2.0**-10
    below = ops.floor(x / spacing)
    up = ops.random_uniform(key, x.shape, stream) < x / spacing - below
    return ops.where(up, below + 1, below) * spacing


@dataclass
class _Weight:
    name: str
    variable: Tensor
    gradients: Sequence[Tensor]
    """This micro-batch's, from each replica."""
    accumulators: list[Tensor] = field(default_factory=list)


class Updates:
    """Collects what each variable holds after accumulating, and what after the update."""

    def __init__(
        self,
        ir: benday.Ir,
        optimizer: Optimizer,
        options: SessionOptions,
        factors: Factors,
        stored: Mapping[str, TensorProto],
        random_key: Tensor,
    ) -> None:
        """`stored` has the model's weights, and the state that an earlier session saved."""
        self._main, self._optimizer, self._options = ir.main, optimizer, options
        self._factors, self._stored, self._random_key = factors, stored, random_key
        self._form = optimizer._form
        self.state: dict[str, list[Tensor]] = {}
        """By id, the variable that all replicas share, or one for each."""
        self.settings: dict[str, tuple[str | None, str]] = {}
        """For each variable that holds a hyper-parameter: its weight, if any, and its key."""
        self.accumulated: dict[Tensor, Tensor] = {}
        self._updated: dict[Tensor, Tensor] = {}
        self._scalars: dict[tuple[str | None, str], Tensor] = {}
        self.loss_scale = self._scalar(None, "lossScaling")
        self._growth: Tensor | None = None
        if options.automaticLossScalingSettings.enabled:
            if optimizer.lossScaling().isConst():
                raise popart_exception(
                    "automatic loss scaling needs a lossScaling that is not const"
                )
            self._growth = self._main.variable(HIDDEN + "loss_scale_factor", 1.0)
            self.loss_scale = self.loss_scale * self._growth

    def _scalar(self, weight: str | None, key: str) -> Tensor:
        """In float64, so that 1 - beta loses nothing."""
        owner = weight if weight in self._optimizer._specifics else None
        if (owner, key) not in self._scalars:
            value, constant = self._optimizer._of(owner)[key]
            name = f"{HIDDEN}{key}/{owner or ''}"
            self.settings.update({} if constant else {name: (owner, key)})
            made = (
                self._main.constant(float(value)) if constant else self._main.variable(name, value)
            )
            self._scalars[owner, key] = made
        return self._scalars[owner, key]

    def _is_off(self, weight: _Weight, key: str) -> bool:
        return bool(self._optimizer._of(weight.name)[key] == (0, True))

    def _number(self, weight: _Weight, value: Tensor | str) -> Tensor:
        scalar = self._scalar(weight.name, value) if isinstance(value, str) else value
        return ops.cast(scalar, np.promote_types(weight.variable.dtype, np.float32))

    def _rest(self, weight: _Weight, key: str) -> Tensor:
        return self._number(weight, 1 - self._scalar(weight.name, key))

    def _variables(self, name: str, first: Array, count: int = 1) -> list[Tensor]:
        if name not in self.state:
            value = numpy_helper.to_array(self._stored[name]) if name in self._stored else first
            if value.size != first.size:
                raise popart_exception(
                    f"the model's {name!r} does not have the shape {first.shape}"
                )
            value = value.astype(first.dtype).reshape(first.shape)
            names = [ids.of_replica(name, replica, count) for replica in range(count)]
            self.state[name] = [self._main.variable(each, value) for each in names]
        return self.state[name]

    def _like(self, weight: _Weight, type_key: str, value: Any = 0) -> Array:
        stated = self._form[type_key]
        dtype = weight.variable.dtype if stated == DataType.UNDEFINED else numpy_type(stated)
        return np.broadcast_to(value, sizes(weight.variable)).astype(dtype)

    def _state(self, weight: _Weight, number: int, first: Any = 0) -> Tensor:
        prefix = (ids.ACCL, ids.ACCL1, ids.ACCL2, ids.ACCL3)[number]
        like = self._like(weight, f"accl{max(number, 1)}_type", first)
        return self._variables(prefix + weight.name, like)[0]

    def _store(self, into: dict[Tensor, Tensor], variable: Tensor, value: Tensor) -> Tensor:
        rounded = value
        if self._options.enableStochasticRounding and variable.dtype == np.float16:
            rounded = _rounded_at_random(
                wide(value), self._random_key, len(self._updated) + len(self.accumulated)
            )
        into[variable] = ops.cast(rounded, variable.dtype)
        return value

    def _divisor(self) -> Tensor:
        mean = self._options.accumulationAndReplicationReductionType == ReductionType.Mean
        return self.loss_scale * (
            self._factors.accumulation * self._factors.replicas if mean else 1
        )

    def _keeps_running_mean(self) -> bool:
        strategy = self._options.meanAccumulationAndReplicationReductionStrategy
        mean = self._options.accumulationAndReplicationReductionType == ReductionType.Mean
        return mean and strategy == MeanReductionStrategy.Running

    def _is_combined(self, weight: _Weight) -> bool:
        combined = self._form["mode"] == SGDAccumulatorAndMomentum.Combined
        return (
            isinstance(self._optimizer, SGD) and combined and not self._is_off(weight, "momentum")
        )

    def _accumulate(self, weight: _Weight, position: Tensor | None) -> None:
        if self._is_combined(weight):
            given = {key: value for key, (value, _) in self._optimizer._of(weight.name).items()}
            share = given["velocityScaling"] * (1 - given["dampening"]) * given["weightDecay"]
            initial = numpy_helper.to_array(self._stored[weight.name]).astype(np.float64)
            velocity = self._state(weight, 0, share * np.where(np.isfinite(initial), initial, 0))
            gain = self._scalar(weight.name, "velocityScaling") / self._divisor()
            gain = self._number(weight, gain * (1 - self._scalar(weight.name, "dampening")))
            self._store(
                self.accumulated, velocity, wide(velocity) + _total(weight.gradients) * gain
            )
            if self._is_off(weight, "nesterov"):
                return
        if position is not None:
            zeros, count = self._like(weight, "accum_type"), len(weight.gradients)
            weight.accumulators = self._variables(ids.ACCUM + weight.name, zeros, count)
            for accumulator, gradient in zip(weight.accumulators, weight.gradients):
                change = wide(gradient)
                if self._keeps_running_mean():
                    change = (change - wide(accumulator)) / self._number(weight, position + 1)
                self._store(self.accumulated, accumulator, wide(accumulator) + change)

    def _sum(self, weight: _Weight) -> Tensor:
        """The gradient summed over micro-batches and replicas, still times the loss scale."""
        if not weight.accumulators:
            return _total(weight.gradients)
        for accumulator in weight.accumulators:
            self._updated[accumulator] = self._main.zeros(*accumulator.type)
        total = _total([self.accumulated[each] for each in weight.accumulators])
        return total * self._factors.accumulation if self._keeps_running_mean() else total

    def _unscaled(self, weight: _Weight, total: Tensor) -> Tensor:
        return total * self._number(weight, 1 / self._divisor())

    def _decayed(self, weight: _Weight, x: Tensor, mode: WeightDecayMode | None = None) -> Tensor:
        """`x` plus the weight decay, if the optimiser adds it at this point."""
        if self._is_off(weight, "weightDecay") or self._form.get("weight_decay_mode") != mode:
            return x
        return x + _decaying(weight.variable) * self._number(weight, "weightDecay")

    def _descend(self, weight: _Weight, direction: Tensor) -> Tensor:
        return wide(weight.variable) - direction * self._number(weight, "learningRate")

    def _average(self, weight: _Weight, state: Tensor, key: str, new: Tensor) -> Tensor:
        value = wide(state) * self._number(weight, key) + new * self._rest(weight, key)
        return self._store(self._updated, state, value)

    def _sgd(self, weight: _Weight) -> Step:
        def pull(total: Tensor) -> Tensor:
            return self._decayed(weight, self._unscaled(weight, total))

        undamped = self._rest(weight, "dampening")
        if self._is_off(weight, "momentum"):
            return self._sum(weight), lambda total: self._descend(weight, pull(total) * undamped)
        momentum, scale = (self._number(weight, key) for key in ("momentum", "velocityScaling"))
        combined, nesterov = self._is_combined(weight), not self._is_off(weight, "nesterov")
        state = self._state(weight, 0 if combined else 1)
        pulled = None if combined and not nesterov else pull(self._sum(weight))
        if combined:
            velocity = wide(self.accumulated[state]) / scale
        else:
            velocity = wide(state) / scale * momentum + pulled * undamped
            self._store(self._updated, state, velocity * scale)

        def finish(direction: Tensor) -> Tensor:
            new = self._descend(weight, direction)
            if combined:
                decay = _decaying(new) * (undamped * self._number(weight, "weightDecay"))
                self._store(self._updated, state, (velocity * momentum + decay) * scale)
            return new

        if nesterov:
            chosen = self._scalar(weight.name, "nesterov") > 0
            return ops.where(chosen, pulled + velocity * momentum, velocity), finish
        return velocity, finish

    def _regularized(self, weight: _Weight) -> Tensor:
        gradient = self._unscaled(weight, self._sum(weight))
        return self._decayed(weight, gradient, WeightDecayMode.L2Regularization)

    def _adam(self, weight: _Weight) -> Step:
        mode = self._form["mode"]

        def finish(gradient: Tensor) -> Tensor:
            epsilon = self._number(weight, "eps")
            if self._form["scaled_optimizer_state"]:
                scale = self._number(weight, self._scalar(None, "lossScaling"))
                gradient, epsilon = gradient * scale, epsilon * scale
            first, state = (
                self._average(weight, self._state(weight, 1), "beta1", gradient),
                self._state(weight, 2),
            )
            if mode is AdamMode.AdaMax:
                peak = ops.maximum(wide(state) * self._number(weight, "beta2"), abs(gradient))
                second = self._store(self._updated, state, peak)
            else:
                second = self._average(weight, state, "beta2", gradient * gradient)
            if "NoBias" not in mode.name:
                (counter,) = self._variables(ids.STEP + weight.name, np.zeros((), np.float32))
                steps = ops.cast(self._store(self._updated, counter, counter + 1), "float64")
                corrections = [
                    self._number(weight, 1 / (1 - self._scalar(weight.name, key) ** steps))
                    for key in ("beta1", "beta2")
                ]
                first = first * corrections[0]
                second = second if mode is AdamMode.AdaMax else second * corrections[1]
            spread = second if mode is AdamMode.AdaMax else ops.sqrt(second)
            direction = self._decayed(weight, first / (spread + epsilon), WeightDecayMode.Decay)
            if "Lamb" in mode.name:
                length = ops.sqrt(_squared_norm(_decaying(weight.variable)))
                capped = ops.minimum(length, self._number(weight, "maxWeightNorm"))
                stride = ops.sqrt(_squared_norm(direction))
                direction = direction * ops.where((capped > 0) & (stride > 0), capped / stride, 1)
            return self._descend(weight, direction)

        return self._regularized(weight), finish

    def _adaptive(self, weight: _Weight) -> Step:
        mode, variant = self._form["mode"], self._form["rmsprop_tf_variant"]

        def finish(gradient: Tensor) -> Tensor:
            epsilon, state = self._number(weight, "eps"), self._state(weight, 1, int(variant))
            if mode is AdaptiveMode.AdaGrad:
                square = self._store(self._updated, state, wide(state) + gradient * gradient)
            else:
                square = self._average(weight, state, "alpha", gradient * gradient)
            if mode is AdaptiveMode.CenteredRMSProp:
                mean = self._average(weight, self._state(weight, 2), "alpha", gradient)
                square = square - mean * mean
            if mode is AdaptiveMode.AdaDelta:
                past = self._state(weight, 2)
                x = gradient * ops.sqrt(wide(past) + epsilon) / ops.sqrt(square + epsilon)
                self._average(weight, past, "alpha", x * x)
            else:
                x = gradient / (
                    ops.sqrt(square + epsilon) if variant else ops.sqrt(square) + epsilon
                )
            if not self._is_off(weight, "momentum"):
                velocity = self._state(weight, 3)
                x = x * self._number(weight, "learningRate") if variant else x
                x = self._store(
                    self._updated, velocity, wide(velocity) * self._number(weight, "momentum") + x
                )
                if variant:
                    return wide(weight.variable) - self._decayed(weight, x, WeightDecayMode.Decay)
            return self._descend(weight, self._decayed(weight, x, WeightDecayMode.Decay))

        return self._regularized(weight), finish

    def _update(self, weights: Sequence[_Weight]) -> None:
        kind = self._optimizer
        rules = {SGD: self._sgd, Adam: self._adam, Adaptive: self._adaptive}
        (rule,) = (each for family, each in rules.items() if isinstance(kind, family))
        steps = {weight.name: rule(weight) for weight in weights}
        clipped = {name: measured for name, (measured, _) in steps.items()}
        for group in kind._clipping:
            names = list(steps) if group.weightIds is None else group.weightIds
            if unknown := [name for name in names if name not in steps]:
                raise popart_exception(f"clip_norm_settings names {unknown}, which are not trained")
            if names:
                norm = ops.sqrt(_total([_squared_norm(clipped[name]) for name in names]))
                share = group.maxNorm / ops.maximum(norm, group.maxNorm)
                clipped.update({name: clipped[name] * share for name in names})
        for weight in weights:
            self._store(self._updated, weight.variable, steps[weight.name][1](clipped[weight.name]))

    def _count_large(self, tracked: Sequence[Tensor], finite: Tensor) -> list[Tensor]:
        """Variables for the gradients' elements beyond the bin edge, and for the batches seen."""
        edge = self._options.automaticLossScalingSettings.binEdgeLocation * np.finfo("float16").max
        large, batches = (self._main.variable(HIDDEN + name, 0.0) for name in ("large", "batches"))
        counts = [ops.reduce_sum(ops.cast(~(abs(wide(x)) < edge), "float64")) for x in tracked]
        self.accumulated[large] = ops.where(finite, large + _total(counts), np.inf)
        return [large, batches]

    def _adapt_loss_scale(self, growth: Tensor, large: Tensor, batches: Tensor, size: int) -> None:
        settings = self._options.automaticLossScalingSettings
        due = batches + 1 >= settings.updatePeriod
        elements = size * self._factors.accumulation * settings.updatePeriod
        crowded = self.accumulated[large] > settings.thresholdUpperCountProportion * elements
        # The scale seeds a float16 backward pass, so it must stay a float16 number itself.
        grown = ops.where(self.loss_scale * 2 <= 2.0**15, growth * 2, growth)
        self._updated[growth] = ops.where(due, ops.where(crowded, growth / 2, grown), growth)
        self._updated[large] = ops.where(due, 0, self.accumulated[large])
        self._updated[batches] = ops.where(due, 0, batches + 1)

    def build(
        self, gradients: Mapping[str, Sequence[Tensor]], tracked: Sequence[Tensor]
    ) -> dict[Tensor, Tensor]:
        """The value of each variable after this micro-batch."""
        main, ir, accumulation = self._main, self._main.ir, self._factors.accumulation
        position = main.input(MICRO_BATCH, "int64", ()) if accumulation > 1 else None
        finite = _all_finite(main, [x for each in gradients.values() for x in each])
        adapts = self._growth is not None and bool(tracked)
        if not adapts:
            message = (
                "a gradient is not finite (NaN or infinite), so this micro-batch changed nothing; "
                "check the inputs, or lower lossScaling or the learning rate"
            )
            finite = ops.require(finite, finite, message)
        # Automatic loss scaling overshoots by design. It drops those gradients, and steps back.
        weights = [
            _Weight(name, main.variables[name], [ops.where(finite, x, 0) for x in each])
            for name, each in gradients.items()
        ]
        for weight in weights:
            self._accumulate(weight, position)
        counters = self._count_large(tracked, finite) if tracked else []
        with main if position is None else ir.create_graph("update") as updating:
            self._update(weights)
            if self._growth is not None and tracked:
                size = sum(int(each.size) for each in tracked)
                self._adapt_loss_scale(self._growth, counters[0], counters[1], size)
        if position is None or not self._updated:
            return self.accumulated | self._updated
        waiting = ir.create_graph("accumulate")
        updating.outputs = list(self._updated.values())
        waiting.outputs = [self.accumulated.get(variable, variable) for variable in self._updated]
        chosen = ops.cond(ops.equal(position, accumulation - 1), updating, waiting)
        return self.accumulated | dict(zip(self._updated, chosen))
