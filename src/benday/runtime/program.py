"""A compiled program: binding it to shapes, running it, and looking into it."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from benday.caching import entries
from benday.cpu import jit
from benday.cpu.driver import callbacks
from benday.cpu.driver.abi import DEAD_BYTE, GUARD_BYTE, GUARD_BYTES, Header, Status, Workspace
from benday.cpu.driver.pool import the_pool
from benday.cpu.executable import Executable
from benday.errors import InputError
from benday.memory.arena import lower_bound
from benday.options import Options
from benday.runtime.binding import Binding, Layout, evaluator, values_for
from benday.runtime.blocks import LARGE, Bytes, allocate
from benday.runtime.feeds import Port, require_fed
from benday.runtime.inspection import Buffer, Kernel, Memory, Timing
from benday.runtime.session_memory import SessionMemory, Weight
from benday.target import Target

if TYPE_CHECKING:
    from benday.ir.graph import Ir, Tensor
    from benday.ir.types import Array
    from benday.memory.plan import Plan
    from benday.memory.weights import WeightInitializer

_PACKED_MEANWHILE = 1 << 23
_KEPT_BINDINGS = 128
_KEPT_TABLE_BYTES = 1 << 21
_NEVER = 2**30
_GARBAGE_BYTES = 1 << 21

_dropped: list[int] = []
"""Roughly the bytes that the graphs of each dead program hold."""


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Python would walk a growing graph again and again: a third of the time for a large one."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        # Of compilations that overlap, the one that found the program's own setting restores it.
        if old != _NEVER:
            gc.set_threshold(young, middle, old)


@without_full_collections()
def compile_program(
    ir: Ir,
    options: Options,
    memory: SessionMemory,
    outputs: Sequence[Tensor] | None = None,
    target: Target | None = None,
) -> Program:
    """The program that computes `outputs`, by default the main graph's."""
    if options.cache:
        # Before the compiler is imported, lest an upgrade meanwhile lend its name to older code.
        entries.code_identity()
    from benday.compiler import prepare
    from benday.cpu import kernels
    from benday.cpu.driver.assemble import assemble
    from benday.cpu.driver.driver import DRIVE

    if sum(_dropped) > _GARBAGE_BYTES:
        # Graphs are cyclic, and Python's collector counts objects, not the weights that they hold.
        _dropped.clear()
        gc.collect()
    target = target or jit.host_target()
    plan = prepare(ir, options, target, outputs)
    executable, initializers, routines = assemble(
        ir, plan, lambda group: kernels.generate(group, target), options.poison
    )
    if not ir.symbols.symbols:
        Layout(executable, evaluator(executable)(executable.example), memory.threads).check()
    memory.declare(ir)
    with _packing_meanwhile(memory, initializers) as weights:
        executable = executable._replace(
            objects=jit.compile_routines(routines, target, on_disk=options.cache),
            driver=jit.compile_routines([DRIVE], jit.host_target(), on_disk=options.cache),
        )
    program = Program(executable, memory, weights or memory.provide(initializers), lambda: plan)
    weakref.finalize(program, _dropped.append, program._weight_bytes + 1024).atexit = False
    return program


@contextlib.contextmanager
def _packing_meanwhile(
    memory: SessionMemory, initializers: Sequence[WeightInitializer]
) -> Iterator[list[Weight]]:
    """Neither NumPy nor LLVM holds the GIL. If the list stays empty, the caller must pack."""
    weights: list[Weight] = []

    def pack() -> None:
        with contextlib.suppress(Exception):
            weights.extend(memory.provide(initializers))

    helper = threading.Thread(target=pack)
    if (
        memory.threads > 1
        and sum(initializer.size for initializer in initializers) > _PACKED_MEANWHILE
    ):
        with contextlib.suppress(RuntimeError):
            helper.start()
    try:
        yield weights
    finally:
        if helper.ident is not None:
            helper.join()


