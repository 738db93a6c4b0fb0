"""Calls, branches and loops. A Loop is seen with a body of its own that is already simplified."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from benday.ir.dimensions import Dim, nominal, prove
from benday.ir.editing import substitute
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.loops import Loop
from benday.ir.primitive import Kind
from benday.ops.control import CALL, IF, LOOP, most_trips, surely_runs
from benday.ops.elementwise import CAST
from benday.ops.folding import may_fail, number
from benday.ops.indexing import GATHER, SCATTER
from benday.ops.views import AFTER, BROADCAST, IDENTITY, RESHAPE, without_identities
from benday.passes.copying import copy_ops
from benday.passes.rewrites.arithmetic import ADD, SUB
from benday.passes.rewrites.indexing import Range, fits_type, known_range, stays_in_range
from benday.passes.rewrites.table import filled, rewrites

_LARGEST_SPECULATION = 1 << 18
"""Elements of a result that is worth computing for a loop that may never need it."""


def _inlined(op: Op, position: int) -> list[Tensor]:
    graph, positions = op.calls[position]
    outputs = graph.outputs
    copies = {inner: op.inputs[taken] for inner, taken in zip(graph.inputs, positions)}
    return copy_ops(graph, op.result.graph, copies, outputs)


@rewrites(CALL)
def inline_calls(op: Op) -> list[Tensor]:
    return _inlined(op, 0)


@rewrites(IF)
def known_branches(op: Op) -> list[Tensor] | None:
    chosen = number(op.inputs[0])
    return None if chosen is None else _inlined(op, 0 if chosen else 1)


@rewrites(LOOP)
def loops_without_trips(op: Op) -> list[Tensor] | None:
    loop = Loop(op)
    if number(loop.condition) != 0 and not any(prove(n, "<=", 0) for n in most_trips(loop)):
        return None
    return [*loop.initial, *(filled(stack, 0) for stack in loop.stacks)]


def new_input(body: Graph, like: Tensor) -> Tensor:
    body.inputs.append(Tensor(body, like.type, "input"))
    return body.inputs[-1]


def remake_loop(
    op: Op, operands: Sequence[Tensor], results: Sequence[Tensor], count: int
) -> list[Tensor]:
    """A new Loop over the body of `op`, which has been changed to fit."""
    graph = op.result.graph
    attributes = {**op.attributes, "positions": (tuple(range(len(operands))),), "carried": count}
    outputs = [Tensor(graph, tensor.type) for tensor in results]
    if outputs:
        graph.ops.append(Op(LOOP, operands, outputs, attributes, op.nodes))
    return outputs


@rewrites(LOOP)
def unchanged_carried_values(op: Op) -> list[Tensor] | None:
    """A value that every trip passes on as it came is an invariant."""
    loop = Loop(op)
    body, count = loop.body, loop.carried
    fixed = [i for i, x in enumerate(loop.current) if without_identities(loop.next[i]) is x]
    if not fixed:
        return None
    moving = sorted(set(range(count)) - set(fixed))
    order = [0, 1, *(2 + i for i in moving + fixed), *range(2 + count, len(op.inputs))]
    kept = [*moving, *range(count, len(op.outputs))]
    body.inputs = [body.inputs[position] for position in order]
    body.outputs = [body.outputs[0], *(body.outputs[1 + i] for i in kept)]
    operands = [op.inputs[position] for position in order]
    results = dict(zip(kept, remake_loop(op, operands, [op.outputs[i] for i in kept], len(moving))))
    return [results.get(i) or op.inputs[2 + i] for i in range(len(op.outputs))]


def _range_in_body(trip_ranges: Mapping[Tensor, Range], x: Tensor) -> Range | None:
    return trip_ranges.get(x) or known_range(x)


def _trip_ranges(body: Graph, trips: Dim) -> dict[Tensor, Range]:
    """Bounds on the trip counter, and on what is a fixed distance from it or from its negative."""
    ranges: dict[Tensor, Range] = {body.inputs[0]: (0, trips - 1)}
    for op in body.ops:
        if not any(tensor in ranges for tensor in op.inputs):
            continue
        if op.primitive in (RESHAPE, BROADCAST, IDENTITY):
            ranges[op.result] = ranges[op.inputs[0]]
        elif op.primitive in (ADD, SUB, CAST) and op.result.dtype.name in ("int32", "int64"):
            left, right = (_range_in_body(ranges, x) for x in (op.inputs[0], op.inputs[-1]))
            if left is None or right is None:
                continue
            low, high = left
            if op.primitive is not CAST:
                right = right if op.primitive is ADD else (-right[1], -right[0])
                low, high = low + right[0], high + right[1]
            if fits_type((low, high), op.result.dtype):
                ranges[op.result] = low, high
    return ranges


@rewrites(LOOP)
def unchecked_trip_indices(op: Op) -> list[Tensor] | None:
    """Indexing by the trip counter needs no check if there are too few trips to leave the range."""
    loop = Loop(op)
    body = loop.body
    checks = [x for x in body.ops if x.primitive in (GATHER, SCATTER) and x.attributes["checked"]]
    changed = False
    for limit in most_trips(loop) if checks else ():
        range_of = functools.partial(_range_in_body, _trip_ranges(body, limit))
        for check in checks:
            if stays_in_range(check, range_of):
                check.attributes = {**check.attributes, "checked": False}
                changed = True
    return remake_loop(op, op.inputs, op.outputs, loop.carried) if changed else None


def _is_free(op: Op) -> bool:
    """Whether reading the op's result costs no more than reading a stored copy of it."""
    return op.kind is Kind.VIEW or not op.inputs


@rewrites(LOOP)
def hoist_invariants(op: Op) -> list[Tensor] | None:
    """Work that is the same on every trip is done once, before the first."""
    loop = Loop(op)
    body = loop.body
    runs = surely_runs(loop)
    varying = set(body.inputs[: loop.first_invariant])
    hoisted: set[Op] = set()
    for inner in body.ops:
        size = max(nominal(tensor.size) for tensor in inner.outputs)
        harmless = inner.kind is not Kind.CONTROL and size <= _LARGEST_SPECULATION
        movable = (
            _is_free(inner)
            or runs
            or (harmless and not may_fail(inner.primitive, inner.attributes))
        )
        if not varying.isdisjoint(inner.inputs) or inner.primitive is AFTER or not movable:
            varying.update(inner.outputs)
        elif not _is_free(inner):
            hoisted.add(inner)
    if not hoisted:
        return None
    read = set(body.outputs)
    for inner in reversed(body.ops):
        if inner not in hoisted and not read.isdisjoint(inner.outputs):
            read.update(inner.inputs)
    wanted = [x for inner in body.ops if inner in hoisted for x in inner.outputs if x in read]
    copies = dict(zip(body.inputs, op.inputs, strict=True))
    values = copy_ops(body, op.result.graph, copies, wanted)
    substitute(body, {tensor: new_input(body, tensor) for tensor in wanted})
    return remake_loop(op, [*op.inputs, *values], op.outputs, loop.carried)
