"""`InferenceSession`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday import stopping
from benday.errors import InputError, ShapeError, UnsupportedError
from benday.ir.types import is_whole
from benday.onnx_io import RANDOM_VARIABLES
from benday.onnx_io.file.declarations import ModelMetadata
from benday.onnx_io.pairs import CannotAppend
from benday.options import Options
from benday.runtime import buffers, device_arrays
from benday.runtime.feeds import Port, ValueInfo, clash, suggestion
from benday.runtime.profiles import Profile
from benday.runtime.program import Call, Program
from benday.runtime.random_stream import RandomStream
from benday.runtime.session import Session, checked_names, either_spelling
from benday.segments.models import IrModel, OnnxModel
from benday.segments.segment_cache import Fetch, Segment, SegmentCache, Selected

if TYPE_CHECKING:
    from benday.ir.graph import Tensor
    from benday.ir.types import Array
    from benday.runtime.state import State
    from benday.segments.executor import SegmentExecutor

_PROVIDER, _GPU_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
_NONE = range(0)
_OUTPUTS = Fetch(None, ())


class InferenceSession(Session):
    """Runs a model as native code, with ONNX Runtime's calling convention.

    `model` is a path, serialized bytes, an `onnx.ModelProto` or a `benday.Ir`. `lowerings` adds
    operators, as for `benday.load`. With a `seed`, random operators draw the same sequence in every
    session. `sizes` fixes the axes of inputs that have these names or denotations. `device` is
    "cpu", "cuda", "cuda:1" or "cuda-emulator". Any number of threads may call `run`.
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
        device: str = "cpu",
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(threads, options, device)
        if sess_options is not None:
            raise InputError("sess_options is ONNX Runtime's", "use threads= and options= instead")
        _check_providers(providers, self.get_providers())
        if not (seed is None or is_whole(seed)):
            raise InputError(f"seed cannot be {seed!r}", "give an integer, or None")
        self._program_cache.memory.random = RandomStream(None if seed is None else int(seed))
        self._model: IrModel | OnnxModel
        if type(model).__name__ == "Ir":
            if sizes:
                raise InputError("sizes= is for ONNX models", "build the Ir with those sizes")
            self._model = IrModel(model)
            self._program_cache.memory.declare(model)
        else:
            self._model = OnnxModel(model, lowerings or {}, self._program_cache, _sizes(sizes))
        self._interface = self._model.interface
        self._fed_back: set[Fetch] = set()
        """Those for which no program appends in place."""

    def get_providers(self) -> list[str]:
        return [_GPU_PROVIDER, _PROVIDER] if self._program_cache.memory.accelerator else [_PROVIDER]

    def get_modelmeta(self) -> ModelMetadata:
        if isinstance(self._model, IrModel):
            return ModelMetadata(graph_name=self._model.ir.main.name)
        return self._model.metadata(self._program_cache)

    def infer_outputs(self) -> list[ValueInfo]:
        """As `get_outputs`, with the ranks and sizes that follow from the graph filled in."""
        ports = self._interface.outputs
        if isinstance(self._model, IrModel) or all(x.is_fixed or x.wrappers for x in ports):
            return self.get_outputs()
        shapes = self._model.output_shapes(self._program_cache)
        return [
            (port if shape is None else port._replace(shape=shape)).info
            for port, shape in zip(ports, shapes)
        ]

    def run(
        self,
        names: Sequence[str] | None = None,
        feeds: Mapping[str, Any] | None = None,
        run_options: None = None,
        *,
        output_names: Sequence[str] | None = None,
        input_feed: Mapping[str, Any] | None = None,
        state: State | None = None,
        stop: Callable[[], bool] | None = None,
        into: Mapping[str, Any] | None = None,
        on_device: bool = False,
    ) -> list[Any]:
        """Fresh arrays for these tensors of the main graph; for None, the model's outputs.

        `output_names` and `input_feed` are ONNX Runtime's keywords for `names` and `feeds`.
        A `state` feeds its inputs and takes its outputs, which None then leaves out.
        `stop` is asked at the start and about every 50 ms; if it says yes, `StoppedError` follows.
        The outputs named in `into` go into those arrays, which may also be feeds.
        With `on_device`, a GPU's outputs stay there, each as a `DeviceArray`.
        """
        if run_options is not None:
            raise InputError("run_options is ONNX Runtime's, and would be ignored", "leave it out")
        names, feeds = either_spelling(names, feeds, output_names, input_feed)
        if stop is not None:
            return self._run_until(stop, names, feeds, state, into, on_device)
        names = None if names is None else checked_names(names)
        if into is not None:
            if state is not None or on_device:
                other = "state" if state is not None else "on_device"
                raise InputError(f"a run cannot have both {other}= and into=", "leave one out")
            return self._run_into(into, names, feeds)
        if state is not None:
            return self._run_with(state, names, feeds, on_device=on_device)
        values = self._checked(feeds, names is None)
        resident = range(len(names or self._interface.outputs)) if on_device else _NONE
        return self._run(self._fetch(names, values), values, (), resident)

    def _checked(self, feeds: Mapping[str, Any], complete: bool = True) -> dict[str, Any]:
        if (accelerator := self._program_cache.memory.accelerator) is None:
            return self._interface.checked(feeds, complete)
        feeds = device_arrays.adopted(accelerator, feeds)
        return device_arrays.checked(self._interface, feeds, complete)

    def new_state(
        self, capacity: int = 4096, pairs: Mapping[str, str] | None = None, dtype: Any = None
    ) -> State:
        """A state for `run`, which feeds each output in `pairs` back to its input.

        By default it pairs the names that the usual exporters write. A tensor that grows has room
        for `capacity` rows, and with `dtype="float16"` is stored in two bytes.
        """
        from benday.runtime.state import State

        return State(
            self._interface, capacity, pairs, dtype, self._program_cache.memory.accelerator
        )

    def _run_until(
        self,
        stop: Callable[[], bool],
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        state: State | None,
        into: Mapping[str, Any] | None,
        on_device: bool,
    ) -> list[Any]:
        if not callable(stop):
            raise InputError(f"stop cannot be {stop!r:.60}", "give a function, as event.is_set")
        before = stopping.condition.set(stop)
        try:
            stopping.check()
            return InferenceSession.run(
                self, names, feeds, state=state, into=into, on_device=on_device
            )
        finally:
            stopping.condition.reset(before)

    def _run_into(
        self, into: Mapping[str, Any], names: tuple[str, ...] | None, feeds: Mapping[str, Any]
    ) -> list[Any]:
        wanted = names or [port.name for port in self._interface.outputs]
        accelerator = self._program_cache.memory.accelerator
        adopted = device_arrays.adopted(accelerator, into) if accelerator else into
        targets = buffers.in_order(adopted, wanted)
        values = self._checked(feeds, names is None)
        results = self._run(self._fetch(names, values), values, targets)
        results = buffers.filled(targets, results, wanted)
        return [into.get(name, x) for name, x in zip(wanted, results)] if accelerator else results

    def _run(
        self,
        fetch: Fetch,
        values: Mapping[str, Any],
        targets: Sequence[Array | None] = (),
        resident: range = _NONE,
    ) -> list[Any]:
        """On an accelerator, the outputs at the positions `resident` stay there."""
        try:
            segments, segment, call = self._first_segment(fetch, values)
            if accelerator := self._program_cache.memory.accelerator:
                if segment.cut is None:
                    # Outputs are copied out after all is computed, so targets may overlap feeds.
                    offered = device_arrays.offers(accelerator, call.binding.footprint, resident)
                    return call.run(None, offered or dict(enumerate(targets)))
                values = device_arrays.on_host(values)
                results = self._executor(segments).results((segment, call), values)
                return device_arrays.with_uploads(accelerator, results, resident)
            if segment.cut is None:
                offered = buffers.writable_at_once(targets, call.arrays) if targets else None
                return call.run(None, offered)
            if (handover := segment.cut.handover).is_whole:
                return handover.converted(call.run())
            return self._executor(segments).results((segment, call), values)
        except ShapeError as error:
            raise clash(error, values) from None

    def _run_with(
        self,
        state: State,
        names: tuple[str, ...] | None,
        feeds: Mapping[str, Any],
        last_position: bool = False,
        on_device: bool = False,
    ) -> list[Any]:
        if getattr(state, "_interface", None) is not self._interface:
            raise _foreign_state()
        count = len(state._unpaired_outputs if names is None else names)
        resident = range(0 if on_device else count, count + len(state._replaced))
        if accelerator := self._program_cache.memory.accelerator:
            feeds = device_arrays.adopted(accelerator, feeds)
        with state._lock:
            was_empty = not state._values
            try:
                results = self._run_again(state, (names, last_position), feeds, resident)
                if results is None:
                    results = self._run_anew(state, names, feeds, last_position, resident)
                state._commit(results[count:], in_place=state._rerun is not None)
            except BaseException:
                state._roll_back(was_empty)
                raise
        return results[:count]

    def _run_again(
        self, state: State, key: object, feeds: Mapping[str, Any], resident: range
    ) -> list[Any] | None:
        if state._rerun is None or state._rerun[0] != key or type(feeds) is not dict:
            return None
        if not state._values.keys().isdisjoint(feeds.keys()):
            return None
        self._program_cache.latest.program = state._rerun[1].program
        return state._rerun[1](state._changing(feeds), resident)

    def _run_anew(
        self,
        state: State,
        names: tuple[str, ...] | None,
        feeds: Mapping[str, Any],
        last_position: bool,
        resident: range,
    ) -> list[Any]:
        """In place if a program can do that, and else with the state's tensors as plain feeds."""
        from benday.runtime.rerun import Rerun

        fetch, values, appending = self._next_run(state, names, feeds, last_position)
        if appending is None:
            resident = range(resident.start, resident.stop + len(state._growing))
            return self._run(fetch, values, (), resident)
        segment, call = appending
        assert segment.specialization is not None and call is not None
        changing = values.keys() - {pair.input for pair in state._growing}
        state._rerun = (names, last_position), Rerun(call, segment.specialization.guards, changing)
        offered = device_arrays.offers(state._accelerator, call.binding.footprint, resident)
        return call.run(None, offered)

    def _next_run(
        self,
        state: State,
        names: tuple[str, ...] | None,
        feeds: Mapping[str, Any],
        last_position: bool,
    ) -> tuple[Fetch, dict[str, Any], Selected | None]:
        """What a run with the state asks for and feeds, and its segment if that appends."""
        given = self._checked(feeds, complete=False)
        wanted = state._unpaired_outputs if names is None else names
        returned = (*wanted, *(pair.output for pair in state._replaced))
        fetch, state._rerun = self._fetch(returned, given), None
        appending = fetch._replace(appended=state._growing, last_position=last_position)
        state._begin(given, complete=names is None)
        is_onnx = isinstance(self._model, OnnxModel)
        if is_onnx and state._can_append() and appending not in self._fed_back:
            values = state._feeds(given, in_place=True)
            try:
                _, segment, call = self._first_segment(appending, values)
            except ShapeError as error:
                raise clash(error, given | state._used_rows()) from None
            except CannotAppend:
                self._fed_back.add(appending)
            else:
                return appending, values, (segment, call)
        fetch = fetch._replace(names=(*returned, *(pair.output for pair in state._growing)))
        return fetch, state._feeds(given, in_place=False), None

    def _last_logits(self, name: str, feeds: Mapping[str, Any], state: State) -> Array:
        """`run([name], feeds, state=state)[0][:, -1]`, for less work."""
        logits: Array = self._run_with(state, (name,), feeds, last_position=True)[0]
        return logits[:, -1]

    def compile(
        self,
        shapes: Mapping[str, Sequence[int]] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Program:
        """The `Program` for these shapes of the inputs, without running it.

        Inputs of fixed shape may be left out. Where shapes depend on data, it is the first segment.
        """
        names = None if outputs is None else checked_names(outputs)
        values = self._interface.stand_ins(shapes or {})
        try:
            return self._first_segment(self._fetch(names, values), values, True)[2].program
        except ShapeError as error:
            raise clash(error, values) from None

    def profile(
        self, feeds: Mapping[str, Any], runs: int = 5, *, state: State | None = None
    ) -> Profile:
        """The time of each kernel of a whole run, in all its segments. No variable changes.

        A host op appears as a kernel of the kind "host". A `state` is left as it is.
        """
        if state is not None:
            return self._profile_with(state, None, feeds, runs)
        values = device_arrays.on_host(self._checked(feeds))
        return self._profile(self._fetch(None, values), values, runs)

    def _profile_with(
        self,
        state: State,
        names: tuple[str, ...] | None,
        feeds: Mapping[str, Any],
        runs: int,
        last_position: bool = False,
    ) -> Profile:
        if getattr(state, "_interface", None) is not self._interface:
            raise _foreign_state()
        with state._lock:
            was_empty = not state._values
            try:
                fetch, values, appending = self._next_run(state, names, feeds, last_position)
                if appending and (call := appending[1]):
                    return call.time_kernels(runs)
                return self._profile(fetch, device_arrays.on_host(values), runs)
            finally:
                state._roll_back(was_empty)

    def _profile(self, fetch: Fetch, values: Mapping[str, Any], runs: int) -> Profile:
        try:
            segments, segment, call = self._first_segment(fetch, values)
            if segment.cut is None:
                return call.time_kernels(runs)
            # A host op is timed once, so it is warmed up first.
            self._executor(segments).results((segment, call), values)
            executor = self._executor(segments, runs)
            executor.results((segment, call), values)
            return executor.profile
        except ShapeError as error:
            raise clash(error, values) from None

    def variables(self, names: Sequence[str] | None = None) -> dict[str, Array]:
        """Copies of these variables, by default all, by name. Only a `benday.Ir` has any."""
        memory = self._program_cache.memory
        if isinstance(names, str):
            raise InputError("names must be a list", f"write [{names!r}]")
        wanted = self._variables() if names is None else names
        with memory.lock:
            return {name: memory.read(name) for name in wanted}

    def set_variables(self, values: Mapping[str, Any]) -> None:
        """Replace some variables: all of these, or none if any value does not fit."""
        variables, converted = self._variables(), {}
        for name, value in values.items():
            if name not in variables:
                hint = suggestion(name, list(variables))
                raise InputError(f"there is no variable named {name!r}", hint)
            converted[name] = Port.of_tensor(variables[name]).converted(value)
        self._program_cache.memory.write(converted)

    def _variables(self) -> dict[str, Tensor]:
        declared = self._model.ir.main.variables if isinstance(self._model, IrModel) else {}
        return {name: x for name, x in declared.items() if name not in RANDOM_VARIABLES}

    def _fetch(self, names: tuple[str, ...] | None, values: Mapping[str, Any]) -> Fetch:
        overridable = self._interface.overridable
        if names is None and not overridable:
            return _OUTPUTS
        return Fetch(names, tuple(port.name for port in overridable if port.name in values))

    def _first_segment(
        self, fetch: Fetch, values: Mapping[str, Any], shapes_only: bool = False
    ) -> tuple[SegmentCache, Segment, Call]:
        """The segment that takes these feeds, compiled or loaded if need be."""
        program_cache = self._program_cache
        segments = program_cache.keep(fetch, SegmentCache)
        # Most calls fit the segment that was used last, and a small model's time is all overhead.
        kept = segments.first.items
        segment, call = (kept and kept[0].fit(values)) or program_cache.select(
            segments.first,
            lambda segment: segment.fit(values),
            lambda: self._new_segment(segments, fetch, values, shapes_only),
        )
        assert call is not None
        program_cache.latest.program = call.program
        return segments, segment, call

    def _new_segment(
        self, segments: SegmentCache, fetch: Fetch, values: Mapping[str, Any], shapes_only: bool
    ) -> Selected:
        program_cache = self._program_cache
        if program_cache.memory.accelerator is None:
            return self._model.first_segment(program_cache, segments, fetch, values, shapes_only)
        # The importer reads the feeds on the host, but for the elements of a state's rooms.
        rooms = {pair.input: values[pair.input] for pair in fetch.appended}
        blanks = {
            name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in rooms.items()
        }
        copies = device_arrays.on_host({**values, **blanks})
        segment, _ = self._model.first_segment(program_cache, segments, fetch, copies, shapes_only)
        selected = segment.fit(values)
        assert selected is not None
        return selected

    def _executor(self, segments: SegmentCache, timed_runs: int = 0) -> SegmentExecutor:
        assert isinstance(self._model, OnnxModel), "an Ir is never cut"
        return self._model.executor(self._program_cache, segments, timed_runs)


def _foreign_state() -> InputError:
    return InputError("the state is not this session's", "make one with new_state()")


def _sizes(sizes: Mapping[str, int] | None) -> dict[str, int]:
    if not isinstance(sizes, Mapping | None):
        raise InputError(f"sizes cannot be {sizes!r:.60}", 'give a dict such as {"batch": 1}')
    for name, size in (sizes or {}).items():
        if not (isinstance(name, str) and is_whole(size) and 0 <= size < 2**63):
            raise InputError(
                f"the size of {name!r} cannot be {size!r}", "give a name and a whole number from 0"
            )
    return {name: int(size) for name, size in (sizes or {}).items()}


def _check_providers(providers: Sequence[Any] | None, own: list[str]) -> None:
    listed = [providers] if isinstance(providers, str) else providers or [_PROVIDER]
    names = [each[0] if isinstance(each, tuple | list) and each else each for each in listed]
    if providers and own[0] not in names:
        device = "the CPU" if own[0] == _PROVIDER else "a GPU"
        raise UnsupportedError(
            f"this session runs on {device}, which the providers {names} leave out",
            hint=f"add {own[0]!r}, or leave providers out; device= chooses the device",
        )
