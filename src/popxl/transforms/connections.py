"""How a gradient graph is wired to its forward graph."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass

from popxl.graph import Graph
from popxl.site_info import CallSiteInfo
from popxl.tensor import Tensor


class ExpectedConnectionType(enum.Enum):
    Fwd = 0
    FwdGrad = 1


@dataclass(frozen=True)
class ExpectedConnection:
    """A forward tensor's value, or its gradient."""

    connection_type: ExpectedConnectionType
    fwd_tensor: Tensor


@dataclass(frozen=True)
class GradGraphInfo:
    graph: Graph
    forward_graph: Graph
    expected_inputs: tuple[ExpectedConnection, ...]
    expected_outputs: tuple[ExpectedConnection, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(each.fwd_tensor for each in self.expected_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(each.fwd_tensor for each in self.expected_outputs)

    def _connected(self, kind: ExpectedConnectionType) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs of the gradient graph, each with its forward tensor."""
        for t, each in zip(self.graph._inputs, self.expected_inputs):
            if each.connection_type is kind:
                yield t, each.fwd_tensor

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        _check_call(fwd_call_info, self.forward_graph)
        values = self._connected(ExpectedConnectionType.Fwd)
        return {t: fwd_call_info.graph_to_parent(forward) for t, forward in values}

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        _check_call(grad_call_info, self.graph)
        return dict(zip(self.outputs, grad_call_info.outputs))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """A tensor that the call passes several times gets the sum, which adds an op."""
        _check_call(fwd_call_info, self.forward_graph)
        totals: dict[Tensor, Tensor] = {}
        for t, gradient in self.fwd_graph_ins_to_grad_parent_outs(grad_call_info).items():
            parent = fwd_call_info.graph_to_parent(t)
            with gradient._graph:
                totals[parent] = totals[parent] + gradient if parent in totals else gradient
        return totals


def _check_call(info: CallSiteInfo, graph: Graph) -> None:
    if graph not in info._site.callees:
        raise ValueError(f"this needs a call of {graph!r}, not of {info.called_graph!r}")
