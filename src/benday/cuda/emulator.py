"""A device without a GPU: the host's memory, and Triton's interpreter."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from benday import machine
from benday.cuda.devices import DeviceBlock, Dispatch
from benday.cuda.extra import triton_version
from benday.cuda.target import H100
from benday.memory.arena import DEAD_BYTE

if TYPE_CHECKING:
    from benday.cuda.kernel import Source
    from benday.ir.types import Bytes

_ALIGNMENT = 256
_DLPACK_CPU = 1


class EmulatedGraph:
    def __init__(self, dispatches: Sequence[Dispatch]) -> None:
        self.dispatches = list(dispatches)

    def update(self, position: int, dispatch: Dispatch) -> None:
        self.dispatches[position] = dispatch


class Emulator:
    """A `Device`, and its one `Stream`, which does all work at once."""

    name = "cuda-emulator"
    dlpack_device = _DLPACK_CPU, 0
    handle = None

    def __init__(self) -> None:
        self.target = dataclasses.replace(H100, generator=triton_version())
        self.capacity = machine.machine_memory()
        self._allocations: dict[int, tuple[int, int]] = {}
        """The start and the end of each."""

    def active(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def available(self) -> int:
        return self.capacity - sum(end - start for start, end in self._allocations.copy().values())

    def allocate(self, size: int) -> DeviceBlock | None:
        if size > self.available():
            return None
        data = np.full(size + _ALIGNMENT, DEAD_BYTE, np.uint8)
        address = data.ctypes.data + -data.ctypes.data % _ALIGNMENT
        self._allocations[id(data)] = address, address + size
        weakref.finalize(data, self._allocations.pop, id(data))
        return DeviceBlock(address, size, data)

    def pin(self, size: int) -> Bytes:
        return np.full(size, DEAD_BYTE, np.uint8)

    def stream(self) -> Emulator:
        return self

    def load(self, sources: Sequence[Source], on_disk: bool) -> list[Source]:
        return list(sources)

    def graph(self, dispatches: Sequence[Dispatch]) -> EmulatedGraph:
        return EmulatedGraph(dispatches)

    def upload(self, address: int, data: Bytes) -> None:
        self.copy(address, data.ctypes.data, data.size)

    def download(self, data: Bytes, address: int) -> None:
        self.copy(data.ctypes.data, address, data.size)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def fill(self, address: int, size: int, byte: int) -> None:
        ctypes.memset(address, byte, size)

    def launch(self, dispatch: Dispatch) -> None:
        from benday.cuda.interpreter import interpret

        arguments, live = dispatch.arguments.tolist(), self._allocations.copy().values()
        reached = [(start, end) for start, end in live if any(start <= x <= end for x in arguments)]
        interpret(dispatch.function, dispatch.blocks, arguments, reached)

    def time(self, dispatch: Dispatch) -> int:
        started = time.perf_counter_ns()
        self.launch(dispatch)
        return time.perf_counter_ns() - started

    def replay(self, graph: EmulatedGraph) -> None:
        for dispatch in graph.dispatches:
            self.launch(dispatch)

    def wait(self) -> None:
        pass


the_emulator = functools.cache(Emulator)
