"""A back end that compiles for a library's processor, and loads nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from benday.cpu.backend import CpuBackend
from benday.cpu.blocks import HostBlock
from benday.cpu.codegen.builder import Routine
from benday.cpu.driver.loaded import NativeCode
from benday.device import Generated
from benday.memory.executable import Executable, Footprint
from benday.memory.placement import Placement
from benday.options import Options


class UnbuiltCode(NamedTuple):
    """Its `Executable.code`."""

    table: NativeCode
    routines: list[Routine]
    """In the order of `table.routines`."""


class _Unloaded:
    def bind(self, footprint: Footprint, threads: int) -> None:
        """Whether a program serves some shapes is known before this."""


class RecordingBackend(CpuBackend):
    def compile(self, placement: Placement, options: Options) -> Generated:
        code, launched = self.assemble(placement)
        routines = {kernel.routine.name: kernel.routine for kernel in launched}
        unbuilt = UnbuiltCode(code, [routines[name] for name in code.routines])
        return Generated([kernel.summary for kernel in launched], lambda: unbuilt)

    def load(
        self, executable: Executable, weights: Sequence[HostBlock], variables: Sequence[HostBlock]
    ) -> Any:
        return _Unloaded()
