"""The native side of the thread pool: sharing out a kernel's units, and the workers' loop.

Each thread has a word that holds (members, back, front): how many threads may take part in
the job, and what nobody has claimed of this thread's share of the chunks. The owner claims from the
front, so it meets the data that it wrote in the kernel before and the weights that it has just
prefetched. Threads that have run out claim from the back. The job is read only after a claim, and
cannot change until the claimed chunks are counted done. So a thread that wakes late either claims
chunks of the present job or none.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from benday.cpu.codegen.builder import Code, Routine
from benday.cpu.codegen.values import Value
from benday.cpu.driver.abi import Shared
from benday.cpu.driver.atomics import Words, call_kernel, counter, nanoseconds, pointer, relax
from benday.ir.types import INT32, INT64

_FIELD = 20
_MASK = (1 << _FIELD) - 1
CHUNK_WORK = 4000
CHUNKS_PER_THREAD = 32
_SPINS_PER_YIELD = 128
_SPINS_BEFORE_CALLER_YIELDS = 2048
_PATIENCE_IN_A_RUN, _PATIENCE_BETWEEN_RUNS = 20_000_000, 500_000
"""Nanoseconds without work after which a worker sleeps."""


def _claims(owner: Value) -> Value:
    return owner * 16 + Shared.CLAIMS


def _is_open(claims: Value, thread: Value) -> Value:
    return ((claims & _MASK) < (claims >> _FIELD & _MASK)) & (thread < claims >> 2 * _FIELD)


def take(code: Code, pool: Words) -> Value:
    """Whether the pool was free, and is now the caller's."""
    taken = pool.swap(Shared.HELD, 0, 1)
    with code.when(taken):
        pool[Shared.TENURE] = pool[Shared.TENURE] + 1
        code.call("fegetenv", pointer(pool.at(Shared.ENVIRONMENT)), returns=INT32)
    return taken


def _follow_caller(code: Code, pool: Words, thread: Value) -> None:
    """Whether subnormal numbers are flushed, and how results round, is each thread's own state."""
    own, tenure = _claims(thread) + 1, pool[Shared.TENURE]
    with code.when((thread > 0) & pool[own].differs(tenure)):
        pool[own] = tenure
        code.call("fesetenv", pointer(pool.at(Shared.ENVIRONMENT)), returns=INT32)


def _run_chunks(code: Code, pool: Words, thread: Value, first: Value, last: Value) -> None:
    _follow_caller(code, pool, thread)
    failure = Words.on_stack(code, 3)
    failure[0] = 0
    units, chunks = pool[Shared.UNITS], pool[Shared.CHUNKS]
    start, stop = (pool[Shared.FIRST] + chunk * units / chunks for chunk in (first, last))
    scratch = pool[Shared.SCRATCH] + thread * pool[Shared.SCRATCH_BYTES]
    call_kernel(
        pool[Shared.FUNCTION], pool[Shared.ARGUMENTS], start, stop, scratch, failure.address
    )
    with code.when(failure[0].differs(0)):
        record = Words(pool[Shared.FAILURE])
        with code.when(record.swap(0, 0, failure[0])):
            record[1], record[2] = failure[1], failure[2]


def _help(code: Code, address: Value, thread: Value, members: Value) -> None:
    """Run chunks until none is left: the thread's own, then the others'."""
    pool, done = Words(address), counter(code)
    with code.loop(members) as turn:
        owner, own = thread + code.index(turn), code.index(turn).equals(0)
        place, claims = _claims((owner < members).select(owner, owner - members)), counter(code)

        def any_left() -> Value:
            claims.set(pool.acquire(place))
            return _is_open(claims.get(), thread)

        with code.repeat(any_left):
            seen = claims.get()
            front, back = seen & _MASK, seen >> _FIELD & _MASK
            # Large bites at first keep claims few, and small ones at the end keep the balance.
            count = (back - front >> 1).maximum(1)
            rest = own.select(seen + count, seen - (count << _FIELD))
            with code.when(pool.swap(place, seen, rest)):
                first = own.select(front, back - count)
                _run_chunks(code, pool, thread, first, first + count)
                done.set(done.get() + count)
    with code.when(done.get() > 0):
        pool.add(Shared.DONE, done.get())


HELP = Routine("benday_help", (INT64,) * 3, _help)


