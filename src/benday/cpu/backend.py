"""The CPU as a `device.Backend`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from benday import machine
from benday.cpu import jit
from benday.cpu.blocks import HostBlock, Recycler, allocate
from benday.cpu.driver.abi import MOST_THREADS
from benday.cpu.driver.loaded import LoadedProgram, NativeCode
from benday.cpu.target import CpuTarget
from benday.device import Generated

if TYPE_CHECKING:
    from benday.cpu.kernel import NativeKernel
    from benday.ir.types import Bytes
    from benday.memory.executable import Executable
    from benday.memory.placement import Placement
    from benday.options import Options


class CpuBackend:
    most_threads = MOST_THREADS
    shares_memory = True

    def __init__(self, threads: int, target: CpuTarget | None = None) -> None:
        # Nearby numbers of threads share their compiled code.
        planned = max(2, 1 << (min(threads, MOST_THREADS) - 1).bit_length())
        self.target = target or dataclasses.replace(jit.host_target(), threads=planned)
        self._workspaces: list[HostBlock] = []
        """Those that no call is using."""
        self._outputs = Recycler()

    @property
    def capacity(self) -> int:
        return machine.machine_memory()

    def compile(self, placement: Placement, options: Options) -> Generated:
        # A program from the cache runs without the generators.
        from benday.cpu.driver.driver import DRIVE_ARRAYS

        code, launched = self.assemble(placement)

        def build() -> NativeCode:
            compiled = functools.partial(jit.compile_routines, on_disk=options.cache)
            return code._replace(
                objects=compiled([kernel.routine for kernel in launched], self.target),
                driver=compiled([DRIVE_ARRAYS], jit.host_target()),
            )

        return Generated([kernel.summary for kernel in launched], build)

    def assemble(self, placement: Placement) -> tuple[NativeCode, list[NativeKernel]]:
        from benday.cpu import kernels
        from benday.cpu.driver.assemble import assemble
        from benday.cpu.kernels.signature import once_for_equal_groups

        generate = once_for_equal_groups(lambda group: kernels.generate(group, self.target))
        return assemble(placement, generate)

    def load(
        self, executable: Executable, weights: Sequence[HostBlock], variables: Sequence[HostBlock]
    ) -> LoadedProgram:
        return LoadedProgram(executable, [*weights, *variables], self._workspaces, self._outputs)

    def allocate(self, size: int) -> HostBlock:
        return HostBlock(allocate(size))

    def upload(self, data: Bytes) -> HostBlock:
        return HostBlock(data)

    def download(self, block: HostBlock) -> Bytes:
        return block.data

    def mapped(self, block: HostBlock, *, discard: bool = False) -> contextlib.nullcontext[Bytes]:
        return contextlib.nullcontext(block.data)


if TYPE_CHECKING:
    from benday.device import Backend

    _conforms: type[Backend[HostBlock]] = CpuBackend
