"""Collectives as ops, for a program whose replicas lie side by side in one `Ir`.

A process holds a block of consecutive replicas, and each value is a tensor for each of them. Every
process builds the same ops: what depends on its rank is hidden in host ops, so that the compiler
drops and orders the same exchanges everywhere.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from benday import ops
from benday.errors import ModelError
from benday.ir.dimensions import Dim, ceiling_divide
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, INT64, Array, TensorType
from benday.ops.apply import graph_of
from benday.ops.elementwise import converted, to_compute_type
from benday.ops.host import Exchange
from benday.training.parallel.collectives import Collectives, SingleProcess

Groups: TypeAlias = Sequence[Sequence[int]] | None
"""Groups of one size, which hold each of the job's replicas once. None is one group of all."""


def _logical(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: combine(converted(x, BOOL), converted(y, BOOL))


_SUMS = ("add", "mean", "square_add")
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mul": ops.mul,
    "min": ops.minimum,
    "max": ops.maximum,
    "and": _logical(ops.bitwise_and),
    "or": _logical(ops.bitwise_or),
}
OPERATORS = (*_SUMS, *_COMBINE)


@dataclass
class _Grouping:
    """The groups, and for each local replica the number of its group and its place in that."""

    members: list[list[int]]
    numbers: list[int]
    places: list[int]
    is_local: bool
    """Whether every process has whole groups, and in the same pattern."""

    @property
    def size(self) -> int:
        return len(self.members[0])


