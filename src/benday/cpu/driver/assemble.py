"""From a plan to an executable: kernels, the driver's table, and the arena's stacking."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from benday.cpu.codegen.builder import Routine
from benday.cpu.driver.abi import DEAD_BYTE, GUARD_BYTE, GUARD_BYTES, Action, Header, Slot
from benday.cpu.executable import BufferRecord, Check, Executable, Input, KernelRecord, Output
from benday.cpu.kernel import Kernel
from benday.ir.dimensions import Dim, example, nominal
from benday.ir.graph import Ir, Tensor
from benday.ir.strides import Strided
from benday.memory import arena
from benday.memory.checker import check_placement
from benday.memory.formulas import Formulas
from benday.memory.plan import Branch, Buffer, Jump, Launch, LoopEnd, LoopStart, Plan, Step
from benday.memory.weights import WeightInitializer
from benday.ops.fused import Group

_NO_LIMIT = 2**63 - 1


class _Entry(NamedTuple):
    value: int = 0
    slot: int = Slot.ZERO
    formula: int = 0
    buffer: int = 0
    address: tuple[str, str] | None = None
    """("routine", name), ("weight", key) or ("variable", name)."""


_Label: TypeAlias = tuple[str, int]
"""The position "before", "at" or "after" a step of the plan. Poison goes between them."""


class _Assembler:
    def __init__(self, source: Ir, plan: Plan, poison: bool) -> None:
        self.plan, self.poison, self.formulas = plan, poison, Formulas(source)
        loops = [step for step in plan.steps if isinstance(step, LoopStart)]
        rows = [pair for loop in loops for pair in loop.rows]
        buffers = [*plan.buffers.values(), *(loop.trip for loop in loops), *(b for _, b in rows)]
        in_arena = dict.fromkeys(buffer for buffer in buffers if buffer.place == "arena")
        self.arena = {buffer: number for number, buffer in enumerate(in_arena)}
        self.arrays = len(plan.ir.main.inputs) + len(plan.ir.main.outputs)
        self.rows = {row: Slot.ARRAYS + self.arrays + n for n, (row, _) in enumerate(rows)}
        self.initializers: dict[Buffer, WeightInitializer] = {}
        self.kernels: list[Kernel] = []
        self.entries: list[_Entry | _Label] = [_Entry()] * len(Header)
        self.entries[Header.ARRAYS] = _Entry(self.arrays)
        self.entries[Header.COMMIT] = ("before", min(plan.commit, len(plan.steps)))
        self.labels: dict[_Label, int] = {}

    def number(self, dim: Dim) -> _Entry:
        return _Entry(formula=self.formulas(dim))

    def pointer(self, buffer: Buffer, offset: Dim = 0) -> _Entry:
        entry = self.number(offset)
        if buffer.place == "arena":
            return entry._replace(slot=Slot.ARENA, buffer=self.arena[buffer] + 1)
        if buffer.place == "row":
            return entry._replace(slot=self.rows[buffer])
        if buffer.place == "variable":
            return entry._replace(address=("variable", buffer.tensors[0].name))
        if buffer.place == "weight":
            if buffer not in self.initializers:
                self.initializers[buffer] = WeightInitializer(buffer.tensors[0], self.plan.outer)
            return entry._replace(address=("weight", self.initializers[buffer].key))
        before = len(self.plan.ir.main.inputs) if buffer.place == "output" else 0
        return entry._replace(slot=Slot.ARRAYS + before + buffer.position)

    def scalar(self, place: Strided) -> _Entry:
        return self.pointer(self.plan.buffers[place.root], place.offset * place.root.dtype.itemsize)

    def emit(self, action: Action, *operands: _Entry | _Label) -> None:
        self.entries += [_Entry(action), _Entry(2 + len(operands)), *operands]

    def fill(self, buffer: Buffer, offset: Dim, size: Dim, byte: int) -> None:
        self.emit(Action.FILL, self.pointer(buffer, offset), self.number(size), _Entry(byte))

    def write_steps(self, describe: Callable[[Group], Kernel]) -> None:
        steps = self.plan.steps
        born, dying = defaultdict(list), defaultdict(list)
        for buffer in self.arena if self.poison else ():
            born[buffer.first].append(buffer)
            dying[buffer.last].append(buffer)
        scope_ends = _scope_ends(steps)
        for index, step in enumerate(steps):
            self.labels["before", index] = len(self.entries)
            for buffer in born[index]:
                self.fill(buffer, 0, buffer.size, DEAD_BYTE)
                self.fill(buffer, buffer.size, GUARD_BYTES, GUARD_BYTE)
            if isinstance(step, Launch):
                self.launch(describe(step.group))
            else:
                self.control(index, step)
            self.labels["after", index] = len(self.entries)
            for buffer in dying[index]:
                # A guard zone that one branch of an If wrote may not be there after it.
                if index < scope_ends[buffer.first]:
                    guard = self.pointer(buffer, buffer.size)
                    self.emit(Action.CHECK, _Entry(self.arena[buffer]), guard)
            for buffer in dying[index]:
                self.fill(buffer, 0, buffer.size, DEAD_BYTE)
        self.labels["before", len(steps)] = len(self.entries)
        self.emit(Action.STOP)

    def launch(self, kernel: Kernel) -> None:
        self.emit(
            Action.LAUNCH,
            _Entry(len(self.kernels)),
            _Entry(address=("routine", kernel.routine.name)),
            self.number(kernel.units),
            self.number(kernel.work),
            *(self.pointer(self.plan.buffers[root], offset) for root, offset in kernel.pointers),
            *(self.number(symbol.dim) for symbol in kernel.symbols),
        )
        self.kernels.append(kernel)

    def control(self, index: int, step: LoopStart | LoopEnd | Branch | Jump) -> None:
        if isinstance(step, LoopStart):
            # The count starts at -1, and NEXT adds 1 before every trip.
            self.fill(step.trip, 0, 8, 0xFF)
            self.labels["at", index] = len(self.entries)
            limit = self.number(_NO_LIMIT if step.limit is None else step.limit)
            tested = self.pointer(step.trip), self.scalar(step.trips), self.scalar(step.condition)
            rows = [
                entry
                for row, stack in step.rows
                for entry in (_Entry(self.rows[row]), self.pointer(stack), self.number(row.size))
            ]
            self.emit(Action.NEXT, ("after", step.end), *tested, limit, *rows)
        elif isinstance(step, LoopEnd):
            self.emit(Action.JUMP, ("at", step.start))
        elif isinstance(step, Branch):
            self.emit(Action.BRANCH, ("before", step.otherwise), self.scalar(step.condition))
        else:
            self.emit(Action.JUMP, ("before", step.to))

    def kernel_record(self, group: Group, kernel: Kernel) -> KernelRecord:
        return KernelRecord(
            kernel.kind,
            group.nodes,
            tuple(op.type for op in group.ops),
            next((op.reason for op in group.ops if op.reason), None),
            self.formulas(kernel.operations),
            self.formulas(kernel.traffic),
            tuple(Check(op.nodes, op.attributes.get("message")) for op in kernel.checks),
        )

    def buffer_records(self, launches: list[int]) -> list[BufferRecord]:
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


def _scope_ends(steps: Sequence[Step]) -> list[int]:
    """For each step, the first later one that a run can reach without passing through it."""
    ends, open_ends = [], [len(steps)]
    for index, step in enumerate(steps):
        open_ends = [end for end in open_ends if end > index]
        ends.append(min(open_ends))
        if isinstance(step, LoopStart):
            open_ends.append(step.end)
        elif isinstance(step, Branch | Jump):
            open_ends.append(step.otherwise if isinstance(step, Branch) else step.to)
    return ends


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


def assemble(
    source: Ir,
    plan: Plan,
    describe: Callable[[Group], Kernel],
    poison: bool,
) -> tuple[Executable, list[WeightInitializer], list[Routine]]:
    """The executable, still without object code; its weights; and the routines that it runs."""
    assembler = _Assembler(source, plan, poison)
    assembler.write_steps(describe)
    kernels, formulas, main = assembler.kernels, assembler.formulas, plan.ir.main
    entries = [
        entry if isinstance(entry, _Entry) else _Entry(assembler.labels[entry])
        for entry in assembler.entries
    ]
    routines = {kernel.routine.name: kernel.routine for kernel in kernels}
    initializers = {initializer.key: initializer for initializer in assembler.initializers.values()}
    used = dict.fromkeys(entry.address for entry in entries if entry.address)
    variables = [name for kind, name in used if kind == "variable"]
    addresses = [
        None,
        *(("routine", name) for name in routines),
        *(("weight", key) for key in initializers),
        *(("variable", name) for name in variables),
    ]
    positions = {address: position for position, address in enumerate(addresses)}
    sizes = [buffer.size + GUARD_BYTES * poison for buffer in assembler.arena]
    lifetimes = [(buffer.first, buffer.last) for buffer in assembler.arena]
    launches = {n: step.group for n, step in enumerate(plan.steps) if isinstance(step, Launch)}
    executable = Executable(
        routines=list(routines),
        objects={},
        driver={},
        inputs=[Input(x.name, x.dtype, x.rank, x.dims is not None) for x in source.main.inputs],
        outputs=[Output(x.dtype, tuple(map(formulas, x.shape))) for x in main.outputs],
        table=np.array([(entry.value, entry.slot) for entry in entries], np.int64),
        formula_of=np.array([entry.formula for entry in entries]),
        buffer_of=np.array([entry.buffer for entry in entries]),
        address_of=np.array([positions[entry.address] for entry in entries]),
        slots=Slot.ARRAYS + assembler.arrays + len(assembler.rows),
        most_arguments=max((len(x.pointers) + len(x.symbols) for x in kernels), default=0),
        scratches=sorted({0, *(formulas(kernel.scratch) for kernel in kernels)}),
        works=sorted({0, *(formulas(kernel.work) for kernel in kernels)}),
        sizes=list(map(formulas, sizes)),
        lifetimes=lifetimes,
        stackings=_stackings(lifetimes, sizes),
        variables=variables,
        written=frozenset(main.updates) | frozenset(source.main.updates),
        poison=poison,
        kernels=list(map(assembler.kernel_record, launches.values(), kernels)),
        buffers=assembler.buffer_records(list(launches)),
        # Last, when every formula and every guard is known.
        example=formulas.example,
        formulas=formulas.source(),
    )
    return executable, list(initializers.values()), list(routines.values())
