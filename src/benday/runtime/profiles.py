"""`Profile`: the kernels' times in one run, and the way that the run took."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from benday.runtime.inspection import Timing

if TYPE_CHECKING:
    from benday.ir.tracing import Place
    from benday.ir.types import Array
    from benday.memory.executable import Footprint
    from benday.memory.plan import Plan
    from benday.runtime.explaining.results import Explanation
    from benday.runtime.program import Program


class Visit(NamedTuple):
    """One run of a program, of a segment that needs none, or of a node in Python."""

    key: Hashable
    """Equal for each time that the run comes by."""
    timings: Sequence[Timing] = ()
    replan: Callable[[], Plan] | None = None
    program: Program | None = None
    footprint: Footprint | None = None
    arrays: Sequence[Array] = ()
    """Stand-ins for the program's inputs."""
    host_node: Callable[[], Place] | None = None


class Profile(list[Timing]):
    """Each kernel's `Timing`, in running order."""

    def __init__(self, *visits: Visit) -> None:
        self._visits: list[Visit] = []
        self._add(*visits)

    def _add(self, *visits: Visit) -> None:
        self._visits += visits
        self.extend(timing for visit in visits for timing in visit.timings)

    def explain(self) -> Explanation:
        """What became of each node and tensor of the model. This plans its programs again."""
        from benday.runtime.explaining.runs import explain

        return explain(self._visits)
