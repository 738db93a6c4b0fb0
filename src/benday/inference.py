"""`InferenceSession`."""

from __future__ import annotations

import copy
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from benday.errors import InputError, ModelError, ShapeError, UnsupportedError
from benday.onnx_io import RANDOM_VARIABLES
from benday.options import Options
from benday.runtime.binding import Binding
from benday.runtime.disk_cache import CachedProgram, DiskCache, restore
from benday.runtime.feeds import Interface, Port, clash, require_fed, suggestion
from benday.runtime.inspection import Timing
from benday.runtime.program import Program
from benday.runtime.program_cache import Specialization, Specializations
from benday.runtime.session import Session, either_spelling
from benday.segments.executor import SegmentCache, SegmentExecutor

if TYPE_CHECKING:
    from benday.ir.graph import Ir
    from benday.ir.types import Array
    from benday.memory.plan import Plan
    from benday.onnx_io.importer.resolver import Resolver

_PROVIDER = "CPUExecutionProvider"

Key = tuple[tuple[str, ...] | None, frozenset[str]]
"""The fetched names, and the initializers that are fed."""

Bound = tuple[Program, Binding, tuple["Array", ...]]
"""A program, and the arguments for its `run`."""

_NOTHING: frozenset[str] = frozenset()


class _Fetch:
    """What has been compiled for one key."""

    def __init__(self) -> None:
        self.whole: Specializations[Specialization] = Specializations()
        """The programs that do a whole run by themselves, which need no parsed model."""
        self.segment_cache: SegmentCache | None = None
        self.saved: list[CachedProgram] | None = None
        """What the disk cache held for the key when it was first asked."""


