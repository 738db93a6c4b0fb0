"""Standard operators to which PopART gives 32-bit integers."""

from __future__ import annotations

from typing import Any

import benday
from benday import Tensor, ops
from popart.lowerings.table import lowers

_OF_ONE_TYPE = "Add Sub Mul Div Mod Equal Less Greater Max Min Sum Concat Where"
_NARROWER = {"int64": "int32", "uint64": "uint32"}


def _narrowing(op_type: str) -> None:
    @lowers(op_type, domain="")
    def lowering(*inputs: Tensor, node: Any, **attributes: Any) -> Tensor:
        """PopART computes 64-bit integers as 32-bit ones, so programs mix the two."""
        present = {x.dtype.name for x in inputs}
        operands = [
            ops.cast(x, _NARROWER[x.dtype.name]) if _NARROWER.get(x.dtype.name) in present else x
            for x in inputs
        ]
        return benday.lower(op_type, operands, attributes, node)[0]


def _with_narrow_indices(op_type: str) -> None:
    @lowers(op_type, domain="")
    def lowering(*inputs: Tensor, node: Any, **attributes: Any) -> list[Tensor]:
        *values, indices = benday.lower(op_type, inputs, attributes, node)
        return [*values, ops.cast(indices, "int32")]


for _op_type in _OF_ONE_TYPE.split():
    _narrowing(_op_type)
for _op_type in ("ArgMax", "ArgMin", "TopK"):
    _with_narrow_indices(_op_type)
