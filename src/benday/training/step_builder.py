"""What is trained, and the graph for each kind of call."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from benday import ops
from benday.errors import InputError
from benday.ir.graph import Graph, Ir, Tensor
from benday.ir.types import FLOAT64, INT64, Array, TensorType, is_float
from benday.training import graphs, state
from benday.training.forward import AnyLoss, Forward, Lowered
from benday.training.losses import Comparison, Loss
from benday.training.optimizers import Optimizer
from benday.training.parallel.shares import ShareOps, Shares
from benday.training.reads import Reads
from benday.training.sources import Source
from benday.training.updates.loss_scaling import LossScale, scaled_seed, unscaled
from benday.training.updates.updater import Gradients, Updater
from benday.training.weights.usage import UNUSED, WeightUsage

if TYPE_CHECKING:
    from benday.training.adapters import LoRA

_PLAIN = (str, bool, int, float, tuple, type(None))
"""Types whose `repr` tells their whole value. The only tuple is one of floats."""


class Task(enum.Enum):
    RUN = enum.auto()
    """The named tensors, in evaluation mode."""
    EVALUATE = enum.auto()
    """The loss, then the named tensors, in evaluation mode."""
    SCORE = enum.auto()
    """As EVALUATE, with the number of right labels after the loss."""
    TARGETS = enum.auto()
    """The shape of the loss's prediction, then the named tensors, as a step has them."""
    GRADIENTS = enum.auto()
    """The gradients of the named tensors."""
    STEP = enum.auto()
    """The loss and the named tensors, with an update."""
    ACCUMULATE = enum.auto()
    """As STEP, but the gradients are added to the pending ones."""
    STAGE = enum.auto()
    """As ACCUMULATE, but the sums are staged: nothing lasts until all ranks have succeeded.

    The APPLY that follows checks them, so they can leave for the other ranks as they are made.
    """
    STAGE_PENDING = enum.auto()
    """As STAGE, where no APPLY follows, and so with the checks."""
    APPLY = enum.auto()
    """Only the update, from the staged gradients."""
    FLUSH = enum.auto()
    """Only the update, from the pending gradients."""
    PREVIEW = enum.auto()
    """The weights that FLUSH would leave."""

    @property
    def evaluates(self) -> bool:
        """Whether the model runs without dropout, and with the stored statistics."""
        return self in (Task.RUN, Task.EVALUATE, Task.SCORE)


class Request(NamedTuple):
    task: Task
    names: tuple[str, ...] = ()
    accumulates: bool = False


class Built(NamedTuple):
    ir: Ir
    stored_bytes: int = 0
    """How much of the forward pass the backward pass would read, if none were recomputed."""


