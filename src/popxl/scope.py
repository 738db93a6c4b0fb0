"""Replaying a PopXL graph into one of Benday's, for several replicas side by side."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeAlias

import benday
from benday import ops
from benday.training.parallel.replicas import Replicas
from popart import popart_exception
from popxl.effects import ORDER, Effects
from popxl.op import Native
from popxl.tensor import Constant, Tensor

if TYPE_CHECKING:
    from popxl.graph import Graph

Key: TypeAlias = tuple[Hashable, int | None]
"""A part of the state, and the replica that has it. The order belongs to the whole process."""


@dataclass
class Scope:
    """One execution of a graph. Ops go to `native`, which must be Benday's current graph."""

    native: benday.Graph
    job: Replicas
    replicas: Sequence[int]
    """Those of this process, or in a branch some of them."""
    effects: Effects
    transfers: int = 1
    state: dict[Key, Native] = field(default_factory=dict)
    """Streams' slots and cursors, and buffers, as values that each op replaces. None is aliased."""
    constants: dict[Constant, Native] = field(default_factory=dict)
    values: dict[Tensor, list[Native]] = field(default_factory=dict)
    """For each replica. Benday's aliases and writes on these are those of the PopXL tensors."""

    def __getitem__(self, t: Tensor) -> list[Native]:
        if t not in self.values:
            assert isinstance(t, Constant)
            if t not in self.constants:
                self.constants[t] = self.native.ir.main.constant(t._data.view(t.dtype._native))
            self.bind(t, [self.constants[t]] * len(self.replicas))
        return self.values[t]

    def bind(self, t: Tensor, values: Iterable[Native]) -> None:
        """Give `t` storage of its own. The compiler copies only where a write makes it matter."""
        self.values[t] = [ops.identity(value) for value in values]

    def write(self, t: Tensor, values: Sequence[Native]) -> None:
        # One replica's new value may be another's old one.
        for target, value in zip(self[t], [ops.identity(value) for value in values], strict=True):
            ops.assign(target, value)

    def run(self, graph: Graph, inputs: Mapping[Tensor, Sequence[Native]]) -> Scope:
        """Replay `graph` on copies of `inputs`. The result holds the last values of its tensors."""
        inner = replace(self, values={})
        for t in graph._inputs:
            if t not in inputs:
                raise popart_exception(f"a call of graph {graph.name!r} gives no value for {t}")
            inner.bind(t, inputs[t])
        inner.replay(graph)
        return inner

    def replay(self, graph: Graph) -> None:
        for op in graph._ops:
            with self.native.ir.origin(op.outputs[0].id if op.outputs else op.type):
                op.lower(self)

    def body(self, name: str, replicas: Sequence[int]) -> Scope:
        """A scope for a loop's body or a branch. It reads this one's state until it changes it."""
        native = self.native.ir.create_graph(name)
        return replace(self, native=native, replicas=replicas, state=dict(self.state), values={})

    def changed_by(self, graphs: Iterable[Graph], replicas: Sequence[int]) -> list[Key]:
        parts = dict.fromkeys(part for graph in graphs for part in self.effects[graph].changes)
        keys = [(x, replica) for x in parts for replica in ([None] if x is ORDER else replicas)]
        return [key for key in keys if key in self.state]
