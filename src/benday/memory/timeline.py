"""A plan while it is made: its steps so far, and which tensors lie in which buffer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from benday.ir.graph import Graph, Ir, Tensor
from benday.memory.plan import Buffer, Launch, LoopStart, Place, Plan, Step
from benday.ops.groups import Group, roots_read
from benday.ops.prepared import PACKINGS
from benday.options import Options


class Timeline:
    """The steps so far, and the buffers that they touch."""

    def __init__(self, groups: Mapping[Graph, list[Group]], options: Options) -> None:
        self.groups, self.options = groups, options
        self.steps: list[Step] = []
        self.buffers: dict[Tensor, Buffer] = {}
        self.residents: dict[Buffer, Tensor] = {}
        """The root that was last put in each buffer."""
        self._moved: dict[Buffer, Buffer] = {}

    def new(self, place: Place, root: Tensor) -> Buffer:
        return self.house(root, Buffer(place, root.type.nbytes))

    def house(self, root: Tensor, buffer: Buffer) -> Buffer:
        self.buffers[root], self.residents[buffer] = buffer, root
        buffer.tensors.append(root)
        return buffer

    def buffer(self, root: Tensor) -> Buffer:
        if root not in self.buffers:
            assert root.role == "constant" or root.produced_by(*PACKINGS), root
            self.new("weight", root)
        return self._resolve(self.buffers[root])

    def _resolve(self, buffer: Buffer) -> Buffer:
        while buffer in self._moved:
            buffer = self._moved[buffer]
        return buffer

    def move(self, buffer: Buffer, destination: Buffer) -> None:
        """Let everything that was put in `buffer` have been put in `destination`."""
        self._moved[buffer], self.residents[destination] = destination, self.residents[buffer]
        destination.tensors += buffer.tensors
        destination.first = buffer.first if destination.first < 0 else destination.first
        destination.last = max(destination.last, buffer.last)

    def append(self, step: Step, touched: Iterable[Buffer] = ()) -> int:
        now = len(self.steps)
        self.steps.append(step)
        for buffer in map(self._resolve, touched):
            buffer.first, buffer.last = now if buffer.first < 0 else buffer.first, now
        return now

    def launch(self, group: Group) -> None:
        roots = roots_read([*group.operands, *group.results])
        self.append(Launch(group), map(self.buffer, roots))

    def finish(self, ir: Ir, outer: Mapping[Tensor, Tensor]) -> Plan:
        buffers = {root: self.buffer(root) for root in self.buffers}
        commit = len(self.steps)
        for position, step in enumerate(self.steps):
            if isinstance(step, LoopStart):
                step.rows = [(row, self._resolve(stack)) for row, stack in step.rows]
            elif isinstance(step, Launch):
                written = (buffers[root] for root in roots_read(step.group.results))
                if any(buffer.place == "variable" for buffer in written):
                    commit = min(commit, position)
        return Plan(ir, self.steps, buffers, outer, commit)
