"""From an `Ir` to a `Program` on a session's device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from benday.caching import entries
from benday.options import Options
from benday.runtime.program import Program
from benday.runtime.session_memory import SessionMemory, Weight

if TYPE_CHECKING:
    from benday.ir.graph import Ir, Tensor

_PACKED_MEANWHILE = 1 << 23


def compile_program(
    ir: Ir, options: Options, memory: SessionMemory, outputs: Sequence[Tensor] | None = None
) -> Program:
    """The program that computes `outputs`, by default the main graph's."""
    if options.cache:
        # Before the compiler is imported, lest an upgrade meanwhile lend its name to older code.
        entries.code_identity()
    from benday.compiler import prepare
    from benday.memory.placement import Placement

    backend = memory.backend
    plan = prepare(ir, options, backend.target, outputs)
    placement = Placement(ir, plan, options.poison)
    generated = backend.compile(placement, options)
    executable = placement.executable(generated.kernels)
    if not ir.symbols.symbols:
        executable.example_footprint().check(backend.capacity)
    memory.declare(ir)
    weights: Callable[[], list[Weight]] = functools.partial(memory.provide, placement.weights)
    with ThreadPoolExecutor(1) as helper:
        # Neither NumPy nor LLVM holds the GIL. If no thread can be had, the packing comes after.
        if memory.threads > 1 and sum(x.size for x in placement.weights) > _PACKED_MEANWHILE:
            with contextlib.suppress(RuntimeError):
                weights = helper.submit(weights).result
        executable = executable._replace(code=generated.build())
    return Program(executable, memory, weights(), lambda: plan)
