"""What the stages between `simplify` and `assign_storage` work on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from benday.ir.graph import Graph, Ir
from benday.ops.groups import Group
from benday.options import Options
from benday.passes.layout import Layouts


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
