"""Polynomials over symbols, floor divisions and maxima: their arithmetic, bounds and values."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

if TYPE_CHECKING:
    from benday.ir.dimensions.symbols import Symbols

Dim: TypeAlias = "int | Symbolic"
Shape: TypeAlias = "tuple[Dim, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"

LARGEST_SYMBOL = 2**31 - 2
"""With this bound, the huge ends that exporters give to Slice are clamped without a guard."""

LARGEST_NUMBER = 2**63 - 1

_NOMINAL_SYMBOL = 128
_NO_SYMBOLS: frozenset[Symbol] = frozenset()
_serials = itertools.count()


class Atom:
    """A factor of a monomial, known to lie in [low, high]."""

    __slots__ = ("_hash", "example", "high", "key", "length", "low", "symbols")

    def __init__(
        self, key: tuple[Any, ...], low: int, high: int, example: int, symbols: frozenset[Symbol]
    ) -> None:
        self.key, self.low, self.high, self.example = key, low, high, example
        self.symbols, self.length = symbols, 1
        self._hash = hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Atom) and self.key == other.key)


class Symbol(Atom):
    """An unknown: a size of some input or, with no `owner`, an index inside a kernel."""

    __slots__ = ("name", "nominal", "owner")

    def __init__(
        self, name: str, low: int, high: int, example: int = 0, owner: Symbols | None = None
    ) -> None:
        super().__init__((0, next(_serials)), low, high, example, frozenset())
        self.symbols = frozenset([self])
        self.name, self.owner, self.nominal = name, owner, _NOMINAL_SYMBOL

    @property
    def dim(self) -> Symbolic:
        return Symbolic({(self,): 1})


class Compound(Atom):
    """`left // right` or `max(left, right)`."""

    __slots__ = ("function", "left", "right")

    def __init__(self, function: Literal["floor", "max"], left: Dim, right: Dim) -> None:
        (left_low, left_high), (right_low, right_high) = bounds(left), bounds(right)
        if function == "max":
            low, high = max(left_low, right_low), max(left_high, right_high)
        elif right_low >= 0:
            divisors = (max(right_low, 1), max(right_high, 1))
            corners = [value // divisor for value in (left_low, left_high) for divisor in divisors]
            corners += [0] * (right_low == 0)
            low, high = min(corners), max(corners)
        else:
            high = max(abs(left_low), abs(left_high))
            low = -high
        self.function, self.left, self.right = function, left, right
        key = (1, function, _key(left), _key(right))
        value = self.combine(example(left), example(right))
        super().__init__(key, low, high, int(value), symbols_of(left) | symbols_of(right))
        self.length += length_of(left) + length_of(right)

    def combine(self, left: Dim, right: Dim) -> Dim:
        return maximum(left, right) if self.function == "max" else _floor_divide(left, right)


class Symbolic:
    """A sum of monomials with integer coefficients, never merely a constant."""

    __slots__ = ("_hash", "_key", "_symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._key: tuple[Any, ...] | None = None
        self._hash: int | None = None
        self._symbols: frozenset[Symbol] | None = None

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and not other:
            return self
        if not _is_dim(other):
            return NotImplemented
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int:
            if other in (0, 1):
                return self if other else 0
            return Symbolic({monomial: n * other for monomial, n in self.terms.items()})
        if not _is_dim(other):
            return NotImplemented
        terms: dict[Monomial, int] = {}
        for right, factor in terms_of(other).items():
            for left, coefficient in self.terms.items():
                monomial = tuple(sorted(left + right, key=atom_key)) if right else left
                terms[monomial] = terms.get(monomial, 0) + coefficient * factor
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if _is_dim(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other) if _is_dim(other) else NotImplemented

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Symbolic) and self.terms == other.terms)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(_key(self))
        return self._hash

    def _undecided(self, *_: object) -> NoReturn:
        raise TypeError(f"{self} is not known until run time: use prove, guard or pin")

    __bool__ = __int__ = __index__ = __float__ = _undecided
    __lt__ = __le__ = __gt__ = __ge__ = _undecided

    def __repr__(self) -> str:
        return source(self, lambda symbol: symbol.name)


def _is_dim(value: object) -> bool:
    """With anything else, such as a tensor, arithmetic is left to the other operand."""
    return hasattr(value, "__index__")


def atom_key(atom: Atom) -> tuple[Any, ...]:
    return atom.key


def _key(dim: Dim) -> tuple[Any, ...]:
    if not isinstance(dim, Symbolic):
        return (((), dim),)
    if dim._key is None:
        dim._key = tuple(
            sorted((tuple(map(atom_key, monomial)), n) for monomial, n in dim.terms.items())
        )
    return dim._key


def length_of(dim: Dim) -> int:
    if not isinstance(dim, Symbolic):
        return 0
    return sum([atom.length for monomial in dim.terms for atom in monomial])


def terms_of(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Symbolic) else {(): operator.index(dim)}


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Symbolic(kept) if any(kept) else kept.get((), 0)


def symbols_of(dim: Dim) -> frozenset[Symbol]:
    if not isinstance(dim, Symbolic):
        return _NO_SYMBOLS
    if dim._symbols is None:
        dim._symbols = _NO_SYMBOLS.union(*[atom.symbols for term in dim.terms for atom in term])
    return dim._symbols


def bounds(dim: Dim) -> tuple[int, int]:
    """The least and the greatest value that interval arithmetic allows."""
    if not isinstance(dim, Symbolic):
        return dim, dim
    total_low = total_high = 0
    for monomial, coefficient in dim.terms.items():
        low = high = coefficient
        for atom in monomial:
            corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
            low, high = min(corners), max(corners)
        total_low, total_high = total_low + low, total_high + high
    return total_low, total_high


def _exact_quotient(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _floor_divide(numerator: Dim, divisor: Dim) -> Dim:
    """Floor division. Dividing by zero gives zero, as it does in kernels.

    Common factors cancel, so whoever needs that zero from a symbolic divisor must guard it.
    """
    if divisor == 0 or numerator == 0:
        return 0
    if not isinstance(divisor, Symbolic):
        if not isinstance(numerator, Symbolic):
            return numerator // divisor
        if divisor < 0:
            return _floor_divide(-numerator, -divisor)
        return _divide_by_integer(numerator, int(divisor))
    # Long division, led by the divisor's highest term, finds every exact quotient.
    lead, factor = max(divisor.terms.items(), key=lambda term: _degree(term[0]))
    quotient: Dim = 0
    rest = numerator
    while True:
        for monomial, coefficient in terms_of(rest).items():
            part = _exact_quotient(monomial, lead)
            if part is not None and coefficient % factor == 0:
                step = from_terms({part: coefficient // factor})
                quotient, rest = quotient + step, rest - step * divisor
                break
        else:
            break
    if rest == 0:
        return quotient
    if bounds(rest)[0] < 0:
        quotient, rest = 0, numerator
    return quotient + Symbolic({(Compound("floor", rest, divisor),): 1})


def _degree(monomial: Monomial) -> tuple[Any, ...]:
    return len(monomial), tuple(map(atom_key, reversed(monomial)))


def _divide_by_integer(numerator: Symbolic, divisor: int) -> Dim:
    whole = {m: n // divisor for m, n in numerator.terms.items() if n % divisor == 0 or not m}
    quotient = from_terms(whole)
    rest = numerator - quotient * divisor
    low, high = bounds(rest)
    if low // divisor == high // divisor or not isinstance(rest, Symbolic):
        return quotient + low // divisor
    if divisor > max(span := high - low + 1, LARGEST_SYMBOL):
        # Only two quotients are possible. A smaller divisor tells them apart within 64 bits.
        least = low // divisor
        return quotient + least + (rest - (least + 1) * divisor + span) // span
    # (g a + b) // (g c) is a // c when b lies in [0, g). This keeps vector lanes out of divisions.
    for common in sorted({math.gcd(n, divisor) for m, n in rest.terms.items() if m}, reverse=True):
        if common > 1:
            coarse = from_terms(
                {m: n // common for m, n in rest.terms.items() if n % common == 0 or not m}
            )
            low, high = bounds(rest - coarse * common)
            if low >= 0 and high < common:
                return quotient + coarse // (divisor // common)
    offset = rest.terms.get((), 0)
    inner = _only_atom(rest - offset)
    if isinstance(inner, Compound) and inner.function == "floor" and isinstance(inner.right, int):
        return quotient + (inner.left + offset * inner.right) // (inner.right * divisor)
    return quotient + Symbolic({(Compound("floor", rest, divisor),): 1})


def _only_atom(dim: Dim) -> Atom | None:
    if isinstance(dim, Symbolic) and len(dim.terms) == 1:
        ((monomial, coefficient),) = dim.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def maximum(left: Dim, right: Dim) -> Dim:
    """The larger of two dimensions, with no guard."""
    low, high = bounds(left - right)
    if low >= 0 or high <= 0:
        return left if low >= 0 else right
    first, second = sorted((left, right), key=_key)
    return Symbolic({(Compound("max", first, second),): 1})


def minimum(left: Dim, right: Dim) -> Dim:
    return -maximum(-left, -right)


def ceiling_divide(numerator: Dim, divisor: Dim) -> Dim:
    return (numerator + divisor - 1) // divisor


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def owner_of(dim: Dim) -> Symbols | None:
    return next((symbol.owner for symbol in symbols_of(dim) if symbol.owner), None)


def bottom_up(
    dim: Dim, meaning_of: Callable[[Symbol], Dim | None], done: Container[Symbol]
) -> Iterator[tuple[Symbol, Dim | None]]:
    """Each symbol that `dim` depends on, with its meaning, after the symbols of that meaning.

    The caller adds each to `done`. Chains are as long as graphs are deep, so this cannot recurse.
    """
    pending = sorted(symbols_of(dim), key=atom_key, reverse=True)
    while pending:
        if (symbol := pending.pop()) in done:
            continue
        meaning = meaning_of(symbol)
        needed = () if meaning is None else symbols_of(meaning)
        if missing := [each for each in needed if each not in done]:
            pending += [symbol, *sorted(missing, key=atom_key, reverse=True)]
        else:
            yield symbol, meaning


def replace_symbols(dim: Dim, value_of: Callable[[Symbol], Dim]) -> Dim:
    if not isinstance(dim, Symbolic):
        return dim
    terms: dict[Monomial, int] = {}
    for monomial, coefficient in dim.terms.items():
        term: Dim = coefficient
        for atom in monomial:
            if isinstance(atom, Compound):
                left, right = (
                    replace_symbols(atom.left, value_of),
                    replace_symbols(atom.right, value_of),
                )
                term = term * atom.combine(left, right)
            else:
                assert isinstance(atom, Symbol)
                term = term * value_of(atom)
        for part, factor in terms_of(term).items():
            terms[part] = terms.get(part, 0) + factor
    return from_terms(terms)


def source(dim: Dim, name_of: Callable[[Symbol], str]) -> str:
    """A Python expression, given `floor(a, b)` that yields 0 for b = 0."""

    def spell(atom: Atom) -> str:
        if isinstance(atom, Compound):
            return f"{atom.function}({source(atom.left, name_of)}, {source(atom.right, name_of)})"
        assert isinstance(atom, Symbol)
        return name_of(atom)

    ordered = sorted(terms_of(dim).items(), key=lambda term: _degree(term[0]), reverse=True)
    return " + ".join(
        "*".join([str(n)] * (n != 1 or not monomial) + [spell(atom) for atom in monomial])
        for monomial, n in ordered
    )


def example(dim: Dim) -> int:
    """The value for the shapes being compiled for. It may tune memory, never decide a result."""
    if not isinstance(dim, Symbolic):
        return dim
    return sum(n * math.prod(atom.example for atom in m) for m, n in dim.terms.items())


def nominal(dim: Dim) -> int:
    """A typical size for tuning, the same whichever shape came first."""
    if not isinstance(dim, Symbolic):
        return dim
    return max(2, abs(signed_nominal(dim)))


def signed_nominal(dim: Symbolic) -> int:
    return int(replace_symbols(dim, lambda symbol: symbol.nominal))


def map_dimensions(value: Any, function: Any) -> Any:
    """Attributes with `function` applied to each symbolic dimension in them."""
    if isinstance(value, Symbolic):
        return function(value)
    if isinstance(value, dict):
        return {name: map_dimensions(item, function) for name, item in value.items()}
    if type(value) is tuple:
        return tuple([x if type(x) in (int, str) else map_dimensions(x, function) for x in value])
    return value
