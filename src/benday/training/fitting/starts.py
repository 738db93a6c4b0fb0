"""The start of a call of `fit`: its data, and the run that it begins, adds to or resumes."""

from __future__ import annotations

import dataclasses
import itertools
import json
import numbers
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from benday.errors import InputError
from benday.files import as_path
from benday.training import state
from benday.training.data.dataset import Dataset
from benday.training.data.forms import Data, dataset_of
from benday.training.fitting.callbacks import as_callbacks
from benday.training.fitting.evaluation import Evaluation
from benday.training.fitting.metrics import Metrics
from benday.training.fitting.run_folders import RunFolder, update_settings
from benday.training.runs import RunRecord, difference

if TYPE_CHECKING:
    from benday.training.session import TrainingSession

_NEW_RUN = (
    "to start a new run from these weights, call fit without resume, or give the command "
    "--start-from CHECKPOINT in place of --resume"
)
_SAME_DATA = "give every rank the same data, or set shard=False"
_NO_SHUFFLE = "shuffle=True has no effect on an iterable of rows; give a list or a data set"


class Arguments(NamedTuple):
    """Those that are None take the resumed run's value, or else the usual one."""

    data: Data
    epochs: int | None
    batch_size: int | None
    validation: Data | float | None
    shuffle: bool | None
    shard: bool
    resume: bool
    on_step: Callable[[], object] | None
    pad: Mapping[str, float] | None
    metrics: Metrics | None
    patience: int | None
    callbacks: Any
    checkpoint: str | os.PathLike[str] | None
    log: str | os.PathLike[str] | None


