"""Partitions of the replicas into groups of one size."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from popxl.utils import integers


def _strided_assignment(replicas: int, stride: int, size: int) -> tuple[int, ...] | None:
    span = stride * size
    if replicas % span:
        return None
    return tuple(replica // span * stride + replica % stride for replica in range(replicas))


class ReplicaGrouping:
    _assignment: tuple[int, ...]
    _groups: list[list[int]]
    """The members of each group, in order."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise RuntimeError("use ir.replica_grouping or ir.replica_grouping_from_assignments")

    @classmethod
    def _assigned(cls, replicas: int, assignment: Sequence[int]) -> ReplicaGrouping:
        self, groups = object.__new__(cls), dict[int, list[int]]()
        self._assignment = integers(assignment)
        for replica, group in enumerate(self._assignment):
            groups.setdefault(group, []).append(replica)
        self._groups = list(groups.values())
        if len(self._assignment) != replicas:
            raise ValueError(f"{self.assignment} must give a group for each of {replicas} replicas")
        if list(groups) != list(range(len(groups))):
            raise ValueError(
                f"{self.assignment} must number its groups from 0 as they first appear"
            )
        if len(set(map(len, self._groups))) > 1:
            raise ValueError(f"the groups of {self.assignment} must have one size")
        return self

    @classmethod
    def _strided(cls, replicas: int, stride: int = 1, size: int | None = None) -> ReplicaGrouping:
        size = replicas // max(stride, 1) if size is None else size
        assignment = min(stride, size) > 0 and _strided_assignment(replicas, stride, size)
        if not assignment:
            raise ValueError(f"{replicas} replicas form no groups of {size} with stride {stride}")
        return cls._assigned(replicas, assignment)

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        return list(self._assignment)

    @property
    def group_size(self) -> int:
        return len(self._groups[0])

    @property
    def num_groups(self) -> int:
        return len(self._groups)

    @property
    def _least_gap(self) -> int:
        return min(
            (b - a for group in self._groups for a, b in itertools.pairwise(group)), default=1
        )

    @property
    def is_const(self) -> bool:
        """Whether a stride describes it."""
        return self.const_rg == self

    @property
    def stride(self) -> int:
        if not self.is_const:
            raise NotImplementedError(f"no stride describes {self}; see const_rg")
        return self._least_gap

    @property
    def const_rg(self) -> ReplicaGrouping:
        """The coarsest strided grouping that subdivides this one."""
        replicas, stride = len(self._assignment), self._least_gap
        for size in range(self.group_size, 1, -1):
            finer = _strided_assignment(replicas, stride, size)
            if finer and len(set(zip(finer, self._assignment))) == replicas // size:
                return self._assigned(replicas, finer)
        return self._strided(replicas, 1, 1)

    def transpose(self) -> ReplicaGrouping:
        """The grouping whose group k holds the k-th member of every group."""
        replicas = len(self._assignment)
        return self._assigned(replicas, [self._place(replica) for replica in range(replicas)])

    def _place(self, replica: int) -> int:
        return self._groups[self._assignment[replica]].index(replica)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReplicaGrouping) and other._assignment == self._assignment

    def __hash__(self) -> int:
        return hash(self._assignment)

    def __repr__(self) -> str:
        return f"ReplicaGrouping(assignment={self.assignment})"
