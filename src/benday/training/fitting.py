"""`TrainingSession.fit`: epochs, validation and the progress bar."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.errors import InputError
from benday.training import state
from benday.training.batches import Batches, Data, NoRows, Share

if TYPE_CHECKING:
    from benday.training.session import TrainingSession

_USUAL_BATCH = 32

Record = dict[str, float]


def fit(
    session: TrainingSession,
    data: Data,
    validation: Data | None,
    *,
    epochs: int,
    batch_size: int | None,
    shuffle: bool,
    shard: bool,
    progress: bool,
    resume: bool,
    on_step: Callable[[], object] | None,
) -> list[Record]:
    replicas = session._replicas
    rank, ranks = (replicas.rank, replicas.size) if replicas and shard else (0, 1)
    fixed = _fixed_rows(session)
    size = batch_size or (fixed * ranks if fixed else _USUAL_BATCH)
    made: list[Batches] = []

    def prepare() -> dict[str, Any]:
        for given in (data,) if validation is None else (data, validation):
            if epochs > 1 and isinstance(given, Iterator):
                raise InputError(
                    "an iterator gives its feeds only once, but there are several epochs",
                    hint="give a list, or an object whose __iter__ starts again",
                )
            made.append(Batches(given, size, rank, ranks, whole=bool(fixed)))
        counts = [each.count for each in made]
        return {"epochs": epochs, "batch_size": size, "shuffle": shuffle, "batches": counts}

    if replicas:
        replicas.require_equal(replicas.together("fit", prepare))
    else:
        prepare()
    training, *held_out = made
    history: list[Record] = []
    position = 0 if resume else session.steps
    done, seed = session.steps, int(session._workshop.store.read(state.SEED)) % 2**64
    shown = progress and not (replicas and replicas.rank)
    with _bar(shown, training.count and training.count * epochs) as (advance, report):
        for epoch in range(1, epochs + 1):
            started, first = time.perf_counter(), position
            batches = training.epoch(np.random.default_rng([seed, position]) if shuffle else None)
            total = weight = 0.0
            for feeds in _announced(session, batches):
                position += 1
                if position > done:
                    loss, count = session._step(feeds, (), by_rows=True)
                    total, weight = total + float(loss[0]) * count, weight + count
                    if on_step is not None:
                        on_step()
                advance(
                    f"epoch {epoch}/{epochs}" + f", loss {total / (weight or 1):.4f}" * bool(weight)
                )
            if position == first:
                raise InputError("the data holds no batch", hint=f"give at least {fixed or 1} rows")
            if position > done:
                record = {"epoch": epoch, "loss": total / (weight or 1)}
                for each in held_out:
                    record |= _validate(session, each)
                history.append({**record, "seconds": time.perf_counter() - started})
                report(", ".join(f"{name} {value:.4g}" for name, value in history[-1].items()))
    return history


def _fixed_rows(session: TrainingSession) -> int | None:
    """The one batch size that the model takes, if it was exported for only one."""
    firsts = [port.shape[0] for port in session._problem.source.interface.inputs if port.shape]
    return firsts[0] if firsts and all(isinstance(x, int) for x in firsts) else None  # type: ignore[return-value]


def _announced(session: TrainingSession, batches: Iterator[Share]) -> Iterator[Share]:
    """With replicas, the batches of all ranks end together, and one's failure is every rank's."""
    if session._team is None:
        yield from batches
        return
    replicas = session._team.replicas
    while True:
        taken: list[Share] = []

        def take(taken: list[Share] = taken) -> bool:
            taken += itertools.islice(batches, 1)
            return bool(taken)

        if not any(replicas.together("the next batch", take)):
            return
        yield taken[0] if taken else NoRows()


def _validate(session: TrainingSession, batches: Batches) -> Record:
    def sums() -> list[float]:
        numbered = enumerate(batches.epoch())
        rows = [session._evaluate(x, n) for n, x in numbered if not isinstance(x, NoRows)]
        return [sum(column) for column in zip(*rows, (0, 0, 0), strict=True)]

    parts = session._team.replicas.together("validation", sums) if session._team else [sums()]
    loss, correct, weight = (sum(column) for column in zip(*parts, strict=True))
    if not weight:
        raise InputError("the validation data holds no example", hint="leave validation out")
    accuracy = {"validation_accuracy": correct / weight} if session._classifies else {}
    return {"validation_loss": loss / weight, **accuracy}


@contextlib.contextmanager
def _bar(
    shown: bool, total: int | None
) -> Iterator[tuple[Callable[[str], None], Callable[[str], None]]]:
    """Functions that count a step and that print a line, both on the standard error."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, quiet=not shown, highlight=False)
    columns = [*progress.Progress.get_default_columns(), progress.MofNCompleteColumn()]
    with progress.Progress(
        *columns, console=console, transient=True, disable=not (shown and console.is_terminal)
    ) as bar:
        task = bar.add_task("compiling", total=total)
        yield (
            lambda text: bar.update(task, advance=1, description=text),
            lambda text: console.print(text, soft_wrap=True),
        )
