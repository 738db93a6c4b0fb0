"""Every node and tensor of a model's file, in its subgraphs and functions too."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from benday.ir.tracing import Place
from benday.onnx_io.file.structure import ModelGraph, ModelNode, read_graph, read_nodes
from benday.runtime.explaining.results import NodeInfo, TensorInfo

if TYPE_CHECKING:
    from benday.onnx_io.file.model import Model


class Catalog:
    """A function's nodes appear once, however often it is called."""

    def __init__(self, model: Model | None) -> None:
        self.nodes: list[NodeInfo] = []
        self.tensors: list[TensorInfo] = []
        self.graphs: dict[Place, ModelGraph] = {}
        self.model_nodes: list[ModelNode] = []
        self.node_at: dict[Place, int] = {}
        self._tensor_at: dict[tuple[Place, str], int] = {}
        if model is None:
            return
        self._add(read_graph(model.proto.graph, {}, {}), (), "")
        for key, function in model.functions.items():
            nodes = read_nodes(function.node, {}, {}, 0, (key,))
            body = ModelGraph(function.name, function.input, function.output, nodes)
            self._add(body, (key,), f"function {function.name}")

    def _add(self, graph: ModelGraph, place: Place, label: str) -> None:
        self.graphs[place] = graph
        for name in dict.fromkeys([*graph.inputs, *graph.initializers, *graph.producers]):
            self._tensor_at[place, name] = len(self.tensors)
            self.tensors.append(TensorInfo(name, label))
        for node in graph.nodes:
            inputs, outputs = (tuple(self.find(place, *x)) for x in (node.reads, node.outputs))
            self.node_at[node.place] = len(self.nodes)
            self.model_nodes.append(node)
            self.nodes.append(NodeInfo(node.name, node.operator, label, inputs, outputs))
            for attribute, body in node.bodies.items():
                inner = f"{attribute} of {node.name}" + (f", in {label}" if label else "")
                self._add(body, (*node.place, attribute), inner)

    def find(self, graph: Place, *names: str) -> Iterator[int]:
        """The tensors that these names mean in a graph. The importer's own names mean none."""
        for name in names:
            scopes = (graph[:length] for length in range(len(graph), -1, -2))
            found = (self._tensor_at.get((scope, name)) for scope in scopes)
            if (number := next((x for x in found if x is not None), None)) is not None:
                yield number

    def bodies(self, number: int) -> list[Place]:
        """A node's subgraphs, and the function that it calls."""
        node = self.model_nodes[number]
        places: list[Place] = [(*node.place, attribute) for attribute in node.bodies]
        function = ((*node.kind, node.overload),)
        return [*places, function] if function in self.graphs else places
