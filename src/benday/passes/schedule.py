"""Order the groups of each graph so that little is live and much can be overwritten.

Groups keep the order of their ops, with two exceptions. One that frees as much as it allocates
runs as soon as it can. One that could overwrite a value waits, if it can, for the value's other
readers and, if the value is a variable, for everything that may still fail. Exchanges with other
processes wait for the one before.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict

from benday.ir.dimensions import nominal
from benday.ir.graph import Graph, Ir, Tensor
from benday.ir.loops import Loop
from benday.ir.primitive import Kind
from benday.ir.strides import placement
from benday.ops.control import LOOP
from benday.ops.groups import Form, Group, roots_read
from benday.ops.views import AFTER


def schedule(ir: Ir, groups: dict[Graph, list[Group]]) -> dict[Graph, list[Group]]:
    main = ir.main
    updates = {main: [(main.updated(name), new) for name, new in main.updates.items()]}
    for op in (op for graph in groups for op in graph.ops if op.primitive is LOOP):
        updates[Loop(op).body] = Loop(op).updates
    return {
        graph: _Scheduler(graph, each, updates.get(graph, [])).run()
        for graph, each in groups.items()
    }


def _bytes(tensor: Tensor) -> int:
    return nominal(tensor.size) * tensor.dtype.itemsize


class _Scheduler:
    """A list scheduler. `updates` pairs each value with the one that will overwrite it."""

    def __init__(
        self, graph: Graph, groups: list[Group], updates: list[tuple[Tensor, Tensor]]
    ) -> None:
        self.groups = groups
        positions = {op: position for position, op in enumerate(graph.ops)}
        self.places = {
            group: next(
                (positions[op] for op in reversed(group.ops) if op.kind is Kind.PRODUCT),
                positions[group.ops[-1]],
            )
            for group in groups
        }
        self.makers = {x: group for group in groups for op in group.ops for x in op.outputs}
        self.reads = {
            group: [] if group.form is Form.FREE else roots_read(group.operands) for group in groups
        }
        self.readers: dict[Tensor, set[Group]] = defaultdict(set)
        for group, roots in self.reads.items():
            for root in roots:
                self.readers[root].add(group)
        self.lasting = set(roots_read(graph.outputs_and_updates))
        self.in_place = {new.strided.root for _, new in updates if new.strided is not None}

        self.needs = {
            group: {self.makers[x] for x in group.operands if x in self.makers} for group in groups
        }
        self.waits: dict[Group, set[Group]] = {group: set() for group in groups}
        self._find_waits(graph, updates)
        self.followers: dict[Group, list[Group]] = defaultdict(list)
        for group in groups:
            self.waits[group].discard(group)
            for other in self.needs[group] | self.waits[group]:
                self.followers[other].append(group)
        self.queue: list[tuple[int, int, int, Group]] = []
        self.pushes = 0

    def _find_waits(self, graph: Graph, updates: list[tuple[Tensor, Tensor]]) -> None:
        """What each group should follow, though it reads none of its results."""
        groups = self.groups
        writes_variables = not graph.variables.keys().isdisjoint(graph.updates)
        risky = {group for group in groups if writes_variables and group.may_stop}
        for old, new in updates:
            writer = self.makers.get(new.strided.root) if new.strided is not None else None
            if writer is not None:
                self.waits[writer] |= self.readers[old] | risky
        for group in groups:
            op = group.ops[0]
            if op.primitive is LOOP or op.kind is Kind.UPDATE:
                taken = Loop(op).initial if op.calls else op.inputs[:1]
                for root in roots_read(taken):
                    if root.role == "result":
                        self.waits[group] |= self.readers[root]
                    elif root.name in graph.updates and not op.calls:
                        self.waits[group] |= self.readers[root] | risky
        ordered = sorted((x for x in groups if x.is_ordered), key=self.places.__getitem__)
        for earlier, later in itertools.pairwise(ordered):
            self.waits[later].add(earlier)

    def _offer(self, group: Group) -> None:
        if self.needs[group]:
            return
        if self.waits[group]:
            urgency = 2
        elif group.form is Form.FREE:
            urgency = int(group.ops[0].primitive is AFTER)
        else:
            dying = [root for root in self.reads[group] if len(self.readers[root]) == 1]
            freed = sum(_bytes(x) for x in dying if x in self.makers and x not in self.lasting)
            fresh = [x for x in group.results if placement(x).root not in self.in_place]
            urgency = int(sum(map(_bytes, fresh)) > freed)
        self.pushes += 1
        heapq.heappush(self.queue, (urgency, self.places[group], self.pushes, group))

    def run(self) -> list[Group]:
        done: dict[Group, None] = {}
        for group in self.groups:
            self._offer(group)
        while self.queue:
            group = heapq.heappop(self.queue)[-1]
            if group in done:
                continue
            done[group] = None
            for root in self.reads[group]:
                self.readers[root].discard(group)
                if len(self.readers[root]) == 1:
                    self._offer(next(iter(self.readers[root])))
            for follower in self.followers[group]:
                self.needs[follower].discard(group)
                self.waits[follower].discard(group)
                self._offer(follower)
        assert len(done) == len(self.groups), "fusion made a cycle"
        return list(done)
