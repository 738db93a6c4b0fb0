"""What the stages between `simplify` and `assign_storage` work on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from benday.ir.graph import Graph, Ir
from benday.ops.groups import Group
from benday.options import Options
from benday.passes.layout import Layouts
from benday.passes.widen import has_small_floats, read_halves_as_stored


@dataclass
class Compilation:
    """A target's stages change `ir`, and must leave `layouts` and `groups` filled in."""

    source: Ir
    """The user's graph, which no stage changes."""
    ir: Ir
    options: Options
    layouts: Layouts | None = None
    groups: dict[Graph, list[Group]] = field(default_factory=dict)


Stage: TypeAlias = Callable[[Compilation], None]


def widen_on_load(state: Compilation) -> None:
    """The stage of a target whose kernels read small floats as they are stored."""
    if has_small_floats(state.ir):
        read_halves_as_stored(state.ir)
        # Where each op rounds, it is the store of its result that does.
        state.options = replace(state.options, fuse=state.options.fuse and state.source.wide)
