"""Dimension expressions as a kernel's indices, masks and loops."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from benday.codegen.indices import Limits
from benday.cuda.codegen.values import Value, constant, triton_type
from benday.cuda.codegen.writer import Writer
from benday.ir.dimensions import (
    LARGEST_NUMBER,
    Atom,
    Compound,
    Dim,
    Monomial,
    Symbol,
    bounds,
    from_terms,
    guard,
    maximum,
    symbols_of,
    terms_of,
)
from benday.ir.types import BOOL, INT32, INT64, DType

Mask: TypeAlias = Sequence[Value | str]
"""Conditions that all hold in the lanes that count. Other lanes must not touch memory."""

LARGEST_NARROW = 2**30
"""Up to this many elements indices are int32, with room for blocks that overhang."""


def is_narrow(size: Dim) -> bool:
    """An open size gets a guard, so that huge shapes get a program of their own."""
    low, high = bounds(size)
    below = high <= LARGEST_NARROW or guard(size, "<=", LARGEST_NARROW)
    return below and (low >= -LARGEST_NARROW or guard(size, ">=", -LARGEST_NARROW))


class IndexWriter(Writer):
    """Whatever depends on open sizes alone is worked out on the host, and is a parameter."""

    def __init__(self, index_type: DType) -> None:
        super().__init__()
        self.index_type = index_type
        self.sizes: dict[tuple[Dim, DType], str] = {}
        """The integer parameters."""
        self._symbols: dict[Atom, str] = {}

    def symbol(
        self, value: Value | str, low: int = 0, high: int = LARGEST_NUMBER, hint: str = "index"
    ) -> Dim:
        """An index with the present value of an expression. Its bounds hold in lanes that count."""
        text = str(value)
        if isinstance(value, Value):
            text = str(value.to(self.index_type))
        elif self.index_type == INT64:
            text = f"tl.cast({text}, tl.int64)"
        return self._named(self.let(text, hint), low, high)

    def _named(self, name: str, low: int, high: int) -> Dim:
        symbol = Symbol(name, low, max(low, high))
        self._symbols[symbol] = name
        return symbol.dim

    def program(self, blocks: Dim) -> Dim:
        """The number of this block, among so many."""
        return self.symbol("tl.program_id(0)", 0, bounds(blocks)[1] - 1, "block")

    def span(
        self, hint: str, start: Dim, size: int, extent: Dim, axis: int = 0, rank: int = 1
    ) -> tuple[Dim, list[Value | str]]:
        """`size` indices along one axis of a block, and the mask of those below `extent`."""
        lanes = f"tl.arange(0, {size})"
        if rank > 1:
            lanes += f"[{', '.join(':' if each == axis else 'None' for each in range(rank))}]"
        text = lanes if start == 0 else f"{self.text(start)} + {lanes}"
        if self.index_type == INT64:
            text += ".to(tl.int64)"
        name = self.let(text, hint)
        index = self._named(name, 0, min(bounds(extent)[1], bounds(start)[1] + size) - 1)
        if extent != 0 and extent % size == 0 and start % size == 0 and bounds(extent)[0] > 0:
            return index, []
        return index, [self.let(f"{name} < {self.text(extent)}", f"{hint}_inside")]

    @contextlib.contextmanager
    def loop(self, stop: Dim, start: Dim = 0, hint: str = "turn") -> Iterator[Dim]:
        limits = f"{'' if start == 0 else self.text(start) + ', '}{self.text(stop)}"
        name, low, high = self.name(hint), max(bounds(start)[0], 0), bounds(stop)[1] - 1
        with self.block(f"for {name} in range({limits})"):
            narrow = self.index_type == INT32
            yield self._named(name, low, high) if narrow else self.symbol(name, low, high, hint)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A loop that goes on while a scalar holds."""
        again = self.variable("again", condition())
        with self.block(f"while {again}"):
            yield
            again.set(condition())

    def variable(self, hint: str, start: Value | str, dtype: DType | None = None) -> Value:
        """One that loops may `set`."""
        name = self.name(hint)
        self.line(f"{name} = {start}")
        dtype = start.dtype if isinstance(start, Value) else dtype
        assert dtype is not None
        return Value(self, name, dtype)

    def size(self, dim: Dim, dtype: DType | None = None) -> str:
        """The parameter that holds a dimension with no index in it."""
        if dtype is None:
            dtype = self.index_type if self.index_type == INT64 or is_narrow(dim) else INT64
        if (dim, dtype) not in self.sizes:
            self.sizes[dim, dtype] = self.name(f"size{len(self.sizes)}")
        return self.sizes[dim, dtype]

    def _varies(self, dim: Dim) -> bool:
        return any(symbol in self._symbols for symbol in symbols_of(dim))

    def text(self, dim: Dim) -> str:
        """A Triton expression. It needs brackets as an operand of anything but a sum."""
        factors: defaultdict[Monomial, dict[Monomial, int]] = defaultdict(dict)
        for monomial, number in terms_of(dim).items():
            own = tuple(a for a in monomial if not self._symbols.keys().isdisjoint(a.symbols))
            factors[own][tuple(atom for atom in monomial if atom not in own)] = number
        terms = []
        # Scalars first, so that they are added once and not in each lane.
        for own, factor in factors.items():
            # A common factor stays in the text, where it tells Triton of alignment.
            common = math.gcd(*factor.values())
            common *= -1 if max(factor.values()) < 0 else 1
            rest = from_terms({m: n // (common or 1) for m, n in factor.items()})
            names = [*map(self._atom, own), *([] if isinstance(rest, int) else [self.size(rest)])]
            if abs(common) != 1 or not names:
                huge = abs(common) >= 2**31
                names.append(str(constant(self, abs(common), INT64) if huge else abs(common)))
            terms.append(f"{'-' if common < 0 else '+'} {' * '.join(names)}")
        terms.sort(key=lambda term: len(self.ranges(term)))
        return " ".join(terms).removeprefix("+ ")

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Compound):
            return self._symbols[atom]
        left = self.text(atom.left)
        if atom.function == "max":
            return self.shared(f"tl.maximum({left}, {self.text(atom.right)})", "larger")
        # Where a divisor is 0 there are no elements.
        divisor = self.text(maximum(atom.right, 1))
        if bounds(atom.left)[0] >= 0:
            return self.shared(f"({left}) // ({divisor})", "quotient")
        # Triton's division rounds toward zero.
        left = self.shared(left, "dividend")
        lowered = f"tl.where({left} < 0, {left} - ({divisor}) + 1, {left})"
        return self.shared(f"{lowered} // ({divisor})", "quotient")

    def value(self, dim: Dim, dtype: DType | None = None) -> Value:
        """By default in the type of indices."""
        dtype = self.index_type if dtype is None else dtype
        if isinstance(dim, int):
            return constant(self, dim, dtype)
        if dtype == INT64 and not self._varies(dim):
            return Value(self, self.size(dim, INT64), dtype)
        text = f"tl.cast({self.text(dim)}, {triton_type(dtype)})"
        return Value(self, self.let(text, "index", movable=True), dtype)

    def within(self, position: Dim, extent: Dim) -> list[Value | str]:
        """The conditions, if any are needed, under which 0 <= position < extent."""
        tests = [f"{self.text(position)} >= 0"] if bounds(position)[0] < 0 else []
        if bounds(extent - position)[0] <= 0:
            tests.append(f"{self.text(position)} < {self.text(extent)}")
        return [self.shared(test, "inside") for test in tests]

    def conditions(self, limits: Limits) -> list[Value | str]:
        inside = [each for pair in limits.inside for each in self.within(*pair)]
        zeros = (rest for rest in limits.zeros if rest != 0)
        return inside + [self.shared(f"{self.text(rest)} == 0", "aligned") for rest in zeros]

    def all(self, mask: Mask) -> Value:
        """The mask as one condition."""
        names = list(dict.fromkeys(map(str, mask)))
        if not names:
            return constant(self, True, BOOL)
        if len(names) == 1 and names[0].isidentifier():
            return Value(self, names[0], BOOL)
        text = " & ".join(f"({name})" for name in names)
        return Value(self, self.let(text, "mask", movable=True), BOOL)

    def masked(self, mask: Mask, value: Value, otherwise: Value | float) -> Value:
        return self.all(mask).select(value, otherwise) if mask else value

    def any(self, condition: Value) -> Value:
        """Whether it holds in some lane of the block."""
        if not self.ranges(condition.name):
            return condition
        return Value(self, self.scalar(f"tl.max({condition}.to(tl.int32)) != 0", "somewhere"), BOOL)
