"""One call of a library: checking the caller's tensors, choosing a program, and driving it."""

from __future__ import annotations

from benday.cpu.codegen.builder import Code
from benday.cpu.codegen.values import Value
from benday.cpu.driver.abi import Slot, Status, Workspace
from benday.cpu.driver.atomics import Words, counter, word
from benday.cpu.driver.driver import DRIVE
from benday.cpu.library import libc
from benday.cpu.library.abi import (
    MOST_AXES,
    OPEN,
    Entry,
    Hidden,
    Model,
    Padding,
    Port,
    Program,
    Purpose,
    Session,
    Tensor,
)
from benday.cpu.library.binding import BIND, EVALUATE
from benday.cpu.library.libc import RESERVE, call, fail_if, failing, pass_on, routine
from benday.ir.types import INT32


def entry_of(session: Session, purpose: Purpose | Value) -> Entry:
    return Model(session.model).entries[purpose]


def tensor_of(session: Session, position: Value) -> Tensor:
    return Tensor(Words(session.tensors)[position])


@routine()
def ATTACH(code: Code, address: Value, purpose: Value, inputs: Value, outputs: Value) -> Value:
    """Enter the caller's tensors in the session's table, if the inputs have the declared shapes."""
    session = Session(address)
    entry, error = entry_of(session, purpose), session.error.address
    for kind, ports, given in (("in", entry.inputs, inputs), ("out", entry.outputs, outputs)):
        missing = given.equals(0) & (ports.count > 0)
        fail_if(missing, error, f"`{kind}puts` is NULL; give %ld tensors", ports.count)
        with ports.each() as (position, port):
            Words(session.tensors)[port.tensor] = Words(given).at(position * Tensor.words)
    with entry.inputs.each() as (_, port):
        _require_declared(code, port, tensor_of(session, port.tensor), error)
    return word(code, 0)


def _require_declared(code: Code, port: Port, tensor: Tensor, error: Value) -> None:
    message = "input '%s' must have the shape %s, not "
    is_wrong = tensor.rank.differs(port.shape.count)
    fail_if(is_wrong, error, message + "one of rank %ld", port.name, port.declared, tensor.rank)
    with port.shape.each() as (axis, size):
        is_wrong = (tensor.shape[axis] < 0) | (
            size.differs(OPEN) & size.differs(tensor.shape[axis])
        )
        with failing(is_wrong, error, message, port.name, port.declared):
            libc.add_shape(error, tensor.rank, tensor.shape.__getitem__)


def _require_data(kind: str, port: Port, tensor: Tensor, error: Value, needed: Value) -> None:
    is_bad = (tensor.data.equals(0) & needed) | (tensor.data & port.itemsize - 1).differs(0)
    message = f"the data of {kind} '%s' must be an address that is a multiple of %ld, not %#lx"
    fail_if(is_bad, error, message, port.name, port.itemsize, tensor.data)


@routine(EVALUATE, BIND, RESERVE, DRIVE)
def CALL(code: Code, address: Value, purpose: Value, runs: Value) -> Value:
    """On the session's table of tensors. Unless it `runs`, it only fills in the outputs' shapes."""
    session = Session(address)
    entry, error = entry_of(session, purpose), session.error.address
    program = _choose(code, session, entry, runs.differs(0))
    with program.outputs.each() as (_, result):
        tensor, values = tensor_of(session, result.tensor), Words(session.values)
        size = libc.bytes_of(result.itemsize, result.shape.count, lambda n: values[result.shape[n]])
        with code.when(runs.differs(0) & result.owned.differs(0)):
            pass_on(call(code, RESERVE, tensor.address, size, error))
        # A rank of 0 is that of a structure in which the caller has set only `data`.
        with code.when(runs.differs(0) & result.owned.equals(0) & tensor.rank.differs(0)):
            rank = tensor.rank.minimum(MOST_AXES)
            room = libc.bytes_of(result.itemsize, rank, tensor.shape.__getitem__)
            with failing(room < size, error, "output '%s' needs room for the shape ", result.name):
                libc.add_shape(error, result.shape.count, lambda n: values[result.shape[n]])
                libc.add_to(error, ", but has the shape ")
                libc.add_shape(error, rank, tensor.shape.__getitem__)
                libc.add_to(error, "; ask for the outputs' shapes before you allocate them")
    with program.outputs.each() as (_, result):
        tensor = tensor_of(session, result.tensor)
        tensor.rank = result.shape.count
        with result.shape.each() as (axis, formula):
            tensor.shape[axis] = Words(session.values)[formula]
    with code.when(runs.differs(0)):
        _require_outputs_apart(code, session, entry)
        with entry.paddings.each() as (_, padding):
            _require_right_padding(code, session, padding)
        pass_on(call(code, BIND, session.address, program.address))
        _drive(code, session, program)
    return word(code, 0)


def _choose(code: Code, session: Session, entry: Entry, runs: Value) -> Program:
    error, chosen = session.error.address, counter(code)
    with entry.inputs.each() as (_, port), code.when(port.is_read.differs(0)):
        tensor = tensor_of(session, port.tensor)
        has_elements = libc.tensor_bytes(tensor, port.itemsize) > 0
        needed = has_elements & (runs | port.holds_sizes.differs(0))
        _require_data("input", port, tensor, error, needed)
    with entry.programs.each() as (_, program), code.when(chosen.get().equals(0)):
        serves = call(code, EVALUATE, session.address, program.address).differs(0)
        chosen.set(serves.select(program.address, 0))
    with failing(chosen.get().equals(0), error, "%s. The inputs are", entry.advice):
        with entry.inputs.each() as (_, port):
            tensor = tensor_of(session, port.tensor)
            libc.add_to(error, " '%s' ", port.name)
            libc.add_shape(error, tensor.rank, tensor.shape.__getitem__)
    return Program(chosen.get())


