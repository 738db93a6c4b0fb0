"""The two kinds of model that a session runs, and where each gets its first segment from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from benday.errors import InputError, ModelError, ShapeError, suggestion
from benday.onnx_io.file.declarations import Declared, ModelMetadata, fix_sizes, inferred_shapes
from benday.runtime.disk_cache import DiskCache
from benday.runtime.feeds import Interface, require_fed
from benday.runtime.ports import Port
from benday.runtime.program_cache import ProgramCache, Specialization
from benday.segments.segment_cache import Boundary, Fetch, Route, Segment, SegmentCache, Selected
from benday.segments.supply import SegmentSupply, Start

if TYPE_CHECKING:
    import onnx

    from benday.ir.graph import Ir
    from benday.onnx_io.importer.resolver import Resolver
    from benday.segments.executor import SegmentExecutor
    from benday.segments.partition import BoundaryInfo, PrunedGraph

Fact = TypeVar("Fact")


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
            program = program_cache.compile(ir, outputs, feed_random=True)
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
        self,
        model: Any,
        lowerings: Mapping[Any, Callable[..., Any]],
        program_cache: ProgramCache,
        sizes: Mapping[str, int],
    ) -> None:
        from benday.onnx_io.file.snapshot import Snapshot

        self._lowerings, self._sizes = dict(lowerings), dict(sorted(sizes.items()))
        self._snapshot = Snapshot(model, cached=self._may_cache(program_cache))
        self.interface = self._fact(program_cache, "interface", self._read_interface)

    def metadata(self, program_cache: ProgramCache) -> ModelMetadata:
        return self._fact(program_cache, "metadata", lambda: ModelMetadata._of(self._proto))

    def output_shapes(self, program_cache: ProgramCache) -> list[Declared | None]:
        return self._fact(program_cache, "output shapes", lambda: inferred_shapes(self._proto))

    @property
    def _proto(self) -> onnx.ModelProto:
        return self._operators().model.proto

    def _fact(self, program_cache: ProgramCache, key: str, read: Callable[[], Fact]) -> Fact:
        """Plain data about the model, from the disk cache if that has it."""
        disk_cache = self._disk_cache(program_cache)
        fact: Fact | None = disk_cache.get(key) if disk_cache else None
        if fact is None:
            fact = read()
            if disk_cache:
                disk_cache.put(key, fact)
        return fact

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_resolver"}

    def _may_cache(self, program_cache: ProgramCache) -> bool:
        """An export brings a program cache with other options than the session's."""
        # Nothing identifies the code of a user's own lowerings.
        return program_cache.options.cache and not self._lowerings

    def _disk_cache(self, program_cache: ProgramCache) -> DiskCache | None:
        if not (self._may_cache(program_cache) and self._snapshot.from_file):
            return None
        identity = self._snapshot.identity, self._sizes
        return DiskCache(identity, program_cache.options, program_cache.memory)

    def _operators(self) -> Resolver:
        """The parsed model. Threads that race to parse it all get the same one."""
        resolver: Resolver | None = vars(self).get("_resolver")
        if resolver is None:
            from benday.onnx_io.file.model import Model
            from benday.onnx_io.importer.resolver import Resolver

            model = Model(self._snapshot)
            fix_sizes(model.proto.graph, self._sizes)
            parsed = Resolver(model, self._lowerings)
            resolver = vars(self).setdefault("_resolver", parsed)
        return resolver

    def _read_interface(self) -> Interface:
        model = self._operators().model
        if not model.graph.outputs:
            raise ModelError(f"{self._snapshot.label} has no outputs")
        self._operators().check(model.graph.needed(model.graph.outputs))
        return Interface.of_model(model)

    def first_segment(
        self,
        program_cache: ProgramCache,
        segments: SegmentCache,
        fetch: Fetch,
        values: Mapping[str, Any],
        shapes_only: bool,
    ) -> Selected:
        if segments.main is None:
            segments.fetch = fetch
            segments.main = Route("", functools.cache(functools.partial(self._pruned, fetch)))
        start = Start(segments.main, 0, Boundary("", functools.partial(self._fed, fetch)))
        supply = self._supply(program_cache, fetch)
        return supply.add(segments.first, start, values, first=True, shapes_only=shapes_only)

    def executor(
        self, program_cache: ProgramCache, segments: SegmentCache, timed_runs: int = 0
    ) -> SegmentExecutor:
        from benday.segments.executor import SegmentExecutor

        assert segments.fetch is not None
        return SegmentExecutor(self._supply(program_cache, segments.fetch), segments, timed_runs)

    def _supply(self, program_cache: ProgramCache, fetch: Fetch) -> SegmentSupply:
        return SegmentSupply(self._operators, program_cache, self._disk_cache(program_cache), fetch)

    def _pruned(self, fetch: Fetch) -> PrunedGraph:
        from benday.segments.partition import PrunedGraph

        graph = self._operators().model.graph
        known = {*graph.inputs, *graph.initializers, *graph.producers}
        for name in fetch.names or ():
            if name not in known:
                hint = suggestion(name, [*graph.outputs, *graph.producers])
                raise InputError(f"the model's main graph has no tensor named {name!r}", hint)
        wanted = graph.outputs if fetch.names is None else fetch.names
        pruned = PrunedGraph(graph, wanted, fetch.appended, fetch.last_position)
        self._operators().check(pruned.nodes)
        return pruned

    def _fed(self, fetch: Fetch) -> BoundaryInfo:
        from benday.segments.partition import BoundaryInfo, ShapeHint

        fed = [*self.interface.inputs, *map(self.interface.port, fetch.overridden)]
        return BoundaryInfo({port.name: ShapeHint(port.shape or ()) for port in fed})
