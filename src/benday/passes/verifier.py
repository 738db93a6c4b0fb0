"""Checks a compilation after any stage: its `Ir`, strides and groups. Only tests run it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from benday.ir import verifier
from benday.ir.dimensions import example
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import Kind
from benday.ops.groups import Form, Group, stored_parts
from benday.passes.stages import Compilation


def faults(stage: str, state: Compilation) -> list[str]:
    """What is wrong after the stage of that name."""
    is_first = stage == "simplify"
    found = verifier.faults(state.ir, simplified=is_first, lowered=not is_first)
    for graph in state.ir.graph_schedule() if state.layouts else ():
        found += (fault for op in graph.ops for fault in _of_strides(op))
        # Assigning storage adds copies, which are steps of the plan and belong to no group here.
        if state.groups and stage != "assign_storage":
            found += _of_groups(graph, state.groups[graph])
    return found


def _of_strides(op: Op) -> Iterator[str]:
    for tensor in op.outputs:
        placed = tensor.strided
        if placed is None:
            if op.kind is not Kind.VIEW:
                yield f"{tensor} is computed, but has no strides"
            continue
        if len(placed.strides) != tensor.rank:
            yield f"{tensor} has strides of another rank"
            continue
        if placed.root.strided is None or placed.root.strided.root is not placed.root:
            yield f"{tensor} lies in {placed.root}, which owns no storage"
        axes = [(example(step), example(n)) for step, n in zip(placed.strides, tensor.shape)]
        if not all(extent for _, extent in axes):
            continue
        spans = [step * (extent - 1) for step, extent in axes]
        lowest = example(placed.offset) + sum(min(span, 0) for span in spans)
        highest = example(placed.offset) + sum(max(span, 0) for span in spans)
        if lowest < 0 or highest >= example(placed.root.size):
            yield f"{tensor} reaches outside {placed.root}"
        if op.kind is not Kind.VIEW and _overlaps(axes):
            yield f"{tensor} is computed, but two of its indices are one element"


def _overlaps(axes: Sequence[tuple[int, int]]) -> bool:
    covered = 1
    for step, extent in sorted((abs(step), extent) for step, extent in axes if extent > 1):
        if step < covered:
            return True
        covered += step * (extent - 1)
    return False


def _of_groups(graph: Graph, groups: Sequence[Group]) -> Iterator[str]:
    if Counter(op for group in groups for op in group.ops) != Counter(graph.ops):
        yield f"the groups of graph {graph.name!r} do not hold each of its ops once"
    readable: set[Tensor] = set()
    for group in groups:
        if group.form is Form.FREE:
            readable.update(group.ops[0].outputs)
            continue
        for part in (part for tensor in group.operands for part in stored_parts(tensor)):
            if part.producer is not None and part not in readable:
                yield f"the group of {group.ops} reads {part}, which no earlier group stores"
        readable.update(group.results)
    for tensor in graph.outputs_and_updates:
        if tensor.producer is not None and tensor not in readable:
            yield f"no group stores the output {tensor}"