def _end(session: Session, port: Port) -> Value:
    tensor = tensor_of(session, port.tensor)
    return tensor.data + libc.tensor_bytes(tensor, port.itemsize)


def _sort_by_address(code: Code, session: Session, count: Value) -> None:
    """The session's `ports`, by Shell's method: `qsort` allocates."""
    ports, gap = Words(session.ports), counter(code, count)

    def start(port: Value) -> Value:
        return tensor_of(session, Port(port).tensor).data

    with code.repeat(lambda: gap.get() > 1):
        gap.set((gap.get() * 3 >> 3) | 1)
        with code.loop(count) as turn:
            moved, hole = ports[code.index(turn)], counter(code, code.index(turn))

            def before() -> Value:
                return ports[(hole.get() - gap.get()).maximum(0)]

            with code.repeat(lambda: (hole.get() >= gap.get()) & (start(before()) > start(moved))):
                ports[hole.get()] = before()
                hole.set(hole.get() - gap.get())
            ports[hole.get()] = moved


def _require_outputs_apart(code: Code, session: Session, entry: Entry) -> None:
    error, ports, count = session.error.address, Words(session.ports), counter(code)
    for listed, are_outputs in ((entry.inputs, False), (entry.outputs, True)):
        with listed.each() as (_, port):
            tensor = tensor_of(session, port.tensor)
            has_elements = _end(session, port) > tensor.data
            if are_outputs:
                _require_data("output", port, tensor, error, has_elements)
            with code.when(has_elements):
                ports[count.get()] = port.address
                count.set(count.get() + 1)
    _sort_by_address(code, session, count.get())
    # Of the inputs so far, and of the outputs, the one that ends last.
    last_input, last_output = counter(code), counter(code)
    with code.loop(count.get()) as turn:
        port = Port(ports[code.index(turn)])
        is_output = port.is_output.differs(0)
        for last, is_its_kind in ((last_input, ~is_output), (last_output, is_output)):
            other, reach = Port(last.get()), counter(code)
            with code.when(other.address.differs(0)):
                reach.set(_end(session, other))
                overlaps = reach.get() > tensor_of(session, port.tensor).data
                names = (
                    is_output.select(x.name, y.name) for x, y in ((port, other), (other, port))
                )
                message = "output '%s' overlaps '%s'; give it memory of its own"
                fail_if(
                    overlaps & is_output if last is last_input else overlaps, error, message, *names
                )
            is_further = is_its_kind & (_end(session, port) > reach.get())
            last.set(is_further.select(port.address, other.address))


def _require_right_padding(code: Code, session: Session, padding: Padding) -> None:
    mask, tokens = tensor_of(session, padding.mask), tensor_of(session, padding.tokens)
    length, size, zero = mask.shape[1], padding.itemsize, Words.on_stack(code, 1)
    zero[0] = 0
    applies = mask.rank.equals(2) & (tokens.rank > 1) & length.equals(tokens.shape[1])
    with code.when(applies), code.loop(mask.shape[0]) as row, code.loop(length, 1) as column:
        place = mask.data + (code.index(row) * length + code.index(column)) * size
        before, here = (
            call(code, "memcmp", x, zero.address, size, returns=INT32)
            for x in (place - size, place)
        )
        arguments = "row %ld of %s", code.index(row), padding.message
        fail_if(before.equals(0) & here.differs(0), session.error.address, *arguments)


def _drive(code: Code, session: Session, program: Program) -> None:
    workspace, error = Words(session.own(Hidden.WORKSPACE).data), session.error.address
    slots = Words(workspace.at(Workspace.SLOTS + Slot.ARRAYS))
    with program.inputs.each() as (position, operand):
        slots[position] = tensor_of(session, operand.tensor).data
    with program.outputs.each() as (position, result):
        slots[program.inputs.count + position] = tensor_of(session, result.tensor).data
    status = counter(code, call(code, DRIVE, session.table, workspace.address, 1))
    with code.repeat(lambda: status.get().equals(Status.PAUSED)):
        status.set(call(code, DRIVE, session.table, workspace.address, 0))
    with code.when(status.get().differs(Status.DONE)):
        number, index, extent = (workspace[Workspace.FAILURE + n] for n in range(3))
        check = program.kernels[workspace[Workspace.CULPRIT]].checks[number - 1]
        with failing(status.get().differs(Status.DONE), error, "%s", check.message):
            with code.when(check.of_index.differs(0)):
                libc.add_to(
                    error, "index %ld is out of the range [%ld, %ld]", index, -extent, extent - 1
                )


def count_run(session: Session) -> None:
    """After a run that has succeeded, so that the next draws other numbers."""
    for each in (session.own(Hidden.DRAW), session.own(Hidden.EVALUATION)):
        each.value += 1


@routine(ATTACH, CALL)
def RUN(code: Code, address: Value, inputs: Value, outputs: Value, runs: Value) -> Value:
    pass_on(call(code, ATTACH, address, Purpose.RUN, inputs, outputs))
    pass_on(call(code, CALL, address, Purpose.RUN, runs))
    with code.when(runs.differs(0)):
        count_run(Session(address))
    return word(code, 0)
