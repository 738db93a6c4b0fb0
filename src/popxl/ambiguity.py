"""Refusing a graph in which only the order of creation says whether a write comes first.

Every access must be ordered after the last write to each of its elements, and every read before
the next. All other pairs follow from those.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from popart import popart_exception
from popart.tensors import Array
from popxl.context import Block
from popxl.effects import Effects
from popxl.op import Op, View
from popxl.tensor import Tensor

if TYPE_CHECKING:
    from popxl.graph import Graph


class _Cells:
    """Numbers for the written storage: one for each tensor, or if it is sliced for each element."""

    def __init__(self, ops: list[Op], written: set[Tensor]) -> None:
        views = [op for op in ops if isinstance(op, View)]
        sliced = {x for op in views if op.outputs[0]._is_part for x in op.outputs[0]._roots}
        self.count, self.owned = 0, dict[Tensor, Array]()
        for root in written:
            size = root.nelms if root in sliced else 1
            self.owned[root] = np.arange(self.count, self.count + size)
            self.count += size
        self.elements = {x: self.owned[x].reshape(x.shape) for x in written & sliced}
        for op in views:
            if any(t._same in self.elements for t in op.inputs):
                sources = (
                    self.elements.get(t._same, np.broadcast_to(-1, t.shape)) for t in op.inputs
                )
                self.elements[op.outputs[0]] = op.select(*sources)

    def of(self, t: Tensor) -> Iterator[Array]:
        if not t._is_part:
            yield from (self.owned[root] for root in t._roots if root in self.owned)
        elif t._same in self.elements:
            cells = np.ravel(self.elements[t._same])
            yield cells[cells >= 0]


def _conflicts(ops: list[Op], effects: Effects, cells: _Cells) -> Iterator[tuple[int, int, Tensor]]:
    """Pairs of positions, the earlier first, that must be ordered, and a tensor that they share."""
    writes = [op.written(effects) for op in ops]
    for positions in (range(len(ops)), reversed(range(len(ops)))):
        writers = np.full(cells.count, -1, np.int32)
        for at in positions:
            for t in () if isinstance(ops[at], View) else ops[at].inputs:
                for some in cells.of(t):
                    found = writers[some] if some.size == 1 else np.unique(writers[some])
                    yield from ((min(at, x), max(at, x), t) for x in found.tolist() if x >= 0)
            for some in (each for t in writes[at] for each in cells.of(t)):
                writers[some] = at


def _in_sequence(first: Op, second: Op) -> bool:
    shared = [a for a, b in zip(first.blocks, second.blocks) if a is b]
    return bool(shared) and shared[-1].ordered


def _ancestors(ops: list[Op], bits: dict[int, int]) -> Iterator[int]:
    """For each op, the ops that must run before it, of those whose positions have `bits`."""
    reached: dict[Op | None, int] = {}
    # For each ordered block: its latest member, what precedes that, and all of the block so far.
    chains: dict[Block, tuple[object, int, int]] = {}
    for at, op in enumerate(ops):
        mask, members = 0, [x for x in zip(op.blocks, (*op.blocks[1:], op)) if x[0].ordered]
        for t in op.inputs:
            mask |= reached.get(t._producer, 0)
        for block, member in members:
            latest, before, whole = chains.get(block, (None, 0, 0))
            chains[block] = member, before if latest is member else whole, whole
            mask |= chains[block][1]
        yield mask
        reached[op] = mask | 1 << bits[at] if at in bits else mask
        for block, member in members:
            chains[block] = member, chains[block][1], chains[block][2] | reached[op]


def check_order_of_writes(graph: Graph, effects: Effects) -> None:
    ops, written = graph._ops, effects[graph].written
    if not written or all(map(_in_sequence, ops, ops[1:])):
        return
    doubts: dict[int, dict[int, Tensor]] = {}
    for first, second, t in _conflicts(ops, effects, _Cells(ops, written)):
        if not (t._producer is ops[first] or _in_sequence(ops[first], ops[second])):
            doubts.setdefault(second, {})[first] = t
    marked = {first for earlier in doubts.values() for first in earlier}
    bits = {at: bit for bit, at in enumerate(sorted(marked))}
    for second, mask in enumerate(_ancestors(ops, bits)):
        for first, t in doubts.get(second, {}).items():
            if not mask >> bits[first] & 1:
                raise popart_exception(
                    f"in graph {graph.name!r}, the storage of {t} is written in place, and nothing "
                    f"orders `{ops[first]}` and `{ops[second]}`; make both inside "
                    "`with popxl.in_sequence():`, or let one use the other's result"
                )
