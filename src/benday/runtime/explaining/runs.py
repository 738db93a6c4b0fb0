"""The explanation of a whole run, from those of its programs and of the nodes that Python ran."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from benday.errors import Error
from benday.ir import tracing
from benday.ir.dimensions import Dim, Symbol, canonical, example, substitute, symbols_of
from benday.ir.graph import Ir
from benday.memory.formulas import FormulaTable
from benday.memory.plan import Plan
from benday.runtime.explaining.catalog import Catalog
from benday.runtime.explaining.fates import Fates, learn
from benday.runtime.explaining.plans import Dataflow, phases_of
from benday.runtime.explaining.rest import tell_probed, tell_the_rest
from benday.runtime.explaining.results import Explanation, KernelWork
from benday.runtime.inspection import MemoryInfo

if TYPE_CHECKING:
    from benday.ir.types import Array
    from benday.runtime.profiles import Visit


def explain(visits: Sequence[Visit]) -> Explanation:
    stops: dict[Hashable, list[Visit]] = {}
    for visit in visits:
        stops.setdefault(visit.key, []).append(visit)
    run = _Run()
    for repeats in stops.values():
        run.add(repeats)
    return run.finish()


class _Run:
    def __init__(self) -> None:
        self._explanation, self._catalog = Explanation(MemoryInfo(0, 0, 0)), Catalog(None)
        self._reached: set[int] = set()
        """The nodes that were lowered, or that Python ran."""

    def add(self, repeats: Sequence[Visit]) -> None:
        """Sizes are those of the visit that took the most memory."""
        explanation = self._explanation
        visit = max(repeats, key=lambda x: x.footprint.arena_bytes if x.footprint else 0)
        first_kernel, first_buffer = len(explanation.kernels), len(explanation.buffers)
        for timings in zip(*(each.timings for each in repeats), strict=True):
            fields = ("launches", "seconds", "flops", "bytes")
            totals: dict[str, Any] = {x: sum(getattr(each, x) for each in timings) for x in fields}
            explanation.kernels.append(KernelWork(timings[0].kernel, **totals))
        self._add_memory(visit, first_kernel)
        if visit.host_node:
            self._add_host_node(visit.host_node(), range(first_kernel, len(explanation.kernels)))
        if visit.replan:
            with tracing.recording() as trace:
                plan = visit.replan()
            self._add_plan(visit, plan, trace, first_kernel, first_buffer)

    def _add_memory(self, visit: Visit, first_kernel: int) -> None:
        if visit.program is None or visit.footprint is None:
            return
        explanation, own = self._explanation, visit.program._memory_at(visit.footprint)
        explanation.segments += 1
        explanation.memory = MemoryInfo(
            max(explanation.memory.arena_bytes, own.arena_bytes),
            max(explanation.memory.lower_bound_bytes, own.lower_bound_bytes),
            explanation.memory.weight_bytes + own.weight_bytes,
        )
        explanation.buffers += [
            dataclasses.replace(x, first=first_kernel + x.first, last=first_kernel + x.last)
            for x in visit.program._buffers_at(visit.footprint)
        ]

    def _add_host_node(self, place: tracing.Place, kernels: range) -> None:
        catalog = self._catalog
        if (number := catalog.node_at.get(place)) is None:
            return
        self._reached.add(number)
        learn(node := catalog.nodes[number], fate="host", kernels=kernels)
        for tensor in (catalog.tensors[each] for each in node.inputs):
            learn(tensor, fate=tensor.fate, readers=kernels)
        for tensor in (catalog.tensors[each] for each in node.outputs):
            learn(tensor, fate="host", writers=kernels)
            tensor.fate, tensor.place, tensor.view_of = "host", "", None

    def _add_plan(
        self, visit: Visit, plan: Plan, trace: tracing.Trace, first_kernel: int, first_buffer: int
    ) -> None:
        assert trace.source is not None
        flow, kernels = Dataflow(plan, trace, first_kernel, first_buffer), self._explanation.kernels
        planned = [tuple(op.type for op in group.ops) for group in flow.groups.values()]
        if planned != [work.kernel.ops for work in kernels[first_kernel:]]:
            raise Error(
                "planning the program again gave other kernels, so it cannot be explained",
                hint="a lowering or a loss must make the same ops each time that it is called",
            )
        following = "update"
        for number, group in reversed(flow.groups.items()) if trace.gradients else ():
            # A copy that no node has asked for prepares what comes next.
            kernels[number].phases = phases_of(group) or (following,)
            following = kernels[number].phases[0]
        if trace.model and not self._catalog.graphs:
            self._catalog = Catalog(trace.model)
        self._reached |= Fates(self._catalog, trace, flow, _sizes(trace.source, visit)).tell()
        for place in trace.on_host:
            self._add_host_node(place, range(0))
        tell_probed(self._catalog, {tracing.mark_of(name).place for name in trace.probing})

    def finish(self) -> Explanation:
        tell_the_rest(self._catalog, self._reached)
        explanation = self._explanation
        explanation.nodes, explanation.tensors = self._catalog.nodes, self._catalog.tensors
        return explanation


def _sizes(source: Ir, visit: Visit) -> Callable[[Dim], int]:
    """A program may have been compiled for other shapes than those of this run."""
    if visit.program is None:
        return example
    table = FormulaTable(source)
    fed = (each for x in source.main.inputs for each in (*x.shape, *_elements(x.dims)))
    formulas = {symbol: table(symbol.dim) for dim in fed for symbol in symbols_of(canonical(dim))}
    values = visit.program._executable._replace(formulas=table.finish()).values_for(visit.arrays)
    assert values is not None

    def value_of(symbol: Symbol) -> int:
        return values[formulas[symbol]] if symbol in formulas else symbol.example

    return functools.cache(lambda dim: example(substitute(canonical(dim), value_of)))


def _elements(dims: Array | None) -> Iterable[Dim]:
    return () if dims is None else dims.flat
