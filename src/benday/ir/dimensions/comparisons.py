"""Deciding how two dimensions compare: by a proof, or by the example under a guard."""

from __future__ import annotations

import operator
from collections.abc import Callable

from benday.ir.dimensions.abbreviations import unfolded
from benday.ir.dimensions.expressions import Dim, Symbolic, bounds, example, owner_of
from benday.ir.dimensions.symbols import Guard, Relation, canonical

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


def prove(left: Dim, relation: Relation, right: Dim) -> bool:
    """Whether the relation certainly holds for every shape that the program will serve."""
    difference = left - right
    if not isinstance(difference, Symbolic):
        return RELATIONS[relation](difference, 0)
    difference = canonical(difference)
    if _is_certain(difference, relation):
        return True
    spelled = unfolded(difference)
    return spelled is not None and _is_certain(canonical(spelled), relation)


def _is_certain(difference: Dim, relation: Relation) -> bool:
    if not isinstance(difference, Symbolic):
        return RELATIONS[relation](difference, 0)
    low, high = bounds(difference)
    if relation == "!=" and (low > 0 or high < 0):
        return True
    if relation != "!=" and RELATIONS[relation](low, 0) and RELATIONS[relation](high, 0):
        return True
    owner = owner_of(difference)
    return owner is not None and Guard(difference, relation) in owner.guards


def guard(left: Dim, relation: Relation, right: Dim) -> bool:
    """Answer from the example, and restrict the program to shapes that give the same answer."""
    answer = bool(RELATIONS[relation](example(left), example(right)))
    held = relation if answer else _OPPOSITE[relation]
    if not prove(left, held, right):
        difference = canonical(left - right)
        owner = owner_of(difference)
        assert owner is not None
        assert isinstance(difference, Symbolic)
        owner.assume(difference, held)
    return answer


def pin(dim: Dim) -> int:
    """The example value, restricting the program to it. Always correct, only slower."""
    value = example(dim)
    owner = owner_of(canonical(dim))
    if owner is not None:
        owner.pinned_by.append(owner.asker)
        guard(dim, "==", value)
    return int(value)
