"""What running a graph does besides computing its outputs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.replica_grouping import ReplicaGrouping
    from popxl.tensor import Tensor

ORDER = "order"
"""The part of the state that passes through every print, which keeps them all and in order."""


@dataclass
class Summary:
    """Of a graph and all that it calls. The dictionaries are sets that keep their order."""

    written: set[Tensor] = field(default_factory=set)
    """Its own tensors whose storage is written."""
    touches: dict[Hashable, None] = field(default_factory=dict)
    changes: dict[Hashable, None] = field(default_factory=dict)
    connects: dict[ReplicaGrouping | None, None] = field(default_factory=dict)


class Effects(dict["Graph", Summary]):
    """Summaries, each made when it is first asked for. They last only while no graph changes."""

    def __missing__(self, graph: Graph) -> Summary:
        summary = Summary()
        for op in graph._ops:
            summary.written.update(root for t in op.written(self) for root in t._roots)
        for part in ("touches", "changes", "connects"):
            for source in (*graph._ops, *(self[callee] for callee in graph._callees)):
                getattr(summary, part).update(dict.fromkeys(getattr(source, part)))
        self[graph] = summary
        return summary
