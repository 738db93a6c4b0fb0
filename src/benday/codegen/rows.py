"""The passes that a row kernel makes: one for each reduction that waits on another."""

from __future__ import annotations

from collections.abc import Sequence

from benday.ir.dimensions import Shape
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind

COMBINE = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
"""For each reduction, the binary primitive that it repeats."""


class RowPasses:
    """The passes over one row that compute `results` from `ops`."""

    def __init__(self, ops: Sequence[Op], shape: Shape, results: Sequence[Tensor]) -> None:
        self.ops = ops
        self.stages: dict[Tensor, int] = {}
        """How many passes must have ended before a tensor is known."""
        for op in ops:
            stage = max((self.stages.get(tensor, 0) for tensor in op.inputs), default=0)
            self.stages[op.result] = stage + (op.kind is Kind.REDUCTION)
        reductions = [op for op in ops if op.kind is Kind.REDUCTION]
        self.small = [op.result for op in ops if op.result.shape != shape]
        self.full_results = [tensor for tensor in results if tensor not in self.small]
        self.small_results = [tensor for tensor in results if tensor in self.small]
        needed = [self.stages[op.result] for op in reductions]
        needed += [self.stages.get(tensor, 0) + 1 for tensor in self.full_results]
        self.reductions = [
            [op for op in reductions if self.stages[op.result] == stage + 1]
            for stage in range(max(needed))
        ]

    def known_before(self, stage: int) -> list[Tensor]:
        """What a row has one of, and the passes before this one have settled."""
        reduced = [op.result for earlier in self.reductions[:stage] for op in earlier]
        return [x for x in (*self.small, *reduced) if self.stages[x] <= stage]
