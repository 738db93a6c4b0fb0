"""A program as a flat list of steps over buffers, before the buffers have addresses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from benday.ir.dimensions import Dim
from benday.ir.graph import Ir, Op, Tensor
from benday.ir.strides import Strided
from benday.ops.groups import Group

Place: TypeAlias = Literal["arena", "input", "output", "variable", "weight", "row"]


@dataclass(eq=False)
class Buffer:
    """Storage for one tensor, or for several that overwrite each other in turn.

    - `arena`: live from step `first` to step `last`, both included. A buffer that a loop's body
      shares with what is outside it is live over the whole loop.
    - `input`, `output`: the dense array at `position` of the main graph's inputs or outputs.
    - `variable`: the one dense storage of the variable `tensors[0]`.
    - `weight`: the dense value of `tensors[0]`, which is a constant, or the result of a Pack of
      views (Concat and Pad among them) of constants and of variables that no step writes. An input
      of a called graph on the way stands for `Plan.outer[input]`.
    - `row`: the row of a stacked result that the present trip writes; see `LoopStart.rows`.
    """

    place: Place
    size: Dim
    """In bytes."""
    tensors: list[Tensor] = field(default_factory=list)
    position: int = -1
    first: int = -1
    last: int = -1


@dataclass(eq=False)
class Launch:
    group: Group


@dataclass(eq=False)
class LoopStart:
    """Set the int64 in `trip` to 0 and test, as `LoopEnd` does after adding 1 to it.

    The test goes on with the step after this one if `trip` is below both `trips` and `limit` and
    the boolean `condition` is true. Otherwise it zeroes the rows from `trip` up to `limit` of each
    stack, and goes on with the step after `end`. With `reverse`, `trip` takes the same values from
    the last to the first.
    """

    op: Op
    trips: Strided
    condition: Strided
    trip: Buffer
    limit: Dim | None
    rows: list[tuple[Buffer, Buffer]]
    """Pairs (row, stack): during a trip, `row` lies `trip * row.size` bytes into `stack`."""
    reverse: bool
    end: int = -1


@dataclass(eq=False)
class LoopEnd:
    start: int


@dataclass(eq=False)
class Branch:
    """Go on at step `otherwise` if the boolean `condition` is false."""

    op: Op
    condition: Strided
    otherwise: int = -1


@dataclass(eq=False)
class Jump:
    to: int = -1


Step: TypeAlias = Launch | LoopStart | LoopEnd | Branch | Jump


@dataclass(eq=False)
class Plan:
    ir: Ir
    steps: list[Step]
    buffers: dict[Tensor, Buffer]
    """The buffer of each tensor that is the `root` of some `Strided`."""
    outer: Mapping[Tensor, Tensor]
    """For an input of a called graph that only stands for its caller's operand: that operand."""
    commit: int
    """No step before this one writes a variable, and none from it on can fail or is a loop."""
    requests: list[tuple[Op, Tensor, str]] = field(default_factory=list)
    """(op, operand before packing, name of the layout that the op reads it in)."""
