"""From an `Ir` to a `Program` on a session's device."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from benday.caching.identity import code_identity
from benday.options import Options
from benday.runtime.program import Program
from benday.runtime.session_memory import SessionMemory, Weight

if TYPE_CHECKING:
    from benday.ir.graph import Ir, Tensor

_PACKED_MEANWHILE = 1 << 23
_GARBAGE_BYTES = 1 << 21

_dropped: list[int] = []
"""Roughly the bytes that the graphs of each dead program hold."""


def compile_program(
    ir: Ir, options: Options, memory: SessionMemory, outputs: Sequence[Tensor] | None = None
) -> Program:
    """The program that computes `outputs`, by default the main graph's."""
    if options.cache:
        # Before the compiler is imported, lest an upgrade meanwhile lend its name to older code.
        code_identity()
    from benday.compiler import prepare
    from benday.memory.placement import Placement

    _free_dead_graphs()
    backend = memory.backend
    plan = prepare(ir, options, backend.target, outputs)
    placement = Placement(ir, plan, options.poison)
    placement.require_room(backend.capacity)
    generated = backend.compile(placement, options)
    executable = placement.executable(generated.kernels)
    if not ir.symbols.symbols:
        executable.example_footprint().check(backend.capacity)
    memory.declare(ir)
    packer = _Packer(lambda: memory.provide(placement.weights))
    # Neither NumPy nor LLVM holds the GIL. If no thread can be had, the packing comes after.
    if memory.threads > 1 and sum(x.size for x in placement.weights) > _PACKED_MEANWHILE:
        with contextlib.suppress(RuntimeError):
            packer.start()
    try:
        executable = executable._replace(code=generated.build())
    finally:
        if packer.ident is not None:
            packer.join()
    program = Program(executable, memory, packer.weights(), lambda: plan)
    weakref.finalize(program, _dropped.append, program._weight_bytes + 1024).atexit = False
    return program


def _free_dead_graphs() -> None:
    """Graphs are cyclic, and Python's collector counts objects, not the weights that they hold.

    Without this, a process that opens one model after another would keep about eight dead ones.
    """
    if gc.isenabled() and sum(_dropped) > _GARBAGE_BYTES:
        _dropped.clear()
        gc.collect()


class _Packer(threading.Thread):
    """`concurrent.futures` would do, but refuses all work once the main thread has ended."""

    def __init__(self, pack: Callable[[], list[Weight]]) -> None:
        super().__init__(name="benday-packer")
        self._pack = pack
        self._outcome: list[Weight] | Exception | None = None

    def run(self) -> None:
        try:
            self._outcome = self._pack()
        except Exception as error:
            self._outcome = error

    def weights(self) -> list[Weight]:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._pack() if self._outcome is None else self._outcome
