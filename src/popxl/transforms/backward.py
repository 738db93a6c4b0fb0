"""The backward pass over one graph, op by op."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from benday import Pullback
from benday.training.parallel.replicas import Replicas
from popart import popart_exception
from popxl import dtypes, ops
from popxl.effects import Effects
from popxl.graph import Graph
from popxl.op import Computation, Function, Native, Op, compute_all, native_ir, several
from popxl.scope import Scope
from popxl.sites import Call, Conditional, Repeat, Site
from popxl.tensor import Constant, Tensor, graph_input, graph_output
from popxl.transforms.connections import ExpectedConnection, ExpectedConnectionType, GradGraphInfo

Terms: TypeAlias = Iterable[tuple[Tensor, Tensor]]
"""Forward tensors, each with a part of its gradient."""
OfCallee: TypeAlias = Callable[[Graph, Sequence[Tensor], Sequence[Tensor]], GradGraphInfo]

_VALUE, _GRADIENT = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad


def _zeros(like: Tensor) -> Tensor:
    return ops.init(**like.spec)


class Backward:
    def __init__(self, forward: Graph, of_callee: OfCallee, effects: Effects) -> None:
        self.forward, self.of_callee, self.effects = forward, of_callee, effects
        self.graph = forward.ir.create_empty_graph(f"{forward.name}_grad")
        self.values: dict[Tensor, Tensor] = {}
        """What stands for each forward tensor in the new graph."""
        self.totals: dict[Tensor, Tensor] = {}
        self.active: set[Tensor] = set()
        """The forward tensors that may vary with those whose gradients are required."""

    def build(self, provided: Sequence[Tensor], required: Sequence[Tensor]) -> GradGraphInfo:
        self.active.update(required)
        for op in self.forward._ops:
            if not self.active.isdisjoint(op.inputs):
                self.active.update(t for t in op.outputs if t.dtype is not dtypes.bool)
        with self.graph:
            self._add([(t, graph_input(**t.spec, name=f"Gradient___{t.name}")) for t in provided])
            for op in reversed(self.forward._ops):
                if any(t in self.totals for t in op.outputs) and self.active.intersection(
                    op.inputs
                ):
                    self._add(self._terms(op))
            for t in required:
                graph_output(self._gradient(t))
        self._prune(len(provided))
        inputs = set(self.graph._inputs)
        read = [t for t, value in self.values.items() if value in inputs]
        reachable = {*self.forward._inputs, *self.forward._outputs}
        for t in read:
            if t not in reachable:
                self.forward._residuals.add(len(self.forward._outputs))
                self.forward._add_output(t)
        expected = [ExpectedConnection(_GRADIENT, t) for t in provided]
        expected += [ExpectedConnection(_VALUE, t) for t in read]
        results = tuple(ExpectedConnection(_GRADIENT, t) for t in required)
        return GradGraphInfo(self.graph, self.forward, tuple(expected), results)

    def _prune(self, seeds: int) -> None:
        """Drop what turned out to lead to no gradient, as behind a `detach`. Prints stay."""
        graph, live = self.graph, list[Op]()
        needed = {*graph._outputs, *graph._inputs[:seeds]}
        for op in reversed(graph._ops):
            callees = op.callees if isinstance(op, Site) else ()
            prints = op.changes or any(self.effects[callee].changes for callee in callees)
            if prints or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs, op.outputs)
                live.append(op)
        graph._keep_only(live[::-1], needed)

    def _add(self, terms: Terms) -> None:
        for t, term in terms:
            if t in self.active and t.dtype is not dtypes.bool:
                self.totals[t] = self.totals[t] + term if t in self.totals else term

    def _value(self, t: Tensor) -> Tensor:
        if t not in self.values:
            self.values[t] = (
                Constant(self.graph, t._data, t.name)
                if isinstance(t, Constant)
                else graph_input(**t.spec, name=t.name)
            )
        return self.values[t]

    def _gradient(self, t: Tensor) -> Tensor:
        return self.totals.get(t) or _zeros(t)

    def _terms(self, op: Op) -> Terms:
        if op.gradient is not None:
            return zip(op.inputs, op.gradient(*map(self._gradient, op.outputs)))
        if isinstance(op, Computation):
            return self._of_function(op, op.function)
        if isinstance(op, Call):
            return self._of_call(op)
        if isinstance(op, Conditional):
            return self._of_conditional(op)
        if isinstance(op, Repeat):
            return self._of_function(op, self._as_function(op))
        raise popart_exception(f"`{op}` in graph {self.forward.name!r} has no gradient; detach it")

    def _of_function(self, op: Op, function: Function) -> Terms:
        scratch = native_ir().main
        for t in op.inputs:
            scratch.input(None, t.dtype._native, t.shape)
        given = [at for at, t in enumerate(op.outputs) if t in self.totals]
        wanted = [at for at, t in enumerate(op.inputs) if t in self.active]
        with scratch.ir.origin(op.outputs[0].id):
            pullback = Pullback(scratch, lambda *xs: several(function(*xs)), given, wanted)
        if not pullback.reached:
            return []
        forward = [*op.inputs, *op.outputs]
        inputs = [self.totals[op.outputs[at]] for at in given]
        inputs += [self._value(forward[at]) for at in pullback.reads]
        found = compute_all(f"{op.type}_grad", pullback, *inputs, elementwise=True)
        return zip((op.inputs[at] for at in pullback.reached), found)

    def _backward_call(
        self,
        site: Site,
        side: int,
        results: Sequence[Tensor | None],
        parent_of: Callable[[Tensor], Tensor],
    ) -> tuple[GradGraphInfo, Mapping[Tensor, Tensor]]:
        """The gradient graph of one callee, which gives `results`, and the inputs for it."""
        callee, binding, seeds = site.callees[side], site.bindings[side], dict[Tensor, Tensor]()
        for t, parent in zip(results, site.outputs):
            if t is not None and parent in self.totals:
                seeds[t] = seeds[t] + self.totals[parent] if t in seeds else self.totals[parent]
        info = self.of_callee(
            callee, list(seeds), [t for t in binding if binding[t] in self.active]
        )
        inputs = {
            t: seeds.pop(x) if x in seeds else _zeros(x) for t, x in info._connected(_GRADIENT)
        }
        for t, x in info._connected(_VALUE):
            inputs[t] = self._value(binding.get(x) or parent_of(x))
        return info, inputs

    def _of_call(self, site: Call) -> Terms:
        (callee,), (binding,) = site.callees, site.bindings
        info, inputs = self._backward_call(
            site, 0, callee.outputs, lambda t: site.outputs[callee._output_positions[t]]
        )
        found = zip(info.outputs, ops.call(info.graph, inputs_dict=inputs))
        return [(binding[t], gradient) for t, gradient in found if t in binding]

    def _of_conditional(self, site: Conditional) -> Terms:
        """Each branch gives zeros for the other's intermediates, and then for its gradients."""

        def on(side: int, t: Tensor) -> list[Tensor | None]:
            return [None, t] if side else [t, None]

        def branch(side: int) -> tuple[GradGraphInfo, Mapping[Tensor, Tensor]]:
            results = [each[side] for each in site.sources]
            known = dict(zip(results, site.outputs))
            return self._backward_call(
                site, side, results, lambda t: known.get(t) or site.add_result(on(side, t))
            )

        sides = [branch(0), branch(1)]
        infos, inputs = [info for info, _ in sides], [given for _, given in sides]
        back = Conditional(self._value(site.inputs[0]), [info.graph for info in infos], inputs)
        terms = [
            (binding[t], back.add_result(on(side, gradient)))
            for side, (info, binding) in enumerate(zip(infos, site.bindings))
            for t, gradient in zip(info.outputs, info.graph._outputs)
            if t in binding
        ]
        back.finish()
        return terms

    def _as_function(self, site: Repeat) -> Function:
        """Benday differentiates the loop as a whole, and runs it again to do so."""
        summary = self.effects[site.callees[0]]
        if summary.touches or summary.changes or summary.connects:
            raise popart_exception(
                f"`{site}` has no gradient, since its graph has transfers, prints or collectives"
            )

        def function(*xs: Native) -> list[Native]:
            scope = Scope(xs[0].graph, Replicas(1), [0], self.effects)
            scope.values.update((t, [x]) for t, x in zip(site.inputs, xs))
            site.lower(scope)
            return [scope[t][0] for t in site.outputs]

        return function
