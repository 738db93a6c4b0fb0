"""The host's copy of a session's weights, which programs can tell from the device's."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import onnx
from onnx import numpy_helper

import benday
from popart.errors import popart_exception, popart_runtime_error, translated
from popart.program import Program
from popart.stepio import PyWeightsIO
from popart.tensors import Array, TensorInfo, encode


class HostWeights:
    """`values` has the variables, optimizer state included. The constants stay in `model`."""

    def __init__(
        self, program: Program, native: benday.InferenceSession, model: onnx.ModelProto | None
    ) -> None:
        self._layout, self._native, self._model = program.layout, native, model
        self._variables, self._processes = program.variables, program.replicas.processes
        self._initializers = {x.name: x for x in model.graph.initializer} if model else {}
        self.values: dict[str, Array] = {}
        self.download()

    def download(self) -> None:
        values = self._native.variables()
        # The state of the random operators in a loaded `Ir` is hidden, and no weight.
        held = {name: x for name, x in self._variables.items() if x.copies[0] in values}
        own = {name: [values[copy] for copy in x.copies] for name, x in held.items()}
        if spread := {name: own[name] for name, x in held.items() if x.is_global}:
            with translated(popart_runtime_error):
                parts = self._processes.together("reading the weights", lambda: spread)
            own |= {name: [value for part in parts for value in part[name]] for name in spread}
        self.values = {name: held[name].retrieved(each) for name, each in own.items()}

    def upload(self) -> None:
        if self._processes.size > 1:
            self._take_those_of_rank_0()
        copies: dict[str, Array] = {}
        for name, value in self.values.items():
            copies |= self._variables[name].on_replicas(value)
        with translated(popart_runtime_error):
            self._native.set_variables(copies)

    def _take_those_of_rank_0(self) -> None:
        own = {repr(name): repr(TensorInfo(value)) for name, value in self.values.items()}
        with translated(popart_runtime_error):
            self._processes.require_equal(self._processes.together("weightsFromHost", lambda: own))
        self.values = {name: value.copy() for name, value in self.values.items()}
        self._processes.broadcast(self.values[name] for name in sorted(self.values))

    def read(self, io: PyWeightsIO) -> None:
        constants = (io._arrays.keys() & self._initializers) - self.values.keys()
        host = self.values | {x: self._layout.constant(self._initializers[x]) for x in constants}
        for name, array in io._pairs(host).items():
            array[...] = host[name]

    def write(self, io: PyWeightsIO) -> None:
        # A weight that is read from every replica may also be written as it was initialized.
        stored = {name: self._stored(name) for name in io._arrays.keys() & self.values}
        stored = {name: x for name, x in stored.items() if x.size == io._arrays[name].size}
        for name, array in io._pairs(self.values | stored).items():
            value = self._variables[name].restored(array) if name in stored else array
            self.values[name] = value.copy()

    def reset(self, tensors: Iterable[onnx.TensorProto], ignore_unknown: bool) -> None:
        """All of them, or none if any does not fit."""
        values = {}
        for tensor in tensors:
            if tensor.name in self.values:
                old, new = self._stored(tensor.name), numpy_helper.to_array(tensor)
                if TensorInfo(old) != TensorInfo(new):
                    raise popart_runtime_error(
                        f"weight {tensor.name!r} is {TensorInfo(old)}, not {TensorInfo(new)}"
                    )
                values[tensor.name] = self._variables[tensor.name].restored(new)
            elif tensor.name not in self._initializers and not ignore_unknown:
                raise popart_runtime_error(
                    f"the session has no weight {tensor.name!r}; to skip it, pass "
                    "ignoreWeightsInModelWithoutCorrespondingHostWeight=True"
                )
        self.values |= values

    def as_model(self, refresh: bool) -> onnx.ModelProto:
        """The given model with these values, or with `refresh` the device's."""
        if self._model is None:
            raise popart_exception("a session made from an Ir has no ONNX model to save")
        if refresh:
            self.download()
        model = copy.deepcopy(self._model)
        remaining = {name: self._stored(name) for name in self.values}
        for tensor in model.graph.initializer:
            if tensor.name in remaining:
                tensor.CopyFrom(encode(remaining.pop(tensor.name), tensor.name))
        model.graph.initializer.extend(encode(value, name) for name, value in remaining.items())
        return model

    def _stored(self, name: str) -> Array:
        return self._variables[name].stored(self.values[name])
