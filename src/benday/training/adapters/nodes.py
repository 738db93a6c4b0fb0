"""Adding an adapter's two products to a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benday.ir.types import Array
from benday.onnx_io.file import protos, tensors
from benday.training.adapters.products import Product, graphs_of


class Adapter(NamedTuple):
    """The names of its matrices, of [depth, rank] and [rank, columns]."""

    down: str
    up: str


class Names:
    """Gives names that no tensor or node of a model has."""

    def __init__(self, main: protos.GraphProto) -> None:
        self._taken = {
            name
            for graph in graphs_of(main)
            for names in (
                *([node.name, *node.output] for node in graph.node),
                (x.name for x in (*graph.input, *graph.initializer)),
            )
            for name in names
        }

    def new(self, stem: str, ending: str) -> str:
        name, number = stem + ending, 1
        while name in self._taken:
            name = f"{stem}.{(number := number + 1)}{ending}"
        self._taken.add(name)
        return name


def attach(
    model: protos.ModelProto,
    adapted: Sequence[tuple[Product, Adapter]],
    values: Mapping[str, Array],
    scale: float = 1.0,
) -> None:
    """Add `scale * rows @ down @ up` to the result of each product of `model`."""
    names = Names(model.graph)
    for name, value in values.items():
        _add_constant(model, name, value)
    by_graph: dict[int, dict[str, tuple[Product, Adapter]]] = {}
    for product, adapter in adapted:
        by_graph.setdefault(id(product.graph), {})[product.result] = product, adapter
    # Inner graphs first, since putting a node back into its graph copies its bodies.
    for graph in reversed(list(graphs_of(model.graph))):
        nodes = []
        for node in graph.node if id(graph) in by_graph else ():
            nodes.append(node)
            if node.output and (found := by_graph[id(graph)].get(node.output[0])):
                nodes += _branch(model, names, node, *found, scale)
        if nodes:
            del graph.node[:]
            graph.node.extend(nodes)


def _branch(
    model: protos.ModelProto,
    names: Names,
    last: protos.NodeProto,
    product: Product,
    adapter: Adapter,
    scale: float,
) -> list[protos.NodeProto]:
    """The nodes to follow `last`, which gives up its output's name to them."""
    stem, nodes = product.node.name or product.result, []

    def add(operator: str, role: str, *inputs: str, output: str = "") -> str:
        name = names.new(stem, f"/{role}")
        output = output or names.new(name, "_output")
        nodes.append(protos.NodeProto(name=name, op_type=operator, input=inputs, output=[output]))
        return output

    last.output[0] = names.new(product.result, "_frozen")
    narrow = add("MatMul", "lora_A", product.rows, adapter.down)
    if scale != 1:
        factor = names.new(stem, "/lora_scale_value")
        _add_constant(model, factor, np.array(scale, product.matrix.dtype))
        narrow = add("Mul", "lora_scale", narrow, factor)
    change = add("MatMul", "lora_B", narrow, adapter.up)
    add("Add", "lora_sum", last.output[0], change, output=product.result)
    return nodes


def _add_constant(model: protos.ModelProto, name: str, value: Array) -> None:
    code = tensors.code_of(value.dtype)
    model.graph.initializer.add(
        name=name, data_type=code, dims=value.shape, raw_data=value.tobytes()
    )
    # Until version 4 of the format, every initializer had to be listed as an input.
    model.ir_version = max(model.ir_version, 4)
