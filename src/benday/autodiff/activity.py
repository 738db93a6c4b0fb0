"""Which values a gradient can flow between. A set of positions is an integer's bits.

An integer has a gradient only if it is quantized: if it follows from `straight_through`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from benday.ir.graph import Graph, Op, Tensor
from benday.ir.loops import Loop
from benday.ir.primitive import Kind
from benday.ir.types import BOOL, is_float
from benday.ops.attention import PARTIAL_ATTENTION
from benday.ops.control import LOOP
from benday.ops.elementwise import CAST
from benday.ops.host import HOST
from benday.ops.indexing import GATHER, SCATTER
from benday.ops.views import STOP_GRADIENT, sources


def members(mask: int) -> list[int]:
    return [position for position in range(mask.bit_length()) if mask >> position & 1]


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def differentiated(op: Op) -> list[Tensor]:
    """The operands that a gradient can reach from the result of an op that calls no graph."""
    if op.primitive is STOP_GRADIENT:
        return op.inputs[1:]
    if op.primitive is GATHER:
        return op.inputs[:1]
    if op.primitive is SCATTER:
        return op.inputs[:2]
    if op.primitive in (HOST, PARTIAL_ATTENTION):
        return [x for x in op.inputs if is_float(x.dtype) and is_float(op.result.dtype)]
    truncates = op.primitive is CAST and is_float(op.inputs[0].dtype) > is_float(op.result.dtype)
    return [] if truncates else sources(op)


class Activity:
    """Remembers the answer for each called graph."""

    def __init__(self) -> None:
        self._of_graph: dict[Graph, list[int]] = {}

    def spread(self, ops: Sequence[Op], marks: dict[Tensor, int]) -> dict[Tensor, int]:
        """Extend `marks` to each tensor that varies with marked ones, as the union of theirs."""
        for op in ops:
            if not op.primitive.differentiable or not any(x in marks for x in op.inputs):
                continue
            if op.kind is Kind.CONTROL:
                reads = [[op.inputs[at] for at in members(mask)] for mask in self.of_op(op)]
            else:
                reads = [differentiated(op)]
            for result, operands in zip(op.outputs, reads, strict=True):
                mark = union(marks.get(operand, 0) for operand in operands)
                if mark and result.dtype != BOOL:
                    marks[result] = marks.get(result, 0) | mark
        return marks

    def of_graph(self, graph: Graph) -> list[int]:
        """For each output, the inputs that it varies with."""
        if graph not in self._of_graph:
            outputs = graph.outputs
            marks = {x: 1 << at for at, x in enumerate(graph.inputs) if x.dtype != BOOL}
            self.spread(graph.ops, marks)
            self._of_graph[graph] = [marks.get(tensor, 0) for tensor in outputs]
        return self._of_graph[graph]

    def of_op(self, op: Op) -> list[int]:
        """For each result of a control op, the operands that it varies with."""
        masks = [0] * len(op.outputs)
        for graph, positions in op.calls:
            inner = self.of_loop(op) if op.primitive is LOOP else self.of_graph(graph)
            for index, mask in enumerate(inner):
                masks[index] |= union(1 << positions[at] for at in members(mask))
        return masks

    def of_loop(self, op: Op) -> list[int]:
        """For each result of a Loop, the body's inputs that it varies with over any trips."""
        loop = Loop(op)
        carried, direct = loop.carried, self.of_graph(loop.body)[1:]
        masks = []
        for index, mask in enumerate(direct):
            # With no trips, a carried result is its own first value.
            reached = mask | (index < carried and op.outputs[index].dtype != BOOL) << 2 + index
            pending = members(reached)
            for position in pending:
                if 2 <= position < 2 + carried:
                    pending += members(direct[position - 2] & ~reached)
                    reached |= direct[position - 2]
            # The first input counts the trips, and does not vary with the operand that limits them.
            masks.append(reached & ~1)
        return masks
