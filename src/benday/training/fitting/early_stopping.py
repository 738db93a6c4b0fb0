"""Keeping the weights of a run's best epoch, and telling when its patience has run out."""

from __future__ import annotations

import math
from collections.abc import Iterable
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
            run.spare = self._present(self.session._builder.changing)
            run.best_loss, run.waited = loss, 0
        else:
            run.waited += 1

    def use_best(self) -> None:
        if self.run.spare and not self.run.has_best:
            self._exchange()

    def use_last(self) -> None:
        """The optimizer's state belongs to the last weights, so a run goes on from those."""
        if self.run.has_best:
            self._exchange()

    def _present(self, names: Iterable[str]) -> dict[str, Array]:
        """As float32 at least, which a checkpoint can hold."""
        with self.session._program_cache.lock:
            values = {name: self.session._program_cache.memory.read(name) for name in names}
        return {name: x.astype(compute_dtype(x.dtype), copy=False) for name, x in values.items()}

    def _exchange(self) -> None:
        session, run, stored = self.session, self.run, self.session._builder.source.stored
        present = self._present(run.spare)
        session.set_weights(
            {name: x.astype(stored(name)[0].dtype, copy=False) for name, x in run.spare.items()}
        )
        run.spare, run.has_best = present, not run.has_best
