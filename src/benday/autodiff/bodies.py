"""Backward graphs, and the gradients of Call and If.

A backward graph recomputes what it needs from the forward graph's inputs and outputs. Where a Call
is inlined, that work merges with the forward pass again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from benday import ops
from benday.autodiff.activity import Activity, members, union
from benday.autodiff.backward import backward_pass
from benday.autodiff.called import (
    BwdGraphInfo,
    CalledGraphGradOpHelper,
    CallSite,
    ExpectedConnection,
    ExpectedConnectionType,
    GradOpInType,
)
from benday.autodiff.loops import loop_gradients
from benday.autodiff.signatures import copied_inputs, gradient_dtype, inputs_like, zero_gradient
from benday.errors import ModelError
from benday.ir.editing import prune_tail, redirect
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import is_float
from benday.ops import views
from benday.ops.control import CALL, LOOP, replay


def differentiate(
    graph: Graph, wrt: Iterable[Tensor] | None = None, outputs: Iterable[Tensor] | None = None
) -> BwdGraphInfo:
    """Add a graph that computes the gradients of the inputs `wrt` from those of `outputs`.

    Both default to all that are floats.
    """
    ends = {tensor.name: tensor for tensor in graph.inputs}
    if graph.variables or any(ends.get(x.name, x) is not x for x in graph.outputs):
        raise ModelError(
            f"graph {graph.name!r} holds variables, or returns an input that it has written to",
            hint="differentiate a call of it, or its tensors, with benday.grad",
        )
    inputs, results = _positions(graph.inputs, wrt), _positions(graph.outputs, outputs)
    return Bodies().backward(graph, inputs, results)


def _positions(ends: Sequence[Tensor], chosen: Iterable[Tensor] | None) -> tuple[int, ...]:
    floats = {x.name: at for at, x in enumerate(ends) if is_float(x.dtype)}
    names = list(floats) if chosen is None else [tensor.name for tensor in chosen]
    for name in names:
        if name not in floats:
            raise ModelError(f"{name!r} is not among the float tensors {list(floats)}")
    return tuple(floats[name] for name in names)


class Bodies:
    """The called graphs that one differentiation has met, and their backward graphs."""

    def __init__(self) -> None:
        self.activity = Activity()
        self._closed: dict[Graph, Graph] = {}
        self._backward: dict[tuple[Graph, tuple[int, ...], tuple[int, ...]], BwdGraphInfo] = {}

    def closed(self, graph: Graph) -> Graph:
        """A copy that captures nothing, in which no two inputs or outputs share a name."""
        if graph not in self._closed:
            with graph.ir.create_graph(f"{graph.name}.forward") as copy:
                mapped = replay(graph, copy, copied_inputs(copy, graph))
                copy.outputs = [ops.identity(mapped[tensor]) for tensor in graph.outputs]
            self._closed[graph] = copy
        return self._closed[graph]

    def backward(self, graph: Graph, wrt: tuple[int, ...], given: tuple[int, ...]) -> BwdGraphInfo:
        """The record for the gradients of the inputs at `wrt`, from the outputs' at `given`."""
        if (graph, wrt, given) not in self._backward:
            self._backward[graph, wrt, given] = self._differentiate(graph, wrt, given)
        return self._backward[graph, wrt, given]

    def _differentiate(
        self, graph: Graph, wrt: tuple[int, ...], given: tuple[int, ...]
    ) -> BwdGraphInfo:
        backward = graph.ir.create_graph(f"{graph.name.removesuffix('.forward')}.backward")
        inputs = copied_inputs(backward, graph)
        outputs = inputs_like(backward, graph.outputs)
        seeds = [
            backward.input(None, gradient_dtype(outputs[at]), outputs[at].shape) for at in given
        ]
        with backward:
            mapped = replay(graph, backward, inputs)
            results = [mapped[tensor] for tensor in graph.outputs]
            pairs = zip([results[at] for at in given], seeds, strict=True)
            backward.outputs = backward_pass(backward, pairs, [inputs[at] for at in wrt], self)
        known = {_computed(result): output for result, output in zip(results, outputs, strict=True)}
        redirect(backward.ops, {x: y for x, y in known.items() if x.role == "result"})
        prune_tail(backward, 0, backward.outputs)

        value, gradient = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad
        offered = [ExpectedConnection(x.name, value) for x in (*graph.inputs, *graph.outputs)]
        offered += [ExpectedConnection(graph.outputs[at].name, gradient) for at in given]
        used = {
            tensor: connection
            for tensor, connection in zip(backward.inputs, offered, strict=True)
            if tensor.uses or tensor in backward.outputs
        }
        backward.inputs = list(used)
        returned = [ExpectedConnection(graph.inputs[at].name, gradient) for at in wrt]
        return BwdGraphInfo(backward.name, list(used.values()), returned)

    def helper(self, op: Op, wrt: int, given: Sequence[int]) -> CalledGraphGradOpHelper:
        """The wiring for the gradients of the operands in `wrt`, from the results' at `given`."""
        site = CallSite(op, [self.closed(graph) for graph, _ in op.calls])
        outputs = tuple(at + (op.primitive is LOOP) for at in given)
        infos = []
        for graph, (_, positions) in zip(site.called_graphs, op.calls, strict=True):
            inputs = tuple(at for at, position in enumerate(positions) if wrt >> position & 1)
            infos.append(self.backward(graph, inputs, outputs))
        helper = CalledGraphGradOpHelper(site)
        helper.set_bwd_graph_infos(infos)
        return helper

    def gradients(self, op: Op, given: dict[int, Tensor], wrt: int) -> dict[int, Tensor]:
        """The gradients of a control op's operands, by position, from those of its results."""
        masks = self.activity.of_op(op)
        given = {at: gradient for at, gradient in given.items() if masks[at] & wrt}
        if not given:
            return {}
        if op.primitive is LOOP:
            return loop_gradients(op, given, wrt, self)
        wrt &= union(masks[at] for at in given)
        helper = self.helper(op, wrt, list(given))
        if op.primitive is CALL:
            return _call_backward(helper, 0, op, given)
        wanted = {at: op.inputs[at] for at in members(wrt)}
        branches = []
        for position, (graph, _) in enumerate(op.calls):
            with graph.ir.create_graph(f"{graph.name}.gradients") as branch:
                found = _call_backward(helper, position, op, given)
                branch.outputs = [
                    found.get(at) or zero_gradient(branch, x) for at, x in wanted.items()
                ]
            branches.append(branch)
        return dict(zip(wanted, ops.cond(op.inputs[0], branches[0], branches[1]), strict=True))


def _call_backward(
    helper: CalledGraphGradOpHelper, position: int, op: Op, given: dict[int, Tensor]
) -> dict[int, Tensor]:
    sources = {
        GradOpInType.In: dict(enumerate(op.inputs)),
        GradOpInType.Out: dict(enumerate(op.outputs)),
        GradOpInType.GradOut: given,
    }
    operands = [sources[x.source][x.forward_index] for x in helper.grad_input_info(position)]
    results = ops.call(helper.bwd_graph(position), *operands)
    found: dict[int, Tensor] = {}
    for index, at in helper.grad_output_to_forward_input(position).items():
        found[at] = found[at] + results[index] if at in found else results[index]
    return found


def _computed(tensor: Tensor) -> Tensor:
    while same := tensor.produced_by(views.IDENTITY):
        tensor = same.inputs[0]
    return tensor