class Start:
    """It changes the session only to load a folder's checkpoint, once that is known to fit."""

    def __init__(self, session: TrainingSession, given: Arguments) -> None:
        self.session, self.given = session, given
        self.rank = session._builder.rank
        self.seed = session._count(state.SEED) % 2**64
        path = given.checkpoint
        self.folder = None if path is None else RunFolder(session, as_path(path))
        self.saved: dict[str, Any] | None = None
        """The run as the folder has it."""
        resumed, must_load = self._resumed()
        self.is_resumed = resumed is not None
        epochs = given.epochs if given.epochs is not None else (resumed and resumed.epochs) or 1
        patience = resumed.patience if resumed and given.patience is None else given.patience
        ranks = session._together("fit", lambda: self._prepare(resumed, epochs, patience))
        self.run = run = self._agreed(ranks)
        self.earlier_epochs = 0
        """Those of earlier calls, which this one adds to."""
        if resumed:
            self._require_same(resumed, must_load)
            if self.folder and must_load:
                self.folder.load()
            assert session._run is not None
            self.run = dataclasses.replace(session._run, settings=run.settings, data=run.data)
        elif session._run and self._follows(session._run, patience):
            self.earlier_epochs = session._run.epochs or 0
            self.run = dataclasses.replace(session._run)
        self.run.epochs, self.run.patience = self.earlier_epochs + epochs, patience
        self.run.finished = False
        if self.folder and not self.run.first_settings:
            self.run.first_settings = update_settings(session)

    def refusal(self, cause: str) -> InputError:
        if self.folder and self.saved is not None:
            return InputError(
                f"cannot resume the run in {str(self.folder.path)!r}: {cause}",
                hint="give what the run had; or, for a new run, another folder, or delete this one",
            )
        return InputError(
            f"cannot resume the run: {cause}", hint=f"give what the run had; or, {_NEW_RUN}"
        )

    def _resumed(self) -> tuple[RunRecord | None, bool]:
        """The run to go on with, and whether that is the folder's rather than the session's."""
        session, folder, own, facts = self.session, self.folder, self.session._run, None
        if folder:
            facts = session._together("a folder", lambda: None if self.rank else folder.open())[0]
        if facts is None:
            if self.given.resume and own is None and session.steps:
                raise self.refusal(f"the session's {session.steps} steps were not taken by fit")
            return own if self.given.resume else None, False
        self.saved = facts["run"] or {}
        if not self.saved:
            raise self.refusal("its checkpoint was not made by fit")
        stored = RunRecord.restored(self.saved, {})
        if own and own.is_same_run(stored) and session.steps == own.steps >= facts["steps"]:
            return own, False
        if session.steps > facts["steps"]:
            raise self.refusal(
                f"it ends at step {facts['steps']}, and the session has taken {session.steps}"
            )
        return stored, True

    def _prepare(
        self, resumed: RunRecord | None, epochs: int, patience: int | None
    ) -> dict[str, Any]:
        """What the ranks must agree on."""
        session, given, known = self.session, self.given, resumed.settings if resumed else {}
        if not (given.on_step is None or callable(given.on_step)):
            raise InputError(f"on_step cannot be {given.on_step!r}", "give a function")
        self.callbacks = as_callbacks(given.callbacks)
        self.evaluation = Evaluation(session, given.metrics)
        validation = known.get("validation") if given.validation is None else given.validation
        self.validates = validation is not None
        if patience is not None and not self.validates:
            raise InputError("patience needs a validation loss", "add validation=0.1, or data")
        measures_training = bool(given.metrics) and not self.validates
        _require_repeatable(given.data, epochs * (1 + measures_training))
        _require_repeatable(validation, epochs)
        pad = json.loads(known.get("pad", "null")) if given.pad is None else given.pad
        size = known.get("batch_size") if given.batch_size is None else given.batch_size
        batching = session._batching(size, pad, given.shard)
        self.training, share = dataset_of(given.data, batching), None
        self.evaluated: Dataset | None = self.training if measures_training else None
        if isinstance(validation, numbers.Real | float):
            share = float(validation)
            self.training, self.evaluated = self.training.split(share, self.seed)
        elif validation is not None:
            self.evaluated = dataset_of(validation, batching)
        if self.evaluated and self.evaluated.is_table:
            # Its names, types and shapes would otherwise be refused only after a whole epoch.
            for batch in itertools.islice(self.evaluated.epoch(), 1):
                session._prepare(batch, by_rows=True)
        cutting: dict[str, Any] = {"batch_size": batching.size} if self.training.holds_rows else {}
        if self.training.is_table:
            shuffle = known.get("shuffle", True) if given.shuffle is None else bool(given.shuffle)
            cutting |= {"shuffle": shuffle, "validation": share}
        elif given.shuffle and self.training.holds_rows:
            warnings.warn(_NO_SHUFFLE, UserWarning, stacklevel=2)
        if batching.pad is not None:
            # As text, since NaN equals nothing.
            cutting["pad"] = json.dumps(batching.pad, sort_keys=True)
        call = {"epochs": epochs, "shard": given.shard, "validates": self.validates}
        return {
            "settings": {**cutting, "seed": self.seed, **session._builder.description()},
            "data": self.training.fingerprint(),
            "sample": self.training.sample(),
            "call": {**call, "patience": patience, "metrics": self.evaluation.names},
            "count": self.training.count,
            "watches": bool(self.callbacks or given.log is not None or self.folder),
        }

    def _agreed(self, ranks: list[dict[str, Any]]) -> RunRecord:
        """A new run, with the fingerprint of all its data."""
        replicas, shared = self.session._replicas, self.given.shard or len(ranks) == 1
        counts, samples = ([own[key] for own in ranks] for key in ("count", "sample"))
        self.count: int | None = None if None in counts else max(counts)
        self.is_watched = any(own["watches"] for own in ranks)
        """Whether any rank has something to do after a step."""
        self._sample = samples[self.rank]
        if replicas:
            replicas.require_equal([own["settings"] | own["call"] for own in ranks])
        if replicas and shared:
            replicas.require_equal([own["data"] for own in ranks], _SAME_DATA)
            if self._has_other_rows(samples[:1]):
                raise InputError("the ranks' data sets hold different rows", _SAME_DATA)
        each = {
            f"{name} of rank {rank}": text
            for rank, own in enumerate(ranks)
            for name, text in own["data"].items()
        }
        return RunRecord(
            ranks[0]["settings"],
            ranks[0]["data"] if shared else each,
            first_step=self.session.steps,
            samples=samples[:1] if shared else samples,
        )

    def _require_same(self, resumed: RunRecord, must_load: bool) -> None:
        cause = resumed.difference(self.run.settings, self.run.data or {})
        if not cause and must_load and resumed.first_settings:
            cause = difference(resumed.first_settings, update_settings(self.session))
        if not cause and self._has_other_rows(resumed.samples):
            cause = "the data set's rows are not those that it had"
        if cause:
            raise self.refusal(cause)

    def _has_other_rows(self, samples: list[list[int]]) -> bool:
        """A data set that augments its rows at random differs each time, and is still the same."""

        def differs() -> bool:
            expected, own = samples[self.rank % len(samples)], self._sample
            if 2 * sum(a != b for a, b in zip(expected, own)) <= len(own):
                return False
            return all(self.training.sample() == own for _ in range(3))

        return any(samples) and any(self.session._together("a sample of rows", differs))

    def _follows(self, earlier: RunRecord, patience: int | None) -> bool:
        """Calls in a row on the same data are one run, which one call can resume."""
        run = self.run
        return (
            earlier is self.session._fitted
            and earlier.finished
            and earlier.steps == self.session.steps
            and (earlier.settings, earlier.data) == (run.settings, run.data)
            and earlier.samples == run.samples
            and not (isinstance(self.given.data, Iterator) or self.folder or earlier.first_settings)
            and (earlier.patience, patience) == (None, None)
        )


def _require_repeatable(data: Any, passes: int) -> None:
    if passes > 1 and isinstance(data, Iterator):
        raise InputError(
            f"an iterator gives its items only once, but the run needs them {passes} times",
            hint="give a function that makes it, a list, or an object whose __iter__ starts again",
        )
