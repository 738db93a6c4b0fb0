"""ONNX Runtime's `InferenceSession`, over Benday's."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import benday
from benday.onnxruntime import background, devices, errors, node_args
from benday.onnxruntime.binding import IOBinding
from benday.onnxruntime.node_args import NodeArg
from benday.onnxruntime.options import RunOptions, SessionOptions
from benday.onnxruntime.process import defaults
from benday.onnxruntime.runner import Runner
from benday.onnxruntime.values import OrtValue, held_by

if TYPE_CHECKING:
    from benday.onnx_io.file.declarations import ModelMetadata


class InferenceSession:
    """Of `kwargs` only `enable_fallback` matters: ONNX Runtime's others steer its optimizers.

    Libraries read private attributes such as `_model_path`, so all have ONNX Runtime's names.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(
                f"a {type(path_or_bytes).__name__} is no model: give a path or serialized bytes"
            )
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(
                f"sess_options cannot be a {type(sess_options).__module__}."
                f"{type(sess_options).__name__}: give a benday.onnxruntime.SessionOptions"
            )
        device = "cpu"
        if providers is None and sess_options is not None:
            providers, provider_options = sess_options._providers, None
        try:
            device = devices.chosen_device(providers, provider_options)
        except ValueError as error:
            # ONNX Runtime falls back here too, so working programs have such arguments.
            if not int(kwargs.get("enable_fallback", 1)):
                raise
            warnings.warn(f"{error}; the CPU is used", stacklevel=2)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._sess_options = options = copy.deepcopy(sess_options or SessionOptions())
        trace = None
        if options.enable_profiling:
            from benday.onnxruntime import profiling

            trace = profiling.Trace(options.profile_file_prefix)
        self._sess = Runner(session := _session_on(device, path_or_bytes, options), trace)
        self._provider_options = devices.provider_options(device)
        self._providers = list(self._provider_options)
        self._inputs_meta = [NodeArg(info) for info in session.get_inputs()]
        self._outputs_meta = node_args.outputs_of(session)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or for None all of them."""
        return self._sess.run(output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: background.Callback,
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Return at once. Another thread calls `callback(results, user_data, error)`."""
        self._sess.require_fed(input_feed)
        names = (
            list(output_names) if isinstance(output_names, Iterator) else copy.copy(output_names)
        )
        feeds = dict(input_feed)
        background.start(lambda: self._sess.run(names, feeds, run_options), callback, user_data)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        self._sess.require_fed(input_dict_ort_values)
        feeds = {name: held_by(x, f"input {name!r}") for name, x in input_dict_ort_values.items()}
        names = self._sess.wanted(output_names) or self._sess.output_names
        results = self._sess.run(names, feeds, run_options)
        return [OrtValue(x, self._sess.output_types[name]) for name, x in zip(names, results)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if getattr(iobinding, "_runner", None) is not self._sess:
            raise ValueError("the binding is not this session's: make one with io_binding()")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg(info) for info in self._sess.session.get_overridable_initializers()]

    def get_modelmeta(self) -> ModelMetadata:
        # Callers edit the map in place, and ONNX Runtime gives them a copy.
        return copy.deepcopy(self._sess.session.get_modelmeta())

    @property
    def _model_meta(self) -> ModelMetadata:
        return self.get_modelmeta()

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_input_memory_infos(self) -> list[devices.OrtMemoryInfo]:
        return [devices.CPU_MEMORY] * len(self._inputs_meta)

    def get_output_memory_infos(self) -> list[devices.OrtMemoryInfo]:
        return [devices.CPU_MEMORY] * len(self._outputs_meta)

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return copy.deepcopy(self._provider_options)

    def set_providers(
        self,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
    ) -> None:
        device = devices.chosen_device(providers, provider_options)
        if device != self._sess.session.device:
            model = self._model_path or self._model_bytes or b""
            self._sess.session = _session_on(device, model, self._sess_options)
            self._provider_options = devices.provider_options(device)
            self._providers = list(self._provider_options)

    def enable_fallback(self) -> None:
        """No effect: a run that fails is never tried on another provider."""

    def disable_fallback(self) -> None:
        """No effect: a run that fails is never tried on another provider."""

    def set_ep_dynamic_options(self, options: dict[str, str]) -> None:
        """No effect: Benday's providers have none."""

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type)

    def get_profiling_start_time_ns(self) -> int:
        return 0 if self._sess.trace is None else self._sess.trace.start

    def end_profiling(self) -> str:
        """Write the trace and return its path, which is empty if profiling is off."""
        trace, self._sess.trace = self._sess.trace, None
        return "" if trace is None else trace.write()


def _session_on(
    device: str, model: str | bytes | os.PathLike[str], options: SessionOptions
) -> benday.InferenceSession:
    try:
        return _opened(device, model, options)
    except benday.Error as error:
        raise errors.of_loading(error, model) from None


def _opened(
    device: str, model: str | bytes | os.PathLike[str], options: SessionOptions
) -> benday.InferenceSession:
    if options._canceled:
        raise errors.ModelLoadCanceled("loading is canceled", "clear the options' flag to load")
    threads = options.intra_op_num_threads if options.use_per_session_threads else defaults.threads
    # ONNX Runtime chooses for itself when given -1 too.
    is_default = isinstance(threads, int | np.integer) and threads <= 0
    session = benday.InferenceSession(
        model,
        threads=None if is_default else threads,
        seed=defaults.seed,
        sizes=options._sizes,
        device=device,
    )
    # To ONNX Runtime, an input without axes is one of any shape, and exporters rely on that.
    ports = session._interface.ports
    ports.update({name: x._replace(shape=None) for name, x in ports.items() if x.shape == ()})
    if path := os.fspath(options.optimized_model_filepath):
        if path.endswith(".ort"):
            raise errors.NotImplemented(f"Benday cannot write {path!r}", "end the name in .onnx")
        # Callers go on to read this file. What Benday optimizes is no longer ONNX, so it is a copy.
        benday.save(model, path)
    return session
