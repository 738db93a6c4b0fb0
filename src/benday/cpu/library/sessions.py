"""Opening and closing a library's session: its weights file, its memory and its threads."""

from __future__ import annotations

import os

from benday.cpu.codegen.builder import Code
from benday.cpu.codegen.values import Value
from benday.cpu.driver.abi import MOST_THREADS, Shared
from benday.cpu.driver.atomics import Words, counter, word
from benday.cpu.driver.workers import PREPARE, WORK, wake_all
from benday.cpu.library import libc
from benday.cpu.library.abi import Hidden, Model, Session
from benday.cpu.library.libc import call, fail_if, failing, routine
from benday.ir.types import INT32
from benday.memory.weights_file import HEADER_WORDS, Place

_PAGE = 4096
_WORDS_OF_A_CPU_SET = 16


def file_bytes(model: Model) -> Value:
    return model.header[Place.SIZE]


@routine()
def MAP_FILE(code: Code, described: Value, path: Value, error: Value, result: Value) -> Value:
    model, header = Model(described), Words.on_stack(code, HEADER_WORDS)
    fail_if(path.equals(0), error, "the path of the weights is NULL")
    file = call(code, "open", path, libc.TO_READ, returns=INT32)
    with code.when(file < 0):
        fail_if(
            file < 0, error, "cannot open '%s': %s; check the path", path, libc.system_error(code)
        )
    libc.zero(header.address, word(code, 8 * HEADER_WORDS))
    call(code, "pread", file, header.address, 8 * HEADER_WORDS, 0)
    size = call(code, "lseek", file, 0, os.SEEK_END)
    mapped = call(code, "mmap", 0, file_bytes(model), libc.PROT_READ, libc.MAP_PRIVATE, file, 0)
    cause = libc.system_error(code)
    call(code, "close", file, returns=INT32)

    def differs(place: int, words: int = 1) -> Value:
        operands = header.at(place), model.header.at(place), 8 * words
        return call(code, "memcmp", *operands, returns=INT32).differs(0)

    mend = "; give the file that was exported with it, or one that it has saved"
    versions = header[Place.VERSION], model.header[Place.VERSION]
    is_whole = size >= 8 * HEADER_WORDS
    for condition, message, numbers in (
        (differs(Place.MAGIC, 2), "is no weights file of this library" + mend, ()),
        (
            is_whole & differs(Place.VERSION),
            "has version %ld, but this library reads %ld" + mend,
            versions,
        ),
        (
            is_whole & differs(Place.IDENTITY, 2),
            "is for another model than this library's" + mend,
            (),
        ),
        (
            size.differs(file_bytes(model)),
            "has %ld bytes, not %ld: it is cut short or damaged; copy it again",
            (size, file_bytes(model)),
        ),
        (mapped.equals(-1), "cannot be mapped: %s", (cause,)),
    ):
        with failing(condition, error, f"'%s' {message}", path, *numbers):
            with code.when(mapped.differs(-1)):
                call(code, "munmap", mapped, file_bytes(model), returns=INT32)
    libc.ask_for_huge_pages(mapped, file_bytes(model))
    Words(result)[0] = mapped
    return word(code, 0)


@routine(WORK)
def WORKER(code: Code, arguments: Value) -> Value:
    code.call(WORK.name, Words(arguments)[0], Words(arguments)[1])
    return word(code, 0)


def _usable_cpus(code: Code) -> Value:
    allowed, count = Words.on_stack(code, _WORDS_OF_A_CPU_SET), counter(code)
    status = call(
        code, "sched_getaffinity", 0, 8 * _WORDS_OF_A_CPU_SET, allowed.address, returns=INT32
    )
    with code.when(status.equals(0)), code.loop(_WORDS_OF_A_CPU_SET) as turn:
        count.set(count.get() + allowed[code.index(turn)].intrinsic("ctpop"))
    return count.get().maximum(1)