class Program:
    """The compiler's result. Sizes are those of the shapes that it ran or was compiled for last."""

    def __init__(
        self,
        executable: Executable,
        memory: SessionMemory,
        weights: list[Weight],
        plan: Callable[[], Plan],
    ) -> None:
        self._executable, self._memory, self._weights, self._plan = (
            executable,
            memory,
            weights,
            plan,
        )
        self._pool = the_pool(executable.driver)
        self._library = jit.Library(executable.objects)
        self._storages = [memory.storage(name) for name in executable.variables]
        self._derived = [weight for weight in weights if weight.initializer is not None]
        self._uses_variables = bool(self._storages or self._derived)
        held = [*(weight.data for weight in weights), *self._storages]
        self._weight_bytes = sum(array.nbytes for array in held)
        addresses = [0, *(self._library[name] for name in executable.routines)]
        addresses += [array.ctypes.data for array in held]
        self._table = executable.table.copy()
        self._table[:, 0] += np.array(addresses, np.int64)[executable.address_of]
        self._table[Header.POOL, 0] = self._pool.address
        self._evaluate = evaluator(executable)
        self._sized = [n for n, each in enumerate(executable.inputs) if each.holds_sizes]
        self._bindings: dict[Any, Binding] = {}
        self._capacity = max(4, min(_KEPT_BINDINGS, _KEPT_TABLE_BYTES // self._table.nbytes))
        self._latest: Layout | None = None

    def bind(self, arrays: Sequence[Array]) -> Binding | None:
        """What `run` needs for inputs of these shapes, or None if they are not served."""
        key: tuple[Any, ...] = tuple([array.shape for array in arrays])
        if self._sized:
            key += tuple([arrays[position].tobytes() for position in self._sized])
        binding = self._bindings.get(key)
        if binding is None:
            values = values_for(self._executable, self._evaluate, arrays)
            if values is None:
                return None
            binding = Binding(self._executable, values, self._memory.threads, self._table)
            for stale in list(self._bindings)[: 1 - self._capacity]:
                self._bindings.pop(stale, None)
            self._bindings[key] = binding
        self._latest = binding
        return binding

    def run(self, binding: Binding, arrays: Sequence[Array]) -> list[Array]:
        """`arrays` must be dense, aligned, of the inputs' types and the bound shapes."""
        if not self._uses_variables:
            return self._run(binding, arrays)
        with self._memory.lock:
            for weight in self._derived:
                if weight.stale:
                    self._memory.refresh(weight)
            self._memory.changing(self._executable.written)
            return self._run(binding, arrays)

    def _run(self, binding: Binding, arrays: Sequence[Array]) -> list[Array]:
        pool, free = self._pool, self._memory.workspaces
        if binding.threads > pool.threads:
            pool.grow(binding.threads)
        try:
            workspace = free.pop()
        except IndexError:
            workspace = _new_workspace(binding.workspace_bytes)
        if workspace[0] < binding.workspace_bytes:
            del workspace
            workspace = _new_workspace(binding.workspace_bytes * 5 // 4)
        if binding.plain_outputs:
            outputs = [np.empty(shape, dtype) for shape, dtype, _ in binding.outputs]
        elif self._executable.poison:
            return self._run_poisoned(binding, arrays, workspace)
        else:
            outputs = [
                np.empty(shape, dtype)
                if size < LARGE
                else self._memory.outputs.empty(shape, dtype, size)
                for shape, dtype, size in binding.outputs
            ]
        both = (*arrays, *outputs)
        status = pool.drive(binding.address, workspace[1], id(both))
        if status:
            self._finish(status, binding, workspace)
        free.append(workspace)
        return outputs

    def _finish(self, status: int, binding: Binding, workspace: tuple[int, int, Bytes]) -> None:
        while status == Status.PAUSED:
            status = self._pool.drive(binding.address, workspace[1], 0)
        if status != Status.DONE:
            words = workspace[2][: 8 * Workspace.SLOTS].view(np.int64).tolist()
            self._fail(status, *words[Workspace.CULPRIT : Workspace.FAILURE + 3])

    def _run_poisoned(
        self, binding: Binding, arrays: Sequence[Array], workspace: tuple[int, int, Bytes]
    ) -> list[Array]:
        """Run with each output between guard zones, and all unwritten memory full of NaNs."""
        workspace[2][: binding.workspace_bytes] = DEAD_BYTE
        rooms, outputs = [], []
        for shape, dtype, size in binding.outputs:
            rooms.append(np.full(size + 2 * GUARD_BYTES, GUARD_BYTE, np.uint8))
            rooms[-1][GUARD_BYTES:-GUARD_BYTES] = DEAD_BYTE
            outputs.append(np.ndarray(shape, dtype, rooms[-1], GUARD_BYTES))
        both = (*arrays, *outputs)
        self._finish(self._pool.drive(binding.address, workspace[1], id(both)), binding, workspace)
        for position, room in enumerate(rooms):
            if (np.r_[room[:GUARD_BYTES], room[-GUARD_BYTES:]] != GUARD_BYTE).any():
                raise AssertionError(f"a guard zone of output {position} was overwritten")
        self._memory.workspaces.append(workspace)
        return [output.copy() for output in outputs]

    def _fail(self, status: int, culprit: int, check: int, index: int, extent: int) -> NoReturn:
        if status == Status.OVERRUN:
            names = [name for name, _ in self._executable.buffers[culprit].tensors]
            raise AssertionError(f"the guard zone after the buffer of {names} was overwritten")
        nodes, message = self._executable.kernels[culprit].checks[check - 1]
        where = f"node {nodes[0]!r}: " if nodes else ""
        if message == callbacks.FAILED:
            raise callbacks.failure(index, where)
        if message is not None:
            raise InputError(where + message, hint="check the values that are fed")
        raise InputError(
            f"{where}index {index} is out of the range [{-extent}, {extent - 1}]",
            hint=f"the axis has {extent} entries; check the indices that are fed",
        )

    @property
    def _layout(self) -> Layout:
        if self._latest is None:
            values = self._evaluate(self._executable.example)
            self._latest = Layout(self._executable, values, self._memory.threads)
        return self._latest

    @property
    def ir(self) -> Ir:
        """The prepared `Ir`. Its ops show the decisions that the native code follows."""
        return self._plan().ir

    @property
    def memory(self) -> Memory:
        layout = self._layout
        bound = lower_bound(self._executable.lifetimes, layout.sizes)
        return Memory(layout.arena_bytes, bound, self._weight_bytes)

    @property
    def kernels(self) -> list[Kernel]:
        values = self._layout.values
        return [
            Kernel(x.kind, x.nodes, x.ops, values[x.operations], values[x.traffic], x.reason)
            for x in self._executable.kernels
        ]

    @property
    def buffers(self) -> list[Buffer]:
        """The parts of the arena."""
        layout = self._layout
        return [
            Buffer(offset, size, *record.kernels, record.tensors)
            for offset, size, record in zip(layout.offsets, layout.sizes, self._executable.buffers)
        ]

    def layout(self, name: str) -> list[Any]:
        """Disjoint regions that cover an input or weight, each with the layout that it has."""
        from benday.passes.regions import regions

        plan = self._plan()
        return list(regions(plan.ir, plan.requests, plan.outer, name))

    def profile(self, feeds: Mapping[str, Any], runs: int = 5) -> list[Timing]:
        """Each kernel's median time over `runs` runs, after one to warm up. No variable changes."""
        ports = [Port(each.name, each.dtype, None) for each in self._executable.inputs]
        require_fed([port.name for port in ports], feeds)
        arrays = tuple(port.converted(feeds[port.name]) for port in ports)
        binding = self.bind(arrays)
        if binding is None:
            raise InputError(
                "this program does not serve feeds of these shapes",
                hint="run the session on them first, then profile session.program",
            )
        return self.time_kernels(binding, arrays, runs)

    def time_kernels(self, binding: Binding, arrays: Sequence[Array], runs: int) -> list[Timing]:
        """As `profile`, with the arguments of `run`."""
        timers = np.zeros((1 + max(runs, 1), len(self._executable.kernels), 2), np.int64)
        memory = self._memory
        with memory.lock if self._uses_variables else contextlib.nullcontext():
            before = {name: memory.read(name) for name in self._executable.written}
            for row in timers:
                try:
                    self.run(binding.timed(row), arrays)
                finally:
                    memory.write(before)
        self._latest = binding
        return [
            Timing(kernel, int(launches), float(nanoseconds) / 1e9, self)
            for kernel, (nanoseconds, launches) in zip(self.kernels, np.median(timers[1:], axis=0))
        ]

    def __repr__(self) -> str:
        return f"<Program of {len(self._executable.kernels)} kernels>"


def _new_workspace(size: int) -> tuple[int, int, Bytes]:
    block = allocate(size)
    return size, block.ctypes.data, block
