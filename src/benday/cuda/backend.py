"""An NVIDIA GPU, or its emulator, as a `device.Backend`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.cuda.devices import Device, DeviceBlock
from benday.cuda.loaded import LoadedProgram
from benday.cuda.memory import DeviceMemory
from benday.device import Generated

if TYPE_CHECKING:
    from benday.cuda.kernel import CudaKernel
    from benday.ir.types import Bytes
    from benday.memory.executable import Executable
    from benday.memory.placement import Placement
    from benday.ops.groups import Group
    from benday.options import Options


class CudaBackend:
    """It is a `device.Accelerator` too."""

    most_threads = 1
    shares_memory = False

    def __init__(self, device: Device) -> None:
        self.target, self.capacity = device.target, device.capacity
        self.dlpack_device = device.dlpack_device
        self._memory = DeviceMemory(device)

    def compile(self, placement: Placement, options: Options) -> Generated:
        # A program from the cache runs without the generators.
        from benday.cuda import kernels
        from benday.cuda.assemble import assemble

        def generate(group: Group, guarded: bool) -> CudaKernel:
            return kernels.generate(group, self.target, guarded=guarded)

        code, summaries = assemble(placement, generate, options.cache)
        return Generated(summaries, lambda: code)

    def load(
        self,
        executable: Executable,
        weights: Sequence[DeviceBlock],
        variables: Sequence[DeviceBlock],
    ) -> LoadedProgram:
        return LoadedProgram(executable, self._memory, weights, variables)

    def allocate(self, size: int) -> DeviceBlock:
        return self._memory.allocate(size, "weights, a state or an output")

    def upload(self, data: Bytes) -> DeviceBlock:
        block = self.allocate(data.size)
        self._memory.write(block, data)
        return block

    def download(self, block: DeviceBlock) -> Bytes:
        return self._memory.read(block)

    @contextlib.contextmanager
    def mapped(self, block: DeviceBlock, *, discard: bool = False) -> Iterator[Bytes]:
        data = np.empty(block.size, np.uint8) if discard else self.download(block)
        yield data
        self._memory.write(block, data)

    @property
    def dlpack_stream(self) -> int | None:
        return self._memory.stream.handle

    def borrow(self, address: int, size: int, owner: Any) -> DeviceBlock:
        with self._memory.copying():
            return DeviceBlock(address, size, owner)

    def address(self, block: DeviceBlock) -> int:
        return block.address

    def clear(self, blocks: Sequence[DeviceBlock]) -> None:
        with self._memory.copying() as stream:
            for block in blocks:
                stream.fill(block.address, block.size, 0)

    def copy(self, pairs: Sequence[tuple[DeviceBlock, DeviceBlock]]) -> None:
        with self._memory.copying() as stream:
            for destination, source in pairs:
                stream.copy(destination.address, source.address, source.size)


def on_gpu(threads: int, ordinal: int = 0) -> CudaBackend:
    from benday.cuda.driver import open_gpu

    return CudaBackend(open_gpu(ordinal))


def on_emulator(threads: int) -> CudaBackend:
    from benday.cuda.emulator import the_emulator

    return CudaBackend(the_emulator())


if TYPE_CHECKING:
    from benday.device import Accelerator

    _conforms: type[Accelerator[DeviceBlock]] = CudaBackend
