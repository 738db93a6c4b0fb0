"""Dimensions that are not known until run time.

A dimension is an `int` or a `Symbolic`: a polynomial over symbols, floor divisions and maxima.
Arithmetic builds expressions and `==` compares their structure. A question that structure cannot
answer goes through `prove`, `guard` or `pin`.

What outlives an op, such as a tensor's extent, is `abbreviated`. So no expression grows with the
graph, and whatever walks one may take time in proportion to its text.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeAlias

from benday.errors import ShapeError

Dim: TypeAlias = "int | Symbolic"
Shape: TypeAlias = "tuple[Dim, ...]"
Relation: TypeAlias = Literal["==", "!=", "<", "<=", ">", ">="]
Monomial: TypeAlias = "tuple[Atom, ...]"

LARGEST_SYMBOL = 2**31 - 2
"""With this bound, the huge ends that exporters give to Slice are clamped without a guard."""

LARGEST_NUMBER = 2**63 - 1

_NOMINAL_SYMBOL = 128
_LONGEST = 32
"""The atoms that a kept expression may have. An abbreviation hides what could cancel."""
RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPPOSITE: dict[str, Relation] = {
    "==": "!=",
    "!=": "==",
    "<": ">=",
    "<=": ">",
    ">": "<=",
    ">=": "<",
}
_NO_SYMBOLS: frozenset[Symbol] = frozenset()
_serials = itertools.count()


class Uncountable(ShapeError):
    """A size does not fit 64 bits."""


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


class Abbreviation(Symbol):
    """A symbol whose value is that of a long expression over older ones.

    A program serves only shapes for which it fits 64 bits, or else bounds could square each time.
    """

    __slots__ = ("definition",)

    def __init__(self, name: str, definition: Symbolic, owner: Symbols) -> None:
        low, high, typical = (
            min(max(number, -LARGEST_NUMBER), LARGEST_NUMBER)
            for number in (*bounds(definition), _signed_nominal(definition))
        )
        super().__init__(name, low, high, example(definition), owner)
        self.definition, self.nominal = definition, typical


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
        self.length += _length(left) + _length(right)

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
                monomial = tuple(sorted(left + right, key=_atom_key)) if right else left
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


def _atom_key(atom: Atom) -> tuple[Any, ...]:
    return atom.key


def _key(dim: Dim) -> tuple[Any, ...]:
    if not isinstance(dim, Symbolic):
        return (((), dim),)
    if dim._key is None:
        dim._key = tuple(
            sorted((tuple(map(_atom_key, monomial)), n) for monomial, n in dim.terms.items())
        )
    return dim._key


def _length(dim: Dim) -> int:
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
    return len(monomial), tuple(map(_atom_key, reversed(monomial)))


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


def is_long(dim: Dim) -> bool:
    return _length(dim) > _LONGEST


def abbreviated(dim: Dim) -> Dim:
    """The size itself or, if it is a long expression, the one symbol that stands for it."""
    if not isinstance(dim, Symbolic) or not is_long(dim):
        return dim
    owner = _owner(dim)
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
    for symbol, definition in _bottom_up(dim, _definition, values):
        if definition is None:
            values[symbol] = value_of(symbol)
        else:
            values[symbol] = abbreviated(_replace(definition, values.__getitem__))
    return _replace(dim, values.__getitem__)


def _definition(symbol: Symbol) -> Dim | None:
    return symbol.definition if isinstance(symbol, Abbreviation) else None


def _bottom_up(
    dim: Dim, meaning_of: Callable[[Symbol], Dim | None], done: Container[Symbol]
) -> Iterator[tuple[Symbol, Dim | None]]:
    """Each symbol that `dim` depends on, with its meaning, after the symbols of that meaning.

    The caller adds each to `done`. Chains are as long as graphs are deep, so this cannot recurse.
    """
    pending = sorted(symbols_of(dim), key=_atom_key, reverse=True)
    while pending:
        if (symbol := pending.pop()) in done:
            continue
        meaning = meaning_of(symbol)
        needed = () if meaning is None else symbols_of(meaning)
        if missing := [each for each in needed if each not in done]:
            pending += [symbol, *sorted(missing, key=_atom_key, reverse=True)]
        else:
            yield symbol, meaning


def _replace(dim: Dim, value_of: Callable[[Symbol], Dim]) -> Dim:
    if not isinstance(dim, Symbolic):
        return dim
    terms: dict[Monomial, int] = {}
    for monomial, coefficient in dim.terms.items():
        term: Dim = coefficient
        for atom in monomial:
            if isinstance(atom, Compound):
                left, right = _replace(atom.left, value_of), _replace(atom.right, value_of)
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
    return max(2, abs(_signed_nominal(dim)))


def _signed_nominal(dim: Symbolic) -> int:
    return int(_replace(dim, lambda symbol: symbol.nominal))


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
        for symbol, solution in _bottom_up(dim, self.replacements.get, known):
            if solution is None:
                known[symbol] = symbol.dim
            else:
                known[symbol] = _replace(solution, known.__getitem__)
        return _replace(dim, known.__getitem__)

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
        for symbol in sorted(symbols_of(expression), key=_atom_key, reverse=True):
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


def _owner(dim: Dim) -> Symbols | None:
    return next((symbol.owner for symbol in symbols_of(dim) if symbol.owner), None)


def prove(left: Dim, relation: Relation, right: Dim) -> bool:
    """Whether the relation certainly holds for every shape that the program will serve."""
    difference = left - right
    if not isinstance(difference, Symbolic):
        return RELATIONS[relation](difference, 0)
    difference = canonical(difference)
    if _is_certain(difference, relation):
        return True
    unfolded = _unfolded(difference)
    return unfolded is not None and _is_certain(canonical(unfolded), relation)


def _unfolded(dim: Dim) -> Dim | None:
    """With its newest abbreviation spelled out, unless it has none or that would raise a power."""
    owner = _owner(dim)
    if owner is None or not owner.abbreviations:
        return None
    newest = max(symbols_of(dim), key=lambda symbol: (isinstance(symbol, Abbreviation), symbol.key))
    if not isinstance(newest, Abbreviation) or any(m.count(newest) > 1 for m in terms_of(dim)):
        return None
    factor = from_terms(
        {tuple(a for a in m if a is not newest): n for m, n in terms_of(dim).items() if newest in m}
    )
    return dim + factor * (newest.definition - newest.dim)


def _is_certain(difference: Dim, relation: Relation) -> bool:
    if not isinstance(difference, Symbolic):
        return RELATIONS[relation](difference, 0)
    low, high = bounds(difference)
    if relation == "!=" and (low > 0 or high < 0):
        return True
    if relation != "!=" and RELATIONS[relation](low, 0) and RELATIONS[relation](high, 0):
        return True
    owner = _owner(difference)
    return owner is not None and Guard(difference, relation) in owner.guards


def guard(left: Dim, relation: Relation, right: Dim) -> bool:
    """Answer from the example, and restrict the program to shapes that give the same answer."""
    answer = bool(RELATIONS[relation](example(left), example(right)))
    held = relation if answer else _OPPOSITE[relation]
    if not prove(left, held, right):
        difference = canonical(left - right)
        owner = _owner(difference)
        assert owner is not None
        assert isinstance(difference, Symbolic)
        owner.assume(difference, held)
    return answer


def pin(dim: Dim) -> int:
    """The example value, restricting the program to it. Always correct, only slower."""
    value = example(dim)
    owner = _owner(canonical(dim))
    if owner is not None:
        owner.pinned_by.append(owner.asker)
        guard(dim, "==", value)
    return int(value)


def map_dimensions(value: Any, function: Any) -> Any:
    """Attributes with `function` applied to each symbolic dimension in them."""
    if isinstance(value, Symbolic):
        return function(value)
    if isinstance(value, dict):
        return {name: map_dimensions(item, function) for name, item in value.items()}
    if type(value) is tuple:
        return tuple([x if type(x) in (int, str) else map_dimensions(x, function) for x in value])
    return value
