"""What ONNX Runtime sets or tells for the whole process."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass

import benday

VERSION = "1.32.0"
"""The release whose interface this is. Libraries split it at the dots, so it has no suffix."""


@dataclass
class _Defaults:
    """For the sessions that are made from now on."""

    seed: int | None = None
    threads: int = 0


defaults = _Defaults()


def set_seed(seed: int, /) -> None:
    defaults.seed = seed


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """For sessions whose options have `use_per_session_threads` off."""
    defaults.threads = intra_op_num_threads


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Benday {benday.__version__}, with the interface of ONNX Runtime {VERSION}"


def print_debug_info() -> None:
    print(f"{get_build_info()}\nPython {platform.python_version()} on {platform.platform()}")


def has_collective_ops() -> bool:
    return False


def preload_dlls(
    cuda: bool = True,
    cudnn: bool = True,
    msvc: bool = True,
    directory: str | os.PathLike[str] | None = None,
) -> None:
    """No effect: Benday needs none of those libraries."""


def set_default_logger_severity(severity: int, /) -> None:
    """No effect: Benday keeps no log, and warns through `warnings`."""


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """No effect: Benday keeps no log."""


def set_default_logger_callback(callback: object, severity: int = 2) -> None:
    """No effect: Benday keeps no log."""


def enable_telemetry_events() -> None:
    """No effect: Benday sends nothing anywhere."""


def disable_telemetry_events() -> None:
    """No effect: Benday sends nothing anywhere."""
