"""Operators across replicas. Each gets an input from every replica and gives each an output."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from benday import Tensor, ops
from popart.enums import CollectiveOperator, CommGroupType
from popart.lowerings.table import lowers, wide
from popart.settings import CommGroup

COLLECTIVES = ("ReplicatedAllReduce", "ReplicatedReduceScatter")

_COMBINE = {
    "Mul": ops.mul,
    "Min": ops.minimum,
    "Max": ops.maximum,
    "LogicalAnd": ops.bitwise_and,
    "LogicalOr": ops.bitwise_or,
}


def _across(inputs: Sequence[Tensor], attributes: dict[str, Any]) -> list[tuple[Tensor, int, int]]:
    """For each replica: its group's result, its place in the group, and the group's size."""
    operator = CollectiveOperator(attributes.get("__collectiveOperator", 0)).name
    kind, size = attributes.get("__collectiveCommGroup", (0, 0))
    results = {}
    for group in CommGroup(CommGroupType(kind), size)._groups(len(inputs)):
        terms = [wide(inputs[replica]) for replica in group]
        terms = [term * term for term in terms] if operator == "SquareAdd" else terms
        total = functools.reduce(_COMBINE.get(operator, ops.add), terms)
        total = total / len(group) if operator == "Mean" else total
        for place, replica in enumerate(group):
            result = inputs[replica] if operator == "Local" else ops.cast(total, inputs[0].dtype)
            results[replica] = result, place, len(group)
    return [results[replica] for replica in range(len(inputs))]


@lowers("ReplicatedAllReduce")
def all_reduce(first: Tensor, *others: Tensor, **attributes: Any) -> list[Tensor]:
    return [ops.identity(total) for total, _, _ in _across([first, *others], attributes)]


@lowers("ReplicatedReduceScatter")
def reduce_scatter(first: Tensor, *others: Tensor, **attributes: Any) -> list[Tensor]:
    shards = []
    for total, place, count in _across([first, *others], attributes):
        flat = ops.pad(ops.reshape(total, [total.size]), [0], [-total.size % count])
        shards.append(ops.take(ops.reshape(flat, [count, -1]), flat.graph.constant(place)))
    return shards
