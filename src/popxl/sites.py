"""The ops that run graphs, and how each is replayed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from benday import ops
from popart import popart_exception
from popxl.context import gcg
from popxl.effects import Effects
from popxl.op import Native, Op
from popxl.scope import Scope
from popxl.tensor import Tensor

if TYPE_CHECKING:
    from popxl.graph import Graph


def _refuse_recursion(callee: Graph) -> None:
    caller = gcg()
    reached, pending = {caller}, [caller]
    for graph in pending:
        fresh = {site.graph for site in graph._callers} - reached
        reached |= fresh
        pending += fresh
    if callee in reached or callee is caller.main_graph:
        raise popart_exception(
            f"graph {caller.name!r} cannot call graph {callee.name!r}: no graph may call itself "
            "or the main graph"
        )


class Site(Op):
    """`bindings` has the caller's tensor for the inputs of each of `callees`, in their order."""

    def __init__(
        self,
        type: str,
        callees: Sequence[Graph],
        bindings: Sequence[Mapping[Tensor, Tensor]],
        leading: Sequence[Tensor] = (),
    ) -> None:
        super().__init__(type, [*leading, *(t for each in bindings for t in each.values())])
        self.callees, self.bindings = list(callees), list(bindings)
        self.by_ref: set[Tensor] = {t for callee in callees for t in callee._by_ref}
        for callee in callees:
            _refuse_recursion(callee)

    def finish(self) -> list[Tensor]:
        for callee in dict.fromkeys(self.callees):
            callee._callers.append(self)
            self.graph._callees[callee] = None
        return super().finish()

    def callee_grew(self, output: Tensor) -> None:
        """Only a call passes on an output that is added later."""

    def written_back(self, effects: Effects) -> list[Tensor]:
        """The callee's inputs that are references, and that it writes."""
        written = effects[self.callees[0]].written
        return [t for t in self.bindings[0] if t in self.by_ref and t in written]

    def written(self, effects: Effects) -> list[Tensor]:
        return [self.bindings[0][t] for t in self.written_back(effects)]


class Call(Site):
    """Its graph is replayed in line, as the compiler would have it anyway."""

    def __init__(self, callee: Graph, binding: Mapping[Tensor, Tensor]) -> None:
        super().__init__("call", [callee], [binding])
        for output in callee._outputs:
            self.callee_grew(output)

    def callee_grew(self, output: Tensor) -> None:
        self.add_output(output.spec, f"{self.callees[0].name}_{output.name}")

    def lower(self, scope: Scope) -> None:
        (callee,), (binding,) = self.callees, self.bindings
        inner = scope.run(callee, {t: scope[parent] for t, parent in binding.items()})
        for parent, t in zip(self.outputs, callee._outputs, strict=True):
            scope.bind(parent, inner[t])
        for t in self.written_back(scope.effects):
            scope.write(binding[t], inner[t])


class Repeat(Site):
    def __init__(self, callee: Graph, count: int, binding: Mapping[Tensor, Tensor]) -> None:
        super().__init__("repeat", [callee], [binding])
        self.count = count
        self.fed = dict(zip(callee._inputs, callee._results))
        """The output that feeds each of the first inputs."""
        for t, output in self.fed.items():
            if not t.spec._fits(output):
                raise popart_exception(f"the output {output} cannot feed {t} on the next trip")
        for output in self.fed.values():
            self.add_output(output.spec, f"{callee.name}_{output.name}")

    def lower(self, scope: Scope) -> None:
        (callee,), (binding,) = self.callees, self.bindings
        if missing := [t for t in callee._inputs if t not in binding]:
            raise popart_exception(f"a repeat of {callee.name!r} gives no value for {missing[0]}")
        written, references = scope.effects[callee].written, self.written_back(scope.effects)
        feeds = {t: self.fed.get(t, t)._same for t in binding if t in self.fed or t in written}
        # Each pair is carried: it starts as an input does, and takes a tensor's value after a trip.
        pairs = list(dict.fromkeys([*feeds.items(), *((t, t) for t in references)]))
        keys, count = scope.changed_by([callee], scope.replicas), len(scope.replicas)
        first = [x for t, _ in pairs for x in scope[binding[t]]] + [scope.state[x] for x in keys]
        given = {t: scope[parent] for t, parent in binding.items()}

        def unpack(
            values: Sequence[Native], into: Scope
        ) -> dict[tuple[Tensor, Tensor], list[Native]]:
            into.state.update(zip(keys, values[len(pairs) * count :], strict=True))
            return {
                pair: list(values[at * count : (at + 1) * count]) for at, pair in enumerate(pairs)
            }

        body = scope.body(callee.name, scope.replicas)
        with body.native as graph:
            _, going = graph.input(None, "int64", ()), graph.input(None, "bool", ())
            held = unpack([graph.input(None, x.dtype, x.shape) for x in first], body)
            inner = body.run(callee, given | {t: held[t, feed] for t, feed in feeds.items()})
            results = [x for _, feed in pairs for x in inner[feed]]
            graph.outputs = [going, *results, *(body.state[key] for key in keys)]
        last = unpack(ops.loop(graph, first, self.count) if first else [], scope)
        for parent, t in zip(self.outputs, self.fed, strict=True):
            scope.bind(parent, last[t, feeds[t]])
        for t in references:
            scope.write(binding[t], last[t, t])


