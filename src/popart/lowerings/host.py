"""Operators that Python carries out in the middle of a run."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any

import numpy as np

import benday
from benday import Tensor, ops
from popart.ids import GRADIENT
from popart.lowerings.table import expect, expect_shape, lowers, sizes
from popart.tensors import Array


def show(x: Array, title: str, attributes: dict[str, Any]) -> Array:
    style = {1: "f", 2: "e"}.get(attributes.get("floatFormat", 0))
    spelling = f".{attributes.get('digits', 8)}{style}"
    text = np.array2string(
        x,
        formatter={"float_kind": lambda number: format(number, spelling)} if style else None,
        max_line_width=attributes.get("maxLineWidth", 75) or sys.maxsize,
        precision=attributes.get("digits", 8),
        separator=attributes.get("separator", " "),
        threshold=attributes.get("summariseThreshold", 1000) or sys.maxsize,
        edgeitems=attributes.get("edgeItems", 3),
    )
    brackets = {"[": attributes.get("openBracket", "["), "]": attributes.get("closeBracket", "]")}
    print(f"{title}: {text.translate(str.maketrans(brackets))}", file=sys.stderr)
    return x


@lowers("PrintTensor")
def print_tensor(x: Tensor, *, tensor: str, title: str = "", **attributes: Any) -> Tensor:
    def backward(gradient: Array, *_: Array) -> list[Array]:
        if attributes.get("print_gradient", 1):
            show(gradient, f"{title}_gradient" if title else GRADIENT + tensor, attributes)
        return [gradient]

    def forward(value: Array) -> Array:
        return show(value, title or tensor, attributes)

    return benday.NumpyOperator(forward, lambda x: x.type, backward)(x)


def _best_labellings(scores: Array, blank: int, width: int) -> list[tuple[float, tuple[int, ...]]]:
    """Prefix beam search. A prefix has one log-probability ending in a blank and one not."""
    beam: dict[tuple[int, ...], list[float]] = {(): [0.0, -np.inf]}
    for row in scores.tolist():
        grown: dict[Any, list[float]] = defaultdict(lambda: [-np.inf, -np.inf])
        for prefix, (closed, running) in beam.items():
            either = np.logaddexp(closed, running)
            for symbol, score in enumerate(row):
                if symbol == blank:
                    moves = [(prefix, 0, either)]
                elif prefix[-1:] == (symbol,):
                    moves = [(prefix, 1, running), ((*prefix, symbol), 1, closed)]
                else:
                    moves = [((*prefix, symbol), 1, either)]
                for target, ending, before in moves:
                    grown[target][ending] = np.logaddexp(grown[target][ending], before + score)
        beam = dict(sorted(grown.items(), key=lambda item: -np.logaddexp.reduce(item[1]))[:width])
    return [(np.logaddexp.reduce(pair), prefix) for prefix, pair in beam.items()]


@lowers("CtcBeamSearchDecoder")
def beam_search(
    scores: Tensor, lengths: Tensor, *, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> list[Tensor]:
    """The best labellings' log-probabilities, lengths and labels, filled up with zeros."""
    expect(scores.rank == 3, f"{scores.describe()} must be [T, N, C]")
    steps, batch, classes = sizes(scores)
    expect_shape(lengths, [batch])
    expect(0 <= blank < classes, f"blank {blank} is not one of the {classes} classes")
    expect(0 < top_paths <= beam_width, "top_paths must be from 1 to beam_width")
    shape = (batch, top_paths, 2 + steps)

    def search(values: Array, durations: Array) -> Array:
        rows = np.zeros(shape)
        rows[..., 0] = -np.inf
        for sample, duration in enumerate(durations):
            found = _best_labellings(values[:duration, sample], blank, beam_width)
            for row, (score, labels) in zip(rows[sample], found):
                row[: 2 + len(labels)] = score, len(labels), *labels
        return rows

    operator = benday.NumpyOperator(search, lambda *_: ("float64", shape))
    score, length, labels = ops.split(
        operator(ops.stop_gradient(scores), lengths), [1, 1, steps], 2
    )
    return [
        ops.cast(ops.squeeze(score, 2), scores.dtype),
        ops.cast(ops.squeeze(length, 2), "uint32"),
        ops.cast(labels, "uint32"),
    ]
