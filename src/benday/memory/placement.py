"""From a plan to an executable: where each buffer lies, for any shapes and on any device."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from benday.ir.dimensions import Dim, bounds, example, nominal
from benday.ir.graph import Ir, Op, Tensor
from benday.machine import require_memory
from benday.memory import arena
from benday.memory.checker import check_placement
from benday.memory.executable import (
    BufferRecord,
    Check,
    Executable,
    InputRecord,
    KernelRecord,
    OutputRecord,
)
from benday.memory.formulas import FormulaTable
from benday.memory.plan import Buffer, Launch, LoopStart, Plan
from benday.memory.weights import WeightInitializer
from benday.ops.groups import Group


class KernelSummary(NamedTuple):
    """What a back end tells of one launch."""

    kind: str
    operations: Dim
    """The floating-point operations of a product as the model states it, else 0."""
    traffic: Dim
    """Bytes read and written."""
    checks: Sequence[Op]
    """The ops that can fail. A Require's message is among its attributes."""


class Placement:
    """Numbers a plan's buffers and dimensions, for a back end's code to refer to.

    The executable has only those weights, variables and formulas that the back end asked for.
    """

    def __init__(self, source: Ir, plan: Plan, poison: bool) -> None:
        self._source, self.plan, self.poison = source, plan, poison
        self.formulas = FormulaTable(source)
        loops = [step for step in plan.steps if isinstance(step, LoopStart)]
        stacks = (stack for loop in loops for _, stack in loop.rows)
        buffers = [*plan.buffers.values(), *(loop.trip for loop in loops), *stacks]
        in_arena = dict.fromkeys(buffer for buffer in buffers if buffer.place == "arena")
        self.arena = {buffer: number for number, buffer in enumerate(in_arena)}
        """Each buffer's position in `Footprint.offsets`."""
        self.weights: list[WeightInitializer] = []
        self.variables: dict[str, int] = {}
        self._by_buffer: dict[Buffer, int] = {}
        self._by_key: dict[str, int] = {}

    def require_room(self, capacity: int) -> None:
        """Refuse the first tensor that is too large for the device, whichever shapes are fed."""
        for tensor, buffer in self.plan.buffers.items():
            if (least := bounds(buffer.size)[0]) > capacity and buffer.place != "input":
                nodes = tensor.producer.nodes if tensor.producer else ()
                place = f"node {nodes[0]!r}: " if nodes else ""
                require_memory(least, place + tensor.describe(), capacity=capacity)

    def weight(self, buffer: Buffer) -> int:
        """Its position among the weights. Buffers with equal contents share one."""
        if buffer not in self._by_buffer:
            initializer = WeightInitializer(buffer.tensors[0], self.plan.outer)
            if initializer.key not in self._by_key:
                self._by_key[initializer.key] = len(self.weights)
                self.weights.append(initializer)
            self._by_buffer[buffer] = self._by_key[initializer.key]
        return self._by_buffer[buffer]

    def variable(self, buffer: Buffer) -> int:
        """Its position among the variables."""
        return self.variables.setdefault(buffer.tensors[0].name, len(self.variables))

    def executable(self, kernels: Sequence[KernelSummary]) -> Executable:
        """All but its code."""
        given, main, formulas = self._source.main, self.plan.ir.main, self.formulas
        sizes = [buffer.size + arena.GUARD_BYTES * self.poison for buffer in self.arena]
        lifetimes = [(buffer.first, buffer.last) for buffer in self.arena]
        launches = {n: x.group for n, x in enumerate(self.plan.steps) if isinstance(x, Launch)}
        fed = {x.name for x in main.inputs[len(given.inputs) :]}
        return Executable(
            code=None,
            inputs=[InputRecord(x.name, x.dtype, x.rank, x.dims is not None) for x in given.inputs],
            outputs=[OutputRecord(x.dtype, tuple(map(formulas, x.shape))) for x in main.outputs],
            sizes=list(map(formulas, sizes)),
            lifetimes=lifetimes,
            stackings=_stackings(lifetimes, sizes),
            variables=list(self.variables),
            written=frozenset({*main.updates, *given.updates} & given.variables.keys() - fed),
            draws=bool(fed),
            poison=self.poison,
            kernels=list(map(self._kernel_record, launches.values(), kernels)),
            buffers=self._buffer_records(list(launches)),
            formulas=formulas.finish(),
        )

    def _kernel_record(self, group: Group, kernel: KernelSummary) -> KernelRecord:
        return KernelRecord(
            kernel.kind,
            group.nodes,
            tuple(op.type for op in group.ops),
            next((op.reason for op in group.ops if op.reason), None),
            self.formulas(kernel.operations),
            self.formulas(kernel.traffic),
            tuple(Check(op.nodes, op.attributes.get("message")) for op in kernel.checks),
        )

    def _buffer_records(self, launches: list[int]) -> list[BufferRecord]:
        views: defaultdict[Tensor, list[tuple[str, str]]] = defaultdict(list)
        for graph in self.plan.ir.graph_schedule():
            for tensor in (tensor for op in graph.ops for tensor in op.outputs):
                if tensor.strided is not None and tensor.strided.root is not tensor:
                    views[tensor.strided.root].append((tensor.name, "view"))
        records = []
        for buffer in self.arena:
            tensors = []
            for turn, tensor in enumerate(buffer.tensors):
                tensors += [(tensor.name, "inplace" if turn else "owner"), *views[tensor]]
            last = max(bisect.bisect_right(launches, buffer.last) - 1, 0)
            first = min(bisect.bisect_left(launches, buffer.first), last)
            records.append(BufferRecord((first, last), tuple(tensors)))
        return records


def _stackings(lifetimes: list[arena.Lifetime], sizes: list[Dim]) -> list[arena.Stacking]:
    """One for the sizes at hand and, as those may be freaks, one for typical sizes."""
    stackings: list[arena.Stacking] = []
    for measure in (example, functools.cache(nominal)):
        measured = [arena.aligned(measure(size)) for size in sizes]
        bound = arena.lower_bound(lifetimes, measured)
        if not stackings or arena.offsets(stackings[0], measured)[0] > bound:
            stackings.append(arena.stack(lifetimes, measured))
            total, offsets = arena.offsets(stackings[-1], measured)
            check_placement(lifetimes, measured, offsets, total)
        if all(isinstance(size, int) for size in sizes):
            break
    return stackings
