"""The loop of `fit`."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from benday.errors import InputError
from benday.files import as_path
from benday.training.batches import Batch
from benday.training.fitting.callbacks import called, name_of
from benday.training.fitting.early_stopping import EarlyStopping
from benday.training.fitting.logs import Log
from benday.training.fitting.readers import Reader
from benday.training.fitting.starts import Start
from benday.training.runs import Figures

if TYPE_CHECKING:
    from benday.training.fitting.progress import Progress


class Epochs:
    """A resumed run passes over the batches that it has had, and so comes to where it was.

    Whenever the user's code is called, the run's record is whole, so a checkpoint can be taken.
    """

    def __init__(self, start: Start) -> None:
        self._start, self._session, self._run = start, start.session, start.run
        self._reader, self._early = Reader(start), EarlyStopping(start.session, start.run)
        self._epochs = (start.run.epochs or 0) - start.earlier_epochs
        self._position = 0 if start.is_resumed else start.run.batches
        self._prefix = "validation_" if start.validates else ""
        self._records: list[Figures] = []
        """Of the epochs in which this call has trained."""
        self._log: Log | None = None
        self._together("the log", self._open_log)

    def history(self, shown: bool) -> list[Figures]:
        from benday.training.fitting.progress import showing

        start, run = self._start, self._run
        total = start.count and start.count * (run.epochs or 0)
        with showing(shown and not start.rank, total) as progress:
            if start.folder and start.saved:
                progress.report(f"the run in {start.folder.path} has come to step {run.steps}")
            if not self._stops_again():
                self._train(progress)
        self._session._run = self._session._fitted = run
        if not start.folder:
            return self._records
        if self._session._together("the end of fit", lambda: run.stored()[0] != start.saved)[0]:
            self._save()
        unfinished = [run.stop["figures"]] if run.stop and run.stop["figures"] else []
        return [dict(record) for record in (*run.history, *unfinished)]

    def _stops_again(self) -> bool:
        """A run that callbacks ended goes on, unless those end it again at the same step."""
        if (stop := self._run.stop) is None:
            return False
        same = [x for x in self._start.callbacks if name_of(x) in stop["callbacks"]]
        return any(self._session._together("the callbacks", lambda: called(same, stop["step"])))

    def _train(self, progress: Progress) -> None:
        run, run.stop = self._run, None
        for epoch in range(1, self._epochs + 1):
            if self._position >= run.batches and self._early.is_due:
                break
            started, done = time.perf_counter(), run.batches
            is_whole = self._epoch(progress, epoch)
            if self._position < run.batches or not (run.weight_sum or run.stop):
                self._pass_over_evaluation()
                continue
            figures = self._close(epoch, started) if is_whole else self._leave(epoch, started)
            if run.batches > done:
                self._records.append(figures)
            line = ", ".join(f"{name} {x:.4g}" for name, x in figures.items() if name != "epoch")
            progress.report(f"epoch {epoch}, {line}")
            if is_whole and (epoch == self._epochs or self._early.is_due):
                run.stop = None
            elif run.stop:
                return
            elif self._start.folder:
                self._save()
        if self._position < run.batches:
            raise self._start.refusal(
                f"it has trained on {run.batches} batches, but {self._epochs} epoch(s) have only "
                f"{self._position}"
            )
        self._early.use_best()
        if run.waited and run.spare:
            progress.report(f"kept the best weights, with validation_loss {run.best_loss:.4g}")
        run.finished = True

    def _epoch(self, progress: Progress, epoch: int) -> bool:
        """Whether it came to its end: a callback may stop it."""
        start, run, first, done = self._start, self._run, self._position, self._run.batches
        if start.count and not start.training.is_stream and first + start.count < done:
            self._position += start.count
            return True
        for batch in self._reader.epoch(first):
            self._position += 1
            if self._position > done:
                self._after(self._step(batch, epoch))
            mean = f", loss {run.loss_sum / run.weight_sum:.4f}" if run.weight_sum else ""
            progress.show(self._position, f"epoch {epoch}/{self._epochs}{mean}")
            if run.stop and self._position - first != start.count:
                return False
        if self._position == first:
            raise InputError("the data holds no batch", hint="give at least one row")
        if first >= done and not run.weight_sum:
            raise InputError(
                "there is nothing to train on: no example counts in the loss",
                hint="give labels other than ignore_index",
            )
        # At the end of each epoch, so that a run's bits do not depend on how many it is to have.
        if self._position >= done:
            self._session._flush()
        return True

    def _step(self, batch: Batch, epoch: int) -> dict[str, Any]:
        session, run, steps = self._session, self._run, self._session.steps
        self._go_on()
        rate = float(session._rate())
        try:
            (loss,), weight = session._step(batch, (), by_rows=True)
        finally:
            # Ctrl-C is raised when the program returns, and so after a step that has succeeded.
            if session.steps > steps:
                run.batches, session._run = self._position, run
        run.loss_sum += float(loss) * weight
        run.weight_sum += float(weight)
        return {"step": session.steps, "epoch": epoch, "loss": float(loss), "rate": rate}

    def _go_on(self) -> None:
        if self._run.has_best:
            self._early.use_last()
            self._session._run = self._run

    def _after(self, step: dict[str, Any]) -> None:
        start = self._start

        def watch() -> tuple[list[str], bool]:
            if self._log:
                self._log.add(step)
            return called(start.callbacks, step), bool(start.folder and start.folder.is_due)

        votes = self._session._together("the callbacks", watch) if start.is_watched else []
        if start.given.on_step is not None:
            start.given.on_step()
        if stoppers := sorted({name for names, _ in votes for name in names}):
            self._run.stop = {"callbacks": stoppers, "step": step, "figures": None}
        elif any(is_due for _, is_due in votes):
            self._save()

    def _close(self, epoch: int, started: float) -> Figures:
        run, log = self._run, self._log
        self._go_on()
        figures, measured = self._figures(epoch, started)
        if run.patience is not None:
            self._early.note(measured["validation_loss"])
        run.loss_sum = run.weight_sum = 0.0
        if self._start.folder:
            run.history = [*run.history, figures]
        self._together("the log", lambda: log.complete(run.steps, measured) if log else None)
        if run.stop:
            self._early.use_best()
        return figures

    def _leave(self, epoch: int, started: float) -> Figures:
        """The figures of an epoch that was cut short. It stays open, since the run may go on."""
        run = self._run
        assert run.stop is not None
        if run.patience is not None:
            # `save` would add pending gradients to the best weights.
            self._session._flush()
        figures, measured = self._figures(epoch, started)
        run.stop["figures"] = figures if self._start.folder else None
        if run.patience is not None and not self._early.is_best(measured["validation_loss"]):
            self._early.use_best()
        return figures

    def _figures(self, epoch: int, started: float) -> tuple[Figures, Figures]:
        """All of an epoch's, and those that come from an evaluation."""
        start, run, measured = self._start, self._run, {}
        if start.evaluated:
            found = start.evaluation.figures(start.evaluated, per_batch=True)
            measured = {self._prefix + name: found[name] for name in self._measured_names()}
        loss, seconds = run.loss_sum / (run.weight_sum or 1), time.perf_counter() - started
        return {"epoch": epoch, "loss": loss, **measured, "seconds": seconds}, measured

    def _measured_names(self) -> list[str]:
        start = self._start
        return ["loss"] * start.validates + start.evaluation.names if start.evaluated else []

    def _pass_over_evaluation(self) -> None:
        """A loader draws on the random numbers by which another shuffles the next epoch."""
        if (data := self._start.evaluated) and data.is_stream:
            self._together("evaluation", lambda: collections.deque(data.epoch(), maxlen=0))

    def _open_log(self) -> None:
        if (path := self._start.given.log) is not None and not self._start.rank:
            names = [self._prefix + name for name in self._measured_names()]
            self._log = Log(as_path(path), names, self._session.steps)

    def _save(self) -> None:
        assert self._start.folder is not None
        self._session._run = self._run
        self._together("the log", lambda: self._log.sync() if self._log else None)
        self._together("a checkpoint", self._start.folder.save)

    def _together(self, task: str, action: Callable[[], object]) -> None:
        self._session._together(task, action)
