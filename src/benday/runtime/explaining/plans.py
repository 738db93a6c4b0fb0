"""Which kernels of a plan hold each op, and write and read each tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from benday.ir.constants import Constant
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.tracing import Trace, phase_of
from benday.memory.placement import Placement
from benday.memory.plan import Buffer, Launch, Plan
from benday.ops.groups import Group, roots_read
from benday.ops.prepared import PACKINGS
from benday.ops.views import sources

_PHASES = ("forward", "backward", "update")


class Dataflow:
    """`first_kernel` and `first_buffer` are the numbers that the plan's own start from."""

    def __init__(self, plan: Plan, trace: Trace, first_kernel: int, first_buffer: int) -> None:
        assert trace.source is not None
        self.plan, self._trace = plan, trace
        groups = [step.group for step in plan.steps if isinstance(step, Launch)]
        self.groups = dict(enumerate(groups, first_kernel))
        self.kernel_of = {op: number for number, x in self.groups.items() for op in x.ops}
        self.stored = {tensor for group in groups for tensor in group.results}
        arena = Placement(trace.source, plan, False).arena
        self.arena = {buffer: first_buffer + number for buffer, number in arena.items()}
        graphs = plan.ir.graph_schedule()
        self.ops = [op for graph in graphs for op in graph.ops]
        self.tensors = {x for op in self.ops for x in (*op.inputs, *op.outputs)}
        self.tensors.update(x for graph in graphs for x in (*graph.inputs, *graph.outputs))
        self.tensors.update(plan.ir.main.variables.values())
        self._operands = {
            inner: op.inputs[position]
            for op in self.ops
            for graph, positions in op.calls
            for inner, position in zip(graph.inputs, positions)
        }
        self.readers: defaultdict[Tensor | Constant, set[int]] = defaultdict(set)
        self.packed: set[Tensor | Constant] = set()
        for number, group in self.groups.items():
            self._note_reads(number, group)

    def _note_reads(self, kernel: int, group: Group) -> None:
        pending: list[tuple[Tensor | Constant, bool]]
        pending = [(tensor, False) for op in group.ops for tensor in sources(op)]
        seen = set(pending)
        for value, is_packed in pending:
            self.readers[value].add(kernel)
            if is_packed:
                self.packed.add(value)
            is_packed |= isinstance(value, Tensor) and bool(value.produced_by(*PACKINGS))
            fresh = {(source, is_packed) for source in self._behind(value)} - seen
            seen |= fresh
            pending += fresh

    def _behind(self, value: Tensor | Constant) -> Iterable[Tensor | Constant]:
        """What a read of the value reaches without a kernel in between."""
        if isinstance(value, Constant):
            return self._trace.ingredients.get(value, ())
        if value.role == "constant" and value.data is not None:
            return [value.data]
        if (op := value.producer) is None:
            return [self._operands[value]] if value in self._operands else ()
        return () if op in self.kernel_of or op.calls else sources(op)

    def kernels_in(self, op: Op) -> Iterator[int]:
        if op in self.kernel_of:
            yield self.kernel_of[op]
        for graph, _ in op.calls:
            for inner in graph.ops:
                yield from self.kernels_in(inner)

    def buffer_of(self, tensor: Tensor) -> Buffer | None:
        """None for a tensor that stays in registers, and for a view of several buffers."""
        found = {self.plan.buffers.get(root) for root in self._roots(tensor)}
        return found.pop() if len(found) == 1 else None

    def _roots(self, tensor: Tensor) -> list[Tensor]:
        is_fused = tensor.producer in self.kernel_of and tensor not in self.stored
        return [] if is_fused else roots_read([tensor])

    def writers(self, tensor: Tensor) -> set[int]:
        """For a view, those of what it shows."""
        found: set[int] = set()
        pending, seen = [tensor], {tensor}
        for each in pending:
            op = each.producer
            if op in self.kernel_of:
                found.add(self.kernel_of[op])
            elif op is not None and op.calls:
                found.update(x for x in self.kernels_in(op) if self._fills(self.groups[x], each))
            else:
                fresh = {x for x in self._behind(each) if isinstance(x, Tensor)} - seen
                seen |= fresh
                pending += fresh
        return found

    def _fills(self, group: Group, result: Tensor) -> bool:
        """Whether a kernel in a control op's body writes that op's result, or a row of it."""
        target = self.buffer_of(result)
        rows = (pair for step in self.plan.steps for pair in getattr(step, "rows", ()))
        targets = {target, *(row for row, stack in rows if stack is target)}
        return any(self.buffer_of(tensor) in targets for tensor in group.results)

    def overwritten(self, tensor: Tensor) -> Tensor | None:
        buffer, op = self.plan.buffers.get(tensor), tensor.producer
        if buffer is None or op not in self.kernel_of:
            return None
        operands = self.groups[self.kernel_of[op]].operands
        return next((x for x in operands if x.strided and self.buffer_of(x) is buffer), None)


def phases_of(group: Group) -> tuple[str, ...]:
    """That of its product comes first, as the product takes the time; else the latest."""
    phases = {op: phase for op in group.ops if (phase := phase_of(op))}
    products = [phase for op, phase in phases.items() if op.kind is Kind.PRODUCT]
    others = sorted(phases.values(), key=_PHASES.index, reverse=True)
    return tuple(dict.fromkeys([*products[:1], *others]))
