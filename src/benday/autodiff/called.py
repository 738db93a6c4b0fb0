"""What a backward graph expects, and how an op that calls graphs is wired to it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from benday.errors import Error
from benday.ir.editing import prune_tail
from benday.ir.graph import Graph, Op, Tensor
from benday.ops.control import LOOP

Member = TypeVar("Member", bound=enum.Enum)


class ExpectedConnectionType(enum.StrEnum):
    Fwd = "Fwd"
    """The forward tensor's value."""
    FwdGrad = "FwdGrad"
    """Its gradient."""


class GradOpInType(enum.StrEnum):
    In = "In"
    """An input of the forward op."""
    Out = "Out"
    """An output of the forward op."""
    GradOut = "GradOut"
    """The gradient of an output of the forward op."""


def _member(kind: type[Member], given: Any) -> Member:
    if given not in kind.__members__:
        raise Error(f"{given!r} is no {kind.__name__}", hint=f"use {', '.join(kind.__members__)}")
    return kind[given]


@dataclass(frozen=True)
class ExpectedConnection:
    """A forward tensor's name, and whether its value or its gradient is meant."""

    name: str
    kind: ExpectedConnectionType

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", _member(ExpectedConnectionType, self.kind))


@dataclass(frozen=True)
class BwdGraphInfo:
    """A backward graph's name in `ir.graphs`, and the meaning of its inputs and outputs."""

    graph_id: str
    expected_inputs: Sequence[ExpectedConnection] = ()
    expected_outputs: Sequence[ExpectedConnection] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "expected_inputs", tuple(self.expected_inputs))
        object.__setattr__(self, "expected_outputs", tuple(self.expected_outputs))


def record(
    backward: Graph,
    values: Mapping[Tensor, Tensor],
    gradients: Mapping[Tensor, Tensor],
    results: Sequence[Tensor],
) -> BwdGraphInfo:
    """Finish a backward graph, which keeps only the inputs that it reads.

    The mappings give the forward tensor whose value or gradient each input is. `results` has the
    forward input for each output.
    """
    prune_tail(backward, 0, backward.outputs)
    backward.inputs = [x for x in backward.inputs if x.uses or x in backward.outputs]
    value, gradient = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad
    inputs = [
        ExpectedConnection(values[x].name, value)
        if x in values
        else ExpectedConnection(gradients[x].name, gradient)
        for x in backward.inputs
    ]
    outputs = [ExpectedConnection(tensor.name, gradient) for tensor in results]
    return BwdGraphInfo(backward.name, inputs, outputs)


@dataclass(frozen=True)
class GradInOutMapper:
    """Where one input of a gradient op comes from."""

    grad_index: int
    forward_index: int
    source: GradOpInType

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", _member(GradOpInType, self.source))


class CallsGraphs(Protocol):
    """An op that calls graphs. `position` counts those graphs."""

    @property
    def called_graphs(self) -> Sequence[Graph]: ...

    def input_index(self, position: int, index: int) -> int:
        """The op's input that feeds input `index` of a called graph."""

    def output_index(self, position: int, index: int) -> int:
        """The op's output that comes from output `index` of a called graph."""


@dataclass
class CallSite:
    """A Call, If or Loop, with graphs that are its own or have the same meaning."""

    op: Op
    called_graphs: Sequence[Graph]

    def input_index(self, position: int, index: int) -> int:
        return index if self.op.primitive is LOOP else self.op.calls[position][1][index]

    def output_index(self, position: int, index: int) -> int:
        # A Loop's body gives its condition first, which is no result of the op.
        return index - (self.op.primitive is LOOP)


def _unchanged(index: int) -> int:
    return index


class CalledGraphGradOpHelper:
    """Turns the records of an op's called graphs into the wiring of its gradient op.

    In both mappings `grad_index` gives the gradient op's index for one of the backward graph's.
    """

    def __init__(self, op: Op | CallsGraphs) -> None:
        self.op = CallSite(op, [graph for graph, _ in op.calls]) if isinstance(op, Op) else op
        self._infos: dict[str, BwdGraphInfo] | None = None

    def set_bwd_graph_infos(
        self, infos: Mapping[str, BwdGraphInfo] | Sequence[BwdGraphInfo]
    ) -> None:
        """Set the records: by the forward graph's name, or in the order of the called graphs."""
        names = [graph.name for graph in self.op.called_graphs]
        self._infos = dict(infos if isinstance(infos, Mapping) else zip(names, infos, strict=False))

    def bwd_graph_info(self, position: int) -> BwdGraphInfo:
        graphs = self.op.called_graphs
        if not 0 <= position < len(graphs):
            raise Error(f"the op calls {len(graphs)} graph(s), and none at position {position}")
        if self._infos is None or graphs[position].name not in self._infos:
            raise Error(
                f"there is no backward graph for {graphs[position].name!r} yet",
                hint="give its record to set_bwd_graph_infos first",
            )
        return self._infos[graphs[position].name]

    def bwd_graph(self, position: int) -> Graph:
        name = self.bwd_graph_info(position).graph_id
        graphs = self.op.called_graphs[position].ir.graphs
        if name not in graphs:
            raise Error(f"the record names the backward graph {name!r}, which does not exist")
        return graphs[name]

    def grad_input_info(
        self, position: int, grad_index: Callable[[int], int] = _unchanged
    ) -> list[GradInOutMapper]:
        """The source of each input of the backward graph."""
        expected = self.bwd_graph_info(position).expected_inputs
        graph, mappers = self.op.called_graphs[position], []
        inputs, outputs = _indices(graph.inputs), _indices(graph.outputs)
        for index, connection in enumerate(expected):
            name, value = connection.name, connection.kind is ExpectedConnectionType.Fwd
            if name in outputs:
                source = GradOpInType.Out if value else GradOpInType.GradOut
                forward = self.op.output_index(position, outputs[name])
            elif name in inputs and value:
                source, forward = GradOpInType.In, self.op.input_index(position, inputs[name])
            elif name in inputs:
                raise Error(
                    f"the backward graph of {graph.name!r} expects the gradient of its input "
                    f"{name!r}, which only that backward graph can compute"
                )
            else:
                raise _unconnected(graph, name)
            mappers.append(GradInOutMapper(grad_index(index), forward, source))
        return mappers

    def grad_output_to_forward_input(
        self, position: int, grad_index: Callable[[int], int] = _unchanged
    ) -> dict[int, int]:
        """For each output of the backward graph, the op's input whose gradient it is."""
        expected = self.bwd_graph_info(position).expected_outputs
        graph, mapping = self.op.called_graphs[position], {}
        inputs, outputs = _indices(graph.inputs), _indices(graph.outputs)
        for index, connection in enumerate(expected):
            if connection.name not in inputs and connection.name not in outputs:
                raise _unconnected(graph, connection.name)
            if connection.name not in inputs or connection.kind is ExpectedConnectionType.Fwd:
                raise Error(
                    f"output {index} of the backward graph of {graph.name!r} is not the gradient "
                    f"of an input: it is {connection.kind} of {connection.name!r}"
                )
            mapping[grad_index(index)] = self.op.input_index(position, inputs[connection.name])
        return mapping


def _indices(tensors: Sequence[Tensor]) -> dict[str, int]:
    return {tensor.name: index for index, tensor in reversed(list(enumerate(tensors)))}


def _unconnected(graph: Graph, name: str) -> Error:
    return Error(
        f"the record names {name!r}, which is neither an input nor an output of {graph.name!r}",
        hint="make it an output of the graph, or recompute it in the backward graph",
    )
