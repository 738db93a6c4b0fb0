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
    Port,
    Program,
    Purpose,
    Session,
    Tensor,
)
from benday.cpu.library.binding import BIND, EVALUATE
from benday.cpu.library.libc import RESERVE, call, fail_if, failing, pass_on, routine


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
        pass_on(call(code, BIND, session.address, program.address))
        _drive(code, session, program)
    return word(code, 0)


def _choose(code: Code, session: Session, entry: Entry, runs: Value) -> Program:
    error, chosen = session.error.address, counter(code)
    with entry.inputs.each() as (_, port):
        tensor = tensor_of(session, port.tensor)
        is_read = runs & (libc.tensor_bytes(tensor, port.itemsize) > 0)
        with entry.programs.each() as (_, program), program.inputs.each() as (_, operand):
            with code.when(operand.tensor.equals(port.tensor)):
                _require_data("input", port, tensor, error, is_read | (operand.sizes > 0))
    with entry.programs.each() as (_, program), code.when(chosen.get().equals(0)):
        serves = call(code, EVALUATE, session.address, program.address).differs(0)
        chosen.set(serves.select(program.address, 0))
    with failing(chosen.get().equals(0), error, "%s. The inputs are", entry.advice):
        with entry.inputs.each() as (_, port):
            tensor = tensor_of(session, port.tensor)
            libc.add_to(error, " '%s' ", port.name)
            libc.add_shape(error, tensor.rank, tensor.shape.__getitem__)
    return Program(chosen.get())


def _require_outputs_apart(code: Code, session: Session, entry: Entry) -> None:
    error = session.error.address
    with entry.outputs.each() as (_, port):
        tensor = tensor_of(session, port.tensor)
        end = tensor.data + libc.tensor_bytes(tensor, port.itemsize)
        _require_data("output", port, tensor, error, end > tensor.data)
        for ports in (entry.inputs, entry.outputs):
            with ports.each() as (_, other), code.when(other.tensor.differs(port.tensor)):
                its = tensor_of(session, other.tensor)
                its_end = its.data + libc.tensor_bytes(its, other.itemsize)
                overlaps = its.data.maximum(tensor.data) < its_end.minimum(end)
                message = "output '%s' overlaps '%s'; give it memory of its own"
                fail_if(overlaps, error, message, port.name, other.name)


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
