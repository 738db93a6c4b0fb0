"""The fates of the nodes and tensors that no program's trace speaks of."""

from __future__ import annotations

from collections.abc import Collection

from benday.ir.tracing import IMPORT, Place
from benday.runtime.explaining.catalog import Catalog
from benday.runtime.explaining.fates import learn
from benday.runtime.explaining.results import NodeFate, NodeInfo, TensorFate

_OF_RESULTS: dict[NodeFate, TensorFate] = {
    "probed": "probed",
    "skipped": "skipped",
    "unused": "unused",
}
_OPERANDS_READ = {
    **dict.fromkeys(["Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"], 0),
    "CastLike": 1,
}
"""Of the later operands, these operators need only the type or the shape."""


def tell_the_rest(catalog: Catalog, reached: Collection[int]) -> None:
    """`reached` has the nodes that were lowered, or that Python ran."""
    for number in sorted(reached, reverse=True):
        for body in catalog.bodies(number):
            _tell_body(catalog, reached, number, body)
    _tell_restated(catalog, reached)
    _tell_bypassed(catalog)
    handled = (x for x in catalog.nodes if x.fate not in _OF_RESULTS)
    read = {tensor for node in handled for tensor in node.inputs}
    for place, graph in catalog.graphs.items():
        _tell_ports(catalog, place, read)
        read.update(catalog.find(place, *graph.outputs))
    for node in catalog.nodes:
        for number in node.outputs:
            # No tensor holds a value that something needs, so a rewrite has done without it.
            usual: TensorFate = "removed" if number in read else "unused"
            learn(catalog.tensors[number], fate=_OF_RESULTS.get(node.fate, usual))


def tell_probed(catalog: Catalog, askers: Collection[Place]) -> None:
    """The nodes that lead only to those which ask a probe: the step leaves them to that."""
    wanted: set[int] = set()
    for node, source in zip(catalog.nodes[::-1], catalog.model_nodes[::-1]):
        if node.fate == "unused" and not wanted.isdisjoint(node.outputs):
            learn(node, fate="probed")
        if node.fate == "probed" or source.place in askers:
            wanted.update(node.inputs)
    for tensor in (catalog.tensors[number] for number in wanted):
        if tensor.fate == "unused":
            learn(tensor, fate="probed")


def _tell_body(catalog: Catalog, reached: Collection[int], caller: int, body: Place) -> None:
    node, graph = catalog.nodes[caller], catalog.graphs[body]
    needed = [catalog.node_at[each.place] for each in graph.needed(graph.outputs)]
    if node.fate == "host":
        kernels = {x for each in needed for x in catalog.nodes[each].kernels}
        learn(node, fate="host", kernels=kernels)
    is_entered = any(number in reached for number in needed)
    if not is_entered and (node.operator == "If" or node.fate == "host"):
        _skip(catalog, body)
        return
    for number in needed:
        if number not in reached and node.fate != "unused":
            # As in a Loop whose trips all run at once: the ops are credited to the caller.
            learn(catalog.nodes[number], fate="removed", kernels=node.kernels, rewrites=[IMPORT])


def _skip(catalog: Catalog, body: Place, within: tuple[Place, ...] = ()) -> None:
    graph = catalog.graphs[body]
    for number in catalog.find(body, *graph.inputs, *graph.initializers):
        learn(catalog.tensors[number], fate="skipped")
    for node in graph.nodes:
        learn(catalog.nodes[number := catalog.node_at[node.place]], fate="skipped")
        for inner in catalog.bodies(number):
            # A function may call itself, which is an error only where it is reached.
            if inner not in within:
                _skip(catalog, inner, (*within, body))


def _tell_restated(catalog: Catalog, reached: Collection[int]) -> None:
    """A node whose reader was lowered without it, as NonZero is before a masked write."""
    wanted: set[int] = set()
    for number, node in reversed(list(enumerate(catalog.nodes))):
        if number not in reached and node.fate == "unused" and not wanted.isdisjoint(node.outputs):
            learn(node, fate="removed", rewrites=[IMPORT])
        if node.fate not in _OF_RESULTS and not catalog.model_nodes[number].bodies:
            wanted.update(node.inputs)


def _tell_bypassed(catalog: Catalog) -> None:
    """A node whose reader works on what lies before it, as Conv does behind DequantizeLinear."""
    reader_of: dict[int, int] = {}
    for number, node in reversed(list(enumerate(catalog.nodes))):
        heir = next((reader_of[x] for x in node.outputs if x in reader_of), None)
        if heir is not None and _is_bypassed(catalog, node, kernels := catalog.nodes[heir].kernels):
            node.fate, node.heir = "removed", heir
            learn(node, fate="removed", kernels=kernels)
            for tensor in node.outputs:
                catalog.tensors[tensor].fate = "unused"
        if node.kernels and node.fate in ("computed", "removed") and not catalog.bodies(number):
            reader_of |= dict.fromkeys(node.inputs[: _OPERANDS_READ.get(node.operator)], number)


def _is_bypassed(catalog: Catalog, node: NodeInfo, kernels: Collection[int]) -> bool:
    """`kernels` are those of a node that needs its result."""
    if node.fate != "folded":
        return node.fate == "unused"
    operands = (catalog.tensors[x] for x in node.inputs[: _OPERANDS_READ.get(node.operator)])
    is_read = any(catalog.tensors[x].readers for x in node.outputs)
    return not is_read and any(x in kernels for operand in operands for x in operand.readers)


def _tell_ports(catalog: Catalog, place: Place, read: Collection[int]) -> None:
    """Inputs and initializers that only Python reads, or that are returned as they are."""
    graph = catalog.graphs[place]
    for name in (*graph.inputs, *graph.initializers):
        (number,) = catalog.find(place, name)
        tensor = catalog.tensors[number]
        if tensor.fate == "unused" and (number in read or (not place and name in graph.outputs)):
            fed: TensorFate = "removed" if place else "input"
            learn(tensor, fate="constant" if name in graph.initializers else fed)
