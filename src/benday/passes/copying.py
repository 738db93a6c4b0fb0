"""Copying the needed part of a user's graph into the compiler's own `Ir`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from benday.ir.dimensions import canonical, map_dimensions
from benday.ir.editing import Copier
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import TensorType
from benday.ops.aliases import VERSION
from benday.ops.views import STOP_GRADIENT


class _Canonicalizer(Copier):
    """Spells each dimension in one way, and leaves out what only marks a write or a gradient."""

    def type_for(self, tensor: Tensor) -> TensorType:
        if not self.graph.ir.symbols.replacements:
            return tensor.type
        return TensorType(tensor.dtype, tuple(map(canonical, tensor.shape)))

    def attributes_for(self, op: Op) -> dict[str, Any]:
        if not self.graph.ir.symbols.replacements:
            return op.attributes
        return dict(map_dimensions(op.attributes, canonical))

    def copy_op(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        if op.primitive is VERSION or op.primitive is STOP_GRADIENT:
            return inputs[:1]
        return super().copy_op(op, inputs)


def copy_inputs(source: Graph, graph: Graph) -> dict[Tensor, Tensor]:
    copies: dict[Tensor, Tensor] = {}
    graph.inputs = list(map(_Canonicalizer(graph, copies), source.inputs))
    for old, new in copies.items():
        if not old.name.startswith("%") or source.names.get(old.name) is not None:
            new.name, graph.names[old.name] = old.name, new
    return copies


def copy_ops(
    source: Graph, graph: Graph, copies: dict[Tensor, Tensor], wanted: Sequence[Tensor]
) -> list[Tensor]:
    """Append to `graph` what computes `wanted` from the tensors in `copies`, which it extends.

    Control ops still call the graphs that they called.
    """
    copy = _Canonicalizer(graph, copies)
    copy.copy_ops(source.needed_ops(wanted))
    results = [copy(tensor) for tensor in wanted]
    if graph.ir.trace:
        graph.ir.trace.succeeded(zip(wanted, results))
    return results


def copy_names(source: Graph, graph: Graph, copies: Mapping[Tensor, Tensor]) -> None:
    for name, old in source.names.items():
        new = copies.get(old)
        if new is None or graph.names.setdefault(name, new) is not new:
            continue
        if name == old.name and new.role in ("result", "constant"):
            new.name = name
