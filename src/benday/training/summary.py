"""The table that tells what a session trains, and why not the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence

from benday.ir.types import INT64
from benday.training import state
from benday.training.step_builder import StepBuilder
from benday.training.weights import origins, provenance
from benday.training.weights.usage import LITERAL, Origin

_HEADINGS = ("Weight", "Module or node", "Type", "Shape", "Trained")


def summary(builder: StepBuilder) -> str:
    usage, source = builder.usage, builder.source
    types = source.types(usage.verdicts)
    sizes = {name: math.prod(state.sizes(type)) for name, type in types.items()}
    freezers = {
        x: pattern
        for pattern in reversed(builder.frozen_patterns)
        for x in usage.matching(pattern, "frozen")
    }
    weights = [x for x, its in usage.verdicts.items() if not its.why_not or x in builder.weights]

    def is_shown(name: str) -> bool:
        """Sizes, axes and the numbers in the model's code would bury the weights."""
        reason = usage.verdicts[name].why_not
        is_literal = reason == LITERAL or provenance.is_named_after_a_node(name)
        is_plain = types[name].dtype == INT64 or (is_literal and sizes[name] <= 1)
        return not (is_plain and reason) or name in builder.weights

    rows = [
        (
            name,
            _readers(usage.origins.get(name, Origin())),
            type.dtype.name,
            str(state.sizes(type)),
            _status(builder, name, freezers.get(name)),
        )
        for name, type in types.items()
        if is_shown(name)
    ]
    trained = sum(sizes[name] for name in builder.weights)
    total = f"Trained: {len(builder.weights)} of these {len(rows)}, with {trained:,} elements."
    own = [name for name in weights if name not in source.adapter_names]
    notes = origins.notes(usage, own, lambda name: source.stored(name)[1].read())
    return "\n".join([*_aligned([_HEADINGS, *rows]), "", total, *notes])


def _readers(origin: Origin) -> str:
    first, *others = origin.modules or origin.nodes or ("",)
    return first + f" and {len(others)} more" * bool(others)


def _status(builder: StepBuilder, name: str, freezer: str | None) -> str:
    if name in builder.weights:
        return "yes"
    if name in builder.ties and (table := builder.ties[name].table) in builder.weights:
        return f"yes, as a copy of {table!r}"
    if name in builder.statistics:
        return "no: it is a statistic, which the forward pass updates"
    if reason := builder.usage.verdicts[name].why_not:
        return f"no: {reason}"
    if freezer is not None:
        return f"no: the pattern {freezer!r} in frozen matches it"
    if builder.adapters:
        return "no: with adapters, only what trainable names is trained too"
    return "no: no pattern in trainable matches it"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
