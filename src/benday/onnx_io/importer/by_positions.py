"""Operators that only move strings about: their lowerings move the strings' positions instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from benday.ir.types import INT64, Array
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer.registry import runs_on_text
from benday.onnx_io.objects import is_text, strings, strings_at

DOMAIN = "benday.positions"

_READ_A_SHAPE = ("RandomNormalLike", "RandomUniformLike")
_MOVE = (
    *("CenterCropPad", "DepthToSpace", "Expand", "GatherElements", "GatherND", "OneHot", "Pad"),
    *("Resize", "ReverseSequence", "Scatter", "ScatterElements", "ScatterND", "Slice"),
    *("SpaceToDepth", "Split", "TensorScatter", "Tile", "Trilu", "Upsample", "GridSample"),
)
# Attributes under which an operator computes with the elements, and their defaults.
_ONLY_WITH = {
    "GridSample": ("mode", "nearest", "linear"),
    "Resize": ("mode", "nearest", "nearest"),
    "ScatterElements": ("reduction", "none", "none"),
    "ScatterND": ("reduction", "none", "none"),
    "Upsample": ("mode", "nearest", "nearest"),
}


def applies_to(node: ModelNode) -> bool:
    if node.domain or node.operator not in (*_MOVE, *_READ_A_SHAPE):
        return False
    if node.operator not in _ONLY_WITH:
        return True
    name, needed, default = _ONLY_WITH[node.operator]
    return node.string(name, default) == needed


def body(node: ModelNode, operands: Sequence[Any]) -> ModelGraph:
    """A function that does what `node` does to these operands."""
    inputs = [f"input {n}" for n in range(len(operands))]
    texts = [name for name, value in zip(inputs, operands) if is_text(value)]
    places = {name: f"positions of {name}" for name in texts}
    moved = [f"moved {n}" for n in range(len(node.outputs))]

    def part(given: Sequence[str], results: Sequence[str], operator: str = "") -> ModelNode:
        made = node.changed(inputs=tuple(given), outputs=tuple(results))
        if operator:
            made.domain, made.operator, made.attributes = DOMAIN, operator, {}
        return made

    numbers = [places.get(name, name) if own else "" for name, own in zip(inputs, node.inputs)]
    nodes = [part(texts, ["table", *places.values()], "Number"), part(numbers, moved)]
    if node.operator in _READ_A_SHAPE:
        return ModelGraph(node.name, inputs, moved, nodes)
    outputs = [f"output {n}" for n in range(len(moved))]
    nodes += [part(["table", name], [output], "Read") for name, output in zip(moved, outputs)]
    return ModelGraph(node.name, inputs, outputs, nodes)


@runs_on_text("Number", domain=DOMAIN)
def _number(*tensors: Array) -> tuple[Array, ...]:
    """Position 0 holds the empty string, since padding is 0."""
    table = np.concatenate([strings([""]), *(x.ravel() for x in tensors)])
    starts = np.cumsum([1, *(x.size for x in tensors)])
    return table, *(
        np.arange(start, start + x.size, dtype=INT64).reshape(x.shape)
        for start, x in zip(starts, tensors)
    )


runs_on_text("Read", domain=DOMAIN)(strings_at)
