"""What the operators that have a body share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from benday import ops
from benday.errors import Error, ModelError, ShapeError
from benday.ir.dimensions import guard
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, INT64, is_integer
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer.importer import Scope, mixed, only_tensors
from benday.onnx_io.importer.measuring import outermost
from benday.onnx_io.importer.registry import NeedsPython, NeedsValue


@contextlib.contextmanager
def if_it_runs() -> Iterator[None]:
    """A body that does not lower for these shapes is at fault only once a run reaches it."""
    try:
        yield
    except Error as error:
        raise NeedsPython(
            f"its shapes may change from run to run: {error.message}",
            error,
            "pad the values that change their shape to a fixed one",
        ) from None


def inlining_may_help(scope: Scope, need: NeedsPython | NeedsValue) -> bool:
    """Sizes can be measured only in the main graph. The value of an operand needs no inlining."""
    is_operand = isinstance(need, NeedsValue) and outermost(need.tensor).graph is scope.graph
    return scope.measurements is not None and not is_operand


def body_of(node: ModelNode, name: str, inputs: int, outputs: int) -> ModelGraph:
    """The graph in an attribute, which must take `inputs` and give at least `outputs`."""
    if name not in node.bodies:
        raise ModelError(f"it has no graph in its attribute {name!r}")
    body = node.bodies[name]
    # Old files list a graph's initializers among its inputs.
    extra = set(body.inputs[inputs:]) - body.initializers.keys()
    if len(body.inputs) < inputs or extra or len(body.outputs) < outputs:
        raise ModelError(
            f"its {name} must take {inputs} inputs and give {outputs} outputs, but takes "
            f"{len(body.inputs)} and gives {len(body.outputs)}"
        )
    return body


def single(tensor: Tensor, what: str, boolean: bool) -> Tensor:
    fits = tensor.dtype == BOOL if boolean else is_integer(tensor.dtype)
    if not fits or not guard(tensor.size, "==", 1):
        kind = "boolean" if boolean else "integer"
        raise ShapeError(f"{what} must be one {kind}, not {tensor.describe()}")
    return ops.reshape(tensor, ()) if tensor.rank else tensor


def is_known(tensor: Tensor) -> bool:
    return tensor.role == "constant" or tensor.dims is not None


class LoopBody:
    """A graph for `ops.loop`, under construction."""

    def __init__(self, scope: Scope, name: str, carried: Sequence[Tensor]) -> None:
        self.graph = scope.importer.ir.create_graph(name)
        self.trip = self.graph.input(None, INT64, ())
        self.condition = self.graph.input(None, BOOL, ())
        self.carried = [self.graph.input(None, *tensor.type) for tensor in carried]

    def lower(
        self, scope: Scope, node: ModelNode, inputs: Sequence[Tensor], trip: Tensor
    ) -> list[Tensor]:
        """`trip` tells this run of the node's body from all others, for random operators."""
        inner = scope.inner(node, node.bodies["body"], self.graph)
        outer_key = inner.random_key
        inner.random_key = lambda: mixed(outer_key(), trip)
        return only_tensors(inner.lower_all(inputs))
