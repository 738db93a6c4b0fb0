"""Providers, devices and allocators. A session may run on a GPU, but values lie on the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benday.device import has_gpu_driver, open_device
from benday.errors import Error
from benday.onnxruntime import errors
from benday.onnxruntime.enums import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)

PROVIDER, GPU_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


def get_available_providers() -> list[str]:
    return [GPU_PROVIDER, PROVIDER] if has_gpu_driver() else [PROVIDER]


def get_all_providers() -> list[str]:
    return [GPU_PROVIDER, PROVIDER]


def get_device() -> str:
    return "GPU" if has_gpu_driver() else "CPU"


def chosen_device(
    providers: Sequence[Any] | None, options: Sequence[Mapping[Any, Any]] | None
) -> str:
    """That of the first provider that works. Others warn, and a malformed list is a ValueError."""
    if providers is None:
        return "cpu"
    if isinstance(providers, str):
        providers = [providers]
    if not isinstance(providers, Sequence):
        raise ValueError(f"providers cannot be {providers!r:.60}: give a list, or None")
    pairs: list[Any]
    if options is None:
        pairs = [(each, {}) if isinstance(each, str) else each for each in providers]
    elif isinstance(options, Sequence) and len(options) == len(providers):
        pairs = list(zip(providers, options))
    else:
        raise ValueError("provider_options must be a list with one dict for each provider")
    chosen, lacking = None, []
    for pair in pairs:
        match pair:
            case (str(name), Mapping() as settings):
                if name == PROVIDER:
                    chosen = chosen or "cpu"
                elif name != GPU_PROVIDER:
                    lacking.append((name, ""))
                elif chosen is None:
                    device = f"cuda:{settings.get('device_id', 0)}"
                    try:
                        open_device(device)
                        chosen = device
                    except Error as error:
                        lacking.append((name, f": {error}"))
            case _:
                raise ValueError(
                    f"{pair!r:.80} is no provider: give a name, and any options as a dict, "
                    "either paired with it or in provider_options"
                )
    used = "the CPU" if chosen in (None, "cpu") else chosen
    for name, reason in lacking:
        warnings.warn(f"Benday has no {name}, so {used} is used{reason}", stacklevel=3)
    return chosen or "cpu"


def provider_options(device: str) -> dict[str, dict[str, str]]:
    """By the providers of a session on this device."""
    on_gpu = {} if device == "cpu" else {GPU_PROVIDER: {"device_id": device.partition(":")[2]}}
    return on_gpu | {PROVIDER: {}}


def require_cpu(device_type: str) -> None:
    if device_type != "cpu" and str(device_type).lower() != "cpu":
        raise errors.NotImplemented(
            f"an OrtValue of Benday's has no memory on the device {device_type!r}",
            hint='keep the tensor on the CPU, and name the device "cpu"',
        )


@dataclass(frozen=True)
class OrtDevice:
    _id: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        require_cpu(ort_device_name)
        return OrtDevice(device_id)

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return OrtMemoryInfoDeviceType.CPU

    def device_vendor_id(self) -> int:
        return OrtDeviceVendorId.NONE

    def device_mem_type(self) -> int:
        return OrtDeviceMemoryType.DEFAULT


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = OrtDeviceVendorId.NONE

    def __post_init__(self) -> None:
        require_cpu(self.name)


CPU_MEMORY = OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 0, OrtMemType.DEFAULT)


class OrtArenaCfg:
    """Takes four numbers or a dict. Benday plans its arenas exactly, so none has an effect."""

    max_mem = 0
    arena_extend_strategy = -1
    initial_chunk_size_bytes = -1
    max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = -1
    max_power_of_two_extend_bytes = -1

    def __init__(self, *settings: Any) -> None:
        names = [name for name in vars(OrtArenaCfg) if not name.startswith("_")]
        match settings:
            case [Mapping() as named] if set(named) <= set(names):
                vars(self).update(named)
            case [_, _, _, _]:
                vars(self).update(zip(names, settings))
            case _:
                raise errors.InvalidArgument(
                    f"{settings!r:.80} are no settings of an arena",
                    hint=f"give a dict of some of {names}, or the first four as numbers",
                )


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena: OrtArenaCfg | None, /) -> None:
    """No effect: each session plans its own memory."""


def create_and_register_allocator_v2(
    provider: str,
    memory_info: OrtMemoryInfo,
    options: Mapping[str, str],
    arena: OrtArenaCfg | None,
    /,
) -> None:
    """No effect: each session plans its own memory."""
