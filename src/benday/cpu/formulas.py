"""One Python function that takes the inputs' shapes to every number that a program needs."""

from __future__ import annotations

from benday.errors import ModelError
from benday.ir.dimensions import Dim, Symbol, example, source, symbols_of, terms_of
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
        names: dict[Symbol, str] = {}

        def spell(dim: Dim) -> str:
            return source(dim, names.__getitem__)

        equations = [(dim, f"given[{position}]") for position, dim in enumerate(self._given)]
        equations += [(guard.expression, "0") for guard in self._guards if guard.relation == "=="]
        lines, solved = [], -1
        while solved < len(names):
            solved = len(names)
            for dim, value in equations:
                unknown = symbols_of(dim) - names.keys()
                if len(unknown) != 1:
                    continue
                (symbol,) = unknown
                factor = terms_of(dim).get((symbol,), 0)
                rest = dim - factor * symbol.dim
                if symbol not in symbols_of(rest):
                    name = names[symbol] = f"s{len(names)}"
                    lines.append(f"{name} = ({value} - ({spell(rest)})) // {factor}")
                    lines.append(f"if not {symbol.low} <= {name} <= {symbol.high}: return None")
        for dim in (*self._given, *self.numbers):
            for symbol in symbols_of(dim) - names.keys():
                raise ModelError(
                    f"no input's shape says how large the dimension {symbol.name!r} is",
                    hint="give that name to a dimension of an input, or use a number",
                )
        tests = [f"{spell(dim)} == given[{position}]" for position, dim in enumerate(self._given)]
        # A guard on other symbols belongs to a graph that this program does not run.
        tests += [
            f"{spell(guard.expression)} {guard.relation} 0"
            for guard in self._guards
            if symbols_of(guard.expression) <= names.keys()
        ]
        lines += [f"if not {test}: return None" for test in tests]
        lines.append(f"return ({', '.join(map(spell, self.numbers))},)")
        return "\n    ".join(["def evaluate(given):", *lines])
