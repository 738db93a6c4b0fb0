"""One run: the host follows a program's instructions, and queues work on a stream."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import numpy as np

from benday import stopping
from benday.cuda import code
from benday.cuda.binding import FAILURE_BYTES, MAILBOX_BYTES, BoundCode
from benday.errors import Error
from benday.memory.arena import GUARD_BYTE, GUARD_BYTES

if TYPE_CHECKING:
    from benday.cuda.linking import LinkedCode
    from benday.cuda.memory import Workspace
    from benday.ir.types import Array, Bytes
    from benday.memory.executable import Executable


class Execution:
    """The host waits for the device only where it needs a value, and then looks for a failure."""

    def __init__(
        self, executable: Executable, bound: BoundCode, linked: LinkedCode, workspace: Workspace
    ) -> None:
        self._executable, self._linked, self._timers = executable, linked, bound.timers
        self._code: code.CudaCode = executable.code
        self._stream, self._words = workspace.stream, linked.words
        self._failure = workspace.block.address + bound.failure
        self._record = workspace.pinned[bound.failure : bound.failure + FAILURE_BYTES]
        self._mailbox = workspace.pinned[bound.mirrored : bound.mirrored + MAILBOX_BYTES]
        self._trips: dict[int, int] = {}
        """By the position of its start, the trip that each loop is in."""

    def run(self) -> None:
        position = self._follow(0, self._code.commit)
        if position < len(self._code.instructions):
            with stopping.signals_held():
                self._follow(position, None)

    def _follow(self, position: int, commit: int | None) -> int:
        """Go on to the end, or to the first instruction or graph that may write a variable."""
        instructions, stretches = self._code.instructions, self._code.stretches
        while position < len(instructions):
            if commit is not None:
                if position >= commit:
                    break
                stopping.check()
            end = stretches.get(position) if self._timers is None else None
            if end and commit is not None and commit < end and self._linked.has_reached(position):
                break
            if end and (graph := self._linked.graph(position)):
                self._stream.replay(graph)
                position = end
            else:
                position = self._obey(position, instructions[position])
        return position

    def _obey(self, position: int, instruction: code.Instruction) -> int:
        """Gives the position of the next instruction."""
        match instruction:
            case code.Run():
                self._launch(instruction)
            case code.Fill(address, size, byte):
                self._stream.fill(self[address], self[size], byte)
            case code.Guard(address, owner):
                if (self._read((address, GUARD_BYTES)) != GUARD_BYTE).any():
                    raise AssertionError(f"the guard zone after {owner} was overwritten")
            case code.HostCall():
                self._call_host(instruction)
            case code.Enter():
                return self._next_trip(position, None)
            case code.Again(start):
                return self._next_trip(start, self._trips[start])
            case code.Branch(condition, otherwise):
                return position + 1 if self._read((condition, 1))[0] else otherwise
            case code.Jump(to):
                return to
        return position + 1

    def __getitem__(self, word: int) -> int:
        return int(self._words[word])

    def _launch(self, run: code.Run) -> None:
        dispatch = self._linked.dispatch(run)
        if self._timers is not None:
            nanoseconds = self._stream.time(dispatch) if dispatch.blocks > 0 else 0
            self._timers[run.kernel] += nanoseconds, run.is_first
        elif dispatch.blocks > 0:
            self._stream.launch(dispatch)

    def _read(self, *places: tuple[int, int]) -> Bytes:
        """The bytes at these words' addresses, side by side."""
        end = 0
        for word, size in places:
            self._stream.download(self._mailbox[end : end + size], self[word])
            end += size
        self._wait()
        return self._mailbox[:end]

    def _wait(self) -> None:
        self._stream.download(self._record, self._failure)
        self._stream.wait()
        self.raise_failure()

    def raise_failure(self) -> None:
        """The failure record must have been fetched."""
        step, check, index, extent = self._record.view(np.int64).tolist()
        if step:
            raise self._executable.kernels[step - 1].checks[check].error(index, extent)

    def _next_trip(self, start: int, last: int | None) -> int:
        loop, stream = self._code.instructions[start], self._stream
        assert isinstance(loop, code.Enter)
        rows = [(self[x.address], self[x.stack], self[x.size]) for x in loop.rows]
        for address, stack, size in rows if last is not None else ():
            stream.copy(stack + (last or 0) * size, address, size)
        tested, limit = self._read((loop.trips, 8), (loop.condition, 1)), self[loop.limit]
        trips = max(min(int(tested[:8].view(np.int64)[0]), limit), 0)
        first, step = (trips - 1, -1) if loop.reverse else (0, 1)
        self._trips[start] = trip = first if last is None else last + step
        # `_read` has waited for the last upload from here, and reads into other bytes.
        sent = self._mailbox[-8:]
        sent.view(np.int64)[0] = trip
        stream.upload(self[loop.trip], sent)
        if tested[8] and 0 <= trip < trips:
            return start + 1
        unwritten = trips if loop.reverse else trip
        for _, stack, size in rows:
            stream.fill(stack + unwritten * size, (limit - unwritten) * size, 0)
        return loop.end + 1

    def _call_host(self, call: code.HostCall) -> None:
        started = time.perf_counter_ns()
        fetched = list(map(self._fetch, call.tensors))
        self._wait()
        *operands, result = (array for array, _, _ in fetched)
        try:
            result[...] = call.invocation(operands, result.dtype, result.shape)
        except Error as error:
            error.message = self._executable.kernels[call.kernel].checks[0].place + error.message
            raise
        _, address, data = fetched[-1]
        self._stream.upload(address, data)
        self._stream.wait()
        if self._timers is not None:
            self._timers[call.kernel] += time.perf_counter_ns() - started, 1

    def _fetch(self, tensor: code.Operand) -> tuple[Array, int, Bytes]:
        """A view of the bytes from a tensor's lowest element to its highest, and their address."""
        dtype, shape = tensor.dtype, self._words[tensor.shape]
        if not shape.all():
            return np.empty(shape.tolist(), dtype), 0, np.empty(0, np.uint8)
        strides = self._words[tensor.strides] * dtype.itemsize
        reaches = (shape - 1) * strides
        lowest, highest = int(reaches[reaches < 0].sum()), int(reaches[reaches > 0].sum())
        data = np.empty(highest - lowest + dtype.itemsize, np.uint8)
        address = self[tensor.address] + lowest
        self._stream.download(data, address)
        return np.ndarray(shape.tolist(), dtype, data, -lowest, strides.tolist()), address, data
