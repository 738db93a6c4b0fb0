"""The records of a library: the constant ones that describe its model, and a session's own.

A session has a table of tensors' addresses: those of `Hidden`, then the model's inputs, then its
outputs. A call enters the caller's tensors and the state's there, and programs name its positions.
"""

from __future__ import annotations

from enum import IntEnum

from benday.cpu.driver.abi import MOST_THREADS, Shared
from benday.cpu.library.records import Numbers, Record, Records, Room, Text, Word

MOST_AXES = 32
ERROR_BYTES = 1024
OPEN, CAPACITY, CONSTANT = -1, -2, -3
"""In place of a size; and two in place of a tensor, as the origin of one."""


class Hidden(IntEnum):
    """Tensors that a session holds. The inputs among them are scalars."""

    LENGTH = 0
    NEW_LENGTH = 1
    DRAW = 2
    SEED = 3
    EVALUATION = 4
    RATE = 5
    SCALE = 6
    NUMBERS = 7
    LOSS = 8
    WORKSPACE = 9


class Purpose(IntEnum):
    """The position of an `Entry`."""

    RUN = 0
    RUN_STATE = 1
    NUMBERS = 2
    STEP = 3
    ACCUMULATE = 4


class Tensor(Record):
    """C's `benday_tensor`."""

    data, rank, shape = Word(), Word(), Room(MOST_AXES)


class Owned(Tensor):
    """Its data are `room` bytes of its own, or else the one `value`."""

    room, value = Word(), Word()


class Port(Record):
    tensor, itemsize, name, declared, shape = Word(), Word(), Text(), Text(), Numbers()
    is_output, is_read, holds_sizes = Word(), Word(), Word()
    """Whether any program of its entry reads an input, and takes sizes from its values."""


class Operand(Record):
    tensor, rank, itemsize = Word(), Word(), Word()
    sizes = Word()
    """How many of its values are sizes: all or none."""


class Result(Record):
    tensor, itemsize, name, shape = Word(), Word(), Text(), Numbers()
    owned = Word()
    """Whether the library finds the room for it."""


class Instruction(Record):
    result, operation, left, right = Word(), Word(), Word(), Word()


class Stacked(Record):
    buffer, below = Word(), Numbers()


class Stacking(Record):
    buffers = Records(Stacked)


class Check(Record):
    of_index, message = Word(), Text()


class Kernel(Record):
    checks = Records(Check)


class TableEntry(Record):
    value, slot, formula, buffer, target = Word(), Word(), Word(), Word(), Word()


class Program(Record):
    """An `Executable`, with its `NativeCode`."""

    inputs, outputs = Records(Operand), Records(Result)
    registers, instructions, results = Numbers(), Records(Instruction), Numbers()
    sizes, stackings = Numbers(), Records(Stacking)
    table, kernels = Records(TableEntry), Records(Kernel)
    slots, most_arguments, scratches, works = Word(), Word(), Numbers(), Numbers()


class Padding(Record):
    """A mask in which no 0 may come before another value, if it has the shape of the tokens."""

    mask, tokens, itemsize, message = Word(), Word(), Word(), Text()


class Entry(Record):
    """What one kind of call takes and gives, and its programs for different sizes."""

    inputs, outputs, programs, advice = Records(Port), Records(Port), Records(Program), Text()
    paddings = Records(Padding)


class Origin(Record):
    """Where a state's tensor gets a first size: `number` is an axis of `tensor`, or the size."""

    tensor, number = Word(), Word()


class Pair(Record):
    input, output, itemsize, axis, fixed = Word(), Word(), Word(), Word(), Word()
    """`axis` is OPEN for one that each run replaces."""
    name, shape = Text(), Records(Origin)


class Model(Record):
    header = Numbers()
    """The first words of its weights file."""
    variables_start, weights, variables = Word(), Numbers(), Numbers()
    """Offsets in that file."""
    routines, tensors, registers, formulas, buffers, table = (Word() for _ in range(6))
    """The most of each that a session needs room for."""
    seeded, seed, draw, scale = Word(), Word(), Word(), Word()
    accumulate, phase, loss_bytes = Word(), Word(), Word()
    """`phase` is the offset of that variable in the file."""
    entries, pairs = Records(Entry), Records(Pair)


class Session(Record):
    pool = Room(Shared.SIZE)
    mutex, error = Room(16), Room(ERROR_BYTES // 8)
    workers = Room(3 * MOST_THREADS)
    """For each: its `pthread_t`, and the two arguments of `benday_work`."""
    hidden = Room(Owned.words * len(Hidden))
    model, size, threads, process, file = Word(), Word(), Word(), Word(), Word()
    variables, addresses, tensors, registers, values, offsets, ends, table, ports = (
        Word() for _ in range(9)
    )
    """Addresses of the parts that follow this record, in the same `size` bytes."""

    def own(self, which: Hidden) -> Owned:
        return Owned(self.hidden.at(which * Owned.words))


class State(Record):
    """Two `Owned` for each pair follow it. Those that are replaced take turns, by `parity`."""

    session, pairs, capacity, length, started, parity = (Word() for _ in range(6))
