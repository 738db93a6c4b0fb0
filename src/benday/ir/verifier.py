"""Checks the rules that every pass relies on. Tests run it; compilation does not."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Sequence

from benday.errors import Error
from benday.ir.dimensions import canonical, example
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ir.loops import invariant_inputs
from benday.ir.primitive import Kind
from benday.ir.types import TensorType, compute_dtype


def faults(ir: Ir, *, simplified: bool = False, lowered: bool = False) -> list[str]:
    """What is wrong with the `Ir`. With `simplified`, also by what `simplify` promises.

    In one that is `lowered`, arithmetic may widen small floats as it loads and round as it stores.
    """
    graphs = ir.graph_schedule()
    found = [f"graph {g.name!r}: {fault}" for g in graphs for fault in _of_graph(g, lowered)]
    if simplified:
        found += [f"graph {g.name!r}: {fault}" for g in graphs for fault in _of_simplified(g)]
        calls = Counter(callee for graph in graphs for op in graph.ops for callee, _ in op.calls)
        found += [f"graph {graph.name!r} has {n} callers" for graph, n in calls.items() if n > 1]
        if set(graphs) != set(ir.graphs.values()):
            found.append("the listed graphs are not those that can be reached")
    return found


def _of_graph(graph: Graph, lowered: bool) -> Iterator[str]:
    returned = [*graph.outputs, *(value._current() for value in graph.updates.values())]
    defined = {*graph.inputs, *graph.variables.values()}

    def is_known(tensor: Tensor) -> bool:
        return tensor.graph is graph and (tensor in defined or tensor.role == "constant")

    reads: dict[Tensor, Counter[Op]] = {}
    for op in graph.ops:
        for tensor in op.inputs:
            reads.setdefault(tensor, Counter())[op] += 1
            if not is_known(tensor):
                yield f"{op} reads {tensor} before it is defined"
        for tensor in op.outputs:
            if tensor in defined or tensor.producer is not op or tensor.graph is not graph:
                yield f"{op} is not the one producer of {tensor}"
            defined.add(tensor)
        mistyped = _type_fault(op, op.inputs, op.outputs)
        if mistyped and lowered and op.kind in (Kind.ELEMENTWISE, Kind.PRODUCT):
            mistyped = _type_fault(op, _widened(op.inputs), _widened(op.outputs))
        if mistyped:
            yield mistyped
    yield from (
        f"the output {tensor} is not defined" for tensor in returned if not is_known(tensor)
    )
    for tensor in defined.union(reads):
        if Counter(tensor.uses) != reads.get(tensor, Counter()):
            yield f"the uses of {tensor} are not the ops that read it"
    for name, value in graph.updates.items():
        if _sized(value.type) != _sized(graph.updated(name).type):
            yield f"variable {name!r} is given a value of another type"


def _type_fault(op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> str | None:
    try:
        typed = op.primitive.type_rule(*inputs, **op.attributes)
    except (Error, TypeError) as error:
        return f"{op} breaks its type rule: {error}"
    expected = [_sized(each) for each in (typed if isinstance(typed, list) else [typed])]
    if expected == [_sized(tensor.type) for tensor in outputs]:
        return None
    return f"{op} gives {[str(x.type) for x in op.outputs]}, but its rule says {typed}"


def _widened(tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = list(map(copy.copy, tensors))
    for tensor in copies:
        tensor.dtype = compute_dtype(tensor.dtype)
    return copies


def _sized(type: TensorType) -> TensorType:
    return TensorType(type.dtype, tuple(map(example, type.shape)))


def _of_simplified(graph: Graph) -> Iterator[str]:
    returned = set(graph.outputs_and_updates)
    if graph.captures:
        yield "it captures tensors"
    for op in graph.ops:
        if op.primitive.name in ("Version", "StopGradient"):
            yield f"{op} is still there"
        if not any(tensor.uses or tensor in returned for tensor in op.outputs):
            yield f"{op} is dead"
        if any(canonical(dim) != dim for x in (*op.inputs, *op.outputs) for dim in x.shape):
            yield f"{op} has a dimension that is not canonical"
        for inner, position in invariant_inputs(op):
            if op.inputs[position].role == "constant":
                yield f"{op} passes a constant to {inner}"
            if not inner.uses and inner not in inner.graph.outputs:
                yield f"{op} passes {inner}, which is never read"
