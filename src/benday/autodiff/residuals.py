"""Which values of a trip to store for its backward pass: the fewest bytes that spare its products.

Everything else is computed again from those. The choice is a minimum cut between what the
backward pass reads and what is costly or impossible to compute again.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import TypeAlias

from benday.ir.dimensions import nominal
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import compute_dtype
from benday.ops.indexing import GATHER

_COSTLY = (Kind.PRODUCT, Kind.UPDATE, Kind.OPAQUE)

_Node: TypeAlias = tuple[Tensor, bool] | None
"""Having a tensor, or with True computing it. None is the sink."""


def residuals(
    forward: Sequence[Op],
    trip: Tensor,
    carried: Collection[Tensor],
    read: Collection[Tensor],
    storable: Container[Tensor],
    stacked: Container[Tensor],
) -> list[Tensor]:
    """What to store so that `read` can be had. The loop stores those in `stacked` anyway."""
    operands: dict[Tensor, Sequence[Tensor] | None] = dict.fromkeys(carried)
    varying, scanned = {trip, *carried}, set()
    for op in (op for op in forward if not varying.isdisjoint(op.inputs)):
        varying.update(op.outputs)
        needs = [x for x in op.inputs if x in operands]
        if op.primitive is GATHER and not needs:
            scanned.add(op.result)
        if op.kind in _COSTLY or op.result in scanned:
            operands.update(dict.fromkeys(op.outputs))
        elif needs:
            operands.update(dict.fromkeys(op.outputs, needs))

    def cost(tensor: Tensor) -> float:
        if tensor not in storable:
            return math.inf
        size = nominal(tensor.size) * compute_dtype(tensor.dtype).itemsize
        # It is written and read, or only read. A view would take a copy where its source may not.
        is_view = tensor.producer is not None and tensor.producer.kind is Kind.VIEW
        return size * (1 if tensor in scanned or tensor in stacked else 2) + is_view

    cut = _minimum_cut([x for x in read if x in operands], operands, cost)
    return [tensor for tensor in cut if tensor not in scanned]


def _minimum_cut(
    starts: Sequence[Tensor],
    operands: Mapping[Tensor, Sequence[Tensor] | None],
    cost: Callable[[Tensor], float],
) -> list[Tensor]:
    """Of the cheapest cuts, the nearest to `starts`. Paths end where `operands` gives None."""
    room: defaultdict[_Node, dict[_Node, float]] = defaultdict(dict)
    for tensor, sources in operands.items():
        room[tensor, False][tensor, True] = cost(tensor)
        ends: list[_Node] = [None] if sources is None else [(x, False) for x in sources]
        room[tensor, True] = dict.fromkeys(ends, math.inf)
    # No later path can leave what a failed search has reached, so no later search enters it.
    reached: set[_Node] = set()
    for start in starts:
        while (start, False) not in reached:
            before: dict[_Node, _Node] = {(start, False): None}
            pending = list(before)
            for node in pending:
                if None in before:
                    break
                fresh = [x for x, left in room[node].items() if left and x not in before]
                fresh = [x for x in fresh if x not in reached]
                before.update(dict.fromkeys(fresh, node))
                pending += fresh
            if None not in before:
                reached.update(before)
                continue
            path: list[tuple[_Node, _Node]] = [(before[None], None)]
            while path[-1][0] != (start, False):
                path.append((before[path[-1][0]], path[-1][0]))
            flow = min(room[tail][head] for tail, head in path)
            for tail, head in path:
                room[tail][head] -= flow
                room[head][tail] = room[head].get(tail, 0) + flow
    return [x for x in operands if (x, False) in reached and (x, True) not in reached]
