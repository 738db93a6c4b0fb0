"""`TrainingSession.fit`: epochs, validation, and going on with a run."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from benday.errors import InputError
from benday.training import state
from benday.training.arguments import whole
from benday.training.batches import NO_ROWS, Batch, Batches, Data, checksum_of
from benday.training.feeding import classifies
from benday.training.runs import RunRecord, cannot_resume

if TYPE_CHECKING:
    from benday.training.progress import Progress
    from benday.training.session import TrainingSession

_USUAL_BATCH = 32

Record = dict[str, float]
Result = TypeVar("Result")


class Fitting:
    """The methods of `TrainingSession` that take whole data sets."""

    def fit(
        self,
        data: Data,
        epochs: int | None = None,
        batch_size: int | None = None,
        validation: Data | float | None = None,
        *,
        shuffle: bool | None = None,
        shard: bool = True,
        progress: bool = True,
        resume: bool = False,
        on_step: Callable[[], object] | None = None,
    ) -> list[dict[str, float]]:
        """Train on a dict of arrays, or an iterable of feeds. The result has a dict for each epoch.

        The default is one epoch, shuffled. `validation` is more data, or the share to hold out.
        `resume` goes on with the last run, such as a loaded checkpoint's, whose arguments are then
        the defaults. With replicas, each rank takes its rows of every batch, unless `shard` is off
        because each has data of its own.
        """
        session = cast("TrainingSession", self)
        builder = session._builder
        if not (builder.weights or builder.statistics):
            raise builder.usage.nothing_to_train(builder.patterns)
        epochs = None if epochs is None else whole("epochs", epochs, 0)
        size = None if batch_size is None else whole("batch_size", batch_size, 1)
        call = Fit(session, data, validation, epochs, size, shuffle, bool(shard), resume, on_step)
        return call.history(progress)


@dataclass
class Fit:
    """One call. Arguments that are None take the resumed run's value, or else the usual one."""

    session: TrainingSession
    data: Data
    validation: Data | float | None
    epochs: int | None
    batch_size: int | None
    shuffle: bool | None
    shard: bool
    resume: bool
    on_step: Callable[[], object] | None

    def __post_init__(self) -> None:
        session = self.session
        self.replicas, earlier = session._replicas, session._run
        self.seed = session._count(state.SEED) % 2**64
        if self.resume and earlier is None and session.steps:
            raise cannot_resume(f"the session's {session.steps} steps were not taken by fit")
        resumed = earlier if self.resume else None
        epochs = self.epochs if self.epochs is not None else (resumed and resumed.epochs) or 1
        ranks = self._together("fit", lambda: self._prepare(resumed, epochs))
        settings, data = self._agreed(ranks)
        self.run = RunRecord(settings, data, epochs, session.steps)
        self.earlier_epochs = 0
        """Those of earlier calls, which this one adds to."""
        if resumed:
            if difference := resumed.difference(settings, data):
                raise cannot_resume(difference)
            self.run = dataclasses.replace(resumed, settings=settings, data=data, epochs=epochs)
        elif earlier and self._follows(earlier):
            self.earlier_epochs = earlier.epochs or 0
            self.run = dataclasses.replace(earlier, epochs=self.earlier_epochs + epochs)
        self.run.finished = False
        self.position = 0 if resumed else self.run.batches

    def _together(self, task: str, action: Callable[[], Result]) -> list[Result]:
        return self.replicas.together(task, action) if self.replicas else [action()]

    def _prepare(self, resumed: RunRecord | None, epochs: int) -> dict[str, Any]:
        known, builder = resumed.settings if resumed else {}, self.session._builder
        replicas, fixed = self.replicas, builder.fixed_rows
        rank, ranks = (replicas.rank, replicas.size) if replicas and self.shard else (0, 1)
        size = (
            self.batch_size or known.get("batch_size") or (fixed * ranks if fixed else _USUAL_BATCH)
        )
        shuffle = known.get("shuffle", True) if self.shuffle is None else bool(self.shuffle)
        validation = known.get("validation") if self.validation is None else self.validation
        if epochs > 1 and any(isinstance(x, Iterator) for x in (self.data, validation)):
            raise InputError(
                "an iterator gives its feeds only once, but there are several epochs",
                hint="give a list, or an object whose __iter__ starts again",
            )
        self.training, self.held_out, share = (
            Batches(self.data, size, rank, ranks, fixed),
            None,
            None,
        )
        if isinstance(validation, numbers.Real | float):
            share = float(validation)
            self.training, self.held_out = self.training.split(share, self.seed)
        elif validation is not None:
            self.held_out = Batches(validation, size, rank, ranks, fixed)
        if self.held_out and self.held_out.is_table:
            # Its names, types and shapes would otherwise be refused only after a whole epoch.
            for batch in itertools.islice(self.held_out.epoch(), 1):
                self.session._prepare(batch, by_rows=True)
        if not (self.on_step is None or callable(self.on_step)):
            raise InputError(f"on_step cannot be {self.on_step!r}", "give a function")
        cutting = {"batch_size": size, "shuffle": shuffle, "validation": share}
        return {
            "settings": {
                **(cutting if self.training.is_table else {}),
                "seed": self.seed,
                **builder.description(),
            },
            "data": self.training.fingerprint(),
            "call": {"epochs": epochs, "shard": self.shard, "validates": bool(self.held_out)},
            "count": self.training.count,
        }

    def _agreed(self, ranks: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, str]]:
        """The run's settings and the fingerprint of all its data."""
        counts, shared = [own["count"] for own in ranks], self.shard or len(ranks) == 1
        self.count: int | None = None if None in counts else max(counts)
        if self.replicas:
            self.replicas.require_equal([own["settings"] | own["call"] for own in ranks])
        if self.replicas and shared:
            hint = "give every rank the same data, or set shard=False"
            self.replicas.require_equal([own["data"] for own in ranks], hint)
        each = {
            f"{name} of rank {rank}": text
            for rank, own in enumerate(ranks)
            for name, text in own["data"].items()
        }
        return ranks[0]["settings"], ranks[0]["data"] if shared else each

    def _follows(self, earlier: RunRecord) -> bool:
        """Calls in a row on the same data are one run, which one call can resume."""
        return (
            earlier.finished
            and earlier.first_step + earlier.batches == self.session.steps
            and (earlier.settings, earlier.data) == (self.run.settings, self.run.data)
            and not isinstance(self.data, Iterator)
        )

    def history(self, shown: bool) -> list[Record]:
        from benday.training.progress import showing

        run, records = self.run, []
        epochs = (run.epochs or 0) - self.earlier_epochs
        shown = shown and not (self.replicas and self.replicas.rank)
        with showing(shown, self.count and self.count * (run.epochs or 0)) as progress:
            for epoch in range(1, epochs + 1):
                started = time.perf_counter()
                loss = self._epoch(progress, f"epoch {epoch}/{epochs}")
                if loss is not None:
                    figures = {"loss": loss, **self._validate()}
                    figures["seconds"] = time.perf_counter() - started
                    records.append({"epoch": epoch, **figures})
                    line = ", ".join(f"{name} {x:.4g}" for name, x in figures.items())
                    progress.report(f"epoch {epoch}, {line}")
        if self.position < run.batches:
            raise cannot_resume(
                f"it has trained on {run.batches} batches, but {epochs} epoch(s) have only "
                f"{self.position}"
            )
        run.finished, self.session._run = True, run
        return records

    def _epoch(self, progress: Progress, title: str) -> float | None:
        """The mean loss, or None if the run had trained on all of this epoch's batches."""
        run, session, first, done = self.run, self.session, self.position, self.run.batches
        if self.count and not self.training.is_stream and first + self.count < done:
            self.position += self.count
            return None
        random = np.random.default_rng([self.seed, run.first_step + first])
        batches = self._announced(
            self.training.epoch(random if run.settings.get("shuffle") else None)
        )
        if self.training.is_stream and not first:
            batches = self._verified(batches)
        total = weight = 0.0
        for batch in batches:
            self.position += 1
            if self.position > done:
                loss, count = self._step(batch)
                total, weight = total + loss * count, weight + count
                if self.on_step is not None:
                    self.on_step()
            mean = f", loss {total / weight:.4f}" if weight else ""
            progress.show(self.position, title + mean)
        if self.position == first:
            raise InputError("the data holds no batch", hint="give at least one row")
        if first >= done and not weight:
            raise InputError(
                "there is nothing to train on: no example counts in the loss",
                hint="give labels other than ignore_index",
            )
        # At the end of each epoch, so that a run's bits do not depend on how many it is to have.
        if self.position >= done:
            session._flush()
        return total / (weight or 1) if self.position > done else None

    def _step(self, batch: Batch) -> tuple[float, float]:
        session, steps = self.session, self.session.steps
        try:
            (loss,), weight = session._step(batch, (), by_rows=True)
        finally:
            # Ctrl-C is raised when the program returns, and so after a step that has succeeded.
            if session.steps > steps:
                self.run.batches, session._run = self.position, self.run
        return float(loss), weight

    def _announced(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The batches of all ranks end together, and one rank's failure is every rank's."""
        while True:
            taken: list[Batch] = []

            def take(taken: list[Batch] = taken) -> bool:
                taken += itertools.islice(batches, 1)
                return bool(taken)

            if not any(self._together("the next batch", take)):
                return
            yield taken[0] if taken else NO_ROWS

    def _checksummed(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, int]]:
        """Each batch with a checksum of all so far, which is the same on every rank."""
        total = 0
        for batch in batches:
            parts = self._together("a checksum", lambda: checksum_of(batch.whole, 0))  # noqa: B023
            total = zlib.crc32(repr(parts[:1] if self.shard else parts).encode(), total)
            yield batch, total

    def _verified(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """A stream's first pass, which is compared with the run's as far as that has come."""
        run, known, count = self.run, self.run.streamed, 0
        for count, (batch, total) in enumerate(self._checksummed(batches), 1):
            if count == known and total != run.stream_checksum and self._repeats(count, total):
                raise cannot_resume(f"the data's first {count} batches are not those that it had")
            if count > known:
                if known and count <= run.batches:
                    raise cannot_resume(f"its data had {known} batches, but now has more")
                run.streamed, run.stream_checksum = count, total
            yield batch
        if count < known:
            raise cannot_resume(f"its data had at least {known} batches, but now has {count}")

    def _repeats(self, count: int, total: int) -> bool:
        """A loader that shuffles or augments at random differs each time, and is still the same."""
        if isinstance(self.data, Iterator):
            return True
        again = self._checksummed(self._announced(self.training.epoch()))
        return any(total == each for _, each in itertools.islice(again, count - 1, count))

    def _validate(self) -> Mapping[str, float]:
        if (held_out := self.held_out) is None:
            return {}

        def sums() -> list[float]:
            numbered = enumerate(held_out.epoch())
            rows = [self.session._evaluate(x, number) for number, x in numbered if x.rows != 0]
            return [sum(column) for column in zip(*rows, (0, 0, 0, 0), strict=True)]

        parts = self._together("validation", sums)
        loss, weight, right, labels = (sum(column) for column in zip(*parts, strict=True))
        if not weight:
            raise InputError("the validation data holds no example", hint="leave validation out")
        record = {"validation_loss": loss / weight}
        if classifies(self.session._builder):
            record["validation_accuracy"] = right / (labels or 1)
        return record
