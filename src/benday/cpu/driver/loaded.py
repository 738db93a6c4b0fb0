"""A program in this process: linking its table, filling it in for some shapes, and running it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from benday import machine, stopping
from benday.cpu import jit
from benday.cpu.blocks import LARGE, HostBlock, Recycler, allocate
from benday.cpu.driver import callbacks
from benday.cpu.driver.abi import PARALLEL_WORK, Header, Status, Workspace, workspace_layout
from benday.cpu.driver.pool import the_pool
from benday.device import Patch
from benday.memory.arena import DEAD_BYTE, GUARD_BYTE, GUARD_BYTES, aligned

if TYPE_CHECKING:
    from benday.ir.types import Array, DType
    from benday.memory.executable import Executable, Footprint
    from benday.memory.formulas import Formula

_NUMPY_ALIGNMENT = 16
"""That of fresh outputs, which is all that kernels may rely on."""


class NativeCode(NamedTuple):
    """The CPU's `Executable.code`."""

    routines: list[str]
    objects: dict[str, bytes]
    driver: dict[str, bytes]
    table: Array
    """The driver's entries. `formula_of`, `buffer_of` and `address_of` each add to their values."""
    formula_of: Array
    buffer_of: Array
    """An arena buffer's number plus one, or 0."""
    address_of: Array
    """A position plus one among the routines, the weights and the variables in turn, or 0."""
    slots: int
    most_arguments: int
    scratches: list[Formula]
    works: list[Formula]


class BoundTable:
    """A linked table, with the numbers for one set of shapes."""

    def __init__(self, code: NativeCode, linked: Array, footprint: Footprint, threads: int) -> None:
        values, self.outputs = footprint.values, footprint.outputs
        self.is_serial = max(values[formula] for formula in code.works) < PARALLEL_WORK
        self.threads = 1 if self.is_serial else threads
        scratch = max(values[formula] for formula in code.scratches)
        layout = workspace_layout(code.slots, code.most_arguments, scratch, self.threads, aligned)
        arena = layout[Header.ARENA]
        footprint.require_room(machine.machine_memory(), arena)
        self.workspace_bytes = arena + footprint.arena_bytes
        self.has_large_output = any(size >= LARGE for _, _, size in self.outputs)

        self.table = linked.copy()
        self.address: int = self.table.ctypes.data
        words = self.table[:, 0]
        words += np.array(values, np.int64)[code.formula_of]
        words += np.array([0, *footprint.offsets], np.int64)[code.buffer_of]
        for field, value in layout.items():
            words[field] = value


