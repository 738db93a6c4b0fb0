"""Symbols that stand for long expressions.

What outlives an op, such as a tensor's extent, is `abbreviated`. So no expression grows with the
graph, and whatever walks one may take time in proportion to its text.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from benday.errors import ShapeError
from benday.ir.dimensions.expressions import (
    LARGEST_NUMBER,
    Dim,
    Symbol,
    Symbolic,
    bottom_up,
    bounds,
    example,
    from_terms,
    length_of,
    owner_of,
    replace_symbols,
    signed_nominal,
    symbols_of,
    terms_of,
)

if TYPE_CHECKING:
    from benday.ir.dimensions.symbols import Symbols

_LONGEST = 32
"""The atoms that a kept expression may have. An abbreviation hides what could cancel."""


class Uncountable(ShapeError):
    """A size does not fit 64 bits."""


class Abbreviation(Symbol):
    """A symbol whose value is that of a long expression over older ones.

    A program serves only shapes for which it fits 64 bits, or else bounds could square each time.
    """

    __slots__ = ("definition",)

    def __init__(self, name: str, definition: Symbolic, owner: Symbols) -> None:
        low, high, typical = (
            min(max(number, -LARGEST_NUMBER), LARGEST_NUMBER)
            for number in (*bounds(definition), signed_nominal(definition))
        )
        super().__init__(name, low, high, example(definition), owner)
        self.definition, self.nominal = definition, typical


def is_long(dim: Dim) -> bool:
    return length_of(dim) > _LONGEST


def abbreviated(dim: Dim) -> Dim:
    """The size itself or, if it is a long expression, the one symbol that stands for it."""
    if not isinstance(dim, Symbolic) or not is_long(dim):
        return dim
    owner = owner_of(dim)
    assert owner is not None
    return owner.abbreviation(dim).dim


def running_totals(dims: Iterable[Dim]) -> list[Dim]:
    """Where each of these sizes starts if they lie side by side, and where the last one ends."""
    totals: list[Dim] = [0]
    for dim in dims:
        totals.append(abbreviated(totals[-1] + dim))
    return totals


def substitute(dim: Dim, value_of: Callable[[Symbol], Dim]) -> Dim:
    """The expression with each symbol replaced, inside abbreviations too."""
    values: dict[Symbol, Dim] = {}
    for symbol, definition in bottom_up(dim, _definition, values):
        if definition is None:
            values[symbol] = value_of(symbol)
        else:
            values[symbol] = abbreviated(replace_symbols(definition, values.__getitem__))
    return replace_symbols(dim, values.__getitem__)


def _definition(symbol: Symbol) -> Dim | None:
    return symbol.definition if isinstance(symbol, Abbreviation) else None


def unfolded(dim: Dim) -> Dim | None:
    """With its newest abbreviation spelled out, unless it has none or that would raise a power."""
    owner = owner_of(dim)
    if owner is None or not owner.abbreviations:
        return None
    newest = max(symbols_of(dim), key=lambda symbol: (isinstance(symbol, Abbreviation), symbol.key))
    if not isinstance(newest, Abbreviation) or any(m.count(newest) > 1 for m in terms_of(dim)):
        return None
    factor = from_terms(
        {tuple(a for a in m if a is not newest): n for m, n in terms_of(dim).items() if newest in m}
    )
    return dim + factor * (newest.definition - newest.dim)
