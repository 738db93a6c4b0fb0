"""Symbolic dimensions against plain integers."""

import itertools
import operator
import random

import pytest

from benday.ir import dimensions
from benday.ir.dimensions import Symbols, bounds, canonical, guard, pin, prove, source, substitute

RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
POINTS = [*itertools.product([1, 2, 3, 4, 7, 12], repeat=2), (1000, 3), (5, 2**31 - 2)]


def floor(a, b):
    return a // b if b else 0


def remainder(a, b):
    return a - b * floor(a, b)


def floor_of_dims(a, b):
    return 0 if b == 0 else a // b


STEPS = [
    *[(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (floor_of_dims, floor)] * 2,
    (lambda a, b: a if b == 0 else a % b, remainder),
    (dimensions.maximum, max),
    (dimensions.minimum, min),
]


def expression(chance, symbols, depth):
    """A dimension, and its value at each of `POINTS` by integer arithmetic alone."""
    if depth == 0 or chance.random() < 0.15:
        which = chance.randrange(3)
        if which < 2:
            return symbols[which], [point[which] for point in POINTS]
        number = chance.choice([-3, -1, 0, 1, 2, 2, 3, 4, 6, 8])
        return number, [number] * len(POINTS)
    (a, left), (b, right) = (expression(chance, symbols, n) for n in (depth - 1, depth // 2))
    symbolic, plain = chance.choice(STEPS)
    if plain in (floor, remainder) and b != 0 and 0 in right:
        return a, left
    return symbolic(a, b), list(map(plain, left, right))


def values(dim):
    return [
        substitute(dim, lambda symbol, at=point: at["mn".index(symbol.name)]) for point in POINTS
    ]


def fresh(point):
    owner = Symbols()
    return owner, [owner.new(name, value) for name, value in zip("mn", point, strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_expressions_bounds_and_source_agree_with_integers(seed):
    chance = random.Random(seed)
    for _ in range(150):
        at = chance.randrange(len(POINTS))
        dim, expected = expression(chance, fresh(POINTS[at])[1], 4)
        assert values(dim) == expected, dim
        assert dimensions.example(dim) == expected[at], dim
        low, high = bounds(dim)
        assert low <= min(expected) <= max(expected) <= high, dim
        scope = {"floor": floor, **dict(zip("mn", POINTS[-2], strict=True))}
        assert eval(source(dim, lambda symbol: symbol.name), scope) == expected[-2]


@pytest.mark.parametrize("seed", range(4))
def test_answers_hold_wherever_the_guards_do(seed):
    chance = random.Random(seed)
    for _ in range(100):
        at = chance.randrange(12)
        owner, symbols = fresh(POINTS[at])
        served = set(range(len(POINTS)))
        for _ in range(3):
            (a, left), (b, right) = (expression(chance, symbols, 2) for _ in "ab")
            relation = chance.choice([*RELATIONS, "==", "=="])
            truth = list(map(RELATIONS[relation], left, right))
            assert not prove(a, relation, b) or all(truth[point] for point in served)
            assert guard(a, relation, b) == truth[at]
            for each in owner.guards:
                held = [RELATIONS[each.relation](value, 0) for value in values(each.expression)]
                served = {point for point in served if held[point]}
            assert at in served
            simpler = values(canonical(a))
            assert all(truth[p] == truth[at] and simpler[p] == left[p] for p in served)


def test_a_pin_gives_the_example_and_blames_the_node():
    owner, (m, n) = fresh((6, 4))
    owner.asker = "resize"
    assert pin(2 * m) == 12
    assert canonical(m * n) == 6 * n
    assert owner.pinned_by == ["resize"]


@pytest.mark.parametrize("question", [bool, int, lambda dim: dim < 3, range])
def test_python_cannot_decide_by_accident(question):
    with pytest.raises(TypeError, match="prove, guard or pin"):
        question(fresh((6, 4))[1][0])


@pytest.mark.parametrize("divisor", [2**33, 2**63 - 1, 10**30])
def test_division_by_a_huge_number_agrees_with_integers(divisor):
    _, (m, n) = fresh((1, 1))
    for shift in (0, 1, -1, 5, divisor - 1, 3 * divisor + 2, -divisor - 7):
        quotient = (m - 2 * n + shift) // divisor
        assert values(quotient) == [(a - 2 * b + shift) // divisor for a, b in POINTS]
