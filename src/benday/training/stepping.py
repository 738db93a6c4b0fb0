"""The steps and evaluations of a training session, each on one batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benday.errors import InputError
from benday.ir.types import FLOAT64, INT64, Array
from benday.runtime.session import Session, checked_names
from benday.training import feeding, graphs, state
from benday.training.batches import Batch, Feeds
from benday.training.feeding import Prepared
from benday.training.losses import Comparison, CrossEntropy
from benday.training.optimizers import Optimizer
from benday.training.parallel.collectives import Collectives, SingleProcess
from benday.training.parallel.distributed import DataParallel
from benday.training.programs import Programs
from benday.training.reads import require_known
from benday.training.schedules import value_of
from benday.training.step_builder import Request, StepBuilder, Task
from benday.training.updates import OwnNumbers
from benday.training.updates.loss_scaling import scales_to_try
from benday.training.updates.updater import is_overflow

LOSS = "loss"
"""The name by which the loss is fetched, unless a tensor of the model has it."""


class Stepping(Session):
    """The part of `TrainingSession` that runs programs."""

    _programs: Programs
    _parallel: DataParallel | None
    _slots: dict[str, dict[str, float]]
    """The optimizer's state that the session's memory has, whether or not it is still in use."""
    _declared_for: tuple[Any, ...] | None
    """The optimizer's form when that was last completed."""

    @property
    def optimizer(self) -> Optimizer | None:
        """Its settings, such as `lr`, may be changed between steps."""
        return self._builder.optimizer

    @property
    def steps(self) -> int:
        """How many steps have succeeded, those before a loaded checkpoint included."""
        return self._count(state.STEPS)

    def _step(
        self, batch: Batch, outputs: Sequence[str] | None, by_rows: bool
    ) -> tuple[list[Array], float]:
        """The loss and the fetched tensors, and the batch's weight in a mean over batches."""
        with self._program_cache.lock:
            parallel, builder = self._parallel, self._builder
            last = self._count(state.PHASE) + 1 >= builder.accumulate
            requests, settings = [], {}

            def prepare() -> Prepared:
                requests.append(self._request(self._fetched(outputs), last))
                settings.update(self._settings() if parallel else {})
                return self._prepare_step(batch, by_rows)

            if parallel is None:
                (values, weight), share = prepare(), 1.0
            else:
                values, share, weight = parallel.shares("step", prepare, settings)
            own = self._own_numbers(share, weight if builder.accumulate_by == "targets" else 1)
            numbers = self._numbers(own)

            def attempt(scale: dict[str, Array]) -> list[Array]:
                if parallel is not None:
                    total = None if last else own.total
                    return parallel.step(values, share, requests[0], numbers | scale, total)
                assert values is not None
                return self._programs.call(requests[0], values | numbers | scale).run()

            results = self._scaled(attempt)
            return [results[0], *self._in_order(outputs, results)], weight

    def _scaled(self, attempt: Callable[[dict[str, Array]], list[Array]]) -> list[Array]:
        """A step that fails changes nothing, so it can be taken again with a smaller scale."""
        if self._builder.loss_scale != "dynamic":
            return attempt(self._scales()[0])
        *others, smallest = self._scales()
        for scale in others:
            try:
                results = attempt(scale)
                break
            except Exception as error:
                overflows = functools.partial(is_overflow, error)
                if not all(self._processes.together("the loss's scale", overflows)):
                    raise
        else:
            results = attempt(scale := smallest)
        self._program_cache.memory.write({state.LAST_SCALE: scale[graphs.SCALE]})
        return results

    def _scales(self) -> list[dict[str, Array]]:
        """The feeds for each loss scale that the next step may try."""
        if (setting := self._builder.loss_scale) is None:
            return [{}]
        last = float(self._program_cache.memory.peek(state.LAST_SCALE))
        return [{graphs.SCALE: np.array(x)} for x in scales_to_try(setting, last, self.steps)]

    def _flush(self) -> None:
        """Update from the gradients that are pending, however few."""
        with self._program_cache.lock:
            if self._count(state.PHASE):
                numbers = self._numbers_for_pending()
                if self._parallel is None:
                    self._programs.run_aside(Task.FLUSH, numbers)
                else:
                    self._parallel.flush(numbers)

    def _evaluate(
        self, batch: Batch, number: int, names: Sequence[str] = ()
    ) -> tuple[float, float, int, int, list[Array]]:
        """A batch's weighted loss, its weight, how many labels are right, of how many, and the
        named tensors."""
        (values, weight), loss = self._prepare(batch, by_rows=True), self._builder.loss
        assert values is not None
        scores = feeding.classifies(self._builder)
        request = Request(Task.SCORE if scores else Task.EVALUATE, self._fetched(names))
        results, right, count = self._programs.call(request, values | nth(-number)).run(), 0, 0
        if scores:
            assert isinstance(loss, CrossEntropy)
            labels = feeding.without_fillers(values, batch)[loss.target]
            right, count = int(results.pop(1)), loss._counted_labels(labels).size
        return float(results[0]) * weight, weight, right, count, self._in_order(names, results)

    def _rate(self) -> float:
        """The learning rate of the next update, for the weights of no group."""
        return value_of(self.optimizer.lr, self._count(state.UPDATES)) if self.optimizer else 0.0

    def _settings(self) -> dict[str, Any]:
        """What all ranks must agree on. A function for the rate shows only in its values."""
        if (optimizer := self.optimizer) is None:
            return {"optimizer": None}
        rates = [value_of(x.lr, self._count(state.UPDATES)) for x, _ in optimizer._members()]
        return {"optimizer": f"{type(optimizer).__name__} {optimizer._stored()}", "lr": rates}

    def _prepare(self, batch: Batch, by_rows: bool) -> Prepared:
        if accelerator := self._program_cache.memory.accelerator:
            stay = batch.rows is None and self._parallel is None
            feeds = feeding.placed(self._builder, accelerator, batch.feeds, stay)
            batch = batch._replace(feeds=feeds)
        return feeding.prepared(self._builder, self._interface, batch, by_rows)

    def _prepare_step(self, batch: Batch, by_rows: bool) -> Prepared:
        """To accumulate by targets, those that the model computes must be counted beforehand."""
        loss, by_targets = self._builder.loss, self._builder.accumulate_by == "targets"
        values, weight = self._prepare(batch, by_rows or by_targets)
        if not (by_targets and isinstance(loss, Comparison) and loss.reduction == "mean"):
            return values, weight
        if values is None or loss.target in values:
            return values, weight
        request = Request(Task.TARGETS, (loss.target,) * loss._has_labels)
        shape, *labels = self._programs.call(request, values).run()
        target = labels[0] if labels else np.broadcast_to(np.float32(0), shape)
        return values, loss._count(target[: batch.rows] if target.ndim else target)

    def _checked(self, feeds: Feeds, complete: bool = False) -> dict[str, Array]:
        if accelerator := self._program_cache.memory.accelerator:
            feeds = feeding.placed(self._builder, accelerator, feeds, stay=False)
        return feeding.checked(self._builder, self._interface, feeds, complete)

    def _request(self, names: tuple[str, ...], last: bool) -> Request:
        if self.optimizer is None:
            raise InputError("this session has no optimizer", "give it optimizer=benday.AdamW()")
        self._declare_slots()
        task = Task.STAGE if self._parallel else Task.STEP if last else Task.ACCUMULATE
        return Request(task, names, self._builder.accumulate > 1 or self._count(state.PHASE) > 0)

    def _own_numbers(self, share: float = 1, weight: float = 1) -> OwnNumbers:
        """For a batch of this weight among those of one update, and this rank's share of it."""
        builder, memory = self._builder, self._program_cache.memory
        total = weight + (self._count(state.PHASE) and float(memory.peek(state.PENDING_WEIGHT)))
        is_sum = isinstance(builder.loss, Comparison) and builder.loss.reduction == "sum"
        mean = 1 if is_sum and builder.accumulate_by == "targets" else 1 / (total or 1)
        return OwnNumbers(share * weight, total, mean, builder.clip_norm or 0)

    def _numbers(self, own: OwnNumbers) -> dict[str, Array]:
        assert self.optimizer is not None
        counts = self._count(state.UPDATES), self._count(state.STATEFUL_UPDATES)
        return {graphs.NUMBERS: np.array([*own, *self.optimizer._scalars(*counts)], FLOAT64)}

    def _numbers_for_step(self) -> dict[str, Array]:
        """All that a step is fed beside its batch, if that has the usual weight."""
        return self._numbers(self._own_numbers()) | self._scales()[0]

    def _numbers_for_pending(self) -> dict[str, Array]:
        """For an update from the pending gradients alone, whose state this declares."""
        self._declare_slots()
        return self._numbers(self._own_numbers(weight=0))

    def _declare_slots(self) -> None:
        """A momentum that is switched on later needs state from then on."""
        if self.optimizer and (form := self.optimizer._form()) != self._declared_for:
            builder, memory = self._builder, self._program_cache.memory
            for name, slots in builder.slots().items():
                self._slots.setdefault(name, {}).update(slots)
            state.declare_slots(memory, builder.updated, self._slots, builder.mastered, builder.own)
            self._declared_for = form

    def _fetched(self, names: Sequence[str] | None) -> tuple[str, ...]:
        """Those that are the model's tensors."""
        listed = () if names is None else checked_names(names) or ()
        tensors = tuple(name for name in listed if not self._is_loss(name))
        require_known(tensors, self._builder.source)
        return tensors

    def _is_loss(self, name: str) -> bool:
        return name == LOSS and name not in self._builder.source.names

    def _in_order(self, names: Sequence[str] | None, results: Sequence[Array]) -> list[Array]:
        """The values for `names`, from the loss and the `_fetched` tensors."""
        tensors = iter(results[1:])
        listed = () if names is None else names
        return [results[0].copy() if self._is_loss(x) else next(tensors) for x in listed]

    def _count(self, name: str) -> int:
        return int(self._program_cache.memory.peek(name))

    @property
    def _replicas(self) -> Collectives | None:
        return self._parallel.replicas if self._parallel else None

    @property
    def _processes(self) -> Collectives:
        return self._replicas or SingleProcess()

    @property
    def _builder(self) -> StepBuilder:
        return self._programs.builder


def nth(evaluation: int) -> dict[str, Array]:
    return {graphs.EVALUATIONS: np.array(evaluation, INT64)}