class Conditional(Site):
    def __init__(
        self,
        condition: Tensor,
        callees: Sequence[Graph],
        bindings: Sequence[Mapping[Tensor, Tensor]],
    ) -> None:
        super().__init__("conditional", callees, bindings, [condition])
        self.sources: list[Sequence[Tensor | None]] = []
        """For each output, the tensor that gives it in each branch. None gives zeros."""

    def add_result(self, sources: Sequence[Tensor | None]) -> Tensor:
        self.sources.append(sources)
        return self.add_output(next(t for t in sources if t is not None).spec)

    def _teams(self, scope: Scope) -> list[list[int]]:
        """Replicas that must take the same branch, since collectives in it connect them."""
        team = {replica: {replica} for replica in scope.replicas}
        for grouping in (each for x in self.callees for each in scope.effects[x].connects):
            # An exchange between processes needs all of their replicas.
            whole = grouping is None or scope.job.processes.size > 1
            for group in grouping._groups if grouping and not whole else [scope.replicas]:
                joined = set[int]().union(*(team[replica] for replica in group if replica in team))
                team.update(dict.fromkeys(joined, joined))
        return [
            sorted(team[replica]) for replica in scope.replicas if replica == min(team[replica])
        ]

    def lower(self, scope: Scope) -> None:
        found: dict[int, Sequence[Native]] = {}
        for team in self._teams(scope):
            results, count = self._lower_for(team, scope), len(self.outputs)
            found.update(
                (replica, results[at * count :][:count]) for at, replica in enumerate(team)
            )
        for at, parent in enumerate(self.outputs):
            scope.bind(parent, [found[replica][at] for replica in scope.replicas])

    def _lower_for(self, team: list[int], scope: Scope) -> Sequence[Native]:
        """The outputs of each member in turn."""
        places, keys = list(map(scope.replicas.index, team)), scope.changed_by(self.callees, team)
        if not (keys or self.outputs):
            return []
        given = {t: [scope[t][at] for at in places] for t in self.inputs}
        chosen, *others = (ops.reshape(ops.cast(x, "bool"), ()) for x in given[self.inputs[0]])
        for other in others:
            fault = "replicas that a collective in a branch connects must take the same branch"
            chosen = ops.require(chosen, ops.equal(chosen, other), fault)
        branches = []
        for side, (callee, binding) in enumerate(zip(self.callees, self.bindings)):
            body = scope.body(callee.name, team)
            with body.native as graph:
                inner = body.run(callee, {t: given[parent] for t, parent in binding.items()})
                results = [
                    graph.zeros(like.dtype._native, like.shape) if t is None else inner[t][member]
                    for member in range(len(team))
                    for like, t in zip(self.outputs, (each[side] for each in self.sources))
                ]
                graph.outputs = [*results, *(body.state[key] for key in keys)]
            branches.append(graph)
        outputs = ops.cond(chosen, branches[0], branches[1])
        scope.state.update(zip(keys, outputs[len(results) :], strict=True))
        return outputs[: len(results)]
