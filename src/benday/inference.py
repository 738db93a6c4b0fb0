"""`InferenceSession`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from benday import stopping
from benday.errors import InputError, ShapeError, UnsupportedError, suggestion
from benday.ir.types import is_whole
from benday.onnx_io import RANDOM_VARIABLES
from benday.onnx_io.file.declarations import ModelMetadata
from benday.options import Options
from benday.runtime import buffers, device_arrays
from benday.runtime.feeds import clash
from benday.runtime.ports import Port, ValueInfo
from benday.runtime.profiles import Profile
from benday.runtime.program import Program
from benday.runtime.random_stream import RandomStream
from benday.runtime.session import Session, checked_names, either_spelling
from benday.segments.models import IrModel, OnnxModel
from benday.segments.runner import NONE_RESIDENT, Runner

if TYPE_CHECKING:
    from benday.ir.graph import Tensor
    from benday.ir.types import Array
    from benday.runtime.state import State
    from benday.segments.state_runner import StateRunner

_PROVIDER, _GPU_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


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
        self._runner = Runner(self._model, self._program_cache)

    @functools.cached_property
    def _state_runner(self) -> StateRunner:
        from benday.segments.state_runner import StateRunner

        return StateRunner(self._runner)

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
            return self._state_runner.run(state, names, feeds, on_device=on_device)
        values = self._runner.checked(feeds, names is None)
        resident = range(len(names or self._interface.outputs)) if on_device else NONE_RESIDENT
        return self._runner.run(self._runner.fetch(names, values), values, (), resident)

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
        values = self._runner.checked(feeds, names is None)
        results = self._runner.run(self._runner.fetch(names, values), values, targets)
        results = buffers.filled(targets, results, wanted)
        return [into.get(name, x) for name, x in zip(wanted, results)] if accelerator else results

    def _last_logits(self, name: str, feeds: Mapping[str, Any], state: State) -> Array:
        """`run([name], feeds, state=state)[0][:, -1]`, for less work."""
        logits: Array = self._state_runner.run(state, (name,), feeds, last_position=True)[0]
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
            return self._runner.first_segment(self._runner.fetch(names, values), values, True)[
                2
            ].program
        except ShapeError as error:
            raise clash(error, values) from None

    def profile(
        self, feeds: Mapping[str, Any], runs: int = 5, *, state: State | None = None
    ) -> Profile:
        """The time of each kernel of a whole run, in all its segments. No variable changes.

        A host op appears as a kernel of the kind "host". A `state` is left as it is.
        """
        if state is not None:
            return self._state_runner.profile(state, None, feeds, runs)
        values = device_arrays.on_host(self._runner.checked(feeds))
        return self._runner.profile(self._runner.fetch(None, values), values, runs)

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
