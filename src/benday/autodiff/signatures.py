"""Inputs and types for the graphs that compute gradients."""

from __future__ import annotations

from collections.abc import Iterable

from benday.ir.graph import Graph, Tensor
from benday.ir.types import FLOAT32, DType, compute_dtype, is_integer


def inputs_like(graph: Graph, tensors: Iterable[Tensor]) -> list[Tensor]:
    return [graph.input(None, tensor.dtype, tensor.shape) for tensor in tensors]


def copied_inputs(graph: Graph, source: Graph) -> list[Tensor]:
    """Inputs for a copy of `source`, which know what its own know."""
    inputs = inputs_like(graph, source.inputs)
    for tensor, model in zip(inputs, source.inputs, strict=True):
        tensor.dims = model.dims
    return inputs


def gradient_dtype(tensor: Tensor) -> DType:
    return FLOAT32 if is_integer(tensor.dtype) else compute_dtype(tensor.dtype)


def gradient_inputs(graph: Graph, tensors: Iterable[Tensor]) -> list[Tensor]:
    return [graph.input(None, gradient_dtype(tensor), tensor.shape) for tensor in tensors]


def zero_gradient(graph: Graph, tensor: Tensor) -> Tensor:
    return graph.zeros(gradient_dtype(tensor), tensor.shape)
