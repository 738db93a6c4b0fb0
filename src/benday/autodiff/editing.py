"""Small changes to a graph that is being built."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import FLOAT32, DType, compute_dtype, is_integer
from benday.ops import cast


def needed(ops: Sequence[Op], results: Iterable[Tensor]) -> list[Op]:
    """Those of `ops` that `results` depend on, in order."""
    wanted, live = set(results), []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.outputs):
            wanted.update(op.inputs)
            live.append(op)
    return live[::-1]


def prune(graph: Graph, results: Iterable[Tensor], first: int = 0) -> None:
    """Remove the ops from position `first` on that `results` do not depend on."""
    live = needed(graph.ops[first:], results)
    dead = set(graph.ops[first:]).difference(live)
    graph.ops[first:] = live
    for tensor in {tensor for op in dead for tensor in op.inputs}:
        tensor.uses = [op for op in tensor.uses if op not in dead]


def redirect(ops: Iterable[Op], replacements: dict[Tensor, Tensor]) -> None:
    """Make `ops` read the replacements."""
    for op in ops:
        for position, tensor in enumerate(op.inputs):
            if tensor in replacements:
                op.replace_input(position, replacements[tensor])


def inputs_like(graph: Graph, tensors: Iterable[Tensor]) -> list[Tensor]:
    return [graph.input(None, tensor.dtype, tensor.shape) for tensor in tensors]


def copied_inputs(graph: Graph, source: Graph) -> list[Tensor]:
    """Inputs for a copy of `source`, which know what its own know."""
    inputs = inputs_like(graph, source.inputs)
    for tensor, model in zip(inputs, source.inputs, strict=True):
        tensor.dims = model.dims
    return inputs


def widened(tensor: Tensor) -> Tensor:
    dtype = compute_dtype(tensor.dtype)
    return tensor if dtype == tensor.dtype else cast(tensor, dtype)


def gradient_dtype(tensor: Tensor) -> DType:
    return FLOAT32 if is_integer(tensor.dtype) else compute_dtype(tensor.dtype)


def zero_gradient(graph: Graph, tensor: Tensor) -> Tensor:
    return graph.zeros(gradient_dtype(tensor), tensor.shape)
