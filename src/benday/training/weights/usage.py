"""What is known of a model's constants, and the choice among them by patterns."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from benday.errors import InputError
from benday.ir.graph import Ir, Tensor
from benday.ir.loops import invariant_inputs
from benday.ir.types import is_float
from benday.ops.elementwise import CAST
from benday.ops.indexing import GATHER
from benday.ops.views import IDENTITY
from benday.training.arguments import strings
from benday.training.weights.ties import Tie

UNUSED = "the loss does not depend on it"
ONLY_TARGET = "only the loss's target depends on it, and no gradient flows into a target"
STOPPED = "its gradient would pass through {!r}, which is in stop_gradient"
SCALAR = "a scalar is more often an exponent or an epsilon than a weight"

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


@dataclass
class WeightUsage:
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """For each constant, in the model's order."""
    statistics: list[str] = field(default_factory=list)
    """The constants that the forward pass itself writes."""
    normalizes_batches: bool = False
    ties: dict[str, Tie] = field(default_factory=dict)
    """The weights that are copies of an embedding table."""

    def select(self, patterns: Sequence[str] | None) -> list[str]:
        """The names of the constants to train, in the model's order."""
        weights = [name for name, verdict in self.verdicts.items() if verdict.why_not is None]
        if patterns is None:
            return weights
        chosen: set[str] = set()
        for pattern in patterns:
            found = [x for x, its in self.verdicts.items() if matches(pattern, (x, *its.labels))]
            trained = {name for name in found if self.verdicts[name].why_not is None}
            if pattern in self.verdicts and self.verdicts[pattern].has_gradient:
                trained.add(pattern)
            if not trained:
                raise self._no_match(pattern, found, weights)
            chosen |= trained
        return [name for name in self.verdicts if name in chosen]

    def matching(self, pattern: str, setting: str) -> set[str]:
        """The constants that a pattern of this setting matches. A table goes with its copies."""
        found = {x for x, its in self.verdicts.items() if matches(pattern, (x, *its.labels))}
        if not found:
            near = difflib.get_close_matches(pattern, self.select(None), 3, 0)
            raise InputError(
                f"the pattern {pattern!r} in {setting} matches no weight, and no node or module "
                "that reads one",
                hint="leave it out" + f", or mend it: the nearest names are {near}" * bool(near),
            )
        found |= {tie.table for name, tie in self.ties.items() if name in found}
        return found | {name for name, tie in self.ties.items() if tie.table in found}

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


def usage_in_ir(
    ir: Ir, ends: Sequence[Tensor], targets: Sequence[Tensor], stopped: Sequence[Tensor] = ()
) -> WeightUsage:
    main = ir.main
    live, reached = set(main.needed_ops(ends)), set(ends).difference(stopped)
    for op in reversed(main.ops):
        if not reached.isdisjoint(op.outputs):
            reached.update(x for x in op.inputs if x not in stopped)
    for_targets = {*targets, *(x for op in main.needed_ops(targets) for x in op.inputs)}
    usage = WeightUsage(statistics=list(main.updates), normalizes_batches=bool(main.updates))
    for name, variable in main.variables.items():
        readers = [op for op in variable.uses if op in live]
        if name in main.updates:
            verdict = Verdict("the graph writes it", False)
        elif not is_float(variable.dtype):
            verdict = Verdict(f"it holds {variable.dtype.name}, not floats", False)
        elif not readers and variable not in ends:
            verdict = Verdict(ONLY_TARGET if variable in for_targets else UNUSED, False)
        elif variable not in reached:
            verdict = Verdict("stop_gradient keeps every gradient from it", False)
        else:
            verdict = Verdict(None if variable.shape else SCALAR)
        nodes = tuple(node for op in readers for node in op.nodes)
        usage.verdicts[name] = verdict._replace(labels=nodes, table_axis=_table_axis(variable))
    return usage


def _table_axis(variable: Tensor) -> int | None:
    pending, axes = [variable], set()
    for tensor in pending:
        if tensor in tensor.graph.outputs:
            return None
        for op in dict.fromkeys(tensor.uses):
            inner = [x for x, at in invariant_inputs(op) if op.inputs[at] is tensor]
            if op.primitive in (IDENTITY, CAST) or len(inner) >= op.inputs.count(tensor):
                pending += [x for x in inner or op.outputs if x not in pending]
            elif op.primitive is GATHER and op.attributes["follows"].count(None) == 1:
                axes.add(op.attributes["follows"].index(None))
            else:
                return None
    return axes.pop() if len(axes) == 1 else None
