"""The interface between a control op and its graphs, kept as narrow as it can be."""

from __future__ import annotations

from collections.abc import Sequence

from benday.ir.dimensions import prove
from benday.ir.editing import substitute
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.loops import Loop, first_invariant
from benday.ops.control import IF, LOOP
from benday.ops.folding import from_dims, known_dims
from benday.passes.copying import copy_inputs, copy_names, copy_ops


def adopt(op: Op) -> None:
    """Give the op copies of its graphs, unless it has them."""
    ir = op.result.graph.ir
    graphs = []
    for source, _ in op.calls:
        graph = source
        if source.ir is not ir:
            graph = ir.create_graph(source.name)
            copies = copy_inputs(source, graph)
            with ir.origin(*op.nodes):
                graph.outputs = copy_ops(source, graph, copies, source.outputs)
            copy_names(source, graph, copies)
        graphs.append(graph)
    op.attributes = {**op.attributes, "graphs": tuple(graphs)}


def move_known_operands(op: Op) -> bool:
    """Let the graphs hold their own constants and dimensions, and read each operand once."""
    moved = False
    for graph, positions in op.calls:
        replaced: dict[Tensor, Tensor] = {}
        first_input: dict[Tensor, Tensor] = {}
        ops, graph.ops = graph.ops, []
        for inner, position in list(zip(graph.inputs, positions))[first_invariant(op) :]:
            operand = op.inputs[position]
            if operand.role == "constant":
                replaced[inner] = graph.capture(operand)
            elif operand.dims is not None:
                replaced[inner] = from_dims(graph, operand.dims, operand.dtype)
            elif first_input.setdefault(operand, inner) is not inner:
                replaced[inner] = first_input[operand]
        graph.ops += ops
        if replaced:
            substitute(graph, replaced)
            moved = True
    return moved


def drop_unused_results(op: Op) -> bool:
    used = [bool(tensor.uses) for tensor in op.outputs]
    if all(used):
        return False
    graphs: Sequence[Graph] = op.attributes["graphs"]
    if op.primitive is LOOP:
        count = Loop(op).carried
        # The last stack stays if its length is what ends the loop.
        if len(used) > count and not any(used[count:]) and not _ends_by_trips(op):
            used[count] = True
        used = _needed_by_later_trips(Loop(op), used)
        kept = [True, True, *used[:count], *[True] * (len(graphs[0].inputs) - 2 - count)]
        keep_inputs(op, [kept])
        op.attributes["carried"] = sum(used[:count])
    for graph in graphs:
        leading = len(graph.outputs) - len(used)
        graph.outputs[leading:] = [x for x, keep in zip(graph.outputs[leading:], used) if keep]
    op.outputs = [tensor for tensor, keep in zip(op.outputs, used) if keep]
    return not all(used)


def _ends_by_trips(op: Op) -> bool:
    trips = known_dims(op.inputs[op.calls[0][1][0]])
    return trips is not None and prove(trips.item(), "<=", Loop(op).length)


def _needed_by_later_trips(loop: Loop, used: list[bool]) -> list[bool]:
    condition, *results = loop.body.outputs
    carried = {tensor: index for index, tensor in enumerate(loop.current)}
    used = list(used)
    pending = [condition, *(tensor for tensor, keep in zip(results, used) if keep)]
    seen: set[Tensor | Op] = set()
    while pending:
        tensor = pending.pop()
        source = tensor.producer or tensor
        if source in seen:
            continue
        seen.add(source)
        if tensor in carried:
            used[carried[tensor]] = True
            pending.append(results[carried[tensor]])
        elif tensor.producer is not None:
            pending += tensor.producer.inputs
    return used


def drop_unused_inputs(op: Op) -> None:
    kept, first = [], first_invariant(op)
    for graph, _ in op.calls:
        returned = set(graph.outputs)
        inputs = enumerate(graph.inputs)
        kept.append([index < first or bool(x.uses) or x in returned for index, x in inputs])
    keep_inputs(op, kept)


def keep_inputs(op: Op, kept: Sequence[Sequence[bool]]) -> None:
    """Keep these inputs of each graph. A Loop's or Call's operands end up in its graph's order."""
    operands = op.inputs[:1] if op.primitive is IF else []
    places: dict[Tensor, int] = {}
    taken = []
    for (graph, positions), keeps in zip(op.calls, kept, strict=True):
        graph.inputs = [tensor for tensor, keep in zip(graph.inputs, keeps, strict=True) if keep]
        mine = []
        for operand in (op.inputs[position] for position, keep in zip(positions, keeps) if keep):
            if op.primitive is not IF or operand not in places:
                places[operand] = len(operands)
                operands.append(operand)
            mine.append(places[operand])
        taken.append(tuple(mine))
    op.inputs = operands
    op.attributes = {**op.attributes, "positions": tuple(taken)}
