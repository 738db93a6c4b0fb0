"""The stages of compilation, in order."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Sequence

from benday.device import TARGETS, Target
from benday.errors import InputError
from benday.ir import tracing
from benday.ir.graph import Ir, Tensor
from benday.memory.plan import Plan
from benday.memory.storage import assign_storage
from benday.onnx_io import RANDOM_COUNTER, RANDOM_VARIABLES
from benday.options import Options
from benday.passes import rewrites
from benday.passes.schedule import schedule
from benday.passes.simplify import simplify
from benday.passes.stages import Compilation

observers: list[Callable[[str, Compilation], None]] = []
"""Each is called after each stage, with the stage's name. The tests verify the `Ir` this way."""


def prepare(
    source: Ir,
    options: Options,
    target: Target,
    outputs: Sequence[Tensor] | None = None,
    *,
    feed_random: bool = False,
) -> Plan:
    """Plan the program that computes `outputs`, by default the main graph's. `source` is kept.

    With `feed_random`, one that draws takes `RANDOM_VARIABLES` as inputs, after its own.
    """
    _check_rewrites(options)
    if source.trace:
        source.trace.planning(source)
    fed = RANDOM_VARIABLES if feed_random and RANDOM_COUNTER in source.main.variables else ()
    state = Compilation(source, simplify(source, options, outputs, fed), options)
    _report("simplify", state)
    for stage in target.stages():
        with tracing.rewriting(stage.__name__, state.ir.main):
            stage(state)
        _report(stage.__name__, state)
    assert state.layouts is not None, "the target's stages must choose layouts"
    state.groups = schedule(state.ir, state.groups)
    _report("schedule", state)
    plan = assign_storage(state.ir, state.groups, state.layouts.outer, state.options)
    plan.requests = state.layouts.requests
    _report("assign_storage", state)
    return plan


def _report(stage: str, state: Compilation) -> None:
    for observer in observers:
        observer(stage, state)


def rewrite_names() -> list[str]:
    """The names that `Options.rewrites` may hold, those of every device included."""
    of_targets = (name for each in TARGETS for name in pkgutil.resolve_name(each)().rewrites)
    return sorted({*rewrites.names(), *of_targets})


def _check_rewrites(options: Options) -> None:
    known = rewrite_names() if options.rewrites else []
    for name in options.rewrites or ():
        if name not in known:
            raise InputError(
                f"there is no rewrite named {name!r}", hint=f"the rewrites are {', '.join(known)}"
            )
