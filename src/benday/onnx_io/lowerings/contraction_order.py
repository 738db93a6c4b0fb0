"""The order in which to multiply the factors of an Einsum, two at a time.

A product costs one operation for each combination of its factors' labels. The cheapest order is
hard to find, so it is sought among a few factors only. While there are more, the label that is
cheapest to sum over is eliminated, by multiplying all the factors that have it.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Labels = frozenset[str]

_MOST_SEARCHED = 7
"""The search takes 3 ** factors steps."""


class Contraction(NamedTuple):
    """Factors are numbered in the order given, and each result takes the next number."""

    left: int
    right: int
    kept: Labels


def contraction_order(
    factors: Sequence[Iterable[str]], wanted: Iterable[str], sizes: Mapping[str, int]
) -> list[Contraction]:
    network = _Network(list(map(frozenset, factors)), frozenset(wanted), sizes)
    while len(network.factors) > _MOST_SEARCHED:
        network.multiply(network.cheapest_bucket())
    network.multiply(list(network.factors))
    return network.steps


class _Network:
    def __init__(self, factors: Sequence[Labels], wanted: Labels, sizes: Mapping[str, int]) -> None:
        self._wanted, self._sizes, self._given = wanted, sizes, len(factors)
        self._uses = Counter(label for labels in (*factors, wanted) for label in labels)
        # A label that nothing else has is summed over beforehand.
        shared = {label for label, uses in self._uses.items() if uses > 1}
        self.factors = {n: labels & shared for n, labels in enumerate(factors)}
        """Those that are yet to be multiplied."""
        self.steps: list[Contraction] = []

    def _size(self, labels: Labels) -> int:
        return math.prod(self._sizes[label] for label in labels)

    def _needed(self, members: Iterable[int]) -> Labels:
        """The labels of the product of these factors."""
        inside = Counter(label for member in members for label in self.factors[member])
        return frozenset(label for label, uses in inside.items() if self._uses[label] > uses)

    def cheapest_bucket(self) -> list[int]:
        """The factors that have some label to sum over or, if none is left, all of them."""
        buckets: dict[str, list[int]] = {}
        for number, labels in self.factors.items():
            for label in sorted(labels - self._wanted):
                buckets.setdefault(label, []).append(number)

        def cost(bucket: list[int]) -> tuple[int, int]:
            labels = frozenset().union(*(self.factors[member] for member in bucket))
            return self._size(labels), self._size(self._needed(bucket))

        return min(buckets.values(), key=cost, default=list(self.factors))

    def multiply(self, members: list[int]) -> None:
        if len(members) > _MOST_SEARCHED:
            alike: dict[Labels, list[int]] = {}
            for member in members:
                alike.setdefault(self.factors[member], []).append(member)
            members = [functools.reduce(self._contract, each) for each in alike.values()]
            members.sort(key=lambda member: self._size(self.factors[member]), reverse=True)
        while len(members) > _MOST_SEARCHED:
            members.append(self._contract(members.pop(), members.pop()))
        self._multiply_best(members)

    def _multiply_best(self, members: list[int]) -> None:
        """A subset of the members is a number, with a bit for each."""
        subsets = range(1 << len(members))
        labels = [self._needed(x for n, x in enumerate(members) if s >> n & 1) for s in subsets]
        costs, lefts = [0] * len(subsets), [0] * len(subsets)
        for whole in subsets:
            options, first, part = [], whole & -whole, whole
            while part := (part - 1) & whole:
                if part & first:
                    work = self._size(labels[part] | labels[whole ^ part])
                    options.append((costs[part] + costs[whole ^ part] + work, part))
            costs[whole], lefts[whole] = min(options, default=(0, 0))

        def build(whole: int) -> int:
            if not lefts[whole]:
                return members[whole.bit_length() - 1]
            return self._contract(build(lefts[whole]), build(whole ^ lefts[whole]))

        build(subsets[-1])

    def _contract(self, left: int, right: int) -> int:
        kept, result = self._needed([left, right]), self._given + len(self.steps)
        self._uses.subtract([*self.factors.pop(left), *self.factors.pop(right)])
        self._uses.update(kept)
        self.factors[result] = kept
        self.steps.append(Contraction(left, right, kept))
        return result
