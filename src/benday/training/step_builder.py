"""What is trained, and the graph for each kind of call."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benday import ops
from benday.errors import InputError
from benday.ir.graph import Ir, Tensor
from benday.ir.types import INT64, Array, TensorType, is_float
from benday.runtime.feeds import require_fed
from benday.training import graphs, state
from benday.training.losses import Loss
from benday.training.optimizers import Optimizer
from benday.training.sources import IrSource, OnnxSource
from benday.training.updates import Gradients, Updater
from benday.training.weights import ties
from benday.training.weights.usage import UNUSED, WeightUsage

_OWN_MODULES = (Loss.__module__, Optimizer.__module__)
_PLAIN = (str, bool, int, float)
"""Types whose `repr` tells their whole value."""


class Task(enum.Enum):
    RUN = enum.auto()
    """The named tensors, in evaluation mode."""
    EVALUATE = enum.auto()
    """The loss, then the named tensors, in evaluation mode."""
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


class Request(NamedTuple):
    task: Task
    names: tuple[str, ...] = ()
    accumulates: bool = False


class Built(NamedTuple):
    ir: Ir
    stored_bytes: int = 0
    """How much of the forward pass the backward pass would read, if none were recomputed."""


@dataclass
class StepBuilder:
    """A session's settings, and the `Ir` that they give for each `Task`."""

    source: OnnxSource | IrSource
    loss: Loss | str
    optimizer: Optimizer | None
    usage: WeightUsage
    patterns: Sequence[str] | None
    dropout: bool
    live_statistics: bool
    accumulate: int
    clip_norm: float | None
    rank: int
    untied: bool = False
    """Whether a table and its copy train apart, as they did in the first release."""
    restored: Sequence[str] = ()
    """The constants that are not trained, but take their values from a checkpoint."""

    def __post_init__(self) -> None:
        usage, chosen = self.usage, set(self.usage.select(self.patterns))
        offered = {} if self.untied else usage.ties
        self.ties = {name: tie for name, tie in offered.items() if chosen & {name, tie.table}}
        chosen = {self.ties[name].table if name in self.ties else name for name in chosen}
        self.weights = self._types([name for name in usage.verdicts if name in chosen])
        self.statistics = self._types(usage.statistics)
        self.restored = [x for x in self.restored if x not in chosen and x not in self.statistics]

    def _types(self, names: Sequence[str]) -> dict[str, TensorType]:
        return {name: self.source.stored(name)[0] for name in names}

    @property
    def changing(self) -> list[str]:
        """The model's constants that are variables here."""
        return [*self.weights, *self.statistics, *self.restored]

    @property
    def form(self) -> tuple[Any, ...]:
        """What the programs depend on, of all that a checkpoint may change."""
        return self.changing, self.ties, bool(self.clip_norm)

    def identity(self) -> tuple[Any, ...] | None:
        """All that `build` depends on, beside the model and its arguments, in any process.

        None if that includes the user's own code or objects, which nothing identifies.
        """
        loss, optimizer = self.loss, self.optimizer
        parts = [each for each in (loss, optimizer) if isinstance(each, Loss | Optimizer)]
        if any(type(each).__module__ not in _OWN_MODULES for each in parts):
            return None
        settings = vars(loss) if isinstance(loss, Loss) else {"name": loss}
        given = [*settings.values(), self.dropout]
        if not all(type(x) in _PLAIN or isinstance(x, np.number) for x in given):
            return None
        return (
            (type(loss).__name__, settings),
            optimizer and optimizer._form(),
            ([*self.weights], [*self.statistics], self.restored, self.ties),
            (self.dropout, self.live_statistics, bool(self.clip_norm), self.rank),
        )

    def frozen(self) -> list[str]:
        """The other constants that the loss needs, but for sizes, which differ between exports."""
        own = {*self.changing, *self.ties}
        needed = [x for x, its in self.usage.verdicts.items() if its.why_not != UNUSED]
        return [
            x for x, type in self._types(needed).items() if x not in own and type.dtype != INT64
        ]

    def description(self) -> dict[str, Any]:
        """What a step computes, for the record of a run."""
        return {
            "loss": self.loss if isinstance(self.loss, str) else self.loss._describe(),
            "dropout": bool(self.dropout),
            "the checksum of the model's nodes": self.source.wiring(),
        }

    @property
    def fixed_rows(self) -> int | None:
        """The one batch size that the model takes, if it was exported for only one."""
        firsts = [port.shape[0] for port in self.source.interface.inputs if port.shape]
        sizes = [first for first in firsts if isinstance(first, int)]
        return sizes[0] if sizes and sizes == firsts else None

    @property
    def new_input(self) -> str | None:
        """The loss's target, if the model does not have it."""
        loss = self.loss
        return None if isinstance(loss, str) or loss.target in self.source.names else loss.target

    def build(
        self, request: Request, values: Mapping[str, Array], segment_bytes: int | None
    ) -> Built:
        task, accumulates = request.task, request.accumulates
        if task in (Task.APPLY, Task.FLUSH, Task.PREVIEW):
            return Built(self._update_alone(task))
        ir, loss, named = self._forward(request, values)
        main, ir.frugal = ir.main, segment_bytes is not None
        if loss is None or task is Task.EVALUATE:
            main.outputs = named if loss is None else [loss, *named]
            main.updates.clear()
            return Built(ir)
        if task is Task.GRADIENTS:
            for tensor in named:
                if not is_float(tensor.dtype):
                    raise InputError(f"{tensor.describe()} has no gradient", "only floats have one")
            found, _, stored = graphs.backward(loss, named, segment_bytes)
            main.outputs = [ops.cast(x, like.dtype) for x, like in zip(found, named, strict=True)]
            main.updates.clear()
            main.volatile.update(self.weights)
            return Built(ir, stored)

        at_once = task is Task.STEP and not accumulates
        updater, loss = self._updater(ir, accumulates, at_once), graphs.checked(loss)
        main.outputs = [loss, *named]
        main.volatile.update(self.weights)
        stages = task in (Task.STAGE, Task.STAGE_PENDING)
        seed = updater.share(loss) if stages else None
        wrt = [main.variables[name] for name in self.weights]
        found, lookups, stored = graphs.backward(loss, wrt, segment_bytes, seed, updater.as_rows)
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
        return Built(ir, stored)

    def _update_alone(self, task: Task) -> Ir:
        updater = self._updater(Ir(), averages=True, at_once=False)
        kind = state.STAGED if task is Task.APPLY else state.PENDING
        updater.update({name: updater.slot(kind, name) for name in self.weights}, {})
        updater.count(updated=True, stepped=task is Task.APPLY)
        if task is Task.PREVIEW:
            updater.main.outputs = [updater.main.updates[name] for name in self.weights]
            updater.main.updates.clear()
        return updater.ir

    def _updater(self, ir: Ir, averages: bool, at_once: bool) -> Updater:
        assert self.optimizer is not None
        clips, tied = bool(self.clip_norm), {tie.table for tie in self.ties.values()}
        axes = {x: self.usage.verdicts[x].table_axis for x in self.weights if x not in tied}
        tables = {name: axis for name, axis in axes.items() if axis is not None}
        return Updater(ir, self.weights, tables, self.optimizer, clips, averages, at_once)

    def _forward(
        self, request: Request, values: Mapping[str, Array]
    ) -> tuple[Ir, Tensor | None, list[Tensor]]:
        task, source = request.task, self.source
        ends = [] if task is Task.RUN else loss_reads(self.loss, source)
        results = list(dict.fromkeys([*ends, *request.names]))
        require_fed(source.inputs_for(results), values)
        variables = {*self.changing, *self.ties}
        if task is Task.GRADIENTS:
            variables.update(name for name in request.names if name in source.stored_names())
        how: dict[str, Any] = {
            "random_key": functools.partial(graphs.evaluation_key, rank=self.rank)
        }
        if task not in (Task.RUN, Task.EVALUATE):
            how = {"dropout": self.dropout, "live_statistics": self.live_statistics}
            how["random_key"] = functools.partial(graphs.random_key, rank=self.rank)
        ir = source.lower(results, values, variables, **how)
        main = ir.main
        tensors = dict(zip(results, main.outputs, strict=True))
        own = {**main.variables, **{tensor.name: tensor for tensor in main.inputs}}
        ties.apply(main, self.ties)
        if task is Task.GRADIENTS:
            named = [own.get(name) or tensors[name] for name in request.names]
        else:
            # If it is a weight, an Identity keeps its value from before the update.
            fetched = (tensors[name] for name in request.names)
            named = [ops.identity(x) if x.role == "variable" else x for x in fetched]
        if task is Task.RUN:
            return ir, None, named
        rows = values.get(graphs.COUNTED)
        counted = None if rows is None else main.input(graphs.COUNTED, rows.dtype, rows.shape)
        with ir.origin("loss"):
            if isinstance(self.loss, str):
                return ir, graphs.total(tensors[self.loss], counted), named
            prediction = tensors[self.loss.prediction]
            if not is_float(prediction.dtype):
                raise InputError(f"the prediction {prediction.describe()} is no float tensor")
            target = tensors.get(self.loss.target) or _target(self.loss, prediction, values)
            unquantized = source.unquantized(self.loss.prediction)
            adapted = self.loss._for_probabilities(main[unquantized] if unquantized else prediction)
            loss, prediction = adapted or (self.loss, prediction)
            return ir, loss._build(prediction, ops.stop_gradient(target), counted), named


def loss_reads(loss: Loss | str, source: OnnxSource | IrSource) -> Sequence[str]:
    """The model's tensors that the loss is made of."""
    if isinstance(loss, str):
        return [loss]
    return [loss.prediction, *[loss.target] * (loss.target in source.names)]


def _target(loss: Loss, prediction: Tensor, values: Mapping[str, Array]) -> Tensor:
    main = prediction.graph
    dtype, shape = loss._target_type(prediction)
    if loss.target in values:
        example, symbols = values[loss.target], main.ir.symbols
        dtype = example.dtype
        shape = tuple(symbols.new(f"{loss.target}[{a}]", n) for a, n in enumerate(example.shape))
    return main.input(loss.target, dtype, shape)