def _start_workers(code: Code, session: Session, threads: Value) -> None:
    """As many as the system allows."""
    code.call(PREPARE.name, session.pool.address)
    wanted = (threads > 0).select(threads, _usable_cpus(code)).minimum(MOST_THREADS)
    session.threads, session.process = 1, call(code, "getpid", returns=INT32)
    with code.loop(wanted, 1):
        worker, start = (
            Words(session.workers.at(session.threads * 3)),
            libc.function_address(code, WORKER.name),
        )
        worker[1], worker[2] = session.pool.address, session.threads
        status = call(code, "pthread_create", worker.address, 0, start, worker.at(1), returns=INT32)
        session.threads = status.equals(0).select(session.threads + 1, session.threads)


@routine(MAP_FILE, WORKER, PREPARE)
def OPEN(
    code: Code, described: Value, path: Value, threads: Value, error: Value, result: Value
) -> Value:
    """The caller then enters the routines' addresses."""
    model = Model(described)
    libc.pass_on(call(code, MAP_FILE, described, path, error, result))
    file, variable_bytes = Words(result)[0], file_bytes(model) - model.variables_start
    words = {
        "variables": variable_bytes + 7 >> 3,
        "addresses": model.routines + model.weights.count + model.variables.count + 1,
        "tensors": model.tensors,
        "registers": model.registers,
        "values": model.formulas,
        "offsets": model.buffers + 1,
        "ends": model.buffers,
        "table": model.table * 2,
        "ports": model.tensors,
    }
    first = -(-8 * Session.words // _PAGE) * _PAGE
    size = sum(words.values(), word(code, 0)) * 8 + first
    session = Session(libc.zeroed_pages(size))
    with failing(
        session.address.equals(0), error, "the system refused %ld MiB of memory", size >> 20
    ):
        call(code, "munmap", file, file_bytes(model), returns=INT32)
    session.model, session.size, session.file, part = described, size, file, session.address + first
    for name, count in words.items():
        setattr(session, name, part)
        part += count * 8
    with code.when(variable_bytes > 0):
        libc.ask_for_huge_pages(session.variables, variable_bytes)
        libc.copy(session.variables, file + model.variables_start, variable_bytes)
    addresses = Words(Words(session.addresses).at(model.routines + 1))
    with model.weights.each() as (position, offset):
        addresses[position] = file + offset
    with model.variables.each() as (position, offset):
        addresses[model.weights.count + position] = variable(session, offset)
    _hide_tensors(code, session, model)
    call(code, "pthread_mutex_init", session.mutex.address, 0, returns=INT32)
    _start_workers(code, session, threads)
    Words(result)[0] = session.address
    return word(code, 0)


def variable(session: Session, offset: Value) -> Value:
    """Its address, by its offset in the file."""
    return session.variables + offset - Model(session.model).variables_start


def _hide_tensors(code: Code, session: Session, model: Model) -> None:
    first = {Hidden.DRAW: model.draw, Hidden.SEED: model.seed, Hidden.SCALE: model.scale}
    for which in Hidden:
        tensor = session.own(which)
        Words(session.tensors)[which] = tensor.address
        tensor.data = tensor.fields["value"].place(tensor)
        tensor.value = first.get(which, int(which is Hidden.EVALUATION))
    with code.when(model.seeded.equals(0)):
        call(code, "getentropy", session.own(Hidden.SEED).data, 8, returns=INT32)


@routine()
def CLOSE(code: Code, address: Value) -> Value:
    session = Session(address)
    # A forked child has none of the workers.
    with code.when(session.process.equals(call(code, "getpid", returns=INT32))):
        session.pool.release(Shared.CLOSING, 1)
        wake_all(code, session.pool)
        with code.loop(session.threads, 1) as number:
            call(code, "pthread_join", session.workers[code.index(number) * 3], 0, returns=INT32)
    for which in Hidden:
        libc.release(session.own(which))
    call(code, "munmap", session.file, file_bytes(Model(session.model)), returns=INT32)
    return call(code, "munmap", address, session.size, returns=INT32)
