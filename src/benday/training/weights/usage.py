"""What is known of a model's constants, and the choice among them by patterns."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from benday.errors import InputError
from benday.training.arguments import strings
from benday.training.weights.ties import Tie

UNUSED = "the loss does not depend on it"
ONLY_TARGET = "only the loss's target depends on it, and no gradient flows into a target"
STOPPED = "its gradient would pass through {!r}, which is in stop_gradient"
SCALAR = "a scalar is more often an exponent or an epsilon than a weight"
LITERAL = "it is written in the model's code, and is no parameter"

_LISTED = 4


class Verdict(NamedTuple):
    why_not: str | None = None
    """Why the constant is no weight; None if it is one."""
    has_gradient: bool = True
    """Whether it can be trained all the same, by its full name."""
    labels: tuple[str, ...] = ()
    """What patterns match besides its name: its nodes, modules and parameters."""
    table_axis: int | None = None
    """The axis on which its rows are looked up, if it is read in no other way."""


class Origin(NamedTuple):
    """Where a constant belongs in the source model, as far as the file tells."""

    nodes: tuple[str, ...] = ()
    """Those that compute with it."""
    modules: tuple[str, ...] = ()
    """The innermost ones around those nodes."""
    parameters: tuple[str, ...] = ()
    """Those that the exporter made it from."""


@dataclass
class WeightUsage:
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """For each constant, in the model's order."""
    statistics: list[str] = field(default_factory=list)
    """The constants that the forward pass itself writes."""
    normalizes_batches: bool = False
    ties: dict[str, Tie] = field(default_factory=dict)
    """The weights that are copies of an embedding table."""
    origins: dict[str, Origin] = field(default_factory=dict)
    """For the constants that the loss depends on."""
    lost_parameters: list[str] = field(default_factory=list)
    """Those that the exporter lists, and of which it says that it made no constant."""

    def trained(
        self,
        adapters: Sequence[str],
        patterns: Sequence[str] | None,
        frozen: Sequence[str],
        assigned: Collection[str] = (),
        untied: bool = False,
    ) -> tuple[list[str], dict[str, Tie]]:
        """The weights to train, in the model's order, and the copies that follow their tables.

        With `adapters`, nothing else is trained by default. An `assigned` table has copies too.
        """
        chosen = {name for name in adapters if self.verdicts[name].has_gradient}
        chosen.update(self.select(patterns or [] if adapters else patterns))
        chosen.difference_update(*(self.matching(pattern, "frozen") for pattern in frozen))
        offered, own = {} if untied else self.ties, {*chosen, *assigned}
        ties = {name: tie for name, tie in offered.items() if own & {name, tie.table}}
        chosen = {ties[name].table if name in ties else name for name in chosen}
        return [name for name in self.verdicts if name in chosen], ties

    def select(self, patterns: Sequence[str] | None) -> list[str]:
        """The constants that the patterns of `trainable` stand for, in the model's order."""
        weights = [name for name, verdict in self.verdicts.items() if verdict.why_not is None]
        if patterns is None:
            return weights
        chosen: set[str] = set()
        for pattern in patterns:
            found = self._matched(pattern)
            trained = {name for name in found if self.verdicts[name].why_not is None}
            if pattern in self.verdicts and self.verdicts[pattern].has_gradient:
                trained.add(pattern)
            if not trained:
                raise self._no_match(pattern, found, weights)
            chosen |= trained
        return [name for name in self.verdicts if name in chosen]

    def matching(self, pattern: str, setting: str) -> set[str]:
        """The constants that a pattern of this setting matches. A table goes with its copies."""
        found = set(self._matched(pattern))
        if not found:
            near = difflib.get_close_matches(pattern, self.select(None), 3, 0)
            raise InputError(
                f"the pattern {pattern!r} in {setting} matches no weight, and no node or module "
                "that reads one",
                hint="leave it out" + f", or mend it: the nearest names are {near}" * bool(near),
            )
        found |= {tie.table for name, tie in self.ties.items() if name in found}
        return found | {name for name, tie in self.ties.items() if tie.table in found}

    def _matched(self, pattern: str) -> list[str]:
        return [x for x, its in self.verdicts.items() if matches(pattern, (x, *its.labels))]

    def _no_match(self, pattern: str, found: list[str], weights: list[str]) -> InputError:
        if found:
            return self._refusal(f"the pattern {pattern!r} in trainable matches no weight", found)
        near = difflib.get_close_matches(pattern, weights, 3, 0)
        return InputError(
            f"the pattern {pattern!r} in trainable matches no float weight, and no node or module "
            "that reads one",
            hint=f"the nearest names are {near}" if near else "the loss depends on no weight",
        )

    def nothing_to_train(self, patterns: Sequence[str] | None) -> InputError:
        if self.select(patterns):
            return InputError("there is nothing to train: frozen leaves no weight", "narrow it")
        if patterns is not None:
            return InputError("there is nothing to train: trainable is empty", "leave it out")
        message = "there is nothing to train: the loss depends on no weight of the main graph"
        return self._refusal(
            message, [x for x, its in self.verdicts.items() if its.why_not != UNUSED]
        )

    def _refusal(self, message: str, names: Iterable[str]) -> InputError:
        """An error that says why these constants are no weights, once for each reason."""
        groups: dict[tuple[bool, str | None], list[str]] = {}
        for name in names:
            verdict = self.verdicts[name]
            groups.setdefault((verdict.has_gradient, verdict.why_not), []).append(name)
        listed = sorted(groups.items(), key=lambda group: not group[0][0])[:_LISTED]
        for (_, reason), (first, *others) in listed:
            message += f"\n  {first!r}{f' and {len(others)} more' * bool(others)}: {reason}"
        if any(has_gradient for has_gradient, _ in groups):
            return InputError(message, "to train such a constant, name it in full in trainable")
        return InputError(message, "only float constants that affect the loss can be trained")


def matches(pattern: str, labels: Sequence[str]) -> bool:
    # A name may hold brackets, which a pattern would read as a set.
    return pattern in labels or any(fnmatch.fnmatchcase(label, pattern) for label in labels)


def as_patterns(trainable: Iterable[str] | str | None) -> list[str] | None:
    return None if trainable is None else strings("trainable", trainable)
