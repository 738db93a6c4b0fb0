"""`SessionOptions` and `RunOptions`. They have slots, so that a misspelled setting raises."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from benday.onnxruntime import errors
from benday.onnxruntime.devices import chosen_device
from benday.onnxruntime.enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
)

_WRITE_WEIGHTS = "write them into the model with benday.save(model, path, weights)"


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    use_per_session_threads: bool = True
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"

    # These steer parts of ONNX Runtime that Benday does not have, and change no result.
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _sizes: dict[str, int] = field(default_factory=dict, init=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _providers: list[tuple[str, dict[str, str]]] = field(default_factory=list, init=False)
    _canceled: bool = field(default=False, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._sizes[denotation] = size

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        if (key, value) == ("session.save_model_format", "ORT"):
            raise errors.NotImplemented("Benday cannot write .ort files", "save the model as ONNX")
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key, "add_session_config_entry")

    def add_provider(self, name: str, options: Mapping[str, str], /) -> None:
        chosen_device([name], [options])
        self._providers.append((name, dict(options)))

    def has_providers(self) -> bool:
        return bool(self._providers)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy, /) -> None:
        """No effect: every policy ends at the CPU."""

    def set_load_cancellation_flag(self, canceled: bool, /) -> None:
        self._canceled = canceled

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise errors.NotImplemented(
            f"Benday cannot load the operators of {path!r}, which are built for ONNX Runtime",
            hint="write them in Python, for benday.InferenceSession(model, lowerings=...)",
        )

    def add_initializer(self, name: str, value: Any, /) -> NoReturn:
        raise errors.NotImplemented(f"options cannot supply weights, as {name!r}", _WRITE_WEIGHTS)

    def add_external_initializers(self, names: list[str], values: list[Any], /) -> NoReturn:
        raise errors.NotImplemented("options cannot supply weights", _WRITE_WEIGHTS)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> NoReturn:
        raise errors.NotImplemented(
            "options cannot supply a model's external data",
            hint="put those files beside the model, and open it by its path",
        )


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions:
    terminate: bool = False
    """While it is set, every run that has these options ends with `Fail`."""

    # Benday always computes only what the wanted outputs need, and keeps no log.
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key, "add_run_config_entry")

    def add_active_adapter(self, adapter: Any, /) -> NoReturn:
        raise errors.NotImplemented(
            "Benday cannot apply an .onnx_adapter file", "feed the adapter's weights as inputs"
        )

    def _is_terminated(self) -> bool:
        return self.terminate


def _entry(entries: Mapping[str, str], key: str, setter: str) -> str:
    if key not in entries:
        raise errors.InvalidArgument(f"the options have no entry {key!r}", f"call {setter} first")
    return entries[key]
