"""Products in reduced precision: which may round their operands, and storing those as rounded.

A product's `precision` says all that its result depends on. Where an operand is stored in that
precision, the product only reads fewer bytes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from benday.ir.dimensions import Dim, nominal, product
from benday.ir.editing import prune
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ir.primitive import Kind, Primitive
from benday.ir.types import FLOAT32
from benday.ops.apply import apply
from benday.ops.control import reapply
from benday.ops.products import CONV, CONV_FILTER_GRADIENT, MATMUL, NARROW
from benday.ops.views import AFTER, BROADCAST, CONCAT, PAD, RESHAPE, SLICE, TRANSPOSE, sources
from benday.passes.layout import COMPUTED_IN_PLACE
from benday.passes.sensitivity import Sensitivity

_SHORTEST_SUM = 16
"""Shorter ones gain no time, and are often geometry, such as positions times frequencies."""
_DEEPEST_VIEW = 12


def choose_precision(
    ir: Ir, precision: str, products: Container[Primitive] = (MATMUL, CONV)
) -> None:
    """Give it to those of the `products` that lose no more by it than a network's layers do."""
    sensitivity = Sensitivity()
    sensitivity.analyze(ir.main)
    for op in (op for graph in ir.graph_schedule() for op in graph.ops):
        is_product = op.primitive in products and op.result.dtype == FLOAT32
        if is_product and nominal(_terms(op)) >= _SHORTEST_SUM and sensitivity.allows_narrowing(op):
            op.attributes = {**op.attributes, "precision": precision}


def _terms(op: Op) -> Dim:
    """Of each of its sums."""
    if op.primitive is CONV_FILTER_GRADIENT:
        return product((op.inputs[1].shape[0], *op.inputs[1].shape[2:]))
    return product(op.inputs[1].shape[1:]) if op.primitive is CONV else op.inputs[0].shape[-1]


def narrow_operands(ir: Ir, precision: str) -> None:
    """Round each computed operand in the kernel that computes it, before any view of it."""
    for graph in ir.graph_schedule():
        _Narrower(graph, precision).rewrite()


def _origins(tensor: Tensor, depth: int = _DEEPEST_VIEW) -> list[Tensor] | None:
    """The tensor and all that it is a view of, if kernels compute all of its elements."""
    op = tensor.producer
    if op is None or tensor.dtype != FLOAT32 or depth == 0:
        return None
    if op.kind in COMPUTED_IN_PLACE:
        return [tensor]
    is_view = op.primitive in (AFTER, BROADCAST, CONCAT, PAD, RESHAPE, SLICE, TRANSPOSE)
    if not is_view or (op.primitive is PAD and op.attributes["value"] != 0):
        return None
    found = [tensor]
    for source in dict.fromkeys(sources(op)):
        # Concats of Concats are followed less far, which bounds the search.
        origins = _origins(source, (depth - 1) // (2 if op.primitive is CONCAT else 1))
        if origins is None:
            return None
        found += origins
    return found


class _Narrower:
    def __init__(self, graph: Graph, precision: str) -> None:
        self.graph, self.precision = graph, precision
        self.narrowed: dict[Tensor, Tensor] = {}

    def rewrite(self) -> None:
        graph, wanted = self.graph, set[Tensor]()
        readers = defaultdict[Op, list[int]](list)
        for op in graph.ops:
            narrows = op.attributes.get("precision") == self.precision
            for position, tensor in enumerate(op.inputs if narrows else ()):
                if op.kind is Kind.PRODUCT and (origins := _origins(tensor)):
                    wanted.update(origins)
                    readers[op].append(position)
        before, graph.ops = graph.ops, []
        for op in before:
            for position in readers[op]:
                op.replace_input(position, self.narrowed[op.inputs[position]])
            graph.ops.append(op)
            if op.outputs and op.result in wanted:
                self.narrowed[op.result] = self._narrow(op)
        prune(graph)

    def _narrow(self, op: Op) -> Tensor:
        if op.kind is Kind.VIEW:
            read = [self.narrowed[x] for x in sources(op)]
            return reapply(op, self.graph, [*read, *op.inputs[len(read) :]])[0]
        with self.graph, self.graph.ir.origin(*op.nodes):
            return apply(NARROW, op.result, precision=self.precision)
