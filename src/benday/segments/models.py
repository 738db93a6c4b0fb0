"""The two kinds of model that a session runs, and where each gets its first segment from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from benday.errors import InputError, ModelError, ShapeError
from benday.runtime.disk_cache import CachedProgram, DiskCache
from benday.runtime.feeds import Interface, Port, require_fed, suggestion
from benday.runtime.program_cache import ProgramCache, Specialization
from benday.segments.segment_cache import Fetch, Segment, SegmentCache

if TYPE_CHECKING:
    from benday.device import Target
    from benday.ir.graph import Ir
    from benday.memory.plan import Plan
    from benday.onnx_io.importer.resolver import Resolver
    from benday.options import Options
    from benday.segments.executor import SegmentExecutor, Selected
    from benday.segments.partition import BoundaryInfo, PrunedGraph


class IrModel:
    """A hand-written graph. One program serves all the shapes that it allows."""

    def __init__(self, ir: Ir) -> None:
        self.ir = ir
        self.interface = Interface(
            *(map(Port.of_tensor, x) for x in (ir.main.inputs, ir.main.outputs))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        from benday.runtime.pickling import PickledIr

        return IrModel, (PickledIr(self.ir),)

    def first_segment(
        self,
        program_cache: ProgramCache,
        segments: SegmentCache,
        fetch: Fetch,
        values: Mapping[str, Any],
        shapes_only: bool,
    ) -> Selected:
        ir = self.ir
        require_fed(self.interface.ports, values)
        if not segments.first.items:
            for name in fetch.names or ():
                if name not in ir.main:
                    hint = suggestion(name, [port.name for port in self.interface.outputs])
                    raise InputError(f"the main graph has no tensor named {name!r}", hint)
            outputs = None if fetch.names is None else [ir.main[name] for name in fetch.names]
            program = program_cache.compile(ir, outputs)
            segments.first.put_first(Segment(Specialization.of(program, ir)))
        if selected := segments.first.items[0].fit(values):
            return selected
        declared = ", ".join(tensor.describe() for tensor in ir.main.inputs)
        guards = "".join(f", {x.expression} {x.relation} 0" for x in list(ir.symbols.guards)[:6])
        raise ShapeError(
            f"the graph was built for {declared}{guards}",
            hint="sizes of the same name must be equal and above 0; else build the graph for "
            "these sizes, with ir.dimension(name, example), or give the session the ONNX "
            "model itself",
        )


class OnnxModel:
    """An ONNX model, which is parsed only if the disk cache lacks something."""

    def __init__(
        self, model: Any, lowerings: Mapping[Any, Callable[..., Any]], program_cache: ProgramCache
    ) -> None:
        from benday.onnx_io.file.snapshot import Snapshot

        self._snapshot, self._lowerings = Snapshot(model), dict(lowerings)
        disk_cache = self._disk_cache(program_cache)
        known = disk_cache.get("interface") if disk_cache else None
        self.interface: Interface = known or self._read_interface()
        if disk_cache and not known:
            disk_cache.put("interface", self.interface)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_operators"}

    def _disk_cache(self, program_cache: ProgramCache) -> DiskCache | None:
        options = program_cache.options
        # Nothing identifies the code of a user's own lowerings.
        if not options.cache or not self._snapshot.from_file or self._lowerings:
            return None
        return DiskCache(self._snapshot.identity, options, program_cache.memory)

    @functools.cached_property
    def _operators(self) -> Resolver:
        """The parsed model. Nothing imports `onnx` before this is needed."""
        from benday.onnx_io.file.model import Model
        from benday.onnx_io.importer.resolver import Resolver

        return Resolver(Model(self._snapshot), self._lowerings)

    def _read_interface(self) -> Interface:
        model = self._operators.model
        if not model.graph.outputs:
            raise ModelError(f"{self._snapshot.label} has no outputs")
        self._operators.check(model.graph.needed(model.graph.outputs))
        return Interface.of_model(model)

    def first_segment(
        self,
        program_cache: ProgramCache,
        segments: SegmentCache,
        fetch: Fetch,
        values: Mapping[str, Any],
        shapes_only: bool,
    ) -> Selected:
        """From the disk cache, or else compiled, and then put there if it is the whole run."""
        disk_cache = self._disk_cache(program_cache)
        if disk_cache and segments.on_disk is None:
            segments.on_disk = disk_cache.get(fetch) or []
        for saved in segments.on_disk or ():
            assert disk_cache is not None
            target = program_cache.memory.backend.target
            plan = functools.partial(self._plan_again, fetch, saved, program_cache.options, target)
            if specialization := disk_cache.restore(saved, values, plan):
                segments.first.put_first(segment := Segment(specialization))
                program_cache.compilations += 1
                return segment, specialization.fit(values)
        segments.start = segments.start or self._start(fetch)
        segment, call = self.executor(program_cache, segments).compile_first(values, shapes_only)
        if disk_cache and segment.specialization and segment.cut is None:
            disk_cache.save(fetch, segment.specialization, values)
        return segment, call

    def executor(
        self, program_cache: ProgramCache, segments: SegmentCache, timed_runs: int = 0
    ) -> SegmentExecutor:
        from benday.segments.executor import SegmentExecutor

        return SegmentExecutor(self._operators, program_cache, segments, timed_runs)

    def _start(self, fetch: Fetch) -> tuple[PrunedGraph, BoundaryInfo]:
        from benday.segments.partition import BoundaryInfo, PrunedGraph, ShapeHint

        graph = self._operators.model.graph
        known = {*graph.inputs, *graph.initializers, *graph.producers}
        for name in fetch.names or ():
            if name not in known:
                hint = suggestion(name, [*graph.outputs, *graph.producers])
                raise InputError(f"the model's main graph has no tensor named {name!r}", hint)
        wanted = graph.outputs if fetch.names is None else fetch.names
        pruned = PrunedGraph(graph, wanted, fetch.appended, fetch.last_position)
        self._operators.check(pruned.nodes)
        fed = [*self.interface.inputs, *map(self.interface.port, fetch.overridden)]
        return pruned, BoundaryInfo({port.name: ShapeHint(port.shape or ()) for port in fed})

    def _plan_again(
        self, fetch: Fetch, saved: CachedProgram, options: Options, target: Target
    ) -> Plan:
        """The plan of a program from the disk cache, for those who look into it."""
        from benday.compiler import prepare
        from benday.segments.partition import lower_segment

        pruned, boundary = self._start(fetch)
        lowered = lower_segment(self._operators, pruned, 0, saved.example_feeds(), boundary)
        return prepare(lowered.ir, options, target)
