"""From an `Ir` to a `Program` on a session's device."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from benday.caching.identity import code_identity
from benday.meanwhile import Meanwhile
from benday.options import Options
from benday.runtime import weight_packs
from benday.runtime.program import Program
from benday.runtime.session_memory import SessionMemory, Weight

if TYPE_CHECKING:
    from benday.ir.graph import Ir, Tensor

_PACKED_MEANWHILE = 1 << 23
_GARBAGE_BYTES = 1 << 21

_dropped: list[int] = []
"""Roughly the bytes that the graphs of each dead program hold."""


def compile_program(
    ir: Ir,
    options: Options,
    memory: SessionMemory,
    outputs: Sequence[Tensor] | None = None,
    *,
    cached: bool = False,
    feed_random: bool = False,
) -> Program:
    """The program that computes `outputs`, by default the main graph's.

    The weights of one that will be `cached` go to the disk cache as soon as they are packed.
    With `feed_random`, it draws from `memory.random`, and not from variables.
    """
    if options.cache:
        # Before the compiler is imported, lest an upgrade meanwhile lend its name to older code.
        code_identity()
    from benday.compiler import prepare
    from benday.memory.placement import Placement

    _free_dead_graphs()
    backend = memory.backend
    plan = prepare(ir, options, backend.target, outputs, feed_random=feed_random)
    placement = Placement(ir, plan, options.poison)
    placement.require_room(backend.capacity)
    generated = backend.compile(placement, options)
    executable = placement.executable(generated.kernels)
    if not ir.symbols.symbols:
        executable.example_footprint().check(backend.capacity)
    memory.declare(ir)

    def pack() -> list[Weight]:
        weights = memory.provide(placement.weights)
        if cached:
            weight_packs.save(weights, backend)
        return weights

    # Neither NumPy nor LLVM holds the GIL.
    large = sum(x.size for x in placement.weights) > _PACKED_MEANWHILE
    with Meanwhile(pack, wanted=large and memory.threads > 1) as packing:
        executable = executable._replace(code=generated.build())
    program = Program(executable, memory, packing.result(), lambda: plan)
    weakref.finalize(program, _dropped.append, program._weight_bytes + 1024).atexit = False
    return program


def _free_dead_graphs() -> None:
    """Graphs are cyclic, and Python's collector counts objects, not the weights that they hold.

    Without this, a process that opens one model after another would keep about eight dead ones.
    """
    if gc.isenabled() and sum(_dropped) > _GARBAGE_BYTES:
        _dropped.clear()
        gc.collect()
