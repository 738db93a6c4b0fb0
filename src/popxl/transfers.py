"""The ops that use a replica's streams and buffers, or print. All of those are in `Scope.state`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from benday import ops
from popxl.op import Native, Op
from popxl.scope import Scope
from popxl.streams import Stream
from popxl.tensor import Tensor


class Cursor(NamedTuple):
    """The part of the state that numbers a stream's next slot."""

    stream: Stream


class Transfer(Op):
    """`step(scope, replica, *operands)` gives one replica's results, and replaces its state."""

    def __init__(
        self,
        type: str,
        step: Callable[..., Sequence[Native]],
        inputs: Sequence[Tensor],
        touches: tuple[Hashable, ...] = (),
        changes: tuple[Hashable, ...] = (),
    ) -> None:
        super().__init__(type, inputs)
        self.step, self.touches, self.changes = step, touches, changes

    def results(self, scope: Scope, rows: list[list[Native]]) -> Sequence[Sequence[Native]]:
        return [self.step(scope, replica, *row) for replica, row in zip(scope.replicas, rows)]


def next_slot(scope: Scope, stream: Stream, replica: int) -> Native:
    if scope.transfers == 1:
        return scope.native.constant(0, "int64")
    slot = scope.state[Cursor(stream), replica]
    scope.state[Cursor(stream), replica] = ops.where(slot < scope.transfers - 1, slot + 1, 0)
    return slot
