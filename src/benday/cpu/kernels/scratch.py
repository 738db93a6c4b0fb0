"""The parts of a thread's scratch memory."""

from __future__ import annotations

from benday.cpu.codegen.values import BYTE, Value
from benday.cpu.kernels.access import TensorAccess
from benday.ir.dimensions import Dim, ceiling_divide


class Scratch:
    """Hands out named regions of a kernel's scratch memory."""

    def __init__(self) -> None:
        self.size: Dim = 0
        self._starts: dict[str, Dim] = {}

    def reserve(self, name: str, size: Dim) -> None:
        self._starts[name] = self.size
        self.size += ceiling_divide(size, 64) * 64

    def at(self, access: TensorAccess, name: str) -> Value:
        return access.code.address(access.scratch, BYTE, self._starts[name])
