"""The backward graph of one trip of a Loop."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

import numpy as np

from benday import ops
from benday.autodiff.backward import backward_pass
from benday.autodiff.called import CalledGraphGradOpHelper, CallSite, record
from benday.autodiff.residuals import residuals
from benday.autodiff.signatures import copied_inputs, gradient_inputs, inputs_like
from benday.autodiff.sums import Gradient
from benday.ir.editing import prune_tail, redirect
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.loops import Loop
from benday.ir.primitive import Kind
from benday.ops.control import Replayer, replay, surely_runs
from benday.ops.elementwise import CAST
from benday.ops.views import BROADCAST, straight_through, without_identities

if TYPE_CHECKING:
    from benday.autodiff.bodies import Bodies


class TripGradient:
    """For the gradients of the body's inputs at `wrt`, from those of the Loop's `results`.

    `body` is a copy of the Loop's that captures nothing. The `helper` sees a loop with more
    operands and more rows: what only invariants feed is computed and differentiated outside, and
    each trip stores what is costly to compute again. If it `repeats` all its work, it stores only
    its carried values.
    """

    def __init__(
        self,
        op: Op,
        body: Graph,
        wrt: Sequence[int],
        results: Sequence[int],
        bodies: Bodies,
        repeats: bool = False,
    ) -> None:
        self._loop, self._repeats = Loop(op), repeats
        self.operands = list(op.inputs)
        self.hoisted: list[Op] = []
        """The ops of the Loop's own graph that give the further `operands`."""
        self.gradients: dict[int, Gradient] = {}
        """By operand. Their tensors are the backward graph's outputs."""
        active = bodies.activity.spread(body.ops, {body.inputs[at]: 1 for at in wrt})
        forward, originals = self._without_invariant_work(body, active)
        positions = [at for at, x in enumerate(forward.inputs) if originals[x] in active]
        self.helper = CalledGraphGradOpHelper(CallSite(op, [forward]))
        stored = self._differentiate(forward, positions, [1 + at for at in results], bodies)
        self.stored = [originals[tensor] for tensor in stored]
        """The tensors of `body` that are the further rows."""

    def _without_invariant_work(
        self, body: Graph, active: Container[Tensor]
    ) -> tuple[Graph, dict[Tensor, Tensor]]:
        """A copy of the body, and for each of its tensors the body's own."""
        varying, fixed = set(body.inputs[: self._loop.first_invariant]), []
        # If no trip runs, an op with an infinite slope would turn a gradient of zero to NaN.
        runs = surely_runs(self._loop)
        for op in body.ops:
            movable = (runs and not op.calls) or op.kind is Kind.VIEW or op.primitive is CAST
            if movable and op.primitive is not BROADCAST and varying.isdisjoint(op.inputs):
                fixed += op.outputs
            else:
                varying.update(op.outputs)
        moved = body.needed_ops(tensor for tensor in fixed if tensor in active)
        outside = Replayer(self._loop.op.result.graph, dict(zip(body.inputs, self.operands)))
        start, results = len(outside.graph.ops), [op.result for op in moved]
        outside.copy_ops(moved)
        self.hoisted = outside.graph.ops[start:]
        self.operands += map(outside, results)

        with body.ir.create_graph(f"{body.name}.varying") as graph:
            inputs = [*copied_inputs(graph, body), *inputs_like(graph, results)]
            copy = Replayer(graph, dict(zip([*body.inputs, *results], inputs, strict=True)))
            copy.copy_ops([op for op in body.ops if op.result not in copy.copies])
            graph.outputs = [ops.identity(copy(tensor)) for tensor in body.outputs]
        return graph, {new: old for old, new in reversed(copy.copies.items())}

    def _differentiate(
        self, forward: Graph, wrt: Sequence[int], given: Sequence[int], bodies: Bodies
    ) -> list[Tensor]:
        """Give the helper its record. The result lists what `forward` now returns besides."""
        first = self._loop.first_invariant
        with forward.ir.create_graph(f"{self._loop.body.name}.backward") as graph:
            inputs = copied_inputs(graph, forward)
            seeds = gradient_inputs(graph, [forward.outputs[at] for at in given])
            copies = replay(forward, graph, inputs)
            repeated = list(graph.ops)
            pairs = zip([copies[forward.outputs[at]] for at in given], seeds, strict=True)
            found = backward_pass(graph, pairs, [inputs[at] for at in wrt], bodies)
            multiplies = any(op.kind is Kind.PRODUCT for op in repeated)
            self.gradients = dict(zip(wrt, found, strict=True))
            for at in (at for at in wrt if at < first):
                whole = self.gradients[at].full()
                fades = multiplies and _is_dense(whole)
                self.gradients[at] = Gradient(inputs[at], _flushed(whole) if fades else whole)
            returned = {at: gradient.tensors for at, gradient in self.gradients.items()}
            graph.outputs = [ops.identity(x) for tensors in returned.values() for x in tensors]
        prune_tail(graph, len(repeated), graph.outputs)

        read = dict.fromkeys(x for op in graph.ops[len(repeated) :] for x in op.inputs)
        rows = {copies[without_identities(row)]: row for row in forward.outputs[first - 1 :]}
        # A row's own Identity only gives it a name.
        ends = {copies[tensor] for tensor in forward.outputs}
        originals = {new: old for old, new in reversed(copies.items()) if new not in ends}
        if self._repeats:
            needed = {x for op in graph.needed_ops(graph.outputs) for x in op.inputs}
            cut = [tensor for tensor in inputs[2:first] if tensor in needed]
        else:
            cut = residuals(repeated, inputs[0], inputs[2:first], read, originals, rows)
        added = [tensor for tensor in cut if tensor not in rows]
        with forward:
            rows |= {tensor: ops.identity(originals[tensor]) for tensor in added}
        values = inputs_like(graph, cut)
        redirect(graph.ops, dict(zip(cut, values, strict=True)))
        with_values = [*forward.inputs, *(rows[tensor] for tensor in cut)]
        forward.outputs = [*forward.outputs, *(rows[tensor] for tensor in added)]
        info = record(
            graph,
            values=dict(zip([*inputs, *values], with_values, strict=True)),
            gradients=dict(zip(seeds, [forward.outputs[at] for at in given], strict=True)),
            results=[forward.inputs[at] for at, tensors in returned.items() for _ in tensors],
        )
        self.helper.set_bwd_graph_infos([info])
        return [originals[tensor] for tensor in added]


def _is_dense(gradient: Tensor) -> bool:
    """Whether the trip computes all of it, and does not merely hand it on or change a few rows."""
    op = without_identities(gradient).producer
    return op is not None and op.kind is not Kind.UPDATE and not op.calls


def _flushed(gradient: Tensor) -> Tensor:
    """Zero where even its rounding error would be subnormal: below 2⁻¹⁰³ for float32.

    A recurrence's gradient fades with every trip. Products of subnormal numbers take some
    processors a hundred times as long, so the trips in which it vanishes would be most of a step.
    """
    limits = np.finfo(gradient.dtype)
    kept = ops.where(abs(gradient) < limits.tiny / limits.eps, 0, gradient)
    return straight_through(kept, gradient)
