"""The native function that runs any program, by walking its table (see `abi`)."""

from __future__ import annotations

from benday.cpu.codegen.builder import Code, Routine
from benday.cpu.codegen.values import BYTE, POINTER, Value
from benday.cpu.driver.abi import (
    PARALLEL_WORK,
    Header,
    Opcode,
    Shared,
    Slot,
    Status,
    Workspace,
)
from benday.cpu.driver.atomics import Words, call_kernel, counter, nanoseconds, pointer, read, word
from benday.cpu.driver.workers import HELP, PREPARE, WORK, share, take
from benday.ir.types import INT32, INT64
from benday.memory.arena import GUARD_BYTE, GUARD_BYTES

_RUNNING = -1
_NANOSECONDS_PER_PAUSE = 50_000_000
_STEP_WORK = 50
_WORK_PER_LOOK_AT_CLOCK = 1_000_000
_WORK_PER_PORTION = 400_000_000
"""A longer kernel runs a portion at a time, so that the driver can pause inside it."""
_WORK_BEFORE_WAKING = 100_000
"""A shorter run is over before a sleeping worker could join it."""


class _Driver:
    """drive(table, workspace, begins) gives a `Status`. Unless it `begins`, it ends a pause.

    The caller has put the addresses of the inputs and outputs in their slots.
    """

    def __init__(self, code: Code, table: Value, workspace: Value, begins: Value) -> None:
        self.code, self.table, self.workspace = code, Words(table), Words(workspace)
        self.slots, self.pool = Words(self.workspace.at(Workspace.SLOTS)), Words(self[Header.POOL])
        with code.when(begins.differs(0)):
            self.begin()
        self.position = counter(code, self.workspace[Workspace.POSITION])
        self.unit = counter(code, self.workspace[Workspace.UNIT])
        self.status, self.holds_pool = counter(code, _RUNNING), counter(code)
        self.spent, self.next_look = counter(code), counter(code, _WORK_PER_LOOK_AT_CLOCK)
        self.deadline = counter(code)

    def __getitem__(self, entry: Value | int) -> Value:
        return self.table[entry * 2]

    def address(self, entry: Value) -> Value:
        return self[entry] + self.slots[self.table[entry * 2 + 1]]

    def begin(self) -> None:
        self.workspace[Workspace.POSITION] = len(Header)
        self.workspace[Workspace.UNIT] = self.workspace[Workspace.FAILURE] = 0
        self.slots[Slot.ZERO] = 0
        self.slots[Slot.ARENA] = self.workspace.address + self[Header.ARENA]

    def run(self) -> Value:
        code = self.code
        with code.repeat(lambda: self.status.get().equals(_RUNNING)):
            step = self.position.get()
            action, end = self[step], step + self[step + 1]
            self.position.set(end)
            for each in Opcode:
                with code.when(action.equals(each)):
                    getattr(self, each.name.lower())(step + 2, end)
            self.spent.set(self.spent.get() + _STEP_WORK)
            with code.when(self.spent.get() > self.next_look.get()):
                self.pause_if_due()
        with code.when(self.holds_pool.get().differs(0)):
            self.pool.release(Shared.HELD, 0)
        self.workspace[Workspace.POSITION] = self.position.get()
        self.workspace[Workspace.UNIT] = self.unit.get()
        return self.status.get()

    def pause_if_due(self) -> None:
        now, deadline = nanoseconds(self.code), self.deadline
        self.next_look.set(self.spent.get() + _WORK_PER_LOOK_AT_CLOCK)
        deadline.set(deadline.get().equals(0).select(now + _NANOSECONDS_PER_PAUSE, deadline.get()))
        position, commit = self.position.get(), self[Header.COMMIT]
        harmless = (position < commit) | (position.equals(commit) & self.unit.get().equals(0))
        with self.code.when(harmless & (now > deadline.get()) & self.status.get().equals(_RUNNING)):
            self.status.set(word(self.code, Status.PAUSED))

    def launch(self, at: Value, end: Value) -> None:
        code, workspace = self.code, self.workspace
        number, function, units, work = (self[at + field] for field in range(4))
        arguments = Words(workspace.address + self[Header.ARGUMENTS])
        with code.loop(end - at - 4) as turn:
            arguments[code.index(turn)] = self.address(at + 4 + code.index(turn))
        first, last, threads = self.unit.get(), counter(code, units), self[Header.THREADS]
        with code.when((work > _WORK_PER_PORTION) & (units > 0)):
            portion = (units / (work / _WORK_PER_PORTION) / threads + 1) * threads
            last.set((first + portion).minimum(units))
        timers, started = Words(self[Header.TIMERS]), counter(code)
        with code.when(timers.address.differs(0)):
            started.set(nanoseconds(code))
        self.spent.set(self.spent.get() + work.minimum(_WORK_PER_PORTION))
        self.run_units(function, arguments.address, first, last.get(), work)
        finished = last.get() >= units
        with code.when(timers.address.differs(0)):
            timers[number * 2] = timers[number * 2] + nanoseconds(code) - started.get()
            timers[number * 2 + 1] = timers[number * 2 + 1] + finished.to(INT64)
        self.unit.set(finished.select(0, last.get()))
        self.position.set(finished.select(end, at - 2))
        with code.when(workspace[Workspace.FAILURE].differs(0)):
            self.fail(Status.FAILED, number)

    def run_units(
        self, function: Value, arguments: Value, first: Value, last: Value, work: Value
    ) -> None:
        code, pool, threads = self.code, self.pool, self[Header.THREADS]
        scratch = self.workspace.address + self[Header.SCRATCH]
        failure = self.workspace.at(Workspace.FAILURE)
        worthwhile = (work >= PARALLEL_WORK) & (last - first > 1) & (threads > 1)
        with code.when(worthwhile & self.holds_pool.get().equals(0)):
            self.holds_pool.set(take(code, pool).to(INT64))
        together = worthwhile & self.holds_pool.get().differs(0)
        with code.when(together):
            pool[Shared.FUNCTION], pool[Shared.ARGUMENTS] = function, arguments
            pool[Shared.FIRST], pool[Shared.UNITS] = first, last - first
            pool[Shared.SCRATCH], pool[Shared.FAILURE] = scratch, failure
            pool[Shared.SCRATCH_BYTES] = self[Header.SCRATCH_BYTES]
            share(code, pool, threads, work, self.spent.get() > _WORK_BEFORE_WAKING)
        with code.when(~together & (first < last)):
            call_kernel(function, arguments, first, last, scratch, failure)

    def next(self, at: Value, end: Value) -> None:
        code, count = self.code, Words(self.address(at + 1))
        limit, reverse, before = self[at + 4], self[at + 5].differs(0), count[0]
        trips = read(self.address(at + 2), INT64).minimum(limit).maximum(0)
        count[0] = trip = reverse.select((before < 0).select(trips, before) - 1, before + 1)
        going = (trip >= 0) & (trip < trips) & read(self.address(at + 3), BYTE).differs(0)
        self.position.set(going.select(end, self[at]))
        row, unwritten = counter(code, at + 6), reverse.select(trips, trip)
        with code.repeat(lambda: row.get() < end):
            stack, size = self.address(row.get() + 1), self[row.get() + 2]
            self.slots[self[row.get()]] = stack + trip * size
            with code.when(~going):
                self.set_bytes(stack + unwritten * size, (limit - unwritten) * size, word(code, 0))
            row.set(row.get() + 3)

    def branch(self, at: Value, end: Value) -> None:
        self.position.set(read(self.address(at + 1), BYTE).differs(0).select(end, self[at]))

    def jump(self, at: Value, end: Value) -> None:
        self.position.set(self[at])

    def fill(self, at: Value, end: Value) -> None:
        self.set_bytes(self.address(at), self[at + 1], self[at + 2])

    def check(self, at: Value, end: Value) -> None:
        with self.code.loop(GUARD_BYTES) as turn:
            found = read(self.address(at + 1) + self.code.index(turn), BYTE)
            with self.code.when(found.differs(GUARD_BYTE)):
                self.fail(Status.OVERRUN, self[at])

    def stop(self, at: Value, end: Value) -> None:
        self.status.set(word(self.code, Status.DONE))

    def fail(self, status: Status, culprit: Value) -> None:
        self.workspace[Workspace.CULPRIT] = culprit
        self.status.set(word(self.code, status))

    def set_bytes(self, address: Value, size: Value, byte: Value) -> None:
        self.code.call("memset", pointer(address), byte.to(INT32), size, returns=POINTER)


DRIVE = Routine(
    "benday_drive",
    (INT64,) * 3,
    lambda *given: _Driver(*given).run(),
    (HELP, WORK, PREPARE),
    INT64,
)


def _drive_arrays(code: Code, table: Value, workspace: Value, arrays: Value) -> Value:
    """`arrays` is the address of a Python tuple of the inputs and outputs, or 0 after a pause.

    Reading their data pointers here costs a hundredth of asking NumPy for them.
    """
    slots = Words(Words(workspace).at(Workspace.SLOTS + Slot.ARRAYS))
    with code.when(arrays.differs(0)), code.loop(Words(table)[2 * Header.ARRAYS]) as turn:
        array = Words(arrays + tuple.__basicsize__)[code.index(turn)]
        # NumPy's binary interface fixes the data pointer as an array's first field.
        slots[code.index(turn)] = read(array + object.__basicsize__, INT64)
    return code.call(DRIVE.name, table, workspace, arrays, returns=INT64)


DRIVE_ARRAYS = Routine("benday_drive_arrays", (INT64,) * 3, _drive_arrays, (DRIVE,), INT64)
