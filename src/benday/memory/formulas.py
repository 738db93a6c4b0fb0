"""One Python function that takes the inputs' shapes to every number that a program needs."""

from __future__ import annotations

from benday.errors import ModelError
from benday.ir.dimensions import Atom, Compound, Dim, Symbol, example, symbols_of, terms_of
from benday.ir.graph import Ir


class Formulas:
    """Numbers each distinct dimension. Formula 0 is zero.

    `evaluate(given)` takes each input's shape, followed by its values if it holds sizes, as one
    flat tuple. It gives the formulas' values, or None if the program does not serve those sizes.
    """

    def __init__(self, ir: Ir) -> None:
        self._guards = ir.symbols.guards
        self._given = [
            dim
            for tensor in ir.main.inputs
            for dim in (*tensor.shape, *(() if tensor.dims is None else tensor.dims.flat))
        ]
        self.numbers: dict[Dim, int] = {0: 0}

    def __call__(self, dim: Dim) -> int:
        return self.numbers.setdefault(dim, len(self.numbers))

    @property
    def example(self) -> tuple[int, ...]:
        return tuple(int(example(dim)) for dim in self._given)

    def source(self) -> str:
        names: dict[Atom, str] = {}
        lines: list[str] = []

        def name_of(atom: Atom) -> str:
            # Each quotient and maximum is computed once, however many formulas hold it.
            if atom not in names:
                assert isinstance(atom, Compound)
                value = f"{atom.function}({spell(atom.left)}, {spell(atom.right)})"
                names[atom] = f"s{len(names)}"
                lines.append(f"{names[atom]} = {value}")
            return names[atom]

        def spell(dim: Dim) -> str:
            terms = terms_of(dim).items()
            return " + ".join("*".join([str(n), *map(name_of, atoms)]) for atoms, n in terms)

        def unknowns(dim: Dim) -> list[Symbol]:
            return [symbol for symbol in symbols_of(dim) if symbol not in names]

        def require(test: str) -> None:
            lines.append(f"if not {test}: return None")

        equations = [(dim, f"given[{position}]") for position, dim in enumerate(self._given)]
        equations += [(guard.expression, "0") for guard in self._guards if guard.relation == "=="]
        solved = -1
        while solved < len(names):
            solved = len(names)
            for dim, value in equations:
                if len(unknown := unknowns(dim)) != 1:
                    continue
                (symbol,) = unknown
                factor = terms_of(dim).get((symbol,), 0)
                rest = dim - factor * symbol.dim
                if not unknowns(rest):
                    solution = f"({value} - ({spell(rest)})) // {factor}"
                    names[symbol] = f"s{len(names)}"
                    lines.append(f"{names[symbol]} = {solution}")
                    require(f"{symbol.low} <= {names[symbol]} <= {symbol.high}")
        for dim in (*self._given, *self.numbers):
            if unknown := unknowns(dim):
                raise ModelError(
                    f"no input's shape says how large the dimension {unknown[0].name!r} is",
                    hint="give that name to a dimension of an input, or use a number",
                )
        for position, dim in enumerate(self._given):
            require(f"{spell(dim)} == given[{position}]")
        for guard in self._guards:
            # A guard on other symbols belongs to a graph that this program does not run.
            if not unknowns(guard.expression):
                require(f"{spell(guard.expression)} {guard.relation} 0")
        results = ", ".join(map(spell, self.numbers))
        return "\n    ".join(["def evaluate(given):", *lines, f"return ({results},)"])
