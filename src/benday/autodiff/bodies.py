"""Backward graphs, and the gradients of Call and If.

A backward graph recomputes what it needs from the forward graph's inputs and outputs. Where a Call
is inlined, that work merges with the forward pass again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benday import ops
from benday.autodiff.activity import Activity, members, union
from benday.autodiff.backward import backward_pass
from benday.autodiff.called import (
    BwdGraphInfo,
    CalledGraphGradOpHelper,
    CallSite,
    GradOpInType,
    record,
)
from benday.autodiff.loops import loop_gradients
from benday.autodiff.signatures import copied_inputs, gradient_inputs, inputs_like, zero_gradient
from benday.autodiff.sums import Gradient, Term, Terms, spread_like, tensors_of, with_tensors
from benday.errors import ModelError
from benday.ir.editing import redirect
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import is_float
from benday.ops.control import CALL, LOOP, replay
from benday.ops.sparse import Gathered
from benday.ops.views import without_identities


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
    return _differentiate(graph, inputs, results, Bodies(), dense=True).info


def _positions(ends: Sequence[Tensor], chosen: Iterable[Tensor] | None) -> tuple[int, ...]:
    floats = {x.name: at for at, x in enumerate(ends) if is_float(x.dtype)}
    names = list(floats) if chosen is None else [tensor.name for tensor in chosen]
    for name in names:
        if name not in floats:
            raise ModelError(f"{name!r} is not among the float tensors {list(floats)}")
    return tuple(floats[name] for name in names)


class _Backward(NamedTuple):
    info: BwdGraphInfo
    gradients: list[Gradient]
    """Their tensors are the graph's outputs, so one input may have several or none."""


def _differentiate(
    graph: Graph, wrt: Sequence[int], given: Sequence[int], bodies: Bodies, dense: bool = False
) -> _Backward:
    """For the gradients of the inputs at `wrt`, from those of the outputs at `given`."""
    backward = graph.ir.create_graph(f"{graph.name.removesuffix('.forward')}.backward")
    inputs = copied_inputs(backward, graph)
    outputs = inputs_like(backward, graph.outputs)
    seeds = gradient_inputs(backward, [outputs[at] for at in given])
    with backward:
        mapped = replay(graph, backward, inputs)
        results = [mapped[tensor] for tensor in graph.outputs]
        pairs = zip([results[at] for at in given], seeds, strict=True)
        gradients = backward_pass(backward, pairs, [inputs[at] for at in wrt], bodies)
        returned = [[each.full()] if dense else each.tensors for each in gradients]
        backward.outputs = [tensor for tensors in returned for tensor in tensors]
    known = dict(zip(map(without_identities, results), outputs, strict=True))
    redirect(backward.ops, {x: y for x, y in known.items() if x.role == "result"})
    info = record(
        backward,
        values=dict(zip([*inputs, *outputs], [*graph.inputs, *graph.outputs], strict=True)),
        gradients=dict(zip(seeds, [graph.outputs[at] for at in given], strict=True)),
        results=[graph.inputs[at] for at, tensors in zip(wrt, returned) for _ in tensors],
    )
    return _Backward(info, gradients)


class Bodies:
    """The called graphs that one differentiation has met, and their backward graphs."""

    def __init__(self) -> None:
        self.activity = Activity()
        self._closed: dict[tuple[Graph, bool], Graph] = {}
        self._backward: dict[tuple[Graph, tuple[int, ...], tuple[int, ...]], _Backward] = {}

    def closed(self, graph: Graph, inline: bool = False) -> Graph:
        """A copy that captures nothing, in which no two inputs or outputs share a name."""
        if (graph, inline) not in self._closed:
            with graph.ir.create_graph(f"{graph.name}.forward") as copy:
                mapped = replay(graph, copy, copied_inputs(copy, graph), inline)
                copy.outputs = [ops.identity(mapped[tensor]) for tensor in graph.outputs]
            self._closed[graph, inline] = copy
        return self._closed[graph, inline]

    def gradients(self, op: Op, given: dict[int, Tensor], wrt: int) -> Terms:
        """The gradients of a control op's operands in `wrt`, from those of its results."""
        masks = self.activity.of_op(op)
        given = {at: gradient for at, gradient in given.items() if masks[at] & wrt}
        if not given:
            return []
        if op.primitive is LOOP:
            return loop_gradients(op, given, wrt, self)
        wrt &= union(masks[at] for at in given)
        if op.primitive is CALL:
            return [(op.inputs[at], x) for at, x in self._call_backward(op, 0, given, wrt).items()]
        return self._through_if(op, given, wrt)

    def _call_backward(
        self, op: Op, position: int, given: dict[int, Tensor], wrt: int
    ) -> dict[int, Gradient]:
        """Call the backward graph of one of the op's graphs. The keys are operands' positions."""
        site = CallSite(op, [self.closed(graph) for graph, _ in op.calls])
        graph, taken = site.called_graphs[position], op.calls[position][1]
        inputs = tuple(at for at, operand in enumerate(taken) if wrt >> operand & 1)
        key = graph, inputs, tuple(given)
        if key not in self._backward:
            self._backward[key] = _differentiate(*key, self)
        info, gradients = self._backward[key]
        if not info.expected_outputs:
            return {}
        helper = CalledGraphGradOpHelper(site)
        helper.set_bwd_graph_infos({graph.name: info})
        sources = {
            GradOpInType.In: dict(enumerate(op.inputs)),
            GradOpInType.Out: dict(enumerate(op.outputs)),
            GradOpInType.GradOut: given,
        }
        operands = [sources[x.source][x.forward_index] for x in helper.grad_input_info(position)]
        results = iter(ops.call(helper.bwd_graph(position), *operands))
        mapping = helper.grad_output_to_forward_input(position)
        forms = {taken[at]: gradient for at, gradient in zip(inputs, gradients, strict=True)}
        operands_reached = dict.fromkeys(mapping.values())
        return {at: forms[at].with_tensors(results, op.inputs[at]) for at in operands_reached}

    def _through_if(self, op: Op, given: dict[int, Tensor], wrt: int) -> Terms:
        """The branches share the dense results. Each gives zeros for the other's sparse terms."""
        ir, condition = op.result.graph.ir, op.inputs[0]
        branches = [ir.create_graph(f"{graph.name}.gradients") for graph, _ in op.calls]
        found = []
        for position, branch in enumerate(branches):
            with branch:
                found.append(self._call_backward(op, position, given, wrt))
        dense = [at for at in members(wrt) if any(at in own and own[at].dense for own in found)]
        sparse = [
            (position, at, term)
            for position, own in enumerate(found)
            for at, gradient in own.items()
            for term in gradient.sparse
        ]
        for position, (branch, own) in enumerate(zip(branches, found)):
            with branch:
                shared = [(op.inputs[at], own[at].dense if at in own else None) for at in dense]
                outputs = [spread_like(y, x) if y else zero_gradient(branch, x) for x, y in shared]
                for owner, _, term in sparse:
                    outputs += [
                        x if owner == position else branch.zeros(*x.type) for x in tensors_of(term)
                    ]
                branch.outputs = outputs
        results = iter(ops.cond(condition, branches[0], branches[1]) if dense or sparse else ())
        terms: list[tuple[Tensor, Term]] = [(op.inputs[at], next(results)) for at in dense]
        for owner, at, term in sparse:
            result = with_tensors(term, results)
            if isinstance(result, Gathered) and result.read is None:
                result = result._replace(read=~condition if owner else condition)
            terms.append((op.inputs[at], result))
        return terms
