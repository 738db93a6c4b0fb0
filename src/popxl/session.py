"""`Session`: an `Ir` as native code, with a host copy and a device copy of its variables."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import benday
import popart
from popart.devices import thread_count
from popart.errors import translated
from popart.tensors import Array
from popxl import dtypes
from popxl.errors import running
from popxl.program import Program
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tensor import Constant, Tensor, Variable
from popxl.utils import as_array, is_array, to_numpy
from popxl.weights import Layout, download, upload

if TYPE_CHECKING:
    from popxl.ir import Ir

_DEVICES = ("cpu", "ipu_model", "ipu_hw")


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Python's scans of a large graph, nearly all of which is alive, cost as much as compiling."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _check_streams(given: Iterable[Any], needed: Iterable[Stream], known: Iterable[Stream]) -> None:
    if missing := set(needed).difference(given):
        raise ValueError(f"there is no array for {', '.join(sorted(map(str, missing)))}")
    if surplus := set(given).difference(known):
        raise ValueError(f"the program has no use for {', '.join(sorted(map(str, surplus)))}")


def _instead_of(t: Any) -> str:
    if isinstance(t, Tensor) and isinstance(t._same, Variable):
        return f"it is the alias that `+=` or an op in place returned, so pass {t._same} itself"
    return "other tensors reach the host only by streams"


class Session:
    """Later changes to the `Ir` do not reach it, and it changes no other session's variables."""

    def __init__(
        self,
        ir: Ir,
        device_desc: str | popart.DeviceInfo = "cpu",
        weights_to_host_on_exit: bool = True,
    ) -> None:
        if not (isinstance(device_desc, popart.DeviceInfo) or device_desc in _DEVICES):
            raise ValueError(
                f"device_desc is a DeviceInfo or one of {_DEVICES}, not {device_desc!r}"
            )
        self.ir, self._copies_on_exit, self._depth = ir, weights_to_host_on_exit, 0
        with translated(), _without_collector():
            self._program = Program(ir)
            self._job = self._program.job
            self._layouts = {x: Layout(x, self._job.count) for x in ir.main_graph.variables}
            self._host = {x: layout.first_value() for x, layout in self._layouts.items()}
            threads = thread_count(ir._processes.sharers)
            self._native = benday.InferenceSession(self._program.native, threads=threads)
            self._native.compile()

    @property
    def is_attached(self) -> bool:
        return self._depth > 0

    def __enter__(self) -> Self:
        if not self.is_attached:
            self._upload(self._host)
        self._depth += 1
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if self._depth == 1 and kind is None and self._copies_on_exit and not self._read_only():
                self.weights_to_host()
        finally:
            self._depth -= 1

    def _require_attached(self, what: str) -> None:
        if not self.is_attached:
            raise ValueError(f"{what} needs an attached session; do it inside `with session:`")

    def expected_inputs(self) -> list[HostToDeviceStream]:
        return list(self._program.inputs)

    def _host_shape(self, stream: Stream) -> tuple[int, ...]:
        counts = self._program.shape_of(stream)[:2]
        return (*(count for count in counts if count > 1), *stream.shape)

    def _check_shape(self, stream: Stream, array: Any) -> None:
        if tuple(array.shape) != self._host_shape(stream):
            raise ValueError(
                f"the array for {stream} must have the shape {self._host_shape(stream)}, with any "
                f"axes for transfers and replicas, not {tuple(array.shape)}"
            )

    def _feed(self, stream: Stream, data: Any, downcast: bool) -> Array:
        array, wanted = as_array(data), stream.dtype
        self._check_shape(stream, array)
        if array.dtype != wanted._host:
            own = dtypes.dtype.as_dtype(array)
            converts = (downcast or not is_array(data)) and not (
                own._is_float8 or wanted._is_float8
            )
            converted = to_numpy(array, wanted) if converts or own is wanted else None
            if converted is None or not (
                wanted.is_floating_point or np.array_equal(converted, array)
            ):
                raise popart.popart_exception(f"the {own.name} data does not fit {stream}; cast it")
            array = converted
        return array.view(wanted._native).reshape(self._program.shape_of(stream))

    def run(
        self, inputs: Mapping[HostToDeviceStream, Any] | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, Array]:
        """Run the main graph once. A run that fails changes no variable."""
        program, given, results = self._program, inputs or {}, list[Array]()

        def run() -> None:
            self._require_attached("a run")
            if given.keys() != set(program.inputs):
                _check_streams(given, program.inputs, self.ir.get_all_h2d_streams())
            feeds = {
                port.name: self._feed(stream, given[stream], downcast_inputs)
                for stream, port in zip(program.inputs, program.native.main.inputs)
            }
            results.extend(self._native.run(None, feeds))

        with running():
            self._job.processes.together("a run", run)
        return {
            stream: array.reshape(self._host_shape(stream)).view(stream.dtype._host)
            for stream, array in zip(program.outputs, results, strict=True)
        }

    def create_host_outputs(self) -> dict[DeviceToHostStream, Array]:
        return {x: np.zeros(self._host_shape(x), x.dtype._host) for x in self._program.outputs}

    def run_with_outputs(
        self,
        inputs: Mapping[HostToDeviceStream, Any] | None = None,
        outputs: Mapping[DeviceToHostStream, Any] | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        _check_streams(outputs or {}, self._program.outputs, self.ir.get_all_d2h_streams())
        arrays = {}
        for stream, given in (outputs or {}).items():
            arrays[stream] = array = as_array(given)
            self._check_shape(stream, array)
            if not (
                is_array(given) and array.flags.writeable and array.dtype == stream.dtype._host
            ):
                raise ValueError(f"{stream} needs a writable array of its type")
        for stream, result in self.run(inputs, downcast_inputs).items():
            arrays[stream][...] = result

    def _read_only(self) -> list[Variable]:
        return [x for x, data in self._host.items() if not data.flags.writeable]

    def _upload(self, values: Mapping[Variable, Array]) -> None:
        with running():
            upload(self._native, self._job, {self._layouts[x]: data for x, data in values.items()})

    def _download(self, variables: list[Variable]) -> dict[Variable, Array]:
        with running():
            layouts = [self._layouts[x] for x in variables]
            return dict(zip(variables, download(self._native, self._job, layouts)))

    def _keep(self, variable: Variable, value: Array) -> None:
        held = self._host[variable]
        if isinstance(held, np.memmap):
            held[...] = value
            held.flush()
        else:
            self._host[variable] = value

    def weights_from_host(self) -> None:
        self._require_attached("weights_from_host")
        self._upload(self._host)

    def weights_to_host(self) -> None:
        self._require_attached("weights_to_host")
        if locked := self._read_only():
            raise popart.popart_exception(f"the memmap of {locked[0]} is read-only")
        for variable, value in self._download(list(self._host)).items():
            self._keep(variable, value)

    def _check_known(self, t: Tensor) -> None:
        if t.ir is not self.ir or (isinstance(t, Variable) and t not in self._host):
            raise ValueError(f"{t} was not in the Ir from which this session was made")

    def get_tensor_data(self, tensor: Variable | Constant) -> Array:
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(
        self, tensors: Iterable[Variable | Constant]
    ) -> dict[Variable | Constant, Array]:
        """Copies, except of a memmap, which is brought up to date and returned itself."""
        listed, found = list(tensors), dict[Variable | Constant, Array]()
        for t in listed:
            if not isinstance(t, Variable | Constant):
                raise TypeError(f"{t} is no variable or constant; {_instead_of(t)}")
            self._check_known(t)
        variables = [t for t in listed if isinstance(t, Variable)]
        current = self._download(variables) if self.is_attached else {}
        for t in listed:
            held = self._host[t] if isinstance(t, Variable) else t._data
            if not (isinstance(t, Variable) and t in current):
                found[t] = held if isinstance(held, np.memmap) else held.copy()
            elif isinstance(held, np.memmap) and held.flags.writeable:
                self._keep(t, current[t])
                found[t] = held
            else:
                is_mapped = isinstance(held, np.memmap) and held.tobytes() == current[t].tobytes()
                found[t] = held if is_mapped else current[t]
        return found

    def write_variable_data(self, tensor: Variable, data: Any) -> None:
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, Any]) -> None:
        """All of them, or none if any does not fit."""
        values = {t: self._checked(t, data) for t, data in tensors.items()}
        if self.is_attached:
            self._upload(values)
        for variable, value in values.items():
            self._keep(variable, value)

    def _checked(self, t: Variable, data: Any) -> Array:
        if not isinstance(t, Variable):
            raise TypeError(f"{t} is no variable; {_instead_of(t)}")
        self._check_known(t)
        if t.retrieval_mode == "all_replicas" and t.replica_grouping.group_size > 1:
            raise NotImplementedError(f'{t} has retrieval_mode="all_replicas", so it is only read')
        if is_array(data) and dtypes.dtype.as_dtype(data) is not t.dtype:
            raise TypeError(f"data of type {data.dtype} does not fit {t}; cast it")
        value, shape = to_numpy(data, t.dtype), self._layouts[t].shape
        if t.dtype.is_int and not is_array(data) and (value != np.trunc(data)).any():
            raise ValueError(f"the numbers for {t} are beyond the range of {t.dtype.name}")
        if value.shape not in (shape, t.shape_on_host):
            raise ValueError(f"the data for {t} must have the shape {shape}, not {value.shape}")
        if not self._host[t].flags.writeable:
            raise popart.popart_exception(f"the memmap of {t} is read-only")
        return value.reshape(shape)
