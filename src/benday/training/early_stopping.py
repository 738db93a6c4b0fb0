"""Keeping the weights of a run's best epoch, and telling when its patience has run out."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from benday.ir.types import Array, compute_dtype
from benday.training.runs import RunRecord

if TYPE_CHECKING:
    from benday.training.session import TrainingSession


@dataclass
class EarlyStopping:
    """All its state is in the run's record, and so in every checkpoint."""

    session: TrainingSession
    run: RunRecord

    @property
    def is_due(self) -> bool:
        return self.run.patience is not None and self.run.waited >= max(self.run.patience, 1)

    def is_best(self, loss: float) -> bool:
        return loss < (math.inf if self.run.best_loss is None else self.run.best_loss)

    def note(self, loss: float) -> None:
        """An epoch has ended with this validation loss."""
        run = self.run
        if self.is_best(loss):
            run.best_loss, run.waited, run.spare = loss, 0, self._present()
        else:
            run.waited += 1

    def use_best(self) -> None:
        if self.run.spare and not self.run.has_best:
            self._exchange()

    def use_last(self) -> None:
        """The optimizer's state belongs to the last weights, so a run goes on from those."""
        if self.run.has_best:
            self._exchange()

    def _present(self) -> dict[str, Array]:
        """As float32 at least, which a checkpoint can hold."""
        builder, cache = self.session._builder, self.session._program_cache
        with cache.lock:
            values = {x: cache.memory.read(x) for x in (*builder.weights, *builder.statistics)}
        return {name: x.astype(compute_dtype(x.dtype), copy=False) for name, x in values.items()}

    def _exchange(self) -> None:
        session, run, builder = self.session, self.run, self.session._builder
        with session._program_cache.lock:
            present = self._present()
            weights, statistics = (
                {name: run.spare[name].astype(x.dtype, copy=False) for name, x in types.items()}
                for types in (builder.weights, builder.statistics)
            )
            session.set_weights(weights)
            session._program_cache.memory.write(statistics)
            run.spare, run.has_best = present, not run.has_best
