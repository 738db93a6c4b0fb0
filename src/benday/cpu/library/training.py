"""A library's training step, and saving what it has trained."""

from __future__ import annotations

import math
from collections.abc import Callable

from benday.cpu.codegen.builder import Code, Variable
from benday.cpu.codegen.values import Value
from benday.cpu.driver.atomics import Words, counter, pointer, read, word
from benday.cpu.library import libc
from benday.cpu.library.abi import Hidden, Model, Purpose, Session
from benday.cpu.library.calls import ATTACH, CALL
from benday.cpu.library.libc import call, fail_if, failing, pass_on, routine
from benday.cpu.library.sessions import file_bytes, variable
from benday.ir.types import FLOAT32, FLOAT64, INT32, INT64
from benday.memory.weights_file import Place

_PATH_BYTES = 4096


def _as_written(code: Code, rate: Value) -> Value:
    """0.01f stands for Python's 0.01. Any number of six digits survives a trip through a float."""
    digits = Words.on_stack(code, 4).address
    libc.print_to(digits, 32, "%.6g", rate)
    meant = call(code, "strtod", digits, 0, returns=FLOAT64)
    return meant.to(FLOAT32).to(FLOAT64).equals(rate).select(meant, rate)


@routine(ATTACH, CALL)
def STEP(code: Code, address: Value, inputs: Value, rate_bits: Value, loss: Value) -> Value:
    session, rate = Session(address), rate_bits.view(FLOAT64)
    model, error = Model(session.model), session.error.address
    message = "the learning rate cannot be %g; give a finite number that is not negative"
    fail_if(~((rate >= 0) & (rate < math.inf)), error, message, rate)
    session.own(Hidden.RATE).value = _as_written(code, rate).view(INT64)
    is_last = read(variable(session, model.phase), INT64) + 1 >= model.accumulate
    purpose = is_last.select(word(code, Purpose.STEP), Purpose.ACCUMULATE)
    pass_on(call(code, ATTACH, address, purpose, inputs, 0))
    pass_on(call(code, CALL, address, Purpose.NUMBERS, 1))
    pass_on(call(code, CALL, address, purpose, 1))
    found = session.own(Hidden.LOSS).data
    value = Variable(read(found, FLOAT32))
    with code.when(model.loss_bytes.equals(FLOAT64.itemsize)):
        value.set(read(found, FLOAT64).to(FLOAT32))
    with code.when(loss.differs(0)):
        code.store(pointer(loss), value.get())
    return word(code, 0)


def _write(code: Code, file: Value, start: Value, size: Value) -> Value:
    """Whether all is written."""
    done, last = counter(code), counter(code, 1)
    with code.repeat(lambda: (done.get() < size) & (last.get() > 0)):
        last.set(call(code, "write", file, start + done.get(), size - done.get()))
        done.set(done.get() + last.get())
    return last.get() > 0


def _require_replaceable(code: Code, model: Model, path: Value, error: Value) -> None:
    """Renaming would take the place of anything: the ONNX model, a pipe or a device."""
    file = call(code, "open", path, libc.TO_READ, returns=INT32)
    with code.when(file >= 0):
        magic = Words.on_stack(code, 2).address
        size = call(code, "pread", file, magic, 16, 0)
        is_weights = size.equals(16) & call(
            code, "memcmp", magic, model.header.at(Place.MAGIC), 16, returns=INT32
        ).equals(0)
        # Devices read as empty too, but cannot be synchronized.
        is_empty = counter(code)
        with code.when(size.equals(0)):
            is_empty.set(call(code, "fsync", file, returns=INT32) + 1)
        call(code, "close", file, returns=INT32)
        message = "cannot write '%s': it exists, and is no weights file; choose another name"
        fail_if(~is_weights & is_empty.get().equals(0), error, message, path)


@routine()
def SAVE(code: Code, address: Value, path: Value) -> Value:
    """A whole weights file, which takes the place of `path` only once it is on the disk."""
    session, draft = Session(address), Words.on_stack(code, _PATH_BYTES // 8).address
    model, error = Model(session.model), session.error.address
    fail_if(path.equals(0), error, "the path to save to is NULL")
    length = libc.print_to(draft, _PATH_BYTES, "%s.XXXXXX", path)
    fail_if(length >= _PATH_BYTES, error, "the path to save to is too long")
    _require_replaceable(code, model, path, error)
    message = "cannot write '%s': %s; check the folder, and the room on its disk"
    file, cause = call(code, "mkstemp", draft, returns=INT32), counter(code)
    with code.when(file < 0):
        fail_if(file < 0, error, message, path, libc.system_error(code))
    rest = file_bytes(model) - model.variables_start
    steps: list[Callable[[], Value]] = [
        lambda: _write(code, file, session.file, model.variables_start),
        lambda: _write(code, file, session.variables, rest),
        lambda: call(code, "fsync", file, returns=INT32).equals(0),
        lambda: call(code, "rename", draft, path, returns=INT32).equals(0),
    ]
    for succeeds in steps:
        with code.when(cause.get().equals(0)), code.when(~succeeds()):
            cause.set(libc.system_error(code))
    call(code, "close", file, returns=INT32)
    with failing(cause.get().differs(0), error, message, path, cause.get()):
        call(code, "unlink", draft, returns=INT32)
    return word(code, 0)
