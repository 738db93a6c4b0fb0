"""Dimensions that are not known until run time.

A dimension is an `int` or a `Symbolic`: a polynomial over symbols, floor divisions and maxima.
Arithmetic builds expressions and `==` compares their structure. A question that structure cannot
answer goes through `prove`, `guard` or `pin`.
"""

from benday.ir.dimensions.abbreviations import (
    Abbreviation,
    Uncountable,
    abbreviated,
    is_long,
    running_totals,
    substitute,
)
from benday.ir.dimensions.comparisons import RELATIONS, guard, pin, prove
from benday.ir.dimensions.expressions import (
    LARGEST_NUMBER,
    LARGEST_SYMBOL,
    Atom,
    Compound,
    Dim,
    Monomial,
    Shape,
    Symbol,
    Symbolic,
    bounds,
    ceiling_divide,
    example,
    from_terms,
    map_dimensions,
    maximum,
    minimum,
    nominal,
    product,
    source,
    symbols_of,
    terms_of,
)
from benday.ir.dimensions.symbols import Symbols, canonical

__all__ = [
    "LARGEST_NUMBER",
    "LARGEST_SYMBOL",
    "RELATIONS",
    "Abbreviation",
    "Atom",
    "Compound",
    "Dim",
    "Monomial",
    "Shape",
    "Symbol",
    "Symbolic",
    "Symbols",
    "Uncountable",
    "abbreviated",
    "bounds",
    "canonical",
    "ceiling_divide",
    "example",
    "from_terms",
    "guard",
    "is_long",
    "map_dimensions",
    "maximum",
    "minimum",
    "nominal",
    "pin",
    "product",
    "prove",
    "running_totals",
    "source",
    "substitute",
    "symbols_of",
    "terms_of",
]
