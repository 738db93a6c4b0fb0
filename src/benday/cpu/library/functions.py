"""A library's public functions. Each locks its session, and calls a routine that all share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir as llvm

from benday.cpu.codegen.builder import Code, Routine
from benday.cpu.codegen.values import BYTE, Value, llvm_type
from benday.cpu.driver.atomics import Words, counter, pointer, word
from benday.cpu.library import libc, processors
from benday.cpu.library.abi import ERROR_BYTES, Session, State
from benday.cpu.library.calls import RUN
from benday.cpu.library.libc import call, routine
from benday.cpu.library.sessions import CLOSE, OPEN
from benday.cpu.library.states import FREE_STATE, NEW_STATE, RUN_STATE, TRUNCATE
from benday.cpu.library.training import SAVE, STEP
from benday.ir.types import FLOAT32, FLOAT64, INT32, INT64


class Parts(NamedTuple):
    """Which functions a library has, besides those for a plain run."""

    state: bool
    training: bool


def _last_failure(code: Code) -> Value:
    """This thread's message for a call that had no session. The runtime's module holds it once."""
    type = llvm.ArrayType(llvm_type(BYTE), ERROR_BYTES)
    message = llvm.GlobalVariable(code.module, type, "benday.failure")
    message.initializer, message.storage_class = type(None), "thread_local"
    return libc.address_of(code, message)


LAST_FAILURE = routine()(_last_failure)


def _locked(session: Value, callee: Routine, *arguments: Value | int) -> Value:
    """The callee's status, as an `int`."""
    code, status = session.code, counter(session.code, 1)
    with code.when(session.equals(0)):
        libc.print_to(call(code, LAST_FAILURE), ERROR_BYTES, "the session or the state is NULL")
    with code.when(session.differs(0)):
        code.call("pthread_mutex_lock", pointer(Session(session).mutex.address), returns=INT32)
        status.set(call(code, callee, *arguments))
        code.call("pthread_mutex_unlock", pointer(Session(session).mutex.address), returns=INT32)
    return status.get().to(INT32)


def _run(runs: int, code: Code, session: Value, inputs: Value, outputs: Value) -> Value:
    return _locked(session, RUN, session, inputs, outputs, runs)


def _run_state(runs: int, code: Code, session: Value, *others: Value) -> Value:
    return _locked(session, RUN_STATE, session, *others, runs)


def _error(code: Code, session: Value) -> Value:
    return session.equals(0).select(call(code, LAST_FAILURE), Session(session).error.address)


def _unless_null(callee: Routine, code: Code, address: Value) -> None:
    with code.when(address.differs(0)):
        call(code, callee, address)


def _new_state(code: Code, session: Value, capacity: Value) -> Value:
    result = Words.on_stack(code, 1)
    result[0] = 0
    _locked(session, NEW_STATE, session, capacity, result.address)
    return result[0]


def _truncate(code: Code, state: Value, length: Value) -> Value:
    session = counter(code)
    with code.when(state.differs(0)):
        session.set(State(state).session)
    return _locked(session.get(), TRUNCATE, state, length)


def _step(code: Code, session: Value, inputs: Value, rate: Value, loss: Value) -> Value:
    return _locked(session, STEP, session, inputs, rate.to(FLOAT64).view(INT64), loss)


def _save(code: Code, session: Value, path: Value) -> Value:
    return _locked(session, SAVE, session, path)


def lister(name: str, kernels: Sequence[Routine]) -> Routine:
    """It writes the kernels' addresses, and is all that their object file shows."""

    def body(code: Code, addresses: Value) -> Value:
        for position, kernel in enumerate(kernels, 1):
            Words(addresses)[position] = libc.function_address(code, kernel.name)
        return word(code, 0)

    return Routine(f"{name}.kernels", (INT64,), body, tuple(kernels), INT64)


def public_functions(
    name: str, model: bytes, processor: processors.Processor, kernels: Routine, parts: Parts
) -> list[Routine]:
    """`model` is the encoded `Model`, and `kernels` is from `lister`."""

    @routine(OPEN)
    def START(code: Code, path: Value, threads: Value, error: Value, result: Value) -> Value:
        processors.require(code, processor, error)
        libc.pass_on(call(code, OPEN, libc.constant(code, model), path, threads, error, result))
        return call(code, kernels, Session(Words(result)[0]).addresses)

    def open_session(code: Code, path: Value, threads: Value) -> Value:
        result, error = Words.on_stack(code, 1), call(code, LAST_FAILURE)
        status = call(code, START, path, threads.to(INT64), error, result.address)
        return status.equals(0).select(result[0], 0)

    def function(
        ending: str, signature: str, body: Callable[..., Value | None], *needs: Routine
    ) -> Routine:
        """In `signature` the result comes first: `w` is a word, `i` an int, `f` a float."""
        types = {"w": INT64, "i": INT32, "f": FLOAT32}
        parameters = tuple(types[letter] for letter in signature[1:])
        return Routine(
            f"{name}_{ending}", parameters, body, (*needs, LAST_FAILURE), types.get(signature[0])
        )

    partial = functools.partial
    plain = [
        function("open", "wwi", open_session, START),
        function("shapes", "iwww", partial(_run, 0), RUN),
        function("run", "iwww", partial(_run, 1), RUN),
        function("error", "ww", _error),
        function("close", "-w", partial(_unless_null, CLOSE), CLOSE),
    ]
    state = [
        function("state_new", "www", _new_state, NEW_STATE),
        function("state_truncate", "iww", _truncate, TRUNCATE),
        function("state_free", "-w", partial(_unless_null, FREE_STATE), FREE_STATE),
        function("state_shapes", "iwwww", partial(_run_state, 0), RUN_STATE),
        function("run_state", "iwwww", partial(_run_state, 1), RUN_STATE),
    ]
    training = [function("step", "iwwfw", _step, STEP), function("save", "iww", _save, SAVE)]
    return plain + state * parts.state + training * parts.training
