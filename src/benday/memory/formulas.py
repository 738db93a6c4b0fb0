"""Every number that a program needs, as straight-line arithmetic on its inputs' shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from benday.errors import ModelError
from benday.ir.dimensions import (
    RELATIONS,
    Abbreviation,
    Atom,
    Compound,
    Dim,
    Symbol,
    example,
    symbols_of,
    terms_of,
)

if TYPE_CHECKING:
    from benday.ir.graph import Ir

Formula: TypeAlias = int
"""A position among the numbers that `Formulas.evaluate` gives. Formula 0 is zero."""

Register: TypeAlias = int
Instruction: TypeAlias = tuple[Register, str, Register, Register]
"""(result, operation, left, right)."""

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "floor": lambda numerator, divisor: numerator // divisor if divisor else 0,
    "max": max,
    **RELATIONS,
}


class Formulas(NamedTuple):
    """Three-address code over integers. A comparison that is false ends it."""

    example: tuple[int, ...]
    """What is given for the shapes that were compiled for."""
    registers: tuple[int, ...]
    """Their first values: room for what is given, then constants and room for results."""
    instructions: tuple[Instruction, ...]
    results: tuple[Register, ...]

    @property
    def without_example(self) -> Formulas:
        """Equal for programs that serve the same shapes in the same way."""
        return self._replace(example=())

    def evaluate(self, given: Sequence[int]) -> tuple[int, ...] | None:
        """Each formula's value, or None if the program does not serve these sizes.

        `given` holds each input's shape, followed by its values if those are sizes.
        """
        if len(given) != len(self.example):
            return None
        registers = [*given, *self.registers[len(given) :]]
        passed = execute(self.instructions, registers)
        return tuple([registers[register] for register in self.results]) if passed else None

    def affected_by(self, changed: Iterable[Register]) -> tuple[list[Instruction], list[Formula]]:
        """What must be evaluated again when these given numbers change, and what that changes."""
        stale, instructions = set(changed), []
        for instruction in self.instructions:
            if not stale.isdisjoint(instruction[2:]):
                stale.add(instruction[0])
                instructions.append(instruction)
        return instructions, [n for n, register in enumerate(self.results) if register in stale]


def execute(instructions: Iterable[Instruction], registers: list[int]) -> bool:
    """Whether every comparison held."""
    for result, operation, left, right in instructions:
        registers[result] = value = _OPERATIONS[operation](registers[left], registers[right])
        if value is False:
            return False
    return True


class FormulaTable:
    """Numbers each distinct dimension that a program asks for."""

    def __init__(self, ir: Ir) -> None:
        self._guards, self._abbreviations = ir.symbols.guards, ir.symbols.abbreviations
        self._given = [
            dim
            for tensor in ir.main.inputs
            for dim in (*tensor.shape, *(() if tensor.dims is None else tensor.dims.flat))
        ]
        self._numbers: dict[Dim, Formula] = {0: 0}

    def __call__(self, dim: Dim) -> Formula:
        return self._numbers.setdefault(dim, len(self._numbers))

    def finish(self) -> Formulas:
        """Call this last, when every formula and every guard is known."""
        code, given = _Emitter(len(self._given)), self._given
        zero = code.constant(0)
        equal_to_zero = [(x.expression, zero) for x in self._guards if x.relation == "=="]
        equations = [*((dim, register) for register, dim in enumerate(given)), *equal_to_zero]
        code.solve(equations, list(self._abbreviations.values()))
        for dim in (*given, *self._numbers):
            if unknown := code.unknowns(dim):
                while isinstance(unknown[0], Abbreviation):
                    unknown = code.unknowns(unknown[0].definition)
                raise ModelError(
                    f"no input's shape says how large the dimension {unknown[0].name!r} is",
                    hint="give that name to a dimension of an input, or use a number",
                )
        for register, dim in enumerate(given):
            code.emit("==", code.value(dim), register)
        for guard in self._guards:
            # A guard on other symbols belongs to a graph that this program does not run.
            if not code.unknowns(guard.expression):
                code.emit(guard.relation, code.value(guard.expression), zero)
        results = tuple(map(code.value, self._numbers))
        instructions = tuple((result, *rest) for rest, result in code.computed.items())
        examples = tuple(int(example(dim)) for dim in given)
        return Formulas(examples, tuple(code.registers), instructions, results)


class _Emitter:
    """Value numbering: each sum, product and quotient is computed once."""

    def __init__(self, given: int) -> None:
        self.registers = [0] * given
        self.computed: dict[tuple[str, Register, Register], Register] = {}
        self._constants: dict[int, Register] = {}
        self._atoms: dict[Atom, Register] = {}

    def _new(self, first: int) -> Register:
        self.registers.append(first)
        return len(self.registers) - 1

    def constant(self, number: int) -> Register:
        if number not in self._constants:
            self._constants[number] = self._new(int(number))
        return self._constants[number]

    def emit(self, operation: str, left: Register, right: Register) -> Register:
        if (operation, left, right) not in self.computed:
            self.computed[operation, left, right] = self._new(0)
        return self.computed[operation, left, right]

    def value(self, dim: Dim) -> Register:
        terms = [self._term(atoms, factor) for atoms, factor in terms_of(dim).items()]
        total = terms[0] if terms else self.constant(0)
        for term in terms[1:]:
            total = self.emit("+", total, term)
        return total

    def _term(self, atoms: Sequence[Atom], factor: int) -> Register:
        factors = [self._atom(atom) for atom in atoms]
        if factor != 1 or not factors:
            factors.append(self.constant(factor))
        product = factors[0]
        for each in factors[1:]:
            product = self.emit("*", product, each)
        return product

    def _atom(self, atom: Atom) -> Register:
        if atom not in self._atoms:
            assert isinstance(atom, Compound)
            operands = self.value(atom.left), self.value(atom.right)
            self._atoms[atom] = self.emit(atom.function, *operands)
        return self._atoms[atom]

    def unknowns(self, dim: Dim) -> list[Symbol]:
        return [symbol for symbol in symbols_of(dim) if symbol not in self._atoms]

    def solve(
        self, equations: Sequence[tuple[Dim, Register]], abbreviations: Sequence[Abbreviation]
    ) -> None:
        """Find each symbol from an equation that is linear in it and has no other unknown."""
        known = -1
        while known < len(self._atoms):
            known = len(self._atoms)
            for dim, value in equations:
                unknown = self.unknowns(dim)
                if len(unknown) != 1 or isinstance(symbol := unknown[0], Abbreviation):
                    continue
                factor = terms_of(dim).get((symbol,), 0)
                rest = dim - factor * symbol.dim
                if not self.unknowns(rest):
                    multiple = self.emit("-", value, self.value(rest))
                    self._define(symbol, self.emit("floor", multiple, self.constant(factor)))
            for each in abbreviations:
                if each not in self._atoms and not self.unknowns(each.definition):
                    self._define(each, self.value(each.definition))

    def _define(self, symbol: Symbol, value: Register) -> None:
        self._atoms[symbol] = value
        self.emit(">=", value, self.constant(symbol.low))
        self.emit("<=", value, self.constant(symbol.high))
