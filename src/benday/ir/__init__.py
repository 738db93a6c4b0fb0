"""The intermediate representation: graphs of primitives over tensors with symbolic shapes."""

from benday.ir.graph import Graph, Ir, Op, Tensor

__all__ = ["Graph", "Ir", "Op", "Tensor"]
