"""From a plan's steps to a GPU's instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from benday.cuda import code
from benday.cuda.code import CudaCode, Instruction, Region
from benday.cuda.kernel import CudaKernel, Source
from benday.ir.dimensions import Dim
from benday.ir.graph import Op, Tensor
from benday.ir.strides import Strided
from benday.ir.strides import placement as strided
from benday.memory.arena import DEAD_BYTE, GUARD_BYTE, GUARD_BYTES
from benday.memory.placement import KernelSummary, Placement
from benday.memory.plan import Branch, Buffer, Launch, LoopEnd, LoopStart, Step
from benday.memory.poison import poisonings
from benday.ops.groups import Group
from benday.ops.host import HOST

Generate: TypeAlias = Callable[[Group, bool], CudaKernel]
"""From a group, and whether it must do nothing after a failed check, to its kernel."""

_NO_LIMIT = 2**63 - 1
_NOWHERE: Region = ("none", 0)
_SCRATCH: Region = ("scratch", 0)


class _Assembler:
    """Its jumps go to steps of the plan, until `finish` knows where those begin."""

    def __init__(self, placement: Placement, generate: Generate) -> None:
        self.placement, self.plan, self.generate = placement, placement.plan, generate
        self.formulas = placement.formulas
        self.instructions: list[Instruction] = []
        self.words: list[tuple[int, int, int]] = []
        self.regions: dict[Region, int] = {_NOWHERE: 0}
        self.sources: dict[Source, int] = {}
        self.summaries: list[KernelSummary] = []
        self.rows: dict[Buffer, int] = {}
        self.inputs: dict[int, Dim] = {}
        self.updated: set[int] = set()
        self.scratches: list[Dim] = [0]
        self.narrow: list[Dim] = []
        self.may_have_failed = False
        self.before: list[int] = []
        self.at: list[int] = []
        """For each step, its first instruction and its own. Poison goes between the two."""

    def word(self, dim: Dim, region: Region = _NOWHERE) -> int:
        constant, formula = (dim, 0) if isinstance(dim, int) else (0, self.formulas(dim))
        self.words.append((constant, formula, self.regions.setdefault(region, len(self.regions))))
        return len(self.words) - 1

    def span(self, dims: Iterable[Dim]) -> slice:
        start = len(self.words)
        return slice(start, start + len([self.word(dim) for dim in dims]))

    def region(self, buffer: Buffer) -> Region:
        match buffer.place:
            case "arena":
                return "arena", self.placement.arena[buffer]
            case "weight":
                return "weight", self.placement.weight(buffer)
            case "variable":
                return "variable", self.placement.variable(buffer)
            case "row":
                return "row", self.rows.setdefault(buffer, len(self.rows))
            case "input":
                self.inputs[buffer.position] = buffer.size
        return buffer.place, buffer.position

    def pointer(self, buffer: Buffer, offset: Dim = 0) -> int:
        return self.word(offset, self.region(buffer))

    def element(self, place: Strided) -> int:
        return self.pointer(self.plan.buffers[place.root], place.offset * place.root.dtype.itemsize)

    def fill(self, region: Region, offset: Dim, size: Dim, byte: int) -> None:
        self.instructions.append(code.Fill(self.word(offset, region), self.word(size), byte))

    def poison(self, region: Region, size: Dim) -> None:
        self.fill(region, 0, size, DEAD_BYTE)
        self.fill(region, size, GUARD_BYTES, GUARD_BYTE)

    def guard(self, region: Region, size: Dim, owner: str) -> None:
        self.instructions.append(code.Guard(self.word(size, region), owner))

    def write_steps(self) -> None:
        outputs = self.plan.ir.main.outputs if self.placement.poison else ()
        sizes = [output.size * output.dtype.itemsize for output in outputs]
        for position, size in enumerate(sizes):
            self.poison(("output", position), size)
        for index, (step, around) in enumerate(zip(self.plan.steps, poisonings(self.placement))):
            self.before.append(len(self.instructions))
            for buffer in around.born:
                self.poison(self.region(buffer), buffer.size)
            self.at.append(len(self.instructions))
            self.step(index, step)
            for buffer in around.checked:
                names = [tensor.name for tensor in buffer.tensors]
                self.guard(self.region(buffer), buffer.size, f"the buffer of {names}")
            for buffer in around.dying:
                self.fill(self.region(buffer), 0, buffer.size, DEAD_BYTE)
        self.before.append(len(self.instructions))
        for position, size in enumerate(sizes):
            self.guard(("output", position), size, f"output {position}")

    def step(self, index: int, step: Step) -> None:
        if isinstance(step, Launch):
            self.launch(index, step.group)
        elif isinstance(step, LoopStart):
            rows = [
                code.Row(self.pointer(row), self.pointer(stack), self.word(row.size))
                for row, stack in step.rows
            ]
            tested = self.pointer(step.trip), self.element(step.trips), self.element(step.condition)
            limit = self.word(_NO_LIMIT if step.limit is None else step.limit)
            self.instructions.append(code.Enter(*tested, limit, rows, step.reverse, step.end))
        elif isinstance(step, LoopEnd):
            self.instructions.append(code.Again(step.start))
        elif isinstance(step, Branch):
            self.instructions.append(code.Branch(self.element(step.condition), step.otherwise))
        else:
            self.instructions.append(code.Jump(step.to))

    def launch(self, index: int, group: Group) -> None:
        written = [self.plan.buffers[strided(result).root] for result in group.results]
        self.updated |= {buffer.position for buffer in written if buffer.place == "input"}
        if group.ops[0].primitive is HOST:
            self.host_call(group.ops[0])
            return
        kernel = self.generate(group, self.may_have_failed and index >= self.plan.commit)
        number, is_poisoned = len(self.summaries), self.placement.poison and kernel.scratch != 0
        self.summaries.append(kernel.summary)
        self.scratches.append(kernel.scratch)
        self.may_have_failed |= bool(kernel.summary.checks)
        if is_poisoned:
            self.poison(_SCRATCH, kernel.scratch)
        for position, (source, pointers, symbols, blocks) in enumerate(kernel.launches):
            start = self.word(blocks)
            for root, offset in pointers:
                self.pointer(self.plan.buffers[root], offset)
            self.word(0, _SCRATCH)
            self.word(0, ("failure", 0))
            words = slice(start, self.span([number, *symbols]).stop)
            types = source.types[len(source.types) - len(symbols) :]
            self.narrow += [blocks, *(x for x, type in zip(symbols, types) if type == "i32")]
            known = self.sources.setdefault(source, len(self.sources))
            self.instructions.append(code.Run(known, number, words, position == 0))
        if is_poisoned:
            self.guard(_SCRATCH, kernel.scratch, f"the scratch memory of {list(group.nodes)}")

    def host_call(self, op: Op) -> None:
        tensors = [*op.inputs, op.result]
        operands = list(map(self.operand, tensors))
        call = code.HostCall(len(self.summaries), op.attributes["invocation"], operands)
        self.instructions.append(call)
        traffic = sum(tensor.size * tensor.dtype.itemsize for tensor in tensors)
        self.summaries.append(KernelSummary("host", 0, traffic, [op]))

    def operand(self, tensor: Tensor) -> code.Operand:
        place = strided(tensor)
        return code.Operand(
            tensor.dtype, self.element(place), self.span(tensor.shape), self.span(place.strides)
        )

    def resolved(self, instruction: Instruction) -> Instruction:
        match instruction:
            case code.Enter():
                return instruction._replace(end=self.at[instruction.end])
            case code.Again():
                return code.Again(self.at[instruction.start])
            case code.Branch():
                return instruction._replace(otherwise=self.before[instruction.otherwise])
            case code.Jump():
                return code.Jump(self.before[instruction.to])
        return instruction

    def finish(self, on_disk: bool) -> CudaCode:
        instructions, formulas = list(map(self.resolved, self.instructions)), self.formulas
        columns: Any = np.array(self.words, np.int64).reshape(-1, 3).T.copy()
        is_committed = self.plan.commit < len(self.plan.steps)
        return CudaCode(
            sources=list(self.sources),
            instructions=instructions,
            stretches=_stretches(instructions),
            commit=self.before[self.plan.commit] if is_committed else len(instructions),
            constants=columns[0],
            formula_of=columns[1],
            region_of=columns[2],
            regions=list(self.regions),
            inputs={n: formulas(x) for n, x in self.inputs.items() if n not in self.updated},
            updated=sorted(self.updated),
            rows=[formulas(row.size) for row in self.rows],
            scratches=sorted(set(map(formulas, self.scratches))),
            narrow=sorted(set(map(formulas, self.narrow))),
            on_disk=on_disk,
        )


def _stretches(instructions: list[Instruction]) -> dict[int, int]:
    entered = {x.to for x in instructions if isinstance(x, code.Jump)}
    entered |= {x.otherwise for x in instructions if isinstance(x, code.Branch)}
    stretches: dict[int, int] = {}
    start = -1
    for position, instruction in enumerate(instructions):
        if isinstance(instruction, code.Run):
            if position in entered or stretches.get(start) != position:
                start = position
            stretches[start] = position + 1
    return stretches


def assemble(
    placement: Placement, generate: Generate, on_disk: bool
) -> tuple[CudaCode, list[KernelSummary]]:
    """The program, and what is known of each of its kernels."""
    assembler = _Assembler(placement, generate)
    assembler.write_steps()
    return assembler.finish(on_disk), assembler.summaries
