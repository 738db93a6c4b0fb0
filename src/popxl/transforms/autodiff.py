"""Gradient graphs. Benday finds each op's gradient, and says which forward tensors that reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from popart import popart_exception
from popart.errors import translated
from popxl.context import changed
from popxl.effects import Effects
from popxl.graph import Graph
from popxl.tensor import Tensor
from popxl.transforms.backward import Backward
from popxl.transforms.connections import ExpectedConnection, ExpectedConnectionType, GradGraphInfo

__all__ = ["ExpectedConnection", "ExpectedConnectionType", "GradGraphInfo", "autodiff"]


class _Differentiator:
    """What one `autodiff` shares between a graph and those that it calls."""

    def __init__(self, supplied: Mapping[Graph, GradGraphInfo], reusable: bool) -> None:
        self.whole = dict(supplied)
        """Those that serve every call of their graph."""
        self.reusable, self.effects = reusable, Effects()
        self.made: dict[tuple[Any, ...], GradGraphInfo] = {}

    def build(
        self, graph: Graph, provided: Sequence[Tensor], required: Sequence[Tensor]
    ) -> GradGraphInfo:
        for op in graph._ops:
            if op.written(self.effects):
                raise popart_exception(
                    f"graph {graph.name!r} has no gradient, since `{op}` writes in place; use the "
                    "op without `_`, or `a = a + b` for `a += b`"
                )
        return Backward(graph, self.of_callee, self.effects).build(provided, required)

    def of_callee(
        self, graph: Graph, provided: Sequence[Tensor], required: Sequence[Tensor]
    ) -> GradGraphInfo:
        """Only what this call needs, unless the caller of `autodiff` will get it to keep."""
        if self.reusable and graph not in self.whole:
            own = [t for at, t in enumerate(graph._outputs) if at not in graph._residuals]
            self.whole[graph] = self.build(graph, own, graph.inputs)
        if graph in self.whole:
            return self.whole[graph]
        key = (graph, tuple(provided), tuple(required))
        if key not in self.made:
            self.made[key] = self.build(graph, provided, required)
        return self.made[key]


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> Any:
    """The `GradGraphInfo` of a new graph, or with `return_all_grad_graphs` a dict of them.

    The intermediates that it needs become further outputs of `graph`, and of its calls.
    """
    provided = list(graph._outputs if grads_provided is None else grads_provided)
    required = list(graph._inputs if grads_required is None else grads_required)
    for t in (*provided, *required):
        graph._own(t, "a tensor with a gradient")
    differentiator = _Differentiator(called_graphs_grad_info or {}, return_all_grad_graphs)
    with translated(), changed(scopes=()):
        info = differentiator.build(graph, provided, required)
    return {**differentiator.whole, graph: info} if return_all_grad_graphs else info
