"""Which values a gradient can flow between. A set of positions is an integer's bits."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import is_float
from benday.ops.control import LOOP
from benday.ops.views import sources


def members(mask: int) -> list[int]:
    return [position for position in range(mask.bit_length()) if mask >> position & 1]


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


class Activity:
    """Remembers the answer for each called graph."""

    def __init__(self) -> None:
        self._of_graph: dict[Graph, list[int]] = {}

    def spread(self, ops: Sequence[Op], marks: dict[Tensor, int]) -> dict[Tensor, int]:
        """Extend `marks` to each tensor that varies with marked ones, as the union of theirs."""
        for op in ops:
            if not op.primitive.differentiable or not any(x in marks for x in op.inputs):
                continue
            reads = [sources(op)] * len(op.outputs)
            if op.kind is Kind.CONTROL:
                reads = [[op.inputs[at] for at in members(mask)] for mask in self.of_op(op)]
            for result, operands in zip(op.outputs, reads, strict=True):
                mark = union(marks.get(operand, 0) for operand in operands)
                if mark and is_float(result.dtype):
                    marks[result] = marks.get(result, 0) | mark
        return marks

    def of_graph(self, graph: Graph) -> list[int]:
        """For each output, the inputs that it varies with."""
        if graph not in self._of_graph:
            outputs = graph.outputs
            marks = {x: 1 << at for at, x in enumerate(graph.inputs) if is_float(x.dtype)}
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
        ((body, _),) = op.calls
        carried, direct = op.attributes["carried"], self.of_graph(body)[1:]
        masks = []
        for index, mask in enumerate(direct):
            # With no trips, a carried result is its own first value.
            reached = mask | (index < carried and is_float(op.outputs[index].dtype)) << 2 + index
            pending = members(reached)
            for position in pending:
                if 2 <= position < 2 + carried:
                    pending += members(direct[position - 2] & ~reached)
                    reached |= direct[position - 2]
            masks.append(reached)
        return masks
