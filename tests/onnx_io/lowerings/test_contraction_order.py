"""Einsum's order of products, against trying every order."""

import itertools
import math
import random
import string

import numpy as np
import pytest

from benday.onnx_io.lowerings.contraction_order import contraction_order
from counting import calls
from onnx_text import session_of


def size(labels, sizes):
    return math.prod(sizes[label] for label in labels)


def product(left, right, others, wanted):
    """The labels that a product runs over, and those of its result."""
    needed = set(wanted).union(*others)
    return (left & right) | ((left | right) & needed), (left | right) & needed


def cost_of_choice(terms, wanted, sizes):
    factors, cost = dict(enumerate(map(set, terms))), 0
    for number, step in enumerate(contraction_order(terms, wanted, sizes), len(terms)):
        pair = factors.pop(step.left), factors.pop(step.right)
        visited, factors[number] = product(*pair, factors.values(), wanted)
        assert step.kept == factors[number]
        cost += size(visited, sizes)
    assert len(factors) == 1
    return cost


def least_cost(factors, wanted, sizes):
    costs = []
    for a, b in itertools.combinations(range(len(factors)), 2):
        others = [each for n, each in enumerate(factors) if n not in (a, b)]
        visited, result = product(factors[a], factors[b], others, wanted)
        costs.append(size(visited, sizes) + least_cost([*others, result], wanted, sizes))
    return min(costs, default=0)


def random_network(chance, count):
    terms = ["".join(chance.sample("abcdef", chance.randint(0, 3))) for _ in range(count)]
    wanted = "".join(label for label in sorted(set("".join(terms))) if chance.random() < 0.3)
    return terms, wanted


def test_a_few_factors_get_the_cheapest_order():
    chance = random.Random(0)
    for _ in range(60):
        terms, wanted = random_network(chance, chance.randint(1, 5))
        sizes = {label: chance.choice([2, 7, 100]) for label in "abcdef"}
        least = least_cost(list(map(set, terms)), wanted, sizes)
        assert cost_of_choice(terms, wanted, sizes) == least


@pytest.mark.parametrize("seed", range(3))
def test_a_shuffled_chain_starts_from_its_vector(seed):
    letters = string.ascii_letters
    terms = [letters[n : n + 2] for n in range(len(letters))]
    random.Random(seed).shuffle(terms)
    assert cost_of_choice(terms, "a", dict.fromkeys(letters, 100)) == 51 * 100**2


def test_ordering_takes_calls_in_proportion_to_the_factors():
    def cost(count):
        chance, letters = random.Random(0), "abcdefghij"
        terms = [chance.sample(letters, 2) for _ in range(count)]
        return calls(lambda: contraction_order(terms, "", dict.fromkeys(letters, 2)))

    assert cost(500) < 15 * cost(50)


def einsum(terms, wanted, arrays):
    inputs = [f"float[{', '.join(term)}] x{n}" for n, term in enumerate(terms)]
    session = session_of(f"""g ({", ".join(inputs).replace("[]", "")}) => (float[] y) {{
        y = Einsum <equation = "{",".join(terms)}->{wanted}">
            ({", ".join(f"x{n}" for n in range(len(terms)))})
    }}""")
    (y,) = session.run(None, {f"x{n}": array for n, array in enumerate(arrays)})
    np.testing.assert_allclose(y, np.einsum(f"{','.join(terms)}->{wanted}", *arrays), rtol=1e-4)
    return session.program


def positive(shape):
    return np.asarray(np.random.default_rng(shape).uniform(0.5, 1.5, shape), np.float32)


@pytest.mark.parametrize("terms", ["ij,jk,k", "k,ij,jk", "jk,ij,k"])
def test_open_matrices_meet_a_vector_and_not_each_other(terms):
    terms = terms.split(",")
    program = einsum(terms, "i", [positive([40] * len(term)) for term in terms])
    assert sum(kernel.flops for kernel in program.kernels) <= 2 * 2 * 40**2


def test_many_factors_give_numpy_s_result():
    terms, wanted = random_network(random.Random(1), 12)
    einsum(terms, wanted, [positive([2 + ord(label) % 2 for label in term]) for term in terms])
