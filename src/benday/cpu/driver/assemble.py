"""From a plan's steps to the driver's table."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from benday.cpu.driver.abi import Header, Opcode, Slot
from benday.cpu.driver.loaded import NativeCode
from benday.cpu.kernel import NativeKernel
from benday.ir.dimensions import Dim
from benday.ir.strides import Strided
from benday.memory.arena import DEAD_BYTE, GUARD_BYTE, GUARD_BYTES
from benday.memory.placement import Placement
from benday.memory.plan import Branch, Buffer, Jump, Launch, LoopEnd, LoopStart
from benday.memory.poison import poisonings
from benday.ops.groups import Group

_NO_LIMIT = 2**63 - 1


class _Entry(NamedTuple):
    value: int = 0
    slot: int = Slot.ZERO
    formula: int = 0
    buffer: int = 0
    address: tuple[str, int] | None = None
    """A "routine", a "weight" or a "variable", and its position among those."""


_Label: TypeAlias = tuple[str, int]
"""The position "before", "at" or "after" a step of the plan. Poison goes between them."""


class _Assembler:
    """Writes the table's entries, with labels in place of positions that are not yet known."""

    def __init__(self, placement: Placement) -> None:
        self.placement, self.formulas, self.arena = placement, placement.formulas, placement.arena
        self.plan = plan = placement.plan
        rows = [pair for step in plan.steps if isinstance(step, LoopStart) for pair in step.rows]
        self.arrays = len(plan.ir.main.inputs) + len(plan.ir.main.outputs)
        self.rows = {row: Slot.ARRAYS + self.arrays + n for n, (row, _) in enumerate(rows)}
        self.routines: dict[str, int] = {}
        self.kernels: list[NativeKernel] = []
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
            return entry._replace(address=("variable", self.placement.variable(buffer)))
        if buffer.place == "weight":
            return entry._replace(address=("weight", self.placement.weight(buffer)))
        before = len(self.plan.ir.main.inputs) if buffer.place == "output" else 0
        return entry._replace(slot=Slot.ARRAYS + before + buffer.position)

    def scalar(self, place: Strided) -> _Entry:
        return self.pointer(self.plan.buffers[place.root], place.offset * place.root.dtype.itemsize)

    def emit(self, action: Opcode, *operands: _Entry | _Label) -> None:
        self.entries += [_Entry(action), _Entry(2 + len(operands)), *operands]

    def fill(self, buffer: Buffer, offset: Dim, size: Dim, byte: int) -> None:
        self.emit(Opcode.FILL, self.pointer(buffer, offset), self.number(size), _Entry(byte))

    def write_steps(self, generate: Callable[[Group], NativeKernel]) -> None:
        steps = self.plan.steps
        for index, (step, around) in enumerate(zip(steps, poisonings(self.placement))):
            self.labels["before", index] = len(self.entries)
            for buffer in around.born:
                self.fill(buffer, 0, buffer.size, DEAD_BYTE)
                self.fill(buffer, buffer.size, GUARD_BYTES, GUARD_BYTE)
            if isinstance(step, Launch):
                self.launch(generate(step.group))
            else:
                self.control(index, step)
            self.labels["after", index] = len(self.entries)
            for buffer in around.checked:
                guard = self.pointer(buffer, buffer.size)
                self.emit(Opcode.CHECK, _Entry(self.arena[buffer]), guard)
            for buffer in around.dying:
                self.fill(buffer, 0, buffer.size, DEAD_BYTE)
        self.labels["before", len(steps)] = len(self.entries)
        self.emit(Opcode.STOP)

    def launch(self, kernel: NativeKernel) -> None:
        routine = self.routines.setdefault(kernel.routine.name, len(self.routines))
        self.emit(
            Opcode.LAUNCH,
            _Entry(len(self.kernels)),
            _Entry(address=("routine", routine)),
            self.number(kernel.units),
            self.number(kernel.work),
            *(self.pointer(self.plan.buffers[root], offset) for root, offset in kernel.pointers),
            *(self.number(symbol.dim) for symbol in kernel.symbols),
        )
        self.kernels.append(kernel)

    def control(self, index: int, step: LoopStart | LoopEnd | Branch | Jump) -> None:
        if isinstance(step, LoopStart):
            # The count starts at -1, and NEXT moves it on before every trip.
            self.fill(step.trip, 0, 8, 0xFF)
            self.labels["at", index] = len(self.entries)
            limit = self.number(_NO_LIMIT if step.limit is None else step.limit)
            tested = self.pointer(step.trip), self.scalar(step.trips), self.scalar(step.condition)
            rows = [
                entry
                for row, stack in step.rows
                for entry in (_Entry(self.rows[row]), self.pointer(stack), self.number(row.size))
            ]
            self.emit(Opcode.NEXT, ("after", step.end), *tested, limit, _Entry(step.reverse), *rows)
        elif isinstance(step, LoopEnd):
            self.emit(Opcode.JUMP, ("at", step.start))
        elif isinstance(step, Branch):
            self.emit(Opcode.BRANCH, ("before", step.otherwise), self.scalar(step.condition))
        else:
            self.emit(Opcode.JUMP, ("before", step.to))


def assemble(
    placement: Placement, generate: Callable[[Group], NativeKernel]
) -> tuple[NativeCode, list[NativeKernel]]:
    """The program, still without object files, and the kernel of each of its launches."""
    assembler = _Assembler(placement)
    assembler.write_steps(generate)
    kernels, formulas = assembler.kernels, placement.formulas
    entries = [
        entry if isinstance(entry, _Entry) else _Entry(assembler.labels[entry])
        for entry in assembler.entries
    ]
    first = {"routine": 1, "weight": 1 + len(assembler.routines)}
    first["variable"] = first["weight"] + len(placement.weights)
    addresses = [first[x.address[0]] + x.address[1] if x.address else 0 for x in entries]
    code = NativeCode(
        routines=list(assembler.routines),
        objects={},
        driver={},
        table=np.array([(entry.value, entry.slot) for entry in entries], np.int64),
        formula_of=np.array([entry.formula for entry in entries]),
        buffer_of=np.array([entry.buffer for entry in entries]),
        address_of=np.array(addresses),
        slots=Slot.ARRAYS + assembler.arrays + len(assembler.rows),
        most_arguments=max((len(x.pointers) + len(x.symbols) for x in kernels), default=0),
        scratches=sorted({0, *(formulas(kernel.scratch) for kernel in kernels)}),
        works=sorted({0, *(formulas(kernel.work) for kernel in kernels)}),
    )
    return code, kernels