class LoadedProgram:
    """The CPU's `device.Loaded`. A session's programs share `workspaces` and `outputs`."""

    def __init__(
        self,
        executable: Executable,
        held: Sequence[HostBlock],
        workspaces: list[HostBlock],
        outputs: Recycler,
    ) -> None:
        self._executable, self._held = executable, held
        self._workspaces, self._outputs = workspaces, outputs
        self._code: NativeCode = executable.code
        self._pool, self._library = the_pool(self._code.driver), jit.Library(self._code.objects)
        routines = [self._library[name] for name in self._code.routines]
        addresses = np.array([0, *routines, *(block.address for block in held)], np.int64)
        self._table = self._code.table.copy()
        self._table[:, 0] += addresses[self._code.address_of]
        self._table[Header.POOL, 0] = self._pool.address

    def bind(self, footprint: Footprint, threads: int) -> BoundTable:
        return BoundTable(self._code, self._table, footprint, threads)

    def patch(self, arguments: BoundTable, formulas: Sequence[int], values: Sequence[int]) -> Patch:
        """`formulas` are in ascending order."""
        code, words = self._code, arguments.table[:, 0]
        places = np.flatnonzero(np.isin(code.formula_of, formulas))
        which = np.searchsorted(formulas, code.formula_of[places])
        rest = words[places] - np.array(values, np.int64)[which]

        def apply(new: Sequence[int]) -> None:
            words[places] = rest + np.array(new, np.int64)[which]

        limits = dict.fromkeys(code.works if arguments.is_serial else (), PARALLEL_WORK - 1)
        for formula in code.scratches:
            limits[formula] = min(int(words[Header.SCRATCH_BYTES]), limits.get(formula, 2**63))
        return Patch(apply, limits)

    def timed(self, arguments: BoundTable, timers: Array) -> BoundTable:
        timed = copy.copy(arguments)
        timed.table = arguments.table.copy()
        timed.table[Header.TIMERS, 0] = timers.ctypes.data
        timed.address = timed.table.ctypes.data
        return timed

    def run(
        self,
        arguments: BoundTable,
        inputs: Sequence[Array],
        offered: Mapping[int, Array] | None = None,
    ) -> list[Array]:
        pool, free = self._pool, self._workspaces
        if arguments.threads > pool.threads:
            pool.grow(arguments.threads)
        try:
            workspace = free.pop()
        except IndexError:
            workspace = HostBlock(allocate(arguments.workspace_bytes))
        if workspace.size < arguments.workspace_bytes:
            del workspace
            workspace = HostBlock(allocate(arguments.workspace_bytes * 5 // 4))
        if self._executable.poison:
            return self._run_poisoned(arguments, inputs, workspace)
        if offered or arguments.has_large_output:
            outputs = [
                self._output(offered.get(position) if offered else None, *output)
                for position, output in enumerate(arguments.outputs)
            ]
        else:
            outputs = [np.empty(shape, dtype) for shape, dtype, _ in arguments.outputs]
        both = (*inputs, *outputs)
        status = pool.drive(arguments.address, workspace.address, id(both))
        if status:
            self._finish(status, arguments, workspace)
        free.append(workspace)
        return outputs

    def _output(
        self, offered: Array | None, shape: tuple[int, ...], dtype: DType, size: int
    ) -> Array:
        fits = offered is not None and offered.shape == shape and offered.dtype == dtype
        if offered is not None and fits and offered.ctypes.data % _NUMPY_ALIGNMENT == 0:
            return offered
        return np.empty(shape, dtype) if size < LARGE else self._outputs.empty(shape, dtype, size)

    def _finish(self, status: int, arguments: BoundTable, workspace: HostBlock) -> None:
        # The driver returns now and then, so that Python can raise KeyboardInterrupt.
        while status == Status.PAUSED:
            stopping.check()
            status = self._pool.drive(arguments.address, workspace.address, 0)
        if status == Status.DONE:
            return
        words = workspace.data[: 8 * Workspace.SLOTS].view(np.int64).tolist()
        culprit, number, index, extent = words[Workspace.CULPRIT : Workspace.FAILURE + 3]
        if status == Status.OVERRUN:
            names = [name for name, _ in self._executable.buffers[culprit].tensors]
            raise AssertionError(f"the guard zone after the buffer of {names} was overwritten")
        check = self._executable.kernels[culprit].checks[number - 1]
        if check.message == callbacks.FAILED:
            raise callbacks.failure(index, check.place)
        raise check.error(index, extent)

    def _run_poisoned(
        self, arguments: BoundTable, inputs: Sequence[Array], workspace: HostBlock
    ) -> list[Array]:
        """Run with each output between guard zones, and all unwritten memory full of NaNs."""
        workspace.data[: arguments.workspace_bytes] = DEAD_BYTE
        rooms, outputs = [], []
        for shape, dtype, size in arguments.outputs:
            rooms.append(np.full(size + 2 * GUARD_BYTES, GUARD_BYTE, np.uint8))
            rooms[-1][GUARD_BYTES:-GUARD_BYTES] = DEAD_BYTE
            outputs.append(np.ndarray(shape, dtype, rooms[-1], GUARD_BYTES))
        both = (*inputs, *outputs)
        status = self._pool.drive(arguments.address, workspace.address, id(both))
        self._finish(status, arguments, workspace)
        for position, room in enumerate(rooms):
            if (np.r_[room[:GUARD_BYTES], room[-GUARD_BYTES:]] != GUARD_BYTE).any():
                raise AssertionError(f"a guard zone of output {position} was overwritten")
        self._workspaces.append(workspace)
        return [output.copy() for output in outputs]