@dataclass(kw_only=True)
class StepBuilder:
    """A session's settings, and the `Ir` that they give for each `Task`."""

    source: Source
    loss: AnyLoss
    reads: Reads
    optimizer: Optimizer | None
    usage: WeightUsage
    patterns: Sequence[str] | None
    frozen_patterns: Sequence[str]
    adapters: LoRA | None
    stopped: Sequence[str]
    """The tensors through which no gradient flows."""
    dropout: bool
    live_statistics: bool
    accumulate: int
    accumulate_by: str
    clip_norm: float | None
    loss_scale: LossScale
    stochastic_rounding: bool
    rank: int
    shares: Shares | None = None
    """If each rank keeps the optimizer's state for only its share of the weights."""
    untied: bool = False
    """Whether a table and its copy train apart, as they did in the first release."""
    assigned: Sequence[str] = ()
    """The constants that are not trained, but have values from `set_weights` or a checkpoint."""

    def __post_init__(self) -> None:
        chosen, self.ties = self.usage.trained(
            self.source.adapter_names,
            self.patterns,
            self.frozen_patterns,
            self.assigned,
            self.untied,
        )
        self.weights = self.source.types(chosen)
        self.statistics = self.source.types(self.usage.statistics)
        self.assigned = sorted({*self.assigned} - {*chosen, *self.statistics})

    @property
    def changing(self) -> list[str]:
        """The model's constants that are variables here."""
        return [*self.weights, *self.statistics, *self.assigned]

    @property
    def mastered(self) -> set[str]:
        """The weights that have a float32 copy."""
        if self.optimizer is None or self.stochastic_rounding:
            return set()
        return {name for name, type in self.weights.items() if state.wide(type) != type}

    @property
    def updated(self) -> dict[str, TensorType]:
        """For each weight, the type of the part that this rank updates."""
        shares = self.shares
        return (
            {x: shares.type(type) for x, type in self.weights.items()} if shares else self.weights
        )

    def own(self, whole: Array) -> Array:
        """That part of a value in the shape of a weight."""
        return self.shares.own(whole) if self.shares else whole

    def groups(self) -> dict[str, int]:
        """For each weight, the number of its group in the optimizer, from 1; or else 0."""
        found = dict.fromkeys(self.weights, 0)
        for number, pattern in enumerate((self.optimizer and self.optimizer.groups) or (), 1):
            for name in self.usage.matching(pattern, "groups") & found.keys():
                found[name] = found[name] or number
        return found

    def slots(self) -> state.Slots:
        members = [x._slots() for x, _ in self.optimizer._members()] if self.optimizer else [{}]
        return {name: members[group] for name, group in self.groups().items()}

    @property
    def form(self) -> tuple[Any, ...]:
        """What the programs depend on, of all that a checkpoint or `set_weights` may change."""
        switches = bool(self.clip_norm), bool(self.loss_scale), self.stochastic_rounding
        return [*self.weights], self.assigned, self.ties, self.accumulate_by, switches

    def identity(self) -> tuple[Any, ...] | None:
        """All that `build` depends on, beside the model and its arguments, in any process.

        None if that includes the user's own code or objects, which nothing identifies.
        """
        loss, optimizer = self.loss, self.optimizer
        parts = [each for each in (loss, optimizer) if isinstance(each, Comparison | Optimizer)]
        if isinstance(loss, Loss) or not all(map(_is_bendays, parts)):
            return None
        settings = {"name": loss} if isinstance(loss, str) else vars(loss)
        given = [*settings.values(), self.dropout]
        if not all(type(x) in _PLAIN or isinstance(x, np.number) for x in given):
            return None
        return (
            (type(loss).__name__, settings),
            optimizer and optimizer._form(),
            (self.form, [*self.statistics], self.stopped),
            (self.dropout, self.live_statistics, self.rank),
        )

    def frozen(self) -> list[str]:
        """The other constants that the loss needs, but for sizes, which differ between exports."""
        own = {*self.changing, *self.ties}
        needed = [x for x, its in self.usage.verdicts.items() if its.why_not != UNUSED]
        return [
            x
            for x, type in self.source.types(needed).items()
            if x not in own and type.dtype != INT64
        ]

    def description(self) -> dict[str, Any]:
        """What a step computes, for the record of a run."""
        return {
            "loss": self.loss if isinstance(self.loss, str) else self.loss._describe(),
            "dropout": bool(self.dropout),
            "stop_gradient": sorted(self.stopped),
            "the checksum of the model's nodes": self.source.wiring(),
        }

    @property
    def fixed_rows(self) -> int | None:
        """The one batch size that the model takes, if it was exported for only one."""
        firsts = [port.shape[0] for port in self.source.interface.inputs if port.shape]
        sizes = [first for first in firsts if isinstance(first, int)]
        return sizes[0] if sizes and sizes == firsts else None

    def misfit(
        self, error: InputError, values: Mapping[str, Array], run: Callable[[Request], list[Array]]
    ) -> InputError | None:
        """Which target the loss has refused. A program's own error is a fixed text."""
        loss = self.loss
        if not (isinstance(loss, Comparison) and f"{loss.target!r} holds a " in error.message):
            return None
        shape, *computed = run(Request(Task.TARGETS, self.reads.targets[:1]))
        return loss._misfit(shape.tolist(), computed[0] if computed else values[loss.target])

    def build(
        self, request: Request, values: Mapping[str, Array], segment_bytes: int | None
    ) -> Built:
        task = request.task
        if task in (Task.APPLY, Task.FLUSH, Task.PREVIEW):
            return Built(self._update_alone(task))
        lowered, results = self._forward(request, values)
        main, stored = lowered.main, 0
        main.ir.frugal = segment_bytes is not None
        if task is Task.GRADIENTS:
            wrt = [lowered.sources.get(name) or lowered.tensors[name] for name in request.names]
            stored = self._gradients(results[0], wrt, segment_bytes)
        else:
            # If it is a weight, an Identity keeps its value from before the update.
            fetched = (lowered.tensors[name] for name in request.names)
            results += [ops.identity(x) if x.role == "variable" else x for x in fetched]
            main.outputs = results
        if task.evaluates or task in (Task.TARGETS, Task.GRADIENTS):
            main.updates.clear()
        else:
            stored = self._step(request, main, segment_bytes)
        if not task.evaluates:
            main.volatile.update(self.weights)
        return Built(main.ir, stored)

    def _forward(
        self, request: Request, values: Mapping[str, Array]
    ) -> tuple[Lowered, list[Tensor]]:
        """The graph, and the outputs that come before the named tensors."""
        task, variables = request.task, {*self.changing, *self.ties}
        if task is Task.GRADIENTS:
            variables.update(name for name in request.names if name in self.source.stored_names())
        key = graphs.evaluation_key if task.evaluates else graphs.random_key
        how: dict[str, Any] = {"random_key": functools.partial(key, rank=self.rank)}
        if not task.evaluates:
            how |= {"dropout": self.dropout, "live_statistics": self.live_statistics}
        stopped = () if task.evaluates else self.stopped
        forward = Forward(self.source, values, variables, self.ties, stopped, how)
        if task is Task.RUN:
            return forward.lower(request.names), []
        names = [*(() if self.reads.is_guess else self.reads.names), *request.names]
        if task is Task.TARGETS:
            lowered = forward.lower(names)
            return lowered, [ops.dimensions(lowered.main, lowered.tensors[names[0]].shape)]
        wrt = request.names if task is Task.GRADIENTS else ()
        return forward.with_loss(self.loss, names, wrt, scores=task is Task.SCORE)

    def _gradients(self, loss: Tensor, wrt: Sequence[Tensor], segment_bytes: int | None) -> int:
        for tensor in wrt:
            if not is_float(tensor.dtype):
                raise InputError(f"{tensor.describe()} has no gradient", "only floats have one")
        found, _, stored = self._backward(loss, wrt, segment_bytes, None)
        loss.graph.outputs = [ops.cast(x, like.dtype) for x, like in zip(found, wrt, strict=True)]
        return stored

    def _backward(
        self,
        loss: Tensor,
        wrt: Sequence[Tensor],
        segment_bytes: int | None,
        seed: Tensor | None,
        **more: Any,
    ) -> graphs.Backward:
        if not self.loss_scale:
            return graphs.backward(loss, wrt, segment_bytes, seed, **more)
        scale = loss.graph.input(graphs.SCALE, FLOAT64, ())
        scaled = scaled_seed(loss, scale) * (1 if seed is None else seed)
        found = graphs.backward(loss, wrt, segment_bytes, scaled, **more)
        return found._replace(gradients=[unscaled(x, scale) for x in found.gradients])

    def _step(self, request: Request, main: Graph, segment_bytes: int | None) -> int:
        """Add the backward pass of the first output, and what becomes of the gradients."""
        task, accumulates = request.task, request.accumulates
        updater = self._updater(main.ir, accumulates, task is Task.STEP and not accumulates)
        loss = graphs.checked(main.outputs[0])
        main.outputs = [loss, *main.outputs[1:]]
        stages = task in (Task.STAGE, Task.STAGE_PENDING)
        is_weighed = stages or (accumulates and self.accumulate_by == "targets")
        seed = updater.share(loss) if is_weighed else None
        wrt = [main.variables[name] for name in self.weights]
        found, lookups, stored = self._backward(
            loss, wrt, segment_bytes, seed, as_rows=updater.as_rows
        )
        gradients: Gradients = dict(zip(self.weights, found, strict=True))
        if self.live_statistics:
            updater.check_statistics(list(self.statistics))
        if accumulates:
            gradients = updater.with_pending(gradients)
        if stages:
            staged = gradients if task is Task.STAGE else updater.checked(gradients)
            updater.keep(state.STAGED, staged)
            updater.stage_statistics(list(self.statistics))
        elif task is Task.ACCUMULATE:
            updater.keep(state.PENDING, updater.checked(gradients))
            updater.count(updated=False)
        else:
            updater.update(gradients, {x: lookups.get(at) for at, x in enumerate(gradients)})
            updater.count(updated=True)
        return stored

    def _update_alone(self, task: Task) -> Ir:
        updater = self._updater(Ir(), averages=True, at_once=False, shares=self.shares)
        kind = state.STAGED if task is Task.APPLY else state.PENDING
        updater.update({name: updater.summed(kind, name) for name in self.weights}, {})
        updater.count(updated=True, stepped=task is Task.APPLY)
        if task is Task.PREVIEW:
            updater.main.outputs = [updater.main.updates[name] for name in self.weights]
            updater.main.updates.clear()
        return updater.ir

    def _updater(
        self, ir: Ir, averages: bool, at_once: bool, shares: Shares | None = None
    ) -> Updater:
        assert self.optimizer is not None
        tied = {tie.table for tie in self.ties.values()}
        axes = {x: self.usage.verdicts[x].table_axis for x in self.weights if x not in tied}
        return Updater(
            ir,
            self.weights,
            {name: axis for name, axis in axes.items() if axis is not None},
            self.optimizer,
            self.groups(),
            clips=bool(self.clip_norm),
            averages=averages,
            at_once=at_once,
            rounds_at_random=self.stochastic_rounding,
            skips_idle=self.reads.is_guess,
            across=ShareOps(shares) if shares else None,
        )


def _is_bendays(part: object) -> bool:
    return type(part).__module__.startswith(f"{__package__}.")
