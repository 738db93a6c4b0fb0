"""The optimisers' formulas, as ops in the graph of one micro-batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import TensorProto, numpy_helper

import benday
from benday import Tensor, ops
from benday.training.parallel.replicas import Groups, Replicas
from benday.training.updates.gradients import (
    accumulated,
    clipped,
    faults,
    finite_part,
    is_finite,
    joint_norm,
    trust_ratio,
)
from benday.training.updates.loss_scaling import CountedScale, unscaled
from benday.training.updates.rounding import rounded_at_random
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
from popart.tensors import Array, data_type, numpy_type

MICRO_BATCH = HIDDEN + "micro_batch"
"""With accumulation, an input: the position of the micro-batch in its batch."""

Step: TypeAlias = tuple[Tensor, Callable[[Tensor], Tensor]]
"""The tensor that clipping acts on, and the function from its clipped form to the new weight."""


class Trained(NamedTuple):
    variables: Sequence[Tensor]
    """One that the local replicas share, or one for each."""
    gradients: Sequence[Tensor]
    """This micro-batch's, from each local replica."""
    groups: Groups = None
    """The replicas that sum their gradients."""


class _Weight(NamedTuple):
    """One of a weight's variables."""

    name: str
    trained: Trained
    copy: int

    @property
    def variable(self) -> Tensor:
        return self.trained.variables[self.copy]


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
        replicas: Replicas,
    ) -> None:
        """`stored` has the state that an earlier session saved.

        `random_key` must be the same in every process, since they round shared weights by it.
        """
        self._main, self._optimizer, self._options = ir.main, optimizer, options
        self._factors, self._stored, self._random_key = factors, stored, random_key
        self._form, self._replicas = optimizer._form, replicas
        self.state: dict[str, list[Tensor]] = {}
        """By id, the variable that the local replicas share, or one for each."""
        self.settings: dict[str, tuple[str | None, str]] = {}
        """For each variable that holds a hyper-parameter: its weight, if any, and its key."""
        self.accumulated: dict[Tensor, Tensor] = {}
        self._updated: dict[Tensor, Tensor] = {}
        self._scalars: dict[tuple[str | None, str], Tensor] = {}
        self._streams: dict[Tensor, int] = {}
        self._totals: dict[tuple[Tensor, ...], list[Tensor]] = {}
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

    def _variable(self, prefix: str, weight: _Weight, first: Array, count: int = 0) -> Tensor:
        """The state for one of `count` copies, by default as many as the weight has."""
        name = prefix + weight.name
        copies = self.state.setdefault(name, [])
        if weight.copy == len(copies):
            value = self._saved(name, weight, first) if name in self._stored else first
            own = ids.of_replica(name, weight.copy, count or len(weight.trained.variables))
            copies.append(self._main.variable(own, value))
            self._streams[copies[-1]] = self._streams.get(copies[0], len(self._streams))
        return copies[weight.copy]

    def _saved(self, name: str, weight: _Weight, like: Array) -> Array:
        """A saved state has one value, or one for each group or replica."""
        value, replicas = numpy_helper.to_array(self._stored[name]), self._replicas
        replica, groups = replicas.local[weight.copy], weight.trained.groups or [replicas.local]
        group = next(number for number, members in enumerate(groups) if replica in members)
        for count, row in (1, 0), (len(groups), group), (replicas.count, replica):
            if value.size == count * like.size:
                return np.array(value.reshape(count, *like.shape)[row], like.dtype)
        raise popart_exception(f"the model's {name!r} does not have the shape {like.shape}")

    def _like(self, weight: _Weight, type_key: str, value: Any = 0) -> Array:
        stated = self._form[type_key]
        dtype = weight.variable.dtype if stated == DataType.UNDEFINED else numpy_type(stated)
        return np.broadcast_to(value, sizes(weight.variable)).astype(dtype)

    def _state(self, weight: _Weight, number: int, first: Any = 0) -> Tensor:
        prefix = (ids.ACCL, ids.ACCL1, ids.ACCL2, ids.ACCL3)[number]
        like = self._like(weight, f"accl{max(number, 1)}_type", first)
        return self._variable(prefix, weight, like)

    def _store(self, into: dict[Tensor, Tensor], variable: Tensor, value: Tensor) -> Tensor:
        rounded = value
        if self._options.enableStochasticRounding and variable.dtype == np.float16:
            # A weight's copies have one stream, so that those of a group keep the same bits.
            stream = self._streams[variable] * 2 + (into is self.accumulated)
            rounded = rounded_at_random(wide(value), variable.dtype, self._random_key, stream)
        into[variable] = ops.cast(rounded, variable.dtype)
        return value

    def _divisor(self, weight: _Weight) -> Tensor:
        mean = self._options.accumulationAndReplicationReductionType == ReductionType.Mean
        members = self._replicas.count // len(weight.trained.groups or [None])
        return self.loss_scale * (self._factors.accumulation * members if mean else 1)

    def _total(self, weight: _Weight, terms: Sequence[Tensor]) -> Tensor:
        """The sum over the weight's group of replicas. Its copies share one exchange."""
        if (key := tuple(terms)) not in self._totals:
            groups = weight.trained.groups
            self._totals[key] = self._replicas.all_reduce([*map(wide, terms)], "add", groups)
        return self._totals[key][weight.copy]

    def _faults(self, conditions: Sequence[Sequence[Tensor]]) -> Tensor:
        """Over all replicas. Each entry has a condition for each local one."""
        return self._replicas.all_reduce([faults(own) for own in zip(*conditions)])[0]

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
            assert weight.variable.data is not None
            initial = weight.variable.data.read().astype(np.float64)
            velocity = self._state(weight, 0, share * np.where(np.isfinite(initial), initial, 0))
            gain = self._scalar(weight.name, "velocityScaling") / self._divisor(weight)
            gain = self._number(weight, gain * (1 - self._scalar(weight.name, "dampening")))
            total = self._total(weight, weight.trained.gradients)
            self._store(self.accumulated, velocity, accumulated(velocity, total * gain))
            if self._is_off(weight, "nesterov"):
                return
        if position is not None and weight.copy == 0:
            zeros, gradients = self._like(weight, "accum_type"), weight.trained.gradients
            mean_of = position + 1 if self._keeps_running_mean() else None
            for copy, gradient in enumerate(gradients):
                held = self._variable(ids.ACCUM, weight._replace(copy=copy), zeros, len(gradients))
                self._store(self.accumulated, held, accumulated(held, gradient, mean_of))

    def _sum(self, weight: _Weight) -> Tensor:
        """The gradient summed over micro-batches and replicas, still times the loss scale."""
        if not (accumulators := self.state.get(ids.ACCUM + weight.name)):
            return self._total(weight, weight.trained.gradients)
        self._updated |= {each: self._main.zeros(*each.type) for each in accumulators}
        total = self._total(weight, [self.accumulated[each] for each in accumulators])
        return total * self._factors.accumulation if self._keeps_running_mean() else total

    def _unscaled(self, weight: _Weight, total: Tensor) -> Tensor:
        return unscaled(total, self._divisor(weight))

    def _decayed(self, weight: _Weight, x: Tensor, mode: WeightDecayMode | None = None) -> Tensor:
        """`x` plus the weight decay, if the optimiser adds it at this point."""
        if self._is_off(weight, "weightDecay") or self._form.get("weight_decay_mode") != mode:
            return x
        return x + finite_part(weight.variable) * self._number(weight, "weightDecay")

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
                decay = finite_part(new) * (undamped * self._number(weight, "weightDecay"))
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
                counter = self._variable(ids.STEP, weight, np.zeros((), np.float32))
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
                cap = self._number(weight, "maxWeightNorm")
                direction = direction * trust_ratio(finite_part(weight.variable), direction, cap)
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
        steps = [rule(weight) for weight in weights]
        values = [measured for measured, _ in steps]
        for group in kind._clipping:
            for members in _clipped_together(weights, group.weightIds):
                norm = joint_norm(values[at] for at in members)
                for at in members:
                    values[at] = clipped(values[at], norm, group.maxNorm)
        for weight, (_, finish), value in zip(weights, steps, values):
            self._store(self._updated, weight.variable, finish(value))

    def _count_large(self, tracked: Sequence[Sequence[Tensor]], finite: Tensor) -> CountedScale:
        assert self._growth is not None
        edge = self._options.automaticLossScalingSettings.binEdgeLocation * np.finfo("float16").max
        large, batches = (self._main.variable(HIDDEN + name, 0.0) for name in ("large", "batches"))
        count = self._faults([[abs(wide(x)) < edge for x in each] for each in tracked])
        self.accumulated[large] = ops.where(finite, large + ops.cast(count, large.dtype), np.inf)
        return CountedScale(self._growth, large, batches)

    def _adapt_loss_scale(self, held: CountedScale, size: int) -> None:
        settings = self._options.automaticLossScalingSettings
        period = settings.updatePeriod
        elements = size * self._replicas.count * self._factors.accumulation * period
        new = held._replace(large=self.accumulated[held.large]).after_update(
            self.loss_scale, period, settings.thresholdUpperCountProportion * elements
        )
        self._updated.update(zip(held, new))

    def scalars(self, weights: Sequence[Tensor]) -> dict[str, Tensor]:
        """By id, the optimiser's own numbers that can be anchored: those that may change."""
        given = self._optimizer._of(None)

        def single(key: str) -> Tensor:
            return ops.cast(self._scalar(None, key), "float32")

        found = {}
        if not given["lossScaling"].constant:
            found[ids.LOSS_SCALING] = single("lossScaling")
        if isinstance(self._optimizer, SGD) and given["momentum"] == (0, True):
            if not (given["learningRate"].constant and given["lossScaling"].constant):
                found[ids.SCALED_RATE] = single("learningRate") / single("lossScaling")
            if not (given["learningRate"].constant and given["weightDecay"].constant):
                found[ids.DECAY_FACTOR] = 1 - single("learningRate") * single("weightDecay")
        types = {data_type(weight.dtype).name for weight in weights}
        return {prefix + type: value for prefix, value in found.items() for type in types}

    def build(
        self, trained: Mapping[str, Trained], tracked: Sequence[Sequence[Tensor]]
    ) -> dict[Tensor, Tensor]:
        """The value of each variable after this micro-batch.

        `tracked` has the gradients that automatic loss scaling watches, from each local replica.
        """
        main, ir, accumulation = self._main, self._main.ir, self._factors.accumulation
        position = main.input(MICRO_BATCH, "int64", ()) if accumulation > 1 else None
        conditions = [[*map(is_finite, each.gradients)] for each in trained.values()]
        finite = ops.equal(self._faults(conditions), 0) if trained else main.constant(True)
        adapts = self._growth is not None and bool(tracked)
        if not adapts:
            message = (
                "a gradient is not finite (NaN or infinite), so this micro-batch changed nothing; "
                "check the inputs, or lower lossScaling or the learning rate"
            )
            finite = ops.require(finite, finite, message)
        weights = []
        for name, each in trained.items():
            # Automatic loss scaling overshoots by design. It drops those gradients, and steps back.
            kept = each._replace(gradients=[ops.where(finite, x, 0) for x in each.gradients])
            weights += [_Weight(name, kept, copy) for copy in range(len(each.variables))]
            self._streams |= dict.fromkeys(each.variables, len(self._streams))
        for weight in weights:
            self._accumulate(weight, position)
        counted = self._count_large(tracked, finite) if adapts else None
        with main if position is None else ir.create_graph("update") as updating:
            self._update(weights)
            if counted:
                self._adapt_loss_scale(counted, sum(int(each[0].size) for each in tracked))
        if position is None or not self._updated:
            return self.accumulated | self._updated
        waiting = ir.create_graph("accumulate")
        updating.outputs = list(self._updated.values())
        waiting.outputs = [self.accumulated.get(variable, variable) for variable in self._updated]
        chosen = ops.cond(ops.equal(position, accumulation - 1), updating, waiting)
        return self.accumulated | dict(zip(self._updated, chosen))


def _clipped_together(weights: Sequence[_Weight], names: Sequence[str] | None) -> list[list[int]]:
    """The positions of a clipping group's weights: once, or for each local replica."""
    known = {weight.name for weight in weights}
    if unknown := [name for name in names or () if name not in known]:
        raise popart_exception(f"clip_norm_settings names {unknown}, which are not trained")
    copies: dict[int, list[int]] = {}
    for at, weight in enumerate(weights):
        if names is None or weight.name in names:
            copies.setdefault(weight.copy, []).append(at)
    assert len(set(map(len, copies.values()))) < 2, "each replica needs a copy of all, or of none"
    return list(copies.values())
