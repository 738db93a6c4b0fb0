"""The loss and the metrics over every row of a data set."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from benday.errors import InputError
from benday.ir.types import Array
from benday.training.batches import Batch
from benday.training.data.dataset import Dataset
from benday.training.feeding import classifies
from benday.training.fitting import metrics
from benday.training.fitting.metrics import Metrics, Summed
from benday.training.fitting.predictions import Pair, Predictions, joined
from benday.training.runs import Figures

if TYPE_CHECKING:
    from benday.training.session import TrainingSession


@dataclass
class _Totals:
    """Of one rank's batches."""

    losses: list[tuple[float, float, int, int]] = field(default_factory=list)
    """What `_evaluate` found for each."""
    sums: dict[str, Array] = field(default_factory=dict)
    pairs: dict[str, list[tuple[int, Pair]]] = field(default_factory=dict)
    """With their batch's number: for a built-in metric by its name, and for the user's by ""."""
    terms: list[float] = field(default_factory=list)
    """A loss that is given by name, for each batch whose tensor has a term for each row."""


class Evaluation:
    """Predictions are fetched only for the metrics that the graph does not count."""

    def __init__(self, session: TrainingSession, chosen: Metrics | None) -> None:
        self._session, self._predictions = session, Predictions(session)
        usual = ["accuracy"] if classifies(session._builder) else []
        self._chosen = metrics.by_name(usual if chosen is None else chosen)
        self._built_in = {
            name: self._predictions.metric(kind)
            for name, kind in self._chosen.items()
            if isinstance(kind, str) and not self._is_counted(kind)
        }
        self._has_own = any(map(callable, self._chosen.values()))

    @property
    def names(self) -> list[str]:
        return list(self._chosen)

    def _is_counted(self, kind: str) -> bool:
        if not classifies(self._session._builder):
            return False
        return kind == "accuracy" or (kind == "perplexity" and self._predictions.is_surprisal)

    def figures(self, data: Dataset, per_batch: bool = False) -> Figures:
        """A loss that is a sum is that of all rows, or with `per_batch` a batch's, as a step's."""
        session = self._session
        ranks = session._together("evaluation", lambda: self._totals(data))
        each = [[sum(x) for x in zip(*own.losses, (0, 0, 0, 0), strict=True)] for own in ranks]
        loss, weight, right, labels = (sum(column) for column in zip(*each, strict=True))
        if not weight:
            raise InputError(
                "the data to evaluate holds no example that counts in the loss",
                hint="give at least one row, with a label other than ignore_index",
            )
        if getattr(session._builder.loss, "reduction", None) == "sum":
            mean, total = loss / (labels or 1), loss
            batches = max(len(own.losses) for own in ranks)
            figures = {"loss": total / batches if per_batch else total}
        else:
            mean = loss / weight
            terms = [term for own in ranks for term in own.terms]
            is_sum = len(terms) == sum(len(own.losses) for own in ranks)
            figures = {"loss": sum(terms) if is_sum and not per_batch else mean}
        counted = {"accuracy": right / (labels or 1), "perplexity": metrics.exponential(mean)}
        own_pair = self._joined(ranks, "") if self._has_own else (None, None)
        for name, kind in self._chosen.items():
            if not isinstance(kind, str):
                figures[name] = metrics.as_figure(name, kind(*own_pair))
            elif name not in self._built_in:
                figures[name] = counted[kind]
            elif isinstance(metric := self._built_in[name], Summed):
                figures[name] = metric.figure(np.sum([x.sums[name] for x in ranks if x.sums], 0))
            else:
                figures[name] = metric(*self._joined(ranks, name))
        return figures

    def _joined(self, ranks: list[_Totals], key: str) -> Pair:
        """In the data's order: the sort is stable, and the ranks share a batch in theirs."""
        numbered = sorted((x for own in ranks for x in own.pairs.get(key, ())), key=lambda x: x[0])
        return joined([pair for _, pair in numbered])

    def _totals(self, data: Dataset) -> _Totals:
        totals = _Totals()
        for number, batch in enumerate(data.epoch()):
            if batch.rows != 0:
                self._add(totals, batch, number)
        return totals

    def _add(self, totals: _Totals, batch: Batch, number: int) -> None:
        session, predictions = self._session, self._predictions
        loss = session._builder.loss
        names = predictions.names if self._built_in or self._has_own else []
        if isinstance(loss, str) and loss not in names:
            names = [*names, loss]
        weighted, weight, right, labels, results = session._evaluate(batch, number, names)
        fetched = dict(zip(names, results, strict=True))
        totals.losses.append((weighted, weight, right, labels))
        if isinstance(loss, str) and fetched[loss].ndim and (fetched[loss].size > 1 or weight == 1):
            totals.terms.append(weighted / weight)
        if not (self._built_in or self._has_own):
            return
        values, _ = session._prepare(batch, by_rows=True)
        assert values is not None
        pair = predictions.pair(values | fetched, batch)
        if self._has_own:
            totals.pairs.setdefault("", []).append((number, pair))
        if self._built_in:
            pair = predictions.standardized(pair, values)
        for name, metric in self._built_in.items():
            if isinstance(metric, Summed):
                totals.sums[name] = totals.sums.get(name, 0) + metric.sums(*pair)
            else:
                totals.pairs.setdefault(name, []).append((number, pair))
