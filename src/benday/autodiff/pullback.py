"""The backward pass of one function, for those who keep graphs of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from benday import ops
from benday.autodiff.backward import backward_pass
from benday.autodiff.bodies import Bodies
from benday.autodiff.signatures import inputs_like
from benday.ir.editing import Copier, redirect
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import BOOL
from benday.ops.apply import apply_in, graph_of
from benday.ops.views import without_identities


class _Transplant(Copier):
    """Into another `Ir`, which needs its own constants and graphs."""

    def copy_op(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        graphs = {"graphs": tuple(self._moved(graph) for graph, _ in op.calls)} if op.calls else {}
        return apply_in(self.graph, op.primitive, inputs, op.attributes | graphs)

    def _moved(self, source: Graph) -> Graph:
        graph, outputs = self.graph.ir.create_graph(source.name), source.outputs
        copy = _Transplant(graph, dict(zip(source.inputs, inputs_like(graph, source.inputs))))
        copy.copy_ops(source.ops)
        graph.outputs = map(copy, outputs)
        return graph

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        assert tensor.data is not None
        return self.graph.stored(tensor.type, tensor.data)


class Pullback:
    """From the gradients of the results of `function(*graph.inputs)` to those of its operands.

    `graph` is a scratch graph with only inputs. `given` are the positions of the results that have
    gradients, and `wanted` those of the operands. Integers count as real numbers, and each gradient
    has its tensor's type. Values inside the function are computed again.
    """

    def __init__(
        self,
        graph: Graph,
        function: Callable[..., Sequence[Tensor]],
        given: Sequence[int],
        wanted: Sequence[int],
    ) -> None:
        operands = list(graph.inputs)
        wanted = [at for at in wanted if operands[at].dtype != BOOL]
        with graph:
            results = function(*operands)
            seeds, kept = (
                inputs_like(graph, (results[at] for at in given)),
                inputs_like(graph, results),
            )
            first, pairs = len(graph.ops), zip((results[at] for at in given), seeds)
            totals = backward_pass(graph, pairs, [operands[at] for at in wanted], Bodies())
            found = {at: total for at, total in zip(wanted, totals) if total.terms}
            self._gradients = [ops.cast(total.full(), total.like.dtype) for total in found.values()]
        made = {without_identities(result): stand_in for result, stand_in in zip(results, kept)}
        redirect(graph.ops[first:], {x: made[x] for x in made if x.role == "result"})
        self._ops = graph.needed_ops(self._gradients)
        read, values = {x for op in self._ops for x in op.inputs}, [*operands, *kept]
        self.reached = list(found)
        """The positions of the operands that any gradient flows to."""
        self.reads = [at for at, x in enumerate(values) if x in read]
        """The forward values that it needs, by position among the operands and then the results."""
        self._inputs = [*seeds, *(values[at] for at in self.reads)]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        """The gradients for `reached`, from those for `given` and then the values for `reads`."""
        copy = _Transplant(graph_of(tensors), dict(zip(self._inputs, tensors, strict=True)))
        copy.copy_ops(self._ops)
        return [copy(gradient) for gradient in self._gradients]