@contextlib.contextmanager
def _locked(code: Code, pool: Words) -> Iterator[None]:
    code.call("pthread_mutex_lock", pointer(pool.at(Shared.MUTEX)), returns=INT32)
    yield
    code.call("pthread_mutex_unlock", pointer(pool.at(Shared.MUTEX)), returns=INT32)


def wake_all(code: Code, pool: Words) -> None:
    """Those that are still marked as asleep go back to sleep, unless the pool is closing."""
    with _locked(code, pool):
        code.call("pthread_cond_broadcast", pointer(pool.at(Shared.CONDITION)), returns=INT32)


def share(code: Code, pool: Words, threads: Value, work: Value, wake: Value) -> None:
    """Run the job that the caller has described in `pool`, all but its number of chunks."""
    most = (work / CHUNK_WORK).minimum(threads * CHUNKS_PER_THREAD).minimum(pool[Shared.UNITS])
    members = threads.minimum(most)
    # Unless a chunk is one unit, equal shares are worth more than a few extra chunks.
    chunks = most.equals(pool[Shared.UNITS]).select(most, most / members * members)
    pool[Shared.CHUNKS], pool[Shared.DONE] = chunks, 0
    with code.loop(members) as turn:
        owner = code.index(turn)
        front, back = (chunks * (owner + side) / members for side in (0, 1))
        pool.release(_claims(owner), members << 2 * _FIELD | back << _FIELD | front)
    woken = counter(code)
    with code.when(wake), code.loop(members, 1) as turn:
        asleep = code.index(turn) + Shared.ASLEEP
        with code.when(pool.acquire(asleep).equals(1)), code.when(pool.swap(asleep, 1, 0)):
            woken.set(code.constant(1, INT64))
    with code.when(woken.get() > 0):
        wake_all(code, pool)
    code.call(HELP.name, pool.address, 0, members)
    spins = counter(code)
    with code.repeat(lambda: pool.acquire(Shared.DONE) < chunks):
        relax(code)
        spins.set(spins.get() + 1)
        with code.when(spins.get() > _SPINS_BEFORE_CALLER_YIELDS):
            code.call("sched_yield", returns=INT32)


def _work(code: Code, address: Value, thread: Value) -> None:
    """A worker's whole life. Python's pool never closes, so its workers never need the GIL."""
    pool, spins, idle_since = Words(address), counter(code), counter(code)
    with code.repeat(lambda: pool.acquire(Shared.CLOSING).equals(0)):
        claims = pool.acquire(_claims(thread))
        with code.when(_is_open(claims, thread)):
            code.call(HELP.name, address, thread, claims >> 2 * _FIELD)
            spins.set(code.constant(0, INT64))
        relax(code)
        spins.set(spins.get() + 1)
        with code.when((spins.get() & _SPINS_PER_YIELD - 1).equals(0)):
            code.call("sched_yield", returns=INT32)
            now = nanoseconds(code)
            idle_since.set(spins.get().equals(_SPINS_PER_YIELD).select(now, idle_since.get()))
            running = pool.acquire(Shared.HELD).differs(0)
            patience = running.select(
                code.constant(_PATIENCE_IN_A_RUN, INT64), _PATIENCE_BETWEEN_RUNS
            )
            with code.when(now - idle_since.get() > patience):
                _sleep(code, pool, thread)
                spins.set(code.constant(0, INT64))


def _sleep(code: Code, pool: Words, thread: Value) -> None:
    asleep, places = thread + Shared.ASLEEP, (Shared.CONDITION, Shared.MUTEX)
    with _locked(code, pool):
        pool.release(asleep, 1)
        with code.repeat(lambda: pool.acquire(asleep) > pool.acquire(Shared.CLOSING)):
            code.call("pthread_cond_wait", *(pointer(pool.at(x)) for x in places), returns=INT32)


WORK = Routine("benday_work", (INT64,) * 2, _work, (HELP,))


def _prepare(code: Code, address: Value) -> None:
    """For a pool whose words are all zero."""
    for name, place in (("mutex", Shared.MUTEX), ("cond", Shared.CONDITION)):
        default = pointer(code.constant(0, INT64))
        code.call(f"pthread_{name}_init", pointer(Words(address).at(place)), default, returns=INT32)


PREPARE = Routine("benday_prepare", (INT64,), _prepare)
