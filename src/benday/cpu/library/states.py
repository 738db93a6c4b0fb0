"""A library's states, as `benday.runtime.state` has them for programs that append in place."""

from __future__ import annotations

from benday.cpu.codegen.builder import Code
from benday.cpu.codegen.values import Value
from benday.cpu.driver.atomics import Words, counter, word
from benday.cpu.library import libc
from benday.cpu.library.abi import (
    CAPACITY,
    OPEN,
    Hidden,
    Model,
    Owned,
    Pair,
    Purpose,
    Session,
    State,
)
from benday.cpu.library.calls import ATTACH, CALL, count_run, tensor_of
from benday.cpu.library.libc import RESERVE, call, fail_if, pass_on, routine
from benday.ir.dimensions import LARGEST_SYMBOL


def _held(state: State, number: Value) -> Owned:
    return Owned(Words(state.address).at(number * Owned.words + State.words))


def _side(state: State, position: Value, pair: Pair, is_next: bool) -> Owned:
    parity = pair.axis.equals(OPEN).select(state.parity, 0)
    return _held(state, position * 2 + (parity ^ int(is_next)))


@routine()
def NEW_STATE(code: Code, address: Value, capacity: Value, result: Value) -> Value:
    session = Session(address)
    pairs, error = Model(session.model).pairs.count, session.error.address
    message = f"a state's capacity cannot be %ld; give 1 to {LARGEST_SYMBOL} rows"
    fail_if((capacity < 1) | (capacity > LARGEST_SYMBOL), error, message, capacity)
    state = State(call(code, "calloc", pairs * (2 * Owned.words) + State.words, 8))
    fail_if(state.address.equals(0), error, "the system has no memory for a state")
    state.session, state.pairs, state.capacity = address, pairs, capacity
    Words(result)[0] = state.address
    return word(code, 0)


@routine()
def FREE_STATE(code: Code, address: Value) -> Value:
    """Its session may be closed."""
    with code.loop(State(address).pairs * 2) as number:
        libc.release(_held(State(address), code.index(number)))
    code.call("free", address)
    return word(code, 0)


@routine()
def CLEAR_UNUSED_ROWS(code: Code, address: Value) -> Value:
    """A model reads all of a tensor of fixed size."""
    state = State(address)
    with Model(Session(state.session).model).pairs.each() as (position, pair):
        with code.when(pair.fixed.differs(0) & state.started.differs(0)):
            tensor, after = _side(state, position, pair, is_next=False), pair.axis + 1
            strips = libc.bytes_of(word(code, 1), pair.axis, tensor.shape.__getitem__)
            row = libc.bytes_of(
                pair.itemsize, tensor.rank - after, lambda n: tensor.shape[after + n]
            )
            rows = tensor.shape[pair.axis]
            kept = state.length.minimum(rows)
            with code.loop(strips) as strip:
                libc.zero(
                    tensor.data + (code.index(strip) * rows + kept) * row, (rows - kept) * row
                )
    return word(code, 0)


@routine(CLEAR_UNUSED_ROWS)
def TRUNCATE(code: Code, address: Value, length: Value) -> Value:
    state = State(address)
    session = Session(state.session)
    error = session.error.address
    message = "a state cannot be truncated to %ld; give a length from 0 to %ld"
    fail_if((length < 0) | (length > state.length), error, message, length, state.length)
    with Model(session.model).pairs.each() as (_, pair):
        is_lost = pair.axis.equals(OPEN) & (length > 0) & (length < state.length)
        message = "each run replaces '%s', so its earlier value is gone; truncate the state to 0"
        fail_if(is_lost, error, message, pair.name)
    state.length, state.started = length, (length > 0).select(state.started, 0)
    return call(code, CLEAR_UNUSED_ROWS, address)


def _start(code: Code, session: Session, state: State, pair: Pair, tensor: Owned) -> None:
    tensor.rank = pair.shape.count
    with pair.shape.each() as (axis, origin):
        size = counter(code, origin.tensor.equals(CAPACITY).select(state.capacity, origin.number))
        with code.when(origin.tensor >= 0):
            size.set(tensor_of(session, origin.tensor).shape[origin.number])
        tensor.shape[axis] = size.get()
    size_in_bytes = libc.tensor_bytes(tensor, pair.itemsize)
    pass_on(call(code, RESERVE, tensor.address, size_in_bytes, session.error.address))
    with code.when(pair.axis.equals(OPEN) | pair.fixed.differs(0)):
        libc.zero(tensor.data, size_in_bytes)


@routine(ATTACH, CALL, RESERVE, CLEAR_UNUSED_ROWS)
def RUN_STATE(
    code: Code, address: Value, given: Value, inputs: Value, outputs: Value, runs: Value
) -> Value:
    session, state = Session(address), State(given)
    error, tensors, grows = session.error.address, Words(session.tensors), counter(code)
    fail_if(given.equals(0), error, "the state is NULL; make one for this session")
    fail_if(state.session.differs(address), error, "the state is not this session's; make one")
    pass_on(call(code, ATTACH, address, Purpose.RUN_STATE, inputs, outputs))
    with Model(session.model).pairs.each() as (position, pair):
        current = _side(state, position, pair, is_next=False)
        with code.when(state.started.equals(0)):
            _start(code, session, state, pair, current)
        tensors[pair.input] = current.address
        tensors[pair.output] = _side(state, position, pair, is_next=True).address
        grows.set(pair.axis.differs(OPEN).select(1, grows.get()))
    session.own(Hidden.LENGTH).value = state.length + 1
    status = call(code, CALL, address, Purpose.RUN_STATE, runs)
    with code.when(status.differs(0) | runs.equals(0)):
        call(code, CLEAR_UNUSED_ROWS, given)
        libc.leave(code, status)
    with code.when(grows.get() > 0):
        length = Words(session.own(Hidden.NEW_LENGTH).data)[0]
        message = (
            "%ld rows are more than the state's capacity, %ld; truncate it, or make a larger one"
        )
        with libc.failing(length > state.capacity, error, message, length, state.capacity):
            call(code, CLEAR_UNUSED_ROWS, given)
        state.length = length
    state.started, state.parity = 1, state.parity ^ 1
    count_run(session)
    return word(code, 0)
