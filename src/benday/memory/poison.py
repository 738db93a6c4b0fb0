"""When `Options.poison` fills each buffer of the arena, and checks its guard zone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from benday.memory.plan import Branch, Buffer, Jump, LoopStart, Step

if TYPE_CHECKING:
    from benday.memory.placement import Placement


class Poisoning(NamedTuple):
    """What happens around one step."""

    born: list[Buffer]
    """Before it, these are filled and get their guard zones."""
    checked: list[Buffer]
    """After it, their guard zones must be whole."""
    dying: list[Buffer]
    """Then these are filled."""


def poisonings(placement: Placement) -> list[Poisoning]:
    """One for each step of the plan. Without poison, they are empty."""
    steps = placement.plan.steps
    found, scope_ends = [Poisoning([], [], []) for _ in steps], _scope_ends(steps)
    for buffer in placement.arena if placement.poison else ():
        if buffer.first < 0:
            continue
        found[buffer.first].born.append(buffer)
        found[buffer.last].dying.append(buffer)
        # A guard zone that one branch of an If wrote may not be there after it.
        if buffer.last < scope_ends[buffer.first]:
            found[buffer.last].checked.append(buffer)
    return found


def _scope_ends(steps: Sequence[Step]) -> list[int]:
    """For each step, the first later one that a run can reach without passing through it."""
    ends, open_ends = [], [len(steps)]
    for index, step in enumerate(steps):
        open_ends = [end for end in open_ends if end > index]
        ends.append(min(open_ends))
        if isinstance(step, LoopStart):
            open_ends.append(step.end)
        elif isinstance(step, Branch | Jump):
            open_ends.append(step.otherwise if isinstance(step, Branch) else step.to)
    return ends
