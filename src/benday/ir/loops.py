"""The operands and results of a Loop by name, in place of their positions."""

from __future__ import annotations

from benday.ir.dimensions import Dim
from benday.ir.graph import Graph, Op, Tensor


class Loop:
    """A view of a Loop op, which follows changes to the op's lists and to its body's.

    The op takes (trips, condition, *initial, *invariants) and gives (*final, *stacks). Its body
    takes (trip, condition, *current, *invariants) and gives (condition, *next, *rows).
    """

    def __init__(self, op: Op) -> None:
        self.op = op
        self.body: Graph = op.attributes["graphs"][0]
        self.carried: int = op.attributes["carried"]
        """How many values each trip hands to the next, besides the condition."""
        self.length: Dim = op.attributes["length"]
        """The rows of a stack. If there is none: 0, or a bound on the number of trips."""
        self.reverse: bool = op.attributes["reverse"]
        self.first_invariant = 2 + self.carried

    @property
    def trips(self) -> Tensor:
        return self.op.inputs[0]

    @property
    def condition(self) -> Tensor:
        return self.op.inputs[1]

    @property
    def initial(self) -> list[Tensor]:
        return self.op.inputs[2 : self.first_invariant]

    @property
    def final(self) -> list[Tensor]:
        return self.op.outputs[: self.carried]

    @property
    def stacks(self) -> list[Tensor]:
        return self.op.outputs[self.carried :]

    @property
    def trip(self) -> Tensor:
        return self.body.inputs[0]

    @property
    def current(self) -> list[Tensor]:
        return self.body.inputs[2 : self.first_invariant]

    @property
    def next(self) -> list[Tensor]:
        return self.body.outputs[1 : 1 + self.carried]

    @property
    def rows(self) -> list[Tensor]:
        return self.body.outputs[1 + self.carried :]

    @property
    def updates(self) -> list[tuple[Tensor, Tensor]]:
        """The body's condition and carried inputs, each with its value for the next trip."""
        return list(zip(self.body.inputs[1 : self.first_invariant], self.body.outputs))


def first_invariant(op: Op) -> int:
    """The first input of a control op's graphs that merely stands for an operand."""
    return Loop(op).first_invariant if op.primitive.name == "Loop" else 0


def invariant_inputs(op: Op) -> list[tuple[Tensor, int]]:
    """Those inputs of the op's graphs, each with its operand's position."""
    first = first_invariant(op)
    return [pair for graph, taken in op.calls for pair in list(zip(graph.inputs, taken))[first:]]
