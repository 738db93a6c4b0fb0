"""The symbols of an `Ir`, the guards on them, and the equalities that follow from those."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from benday.ir.dimensions.abbreviations import Abbreviation, Uncountable
from benday.ir.dimensions.expressions import (
    LARGEST_NUMBER,
    LARGEST_SYMBOL,
    Dim,
    Symbol,
    Symbolic,
    atom_key,
    bottom_up,
    bounds,
    example,
    replace_symbols,
    symbols_of,
)

Relation: TypeAlias = Literal["==", "!=", "<", "<=", ">", ">="]


@dataclass(frozen=True)
class Guard:
    """`expression relation 0` held for the example, and the program relies on it."""

    expression: Symbolic
    relation: Relation


class Symbols:
    """The symbols of one `Ir`, and what has been assumed about them."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self.abbreviations: dict[Symbolic, Abbreviation] = {}
        """By their definitions, oldest first."""
        self.guards: dict[Guard, None] = {}
        self.replacements: dict[Symbol, Dim] = {}
        self.pinned_by: list[str] = []
        self.asker = ""
        """The node being lowered, which `pinned_by` blames."""
        self._canonical: dict[Symbol, Dim] = {}
        """Each symbol after all of `replacements`, for as long as those stay the same."""

    def new(self, name: str, value: int) -> Dim:
        """A size whose example is `value`. Symbols are positive: other values stay as they are."""
        if not 0 < value <= LARGEST_SYMBOL:
            return value
        self.symbols.append(Symbol(name, 1, LARGEST_SYMBOL, value, self))
        return self.symbols[-1].dim

    def abbreviation(self, definition: Symbolic) -> Abbreviation:
        if definition not in self.abbreviations:
            if abs(example(definition)) > LARGEST_NUMBER:
                raise Uncountable(
                    "a size is more than 64 bits can count",
                    hint="use smaller inputs, or check the model's shapes",
                )
            name = f"size#{len(self.abbreviations)}"
            self.abbreviations.setdefault(definition, Abbreviation(name, definition, self))
        return self.abbreviations[definition]

    def canonical(self, dim: Dim) -> Dim:
        known = self._canonical
        for symbol, solution in bottom_up(dim, self.replacements.get, known):
            if solution is None:
                known[symbol] = symbol.dim
            else:
                known[symbol] = replace_symbols(solution, known.__getitem__)
        return replace_symbols(dim, known.__getitem__)

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back whatever is assumed or abbreviated from now on."""
        logs: list[Any] = [self.abbreviations, self.guards, self.replacements, self.pinned_by]
        lengths = list(map(len, logs))

        def roll_back() -> None:
            for log, length in zip(logs, lengths):
                while len(log) > length:
                    log.popitem() if isinstance(log, dict) else log.pop()
            self._canonical = {}

        return roll_back

    def assume(self, expression: Symbolic, relation: Relation) -> None:
        self.guards[Guard(expression, relation)] = None
        if relation != "==":
            return
        for symbol in sorted(symbols_of(expression), key=atom_key, reverse=True):
            coefficient = expression.terms.get((symbol,), 0)
            rest = expression - coefficient * symbol.dim
            if coefficient and symbol not in symbols_of(rest):
                solution = -rest // coefficient
                if solution * coefficient + rest == 0 and bounds(solution)[0] >= 0:
                    self.replacements[symbol] = solution
                    self._canonical = {}
                    return


def canonical(dim: Dim) -> Dim:
    """The expression after every equality that has been guarded so far."""
    for symbol in symbols_of(dim):
        if symbol.owner and symbol in symbol.owner.replacements:
            return symbol.owner.canonical(dim)
    return dim
