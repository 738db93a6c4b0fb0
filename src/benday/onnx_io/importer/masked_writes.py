"""Writes of one number wherever a mask is set.

PyTorch writes `x[mask] = 0` as a ScatterND at the NonZero of the mask. The number of those places
depends on data, which would cut the model and leave it without gradients, so the ScatterND is given
the mask instead. The other nodes stay, and run only if something still asks for them.
"""

from __future__ import annotations

import math

from benday import ops
from benday.errors import ShapeError
from benday.ir.dimensions import guard
from benday.ir.graph import Tensor
from benday.ir.types import BOOL
from benday.onnx_io.file.structure import ModelGraph, ModelNode


def with_masked_writes(graph: ModelGraph) -> ModelGraph:
    """A graph of the same meaning."""
    return graph.with_nodes([_masked(node, graph) or node for node in graph.nodes])


def _masked(node: ModelNode, graph: ModelGraph) -> ModelNode | None:
    if node.kind != ("", "ScatterND") or len(node.inputs) != 3:
        return None
    if node.string("reduction", "none") != "none":
        return None
    x, indices, updates = node.inputs
    mask, number = _mask_of(indices, graph), _repeated_in(updates, graph)
    if not mask or not number:
        return None
    return node.changed(inputs=(x, mask, number), attributes={}, lowered_by=_fill)


def _mask_of(indices: str, graph: ModelGraph) -> str | None:
    transpose = graph.producer(indices, "Transpose")
    if not (transpose and transpose.inputs):
        return None
    if any(x.ints != [1, 0] for x in transpose.attributes.values()):
        return None
    non_zero = graph.producer(transpose.inputs[0], "NonZero")
    return non_zero.inputs[0] if non_zero and non_zero.inputs else None


def _repeated_in(name: str, graph: ModelGraph) -> str | None:
    """The constant of one element that a tensor repeats."""
    name = graph.original(name, "Expand", "Reshape")
    stored = graph.constant(name)
    return name if stored is not None and math.prod(stored.dims) == 1 else None


def _fill(x: Tensor, mask: Tensor, number: Tensor) -> Tensor:
    """The mask has the leading axes of `x`, and may end before they do."""
    if not 0 < mask.rank <= x.rank or any(guard(a, "<", b) for a, b in zip(x.shape, mask.shape)):
        raise ShapeError(f"the mask {mask.describe()} does not fit within {x.describe()}")
    mask = ops.cast(mask, BOOL)
    if not all(guard(a, "==", b) for a, b in zip(x.shape, mask.shape)):
        rest = [a - b for a, b in zip(x.shape, mask.shape)]
        mask = ops.pad(mask, [0] * mask.rank, rest, False)
    mask = ops.reshape(mask, (*mask.shape, *[1] * (x.rank - mask.rank)))
    return ops.where(mask, ops.reshape(number, ()), x)
