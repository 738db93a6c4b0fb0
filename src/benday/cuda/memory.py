"""A session's memory on a device: its blocks, and the workspaces of its calls."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.cuda.devices import Device, DeviceBlock, Stream
from benday.errors import InputError

if TYPE_CHECKING:
    from benday.cuda.linking import LinkedCode
    from benday.ir.types import Bytes

_MOST_SPARE = 1 << 26
"""A workspace that had to grow gets a quarter more, up to this, lest the next call outgrow it."""


class Workspace:
    """What one call has to itself: a stream, memory on the device, and pinned memory."""

    def __init__(self, stream: Stream, block: DeviceBlock, pinned: Bytes) -> None:
        self.stream, self.block, self.pinned = stream, block, pinned
        self.linked: weakref.WeakKeyDictionary[Any, dict[Hashable, LinkedCode]]
        self.linked = weakref.WeakKeyDictionary()
        """By program, its words and graphs at these addresses. The latest used comes last."""


class DeviceMemory:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.idle: list[Workspace] = []
        with device.active():
            self.stream = device.stream()
            """For copies outside a run."""

    def allocate(self, size: int, what: str) -> DeviceBlock:
        device = self.device
        with device.active():
            block = device.allocate(size) if size <= device.capacity else None
            if block is None:
                self.idle.clear()
                gc.collect()
                block = device.allocate(size) if size <= device.capacity else None
            if block is None:
                raise InputError(
                    f"{what} would take {_amount(size)}, but {device.name} has only "
                    f"{_amount(device.available())} free, of {_amount(device.capacity)}",
                    hint="use a smaller batch or state, or free what else is on the device",
                )
        return block

    def workspace(self, size: int, pinned_size: int) -> Workspace:
        """An idle one or a new one. The caller adds it to `idle` when its stream is empty."""
        with contextlib.suppress(IndexError):
            old = self.idle.pop()
            if old.block.size >= size and old.pinned.size >= pinned_size:
                return old
            spare = min(size // 4, _MOST_SPARE) * (self.device.available() > size + _MOST_SPARE)
            size = max(old.block.size, size + spare * (size > old.block.size))
            pinned_size = max(old.pinned.size, pinned_size + min(pinned_size // 4, _MOST_SPARE))
            del old
        block = self.allocate(size, "the inputs, outputs and intermediate tensors")
        if (pinned := self.device.pin(pinned_size)) is None:
            raise InputError(
                f"the host cannot pin {_amount(pinned_size)} for the inputs and outputs",
                hint="use a smaller batch",
            )
        return Workspace(self.device.stream(), block, pinned)

    @contextlib.contextmanager
    def copying(self) -> Iterator[Stream]:
        """A stream whose work is done when the block ends."""
        with self.device.active():
            try:
                yield self.stream
            finally:
                self.stream.wait()

    def write(self, block: DeviceBlock, data: Bytes) -> None:
        with self.copying() as stream:
            stream.upload(block.address, data)

    def read(self, block: DeviceBlock) -> Bytes:
        data = np.empty(block.size, np.uint8)
        with self.copying() as stream:
            stream.download(data, block.address)
        return data


def _amount(size: int) -> str:
    return f"{size >> 20:,} MiB" if size >> 24 else f"{size:,} bytes"
