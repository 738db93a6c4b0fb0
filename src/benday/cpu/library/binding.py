"""Binding a program to sizes: `Formulas.evaluate`, `Footprint` and `BoundTable`, natively.

It takes microseconds, so every call binds anew.
"""

from __future__ import annotations

from benday.cpu.codegen.builder import Code
from benday.cpu.codegen.values import Value
from benday.cpu.driver.abi import PARALLEL_WORK, Header, workspace_layout
from benday.cpu.driver.atomics import Words, counter, read, word
from benday.cpu.library import libc
from benday.cpu.library.abi import Hidden, Instruction, Program, Session, Stacking, Tensor
from benday.cpu.library.libc import RESERVE, TOO_MANY, call, leave, routine
from benday.cpu.library.records import Counted
from benday.ir.dimensions import RELATIONS
from benday.ir.types import INT32, INT64
from benday.memory.arena import ALIGNMENT

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul"}
OPERATIONS = (*_ARITHMETIC, "floor", "max", *RELATIONS)
"""An `Instruction` has a position among these."""


@routine()
def EVALUATE(code: Code, address: Value, chosen: Value) -> Value:
    """Whether the program serves the session's tensors. If so, the formulas are in `values`."""
    session, program, given = Session(address), Program(chosen), counter(code)
    registers = Words(session.registers)
    libc.copy(registers.address, program.registers.address, program.registers.count * 8)

    def give(number: Value) -> None:
        registers[given.get()] = number
        given.set(given.get() + 1)

    with program.inputs.each() as (_, operand):
        tensor = Tensor(Words(session.tensors)[operand.tensor])
        count = libc.tensor_bytes(tensor, word(code, 1))
        miscounted = (operand.sizes > 0) & count.differs(operand.sizes)
        with code.when(tensor.rank.differs(operand.rank) | miscounted):
            leave(code, 0)
        with code.loop(tensor.rank) as axis:
            give(tensor.shape[code.index(axis)])
        with code.loop(operand.sizes) as turn:
            for dtype in (INT32, INT64):
                with code.when(operand.itemsize.equals(dtype.itemsize)):
                    give(read(tensor.data + code.index(turn) * dtype.itemsize, dtype).to(INT64))
    with program.instructions.each() as (_, instruction):
        for number, operation in enumerate(OPERATIONS):
            with code.when(instruction.operation.equals(number)):
                _execute(code, operation, instruction, registers)
    with program.results.each() as (formula, register):
        Words(session.values)[formula] = registers[register]
    return word(code, 1)


def _execute(code: Code, operation: str, instruction: Instruction, registers: Words) -> None:
    left, right = registers[instruction.left], registers[instruction.right]
    if operation == "max":
        registers[instruction.result] = left.maximum(right)
    elif operation == "floor":
        numerator, divisor = (code.symbol(x, -(2**63), 2**63 - 1) for x in (left, right))
        registers[instruction.result] = code.index(numerator // divisor)
    else:
        if operation in _ARITHMETIC:
            result, fails = libc.overflowing(_ARITHMETIC[operation], left, right)
            registers[instruction.result] = result
        else:
            fails = ~left.compare(operation, right)
        with code.when(fails):
            leave(code, 0)


def _aligned(size: Value) -> Value:
    return size.minimum(TOO_MANY).maximum(0) + (ALIGNMENT - 1) & -ALIGNMENT


def _largest(values: Words, formulas: Counted) -> Value:
    largest = counter(values.address.code)
    with formulas.each() as (_, formula):
        largest.set(largest.get().maximum(values[formula]))
    return largest.get()


def _place(session: Session, program: Program, stacking: Stacking) -> Value:
    """The arena's size. Each buffer's offset follows a first word of zero."""
    code, values = session.address.code, Words(session.values)
    offsets, ends, size = Words(session.offsets), Words(session.ends), counter(code)
    with stacking.buffers.each() as (_, stacked):
        offset = _largest(ends, stacked.below)
        end = (offset + _aligned(values[program.sizes[stacked.buffer]])).minimum(TOO_MANY)
        offsets[stacked.buffer + 1], ends[stacked.buffer] = offset, end
        size.set(size.get().maximum(end))
    return size.get()


@routine(RESERVE)
def BIND(code: Code, address: Value, chosen: Value) -> Value:
    """After `EVALUATE`: fill in the session's table, and find room for its workspace."""
    session, program = Session(address), Program(chosen)
    least, best = counter(code, TOO_MANY), counter(code)
    with program.stackings.each() as (number, stacking):
        size = _place(session, program, stacking)
        best.set((size < least.get()).select(number, best.get()))
        least.set(least.get().minimum(size))
    _place(session, program, program.stackings[best.get()])

    table, values = Words(session.table), Words(session.values)
    with program.table.each() as (position, entry):
        places = Words(session.offsets)[entry.buffer] + Words(session.addresses)[entry.target]
        table[position * 2] = entry.value + values[entry.formula] + places
        table[position * 2 + 1] = entry.slot
    threads = (_largest(values, program.works) < PARALLEL_WORK).select(1, session.threads)
    scratch = _largest(values, program.scratches)
    layout = workspace_layout(program.slots, program.most_arguments, scratch, threads, _aligned)
    for field, value in {Header.POOL: session.pool.address, **layout}.items():
        table[2 * field] = value

    workspace, size = session.own(Hidden.WORKSPACE), layout[Header.ARENA] + least.get()
    with code.when(size > workspace.room):
        libc.pass_on(call(code, RESERVE, workspace.address, size, session.error.address))
        libc.ask_for_huge_pages(workspace.data, size)
    return word(code, 0)
