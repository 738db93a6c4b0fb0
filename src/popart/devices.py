"""Devices. Every kind that can run a program is this machine's CPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from benday.machine import usable_cpus
from popart.enums import DeviceConnectionType, DeviceSelectionCriterion, DeviceType, SyncPattern
from popart.errors import popart_exception

_TILES = 1472


def thread_count(sharers: int) -> int:
    """For a session of one of so many processes that run on the same CPUs."""
    return max(1, usable_cpus() // sharers)


@dataclass(eq=False)
class DeviceInfo:
    type: DeviceType
    numIpus: int = 1
    tilesPerIPU: int = _TILES
    connectionType: DeviceConnectionType = DeviceConnectionType.Always
    id: int = 0
    version: str = "cpu"
    isAttached: bool = False

    def attach(self) -> bool:
        if self.type is DeviceType.OfflineIpu:
            raise popart_exception("an offline device cannot be attached")
        self.isAttached = True
        return True

    def detach(self) -> None:
        self.isAttached = False

    def tryAttachUntilTimeout(self) -> bool:
        return self.attach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


def _described(type: DeviceType, options: Mapping[str, Any] | None) -> DeviceInfo:
    options = options or {}
    try:
        count, tiles = int(options.get("numIPUs", 1)), int(options.get("tilesPerIPU") or _TILES)
    except ValueError as error:
        raise popart_exception(f"numIPUs and tilesPerIPU must be numbers: {error}") from None
    offline = type is DeviceType.OfflineIpu
    connection = DeviceConnectionType.Never if offline else DeviceConnectionType.Always
    return DeviceInfo(type, count, tiles, connection, isAttached=not offline)


def _acquired(device: DeviceInfo | None, what: str) -> DeviceInfo:
    if device is None:
        raise popart_exception(f"there is no device {what}")
    return device


class DeviceManager:
    def createCpuDevice(self) -> DeviceInfo:
        return _described(DeviceType.Cpu, {"tilesPerIPU": 1})

    def createIpuModelDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _described(DeviceType.IpuModel, opts)

    def createSimDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _described(DeviceType.Sim, opts)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _described(DeviceType.OfflineIpu, opts)

    def tryAcquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo | None:
        if numIpus < 1 or connectionType is DeviceConnectionType.Never:
            return None
        attached = connectionType is DeviceConnectionType.Always
        tiles = tilesPerIpu or _TILES
        return DeviceInfo(DeviceType.Ipu, numIpus, tiles, connectionType, isAttached=attached)

    def acquireAvailableDevice(self, *arguments: Any, **keywords: Any) -> DeviceInfo:
        device = self.tryAcquireAvailableDevice(*arguments, **keywords)
        return _acquired(device, "that has no IPUs or is never connected")

    def tryAcquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo | None:
        return self.tryAcquireAvailableDevice(1, 0, pattern, connectionType) if id == 0 else None

    def acquireDeviceById(self, id: int, *arguments: Any, **keywords: Any) -> DeviceInfo:
        device = self.tryAcquireDeviceById(id, *arguments, **keywords)
        return _acquired(device, f"with the id {id} to connect to; the only id is 0")

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        device = DeviceInfo(deviceType, numIpus, tilesPerIPU or _TILES, connectionType)
        return [device] if numIpus > 0 else []

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """The CPU is always there, so nothing ever waits."""
