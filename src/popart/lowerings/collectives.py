"""Operators across replicas. Each gets an input from every replica and gives each an output."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from benday import Tensor, ops
from benday.training.parallel.replicas import Groups, Replicas
from popart.enums import CollectiveOperator, CommGroupType
from popart.ids import HIDDEN
from popart.lowerings.table import LOWERINGS
from popart.models import GRAPHCORE
from popart.settings import CommGroup

COLLECTIVES = ("ReplicatedAllReduce", "ReplicatedReduceScatter")
AGREED = HIDDEN + "Agreed"

_SPELLED_OTHERWISE = {"LogicalAnd": "and", "LogicalOr": "or", "SquareAdd": "square_add"}


def _lower(
    replicas: Replicas | None, scatters: bool, first: Tensor, *others: Tensor, **attributes: Any
) -> Sequence[Tensor]:
    values, replicas = [first, *others], replicas or Replicas(1 + len(others))
    operator = CollectiveOperator(attributes.get("__collectiveOperator", 0)).name
    kind, size = attributes.get("__collectiveCommGroup", (0, 0))
    groups: Groups = CommGroup(CommGroupType(kind), size)._groups(replicas.count)
    if operator == "Local":
        values = [ops.identity(x) for x in values]
    else:
        name = _SPELLED_OTHERWISE.get(operator, operator.lower())
        values = replicas.all_reduce(values, name, groups)
    return replicas.share(values, groups) if scatters else values


def _agreed(replicas: Replicas | None, first: Tensor, *others: Tensor) -> Tensor:
    """A condition or a trip count. One that is a constant stays so, since shapes may need it."""
    values = [first, *others]
    if replicas is None or all(x.role == "constant" for x in values):
        replicas = Replicas(len(values))
    numbers = [ops.cast(x, "int64") for x in values]
    least, most = (replicas.all_reduce(numbers, operator)[0] for operator in ("min", "max"))
    return ops.require(
        first,
        ops.equal(least, most),
        "the replicas differ in the condition or the trip count of an If or a Loop that holds a "
        "collective; compute it with replicatedallreduce, or move the collective out",
    )


def across(replicas: Replicas | None) -> dict[str | tuple[str, str], Callable[..., Any]]:
    """The lowerings for these replicas. Without any, a node's inputs are those of all."""
    lowerings: dict[str, Callable[..., Any]] = {
        name: functools.partial(_lower, replicas, name == "ReplicatedReduceScatter")
        for name in COLLECTIVES
    }
    lowerings[AGREED] = functools.partial(_agreed, replicas)
    return {(GRAPHCORE, name): lowering for name, lowering in lowerings.items()}


LOWERINGS.update(across(None))
