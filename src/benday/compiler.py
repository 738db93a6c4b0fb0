"""The stages of compilation, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from benday.ir.graph import Ir, Tensor
from benday.memory.plan import Plan
from benday.memory.storage import assign_storage
from benday.options import Options
from benday.passes.fuse import fuse
from benday.passes.layout import choose_layouts
from benday.passes.lower import lower
from benday.passes.schedule import schedule
from benday.passes.simplify import simplify
from benday.passes.widen import has_small_floats, read_halves_as_stored
from benday.target import Target


def prepare(
    source: Ir, options: Options, target: Target, outputs: Sequence[Tensor] | None = None
) -> Plan:
    """Plan the program that computes `outputs`, by default the main graph's. `source` is kept."""
    ir = simplify(source, options, target, outputs)
    lower(ir, options, target)
    if has_small_floats(ir):
        read_halves_as_stored(ir)
        # Where each op rounds, it is the store of its result that does.
        options = dataclasses.replace(options, fuse=options.fuse and source.wide)
    layouts = choose_layouts(ir, options, target)
    groups = schedule(ir, {graph: fuse(graph, options) for graph in ir.graph_schedule()})
    plan = assign_storage(ir, groups, layouts.outer, options)
    plan.requests = layouts.requests
    return plan