class InferenceSession(Session):
    """Runs a model as native code, with ONNX Runtime's calling convention.

    `model` is a path, serialized bytes, an `onnx.ModelProto` or a `benday.Ir`. `lowerings` adds
    operators, as for `benday.load`. With a `seed`, random operators draw the same sequence in every
    session. Any number of threads may call `run`.
    """

    def __init__(
        self,
        model: Any,
        sess_options: None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        *,
        threads: int | None = None,
        options: Options | None = None,
        lowerings: Mapping[Any, Callable[..., Any]] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(threads, options)
        if sess_options is not None:
            raise InputError("sess_options is ONNX Runtime's", "use threads= and options= instead")
        _check_providers(providers)
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral | None):
            raise InputError(f"seed cannot be {seed!r}", "give an integer, or None")
        self._program_cache.memory.seed(None if seed is None else int(seed))
        self._lowerings = dict(lowerings or {})
        self._ir: Ir | None = None
        self._disk_cache: DiskCache | None = None
        if type(model).__name__ == "Ir":
            self._ir = model
            self._program_cache.memory.declare(model)
            ports = (map(Port.of_tensor, x) for x in (model.main.inputs, model.main.outputs))
            self._interface = Interface(*ports)
        else:
            from benday.onnx_io.file.snapshot import Snapshot

            self._snapshot = Snapshot(model)
            # Nothing identifies the code of a user's own lowerings.
            if self.options.cache and self._snapshot.from_file and not self._lowerings:
                self._disk_cache = DiskCache(self._snapshot.identity, self.options)
            known = self._disk_cache.get("interface") if self._disk_cache else None
            self._interface = known or self._read_interface()
            if self._disk_cache and not known:
                self._disk_cache.put("interface", self._interface)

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

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_operators"}
        if self._ir is not None:
            from benday.runtime.pickling import PickledIr

            state["_ir"] = PickledIr(self._ir)
        return state

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def run(
        self,
        names: Sequence[str] | None = None,
        feeds: Mapping[str, Any] | None = None,
        run_options: None = None,
        *,
        output_names: Sequence[str] | None = None,
        input_feed: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Fresh arrays for these tensors of the main graph; for None, the model's outputs.

        `output_names` and `input_feed` are ONNX Runtime's keywords for `names` and `feeds`.
        """
        if run_options is not None:
            raise InputError("run_options is ONNX Runtime's, and would be ignored", "leave it out")
        interface, program_cache = self._interface, self._program_cache
        names, feeds = either_spelling(names, feeds, output_names, input_feed)
        names = None if names is None else _names(names)
        values = interface.checked(feeds, names is None)
        key = names, self._fed_initializers(values) if interface.overridable else _NOTHING
        fetch = program_cache.keep(key, _Fetch)
        for entry in fetch.whole.items:
            bound = entry.fit(values)
            if bound is not None:
                program, binding, arrays = bound
                program_cache.latest.program = program
                return program.run(binding, arrays)
        if self._ir is not None:
            program, binding, arrays = self._bound_ir(self._ir, fetch, names, values)
            return program.run(binding, arrays)
        if fetch.saved != [] and (bound := self._recall(fetch, key, values)):
            return bound[0].run(bound[1], bound[2])
        run = SegmentExecutor(program_cache, self._segment_cache(fetch, key))
        try:
            return run.results(values)
        except ShapeError as error:
            raise clash(error, values) from None
        finally:
            self._remember(fetch, run, key, values)

    def compile(
        self,
        shapes: Mapping[str, Sequence[int]] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Program:
        """The `Program` for these shapes of the inputs, without running it.

        Inputs of fixed shape may be left out. Where shapes depend on data, it is the first segment.
        """
        names = None if outputs is None else _names(outputs)
        values = self._interface.stand_ins(shapes or {})
        key = names, self._fed_initializers(values)
        fetch = self._program_cache.keep(key, _Fetch)
        if bound := fetch.whole.find(lambda entry: entry.fit(values)):
            self._program_cache.latest.program = bound[0]
        elif self._ir is not None:
            self._bound_ir(self._ir, fetch, names, values)
        elif not self._recall(fetch, key, values):
            run = SegmentExecutor(self._program_cache, self._segment_cache(fetch, key))
            try:
                run.segment_at(
                    run.segment_cache.pruned,
                    0,
                    values,
                    run.segment_cache.boundary,
                    shapes_only=True,
                )
            except ShapeError as error:
                raise clash(error, values) from None
            self._remember(fetch, run, key, values)
        return self.program

    def profile(self, feeds: Mapping[str, Any], runs: int = 5) -> list[Timing]:
        """The time of each kernel of a whole run, in all its segments. No variable changes.

        A host op appears as a kernel of the kind "host".
        """
        values = self._interface.checked(feeds)
        key = None, self._fed_initializers(values)
        fetch = self._program_cache.keep(key, _Fetch)
        if self._ir is not None:
            program, binding, arrays = self._bound_ir(self._ir, fetch, None, values)
            return program.time_kernels(binding, arrays, runs)
        self.run(None, values)
        if bound := fetch.whole.find(lambda entry: entry.fit(values)):
            return bound[0].time_kernels(bound[1], bound[2], runs)
        run = SegmentExecutor(self._program_cache, self._segment_cache(fetch, key), runs)
        run.results(values)
        return run.timings

    def variables(self) -> dict[str, Array]:
        """Copies of the variables, by name. Only a `benday.Ir` has any."""
        memory = self._program_cache.memory
        with memory.lock:
            return {name: memory.read(name) for name in self._variable_names()}

    def set_variables(self, values: Mapping[str, Any]) -> None:
        """Replace some variables: all of these, or none if any value does not fit."""
        names, converted = self._variable_names(), {}
        for name, value in values.items():
            if self._ir is None or name not in names:
                raise InputError(f"there is no variable named {name!r}", suggestion(name, names))
            converted[name] = Port.of_tensor(self._ir.main.variables[name]).converted(value)
        self._program_cache.memory.write(converted)

    def _variable_names(self) -> list[str]:
        names = self._ir.main.variables if self._ir else ()
        return [name for name in names if name not in RANDOM_VARIABLES]

    def _fed_initializers(self, values: Mapping[str, Any]) -> frozenset[str]:
        return frozenset(port.name for port in self._interface.overridable if port.name in values)

    def _segment_cache(self, fetch: _Fetch, key: Key) -> SegmentCache:
        if fetch.segment_cache is not None:
            return fetch.segment_cache
        with self._program_cache.lock:
            fetch.segment_cache = fetch.segment_cache or self._new_segment_cache(key)
            return fetch.segment_cache

    def _new_segment_cache(self, key: Key) -> SegmentCache:
        from benday.segments.partition import BoundaryInfo, PrunedGraph, ShapeHint

        operators = self._operators
        graph = operators.model.graph
        known = {*graph.inputs, *graph.initializers, *graph.producers}
        for name in key[0] or ():
            if name not in known:
                hint = suggestion(name, [*graph.outputs, *graph.producers])
                raise InputError(f"the model's main graph has no tensor named {name!r}", hint)
        pruned = PrunedGraph(graph, key[0] or graph.outputs)
        operators.check(pruned.nodes)
        fed = [*self._interface.inputs, *map(self._interface.port, key[1])]
        boundary = BoundaryInfo({port.name: ShapeHint(port.shape or ()) for port in fed})
        return SegmentCache(operators, pruned, boundary)

    def _remember(
        self, fetch: _Fetch, run: SegmentExecutor, key: Key, values: Mapping[str, Any]
    ) -> None:
        if run.first is None or not run.first.is_whole or (entry := run.first.entry) is None:
            return
        with self._program_cache.lock:
            known = any(entry is other for other in fetch.whole.items)
            fetch.whole.put_first(entry)
        if self._disk_cache and not known:
            self._disk_cache.save((key[0], sorted(key[1])), entry, values)

    def _recall(self, fetch: _Fetch, key: Key, values: Mapping[str, Any]) -> Bound | None:
        """A program from the disk cache that serves `values`, with the arguments for its `run`."""
        program_cache = self._program_cache
        with program_cache.lock:
            # Another thread may have loaded it while this one waited.
            if bound := fetch.whole.find(lambda entry: entry.fit(values)):
                program_cache.latest.program = bound[0]
                return bound
            if fetch.saved is None:
                fetch.saved = (
                    self._disk_cache and self._disk_cache.get((key[0], sorted(key[1])))
                ) or []
            for saved in fetch.saved:
                # A twin without programs, so that no program keeps itself alive through it.
                twin = copy.copy(self)
                del twin._program_cache
                plan = functools.partial(twin._plan_again, key, saved, self.options)
                if entry := restore(saved, values, program_cache.memory, plan):
                    fetch.whole.put_first(entry)
                    program_cache.compilations += 1
                    program_cache.latest.program = entry.program
                    return entry.fit(values)
        return None

    def _plan_again(self, key: Key, saved: CachedProgram, options: Options) -> Plan:
        from benday.compiler import prepare
        from benday.cpu.jit import host_target
        from benday.segments.partition import lower_segment

        segment_cache = self._new_segment_cache(key)
        feeds = saved.example_feeds()
        lowered = lower_segment(
            segment_cache.operators, segment_cache.pruned, 0, feeds, segment_cache.boundary
        )
        return prepare(lowered.ir, options, host_target())

    def _bound_ir(
        self, ir: Ir, fetch: _Fetch, names: Sequence[str] | None, values: Mapping[str, Any]
    ) -> Bound:
        """One program serves all the shapes that an `Ir` allows."""
        require_fed(self._interface.ports, values)
        with self._program_cache.lock:
            if not fetch.whole.items:
                for name in names or ():
                    if name not in ir.main:
                        hint = suggestion(name, [port.name for port in self._interface.outputs])
                        raise InputError(f"the main graph has no tensor named {name!r}", hint)
                outputs = None if names is None else [ir.main[name] for name in names]
                inputs = tuple((tensor.name, tensor.dtype) for tensor in ir.main.inputs)
                fetch.whole.put_first(
                    Specialization(self._program_cache.compile(ir, outputs), inputs)
                )
        bound = fetch.whole.items[0].fit(values)
        if bound is None:
            declared = ", ".join(tensor.describe() for tensor in ir.main.inputs)
            guards = "".join(
                f", {x.expression} {x.relation} 0" for x in list(ir.symbols.guards)[:6]
            )
            error = ShapeError(
                f"the graph was built for {declared}{guards}",
                hint="sizes of the same name must be equal and above 0; else build the graph for "
                "these sizes, with ir.dimension(name, example), or give the session the ONNX "
                "model itself",
            )
            raise clash(error, values)
        self._program_cache.latest.program = bound[0]
        return bound


def _names(names: Sequence[str]) -> tuple[str, ...] | None:
    """An empty list means the model's outputs, as it does to ONNX Runtime."""
    try:
        listed = tuple(names)
        "".join(listed)
    except TypeError:
        listed = None
    if listed is None or isinstance(names, str):
        raise InputError(f"the outputs cannot be {names!r:.60}", "give a list of names, or None")
    return listed or None


def _check_providers(providers: Sequence[Any] | None) -> None:
    listed = [providers] if isinstance(providers, str) else providers or [_PROVIDER]
    names = [each[0] if isinstance(each, tuple | list) and each else each for each in listed]
    if _PROVIDER not in names:
        raise UnsupportedError(
            f"Benday runs on the CPU, which the providers {names} leave out",
            hint=f"add {_PROVIDER!r}, or leave providers out",
        )
