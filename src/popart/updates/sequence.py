"""The order of an update: checking, accumulating, summing, clipping, and the loss scale."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import TensorProto

import benday
from benday import Tensor, ops
from benday.training.parallel.replicas import Replicas
from benday.training.updates.gradients import accumulated, clipped, faults, is_finite, joint_norm
from benday.training.updates.loss_scaling import CountedScale
from popart import ids
from popart.dataflow import Factors
from popart.enums import MeanReductionStrategy, ReductionType
from popart.errors import popart_exception
from popart.ids import HIDDEN
from popart.lowerings.table import wide
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.tensors import data_type
from popart.updates import formulas
from popart.updates.state import Trained, Variables, Weight

MICRO_BATCH = HIDDEN + "micro_batch"
"""With accumulation, an input: the position of the micro-batch in its batch."""


class Updates:
    """Gives what each variable holds after a micro-batch, which may be the last of its batch."""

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
        self._factors, self._replicas = factors, replicas
        self._averages = options.accumulationAndReplicationReductionType == ReductionType.Mean
        strategy = options.meanAccumulationAndReplicationReductionStrategy
        self._keeps_running_mean = self._averages and strategy == MeanReductionStrategy.Running
        key = random_key if options.enableStochasticRounding else None
        self._held = held = Variables(ir.main, optimizer, stored, replicas, key)
        self.state, self.settings, self.accumulated = held.state, held.settings, held.accumulated
        self._totals: dict[tuple[Tensor, ...], list[Tensor]] = {}
        self.loss_scale = held.scalar(None, "lossScaling")
        self._growth: Tensor | None = None
        if options.automaticLossScalingSettings.enabled:
            if optimizer.lossScaling().isConst():
                raise popart_exception(
                    "automatic loss scaling needs a lossScaling that is not const"
                )
            self._growth = self._main.variable(HIDDEN + "loss_scale_factor", 1.0)
            self.loss_scale = self.loss_scale * self._growth

    def scalars(self, weights: Sequence[Tensor]) -> dict[str, Tensor]:
        """By id, the optimiser's own numbers that can be anchored."""
        found = formulas.anchorable_scalars(self._held)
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
            weights += self._held.copies(name, kept)
        for weight in weights:
            self._accumulate(weight, position)
        counted = self._count_large(tracked, finite) if adapts else None
        with main if position is None else ir.create_graph("update") as updating:
            self._update(weights)
            if counted:
                self._adapt_loss_scale(counted, sum(int(each[0].size) for each in tracked))
        updated = self._held.updated
        if position is None or not updated:
            return self.accumulated | updated
        waiting = ir.create_graph("accumulate")
        updating.outputs = list(updated.values())
        waiting.outputs = [self.accumulated.get(variable, variable) for variable in updated]
        chosen = ops.cond(ops.equal(position, accumulation - 1), updating, waiting)
        return self.accumulated | dict(zip(updated, chosen))

    def _faults(self, conditions: Sequence[Sequence[Tensor]]) -> Tensor:
        """Over all replicas. Each entry has a condition for each local one."""
        return self._replicas.all_reduce([faults(own) for own in zip(*conditions)])[0]

    def _accumulate(self, weight: Weight, position: Tensor | None) -> None:
        gradients = weight.trained.gradients
        if formulas.is_combined(weight):
            formulas.add_to_velocity(weight, self._total(weight, gradients), self._divisor(weight))
            if weight.is_off("nesterov"):
                return
        if position is not None and weight.copy == 0:
            mean_of = position + 1 if self._keeps_running_mean else None
            for held, gradient in zip(weight.accumulators(), gradients, strict=True):
                self._held.accumulate(held, accumulated(held, gradient, mean_of))

    def _total(self, weight: Weight, terms: Sequence[Tensor]) -> Tensor:
        """The sum over the weight's group of replicas. Its copies share one exchange."""
        if (key := tuple(terms)) not in self._totals:
            groups = weight.trained.groups
            self._totals[key] = self._replicas.all_reduce([*map(wide, terms)], "add", groups)
        return self._totals[key][weight.copy]

    def _sum(self, weight: Weight) -> Tensor:
        """The gradient summed over micro-batches and replicas, still times the loss scale."""
        if not (accumulators := self.state.get(ids.ACCUM + weight.name)):
            return self._total(weight, weight.trained.gradients)
        self._held.updated |= {each: self._main.zeros(*each.type) for each in accumulators}
        total = self._total(weight, [self.accumulated[each] for each in accumulators])
        return total * self._factors.accumulation if self._keeps_running_mean else total

    def _divisor(self, weight: Weight) -> Tensor:
        members = self._replicas.count // len(weight.trained.groups or [None])
        return self.loss_scale * (self._factors.accumulation * members if self._averages else 1)

    def _update(self, weights: Sequence[Weight]) -> None:
        steps = [formulas.step_of(x, self._sum(x), self._divisor(x)) for x in weights]
        values = [step.measured for step in steps]
        for group in self._optimizer._clipping:
            for members in _clipped_together(weights, group.weightIds):
                norm = joint_norm(values[at] for at in members)
                for at in members:
                    values[at] = clipped(values[at], norm, group.maxNorm)
        for weight, step, value in zip(weights, steps, values):
            self._held.update(weight.variable, step.finish(value))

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
        self._held.updated.update(zip(held, new))


def _clipped_together(weights: Sequence[Weight], names: Sequence[str] | None) -> list[list[int]]:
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