class Replicas:
    """`count` replicas, spread over the `processes`. One object serves one `Ir`.

    The methods take a tensor for each local replica, and give a new one for each. Gradients are
    those of the sum of all replicas' losses.
    """

    def __init__(self, count: int, processes: Collectives | None = None) -> None:
        self.count, self.processes = count, processes or SingleProcess()
        each, rest = divmod(count, self.processes.size)
        if rest or each < 1:
            raise ModelError(
                f"{count} replicas cannot be spread over {self.processes.size} processes",
                hint="give each process the same number of replicas, and at least one",
            )
        self.local = range(self.processes.rank * each, (self.processes.rank + 1) * each)
        """The numbers of this process's replicas."""
        self._serials = itertools.count(1)

    def all_reduce(
        self, values: Sequence[Tensor], operator: str = "add", groups: Groups = None
    ) -> list[Tensor]:
        """The reduction over each group, by one of `OPERATORS`. Small floats round only once."""
        if operator not in OPERATORS:
            raise ModelError(f"{operator!r} is no reduction", f"use one of {', '.join(OPERATORS)}")
        grouping = self._grouping(values, groups)
        terms = [to_compute_type(x) for x in values]
        terms = [x * x for x in terms] if operator == "square_add" else terms
        if operator in _SUMS and not grouping.is_local:
            totals = _rows(self._summed(_stacked(terms), grouping))
        else:
            combine = _COMBINE.get(operator, ops.add)
            reduce = functools.cache(lambda members: functools.reduce(combine, members))
            totals = [reduce(members) for members in self._members(terms, grouping)]
        finish = functools.cache(
            lambda x: converted(x / grouping.size if operator == "mean" else x, values[0].dtype)
        )
        return [ops.identity(finish(total)) for total in totals]

    def reduce_scatter(
        self, values: Sequence[Tensor], operator: str = "add", groups: Groups = None
    ) -> list[Tensor]:
        """Each member's `share` of the reduction."""
        return self.share(self.all_reduce(values, operator, groups), groups)

    def share(self, values: Sequence[Tensor], groups: Groups = None) -> list[Tensor]:
        """Member k's piece k of its value, flattened and padded with zeros to equal pieces."""
        size = self._grouping(values, groups).size
        return self.own_row([in_pieces(x, size) for x in values], groups)

    def own_row(self, values: Sequence[Tensor], groups: Groups = None) -> list[Tensor]:
        """Member k's `value[k]`."""
        places = self.places(values, groups)
        return [ops.take(x, place, checked=False) for x, place in zip(values, places)]

    def all_gather(self, values: Sequence[Tensor], groups: Groups = None) -> list[Tensor]:
        """The values of each group's members, along a new first axis."""
        grouping = self._grouping(values, groups)
        return [_stacked(members) for members in self._members(values, grouping)]

    def places(self, values: Sequence[Tensor], groups: Groups = None) -> list[Tensor]:
        """Each replica's place in its group, as an int64 scalar in the graph of `values`."""
        grouping, graph = self._grouping(values, groups), graph_of(values)
        if grouping.is_local:
            return [graph.constant(place, INT64) for place in grouping.places]
        known = Exchange(lambda _: np.array(grouping.places))
        return _rows(known.of(graph.constant(0), TensorType(INT64, (len(self.local),))))

    def _grouping(self, values: Sequence[Tensor], groups: Groups) -> _Grouping:
        each = len(self.local)
        if len(values) != each or len({x.type for x in values}) != 1:
            raise ModelError(
                f"a collective needs {each} tensors of one type, one for each local replica, but "
                f"got {', '.join(x.describe() for x in values)}"
            )
        members = [list(group) for group in groups or [range(self.count)]]
        listed = sorted(itertools.chain(*members))
        if listed != [*range(self.count)] or len(set(map(len, members))) != 1:
            raise ModelError(f"{members} are not equal groups of the {self.count} replicas")
        found = {x: (n, at) for n, group in enumerate(members) for at, x in enumerate(group)}
        patterns = {tuple(x - group[0] // each * each for x in group) for group in members}
        is_local = len(patterns) * self.processes.size == len(members) and all(
            0 <= x < each for pattern in patterns for x in pattern
        )
        numbers, places = map(list, zip(*(found[x] for x in self.local)))
        return _Grouping(members, numbers, places, is_local)

    def _members(self, values: Sequence[Tensor], grouping: _Grouping) -> list[tuple[Tensor, ...]]:
        """For each local replica, the values of its group."""
        if grouping.is_local:
            groups = (grouping.members[number] for number in grouping.numbers)
            return [tuple(values[x - self.local.start] for x in group) for group in groups]
        return [tuple(_rows(x)) for x in _rows(self._gathered(_stacked(values), grouping))]

    def _summed(self, stack: Tensor, grouping: _Grouping) -> Tensor:
        """Both it and its result have a row for each local replica."""
        meet = self._meeting("sum", stack)

        def add_up(rows: Array) -> Array:
            totals = np.zeros((len(grouping.members), *rows.shape[1:]), rows.dtype)
            with np.errstate(all="ignore"):
                for number, row in zip(grouping.numbers, rows):
                    totals[number] += row
            meet()
            self.processes.all_reduce([totals])
            return totals[grouping.numbers]

        return Exchange(add_up, lambda x: self._summed(x, grouping)).of(stack, stack.type)

    def _gathered(self, stack: Tensor, grouping: _Grouping) -> Tensor:
        """The result has a second axis, for the members of each local replica's group."""
        meet = self._meeting("gathering", stack)

        def gather(rows: Array) -> Array:
            blocks = np.empty((self.processes.size, *rows.shape), rows.dtype)
            blocks[self.processes.rank] = rows
            meet()
            self.processes.all_gather([blocks])
            every = blocks.reshape(self.count, *rows.shape[1:])
            return every.take([grouping.members[number] for number in grouping.numbers], axis=0)

        def transposed(gradient: Tensor) -> Tensor:
            totals = self.all_reduce(_rows(gradient), "add", grouping.members)
            return _stacked(self.own_row(totals, grouping.members))

        shape = (stack.shape[0], grouping.size, *stack.shape[1:])
        return Exchange(gather, transposed).of(stack, TensorType(stack.dtype, shape))

    def _meeting(self, kind: str, stack: Tensor) -> Callable[[], object]:
        """A process that is at another exchange, or has failed, gives an error and not a hang."""
        type = TensorType(stack.dtype, stack.shape[1:])
        task = f"collective {next(self._serials)} (a {kind} of {type})"
        return lambda: self.processes.together(task, lambda: None)


def in_pieces(x: Tensor, count: int) -> Tensor:
    """Flattened, padded with zeros, and cut into so many rows."""
    length: Dim = ceiling_divide(x.size, count)
    padded = ops.pad(ops.reshape(x, [x.size]), [0], [length * count - x.size])
    return ops.reshape(padded, [count, length])


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return ops.concat([ops.reshape(x, [1, *x.shape]) for x in tensors])


def _rows(x: Tensor) -> list[Tensor]:
    return [ops.reshape(row, x.shape[1:]) for row in ops.split(x, [1] * int(x.shape[0]))]
