"""`IOBinding`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from benday.onnxruntime import arrays
from benday.onnxruntime.devices import require_cpu
from benday.onnxruntime.errors import InvalidArgument
from benday.onnxruntime.values import OrtValue, held_by

if TYPE_CHECKING:
    from benday.ir.types import Array
    from benday.onnxruntime.options import RunOptions
    from benday.onnxruntime.session import InferenceSession


class IOBinding:
    """Inputs are read where they lie, at each run. An output's buffer may also be an input."""

    def __init__(self, session: InferenceSession) -> None:
        self._runner = session._sess
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, Array | None] = {}
        """By output, in the order of binding. None leaves the memory to the run."""
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._runner.require_input(name)
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, arrays.at_address(name, buffer_ptr, shape, element_type))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, held_by(ortvalue, f"input {name!r}"))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._bind(name, None)
        elif element_type is None or shape is None:
            raise ValueError(f"the buffer for {name!r} needs an element_type and a shape too")
        else:
            self._bind(name, arrays.at_address(name, buffer_ptr, shape, element_type))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        is_empty = held_by(ortvalue, f"output {name!r}") is None
        self._bind(name, None if is_empty else ortvalue.numpy())

    def _bind(self, name: str, buffer: Array | None) -> None:
        self._buffers[name] = self._results[name] = buffer

    def get_outputs(self) -> list[OrtValue]:
        """In the order of binding. They share the memory of the buffers."""
        types = self._runner.output_types
        return [OrtValue(value, types.get(name)) for name, value in self._results.items()]

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[Any]:
        for name, value in self._results.items():
            if value is None and "optional" not in self._runner.output_types.get(name, ""):
                raise InvalidArgument(f"output {name!r} has no value", "call run_with_iobinding")
        return [copy.deepcopy(value) for value in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """No effect: on the CPU no copy is ever under way."""

    def synchronize_outputs(self) -> None:
        """No effect: a run has written its outputs when it returns."""

    def _run(self, run_options: RunOptions | None) -> None:
        if not self._buffers:
            raise InvalidArgument("no output is bound", "call bind_output for each one you need")
        names = list(self._buffers)
        into = {name: buffer for name, buffer in self._buffers.items() if buffer is not None}
        results = self._runner.run(names, self._inputs, run_options, into or None)
        self._results = dict(zip(names, results))
