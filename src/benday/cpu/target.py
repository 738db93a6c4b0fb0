"""What the CPU's stages and kernel generators need to know about a processor."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import llvmlite

if TYPE_CHECKING:
    from benday.passes.stages import Stage

CACHE_LINE = 64
"""In bytes."""

_AT_HWCAP, _AT_HWCAP2 = 16, 26
ARM_EXTENSIONS = {
    "fullfp16": (_AT_HWCAP, 10),
    "dotprod": (_AT_HWCAP, 20),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}
"""By LLVM's names: the entry of Linux's auxiliary vector that tells of each, and its bit."""


def host_arm_features() -> str:
    """Those that LLVM leaves out when it describes an Arm processor under Linux."""
    read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return ",".join(
        f"{'+' if read(entry) >> bit & 1 else '-'}{name}"
        for name, (entry, bit) in ARM_EXTENSIONS.items()
    )


@dataclass(frozen=True)
class CpuTarget:
    """A processor. `benday.cpu.jit.host_target()` describes this one."""

    triple: str
    cpu: str
    features: str
    lanes: int
    """Float32 elements in one vector register."""
    registers: int
    bfloat16: bool = False
    """Whether products are faster in bfloat16. Without the instructions they are emulated."""
    cache: int = 1 << 19
    """Bytes of second-level cache, the largest that a core has to itself."""
    threads: int = 2
    """How many the work is cut up for. Any number may run it, and all give the same bits."""
    generator: str = llvmlite.__version__
    """The cache keys code by its target, and another LLVM may write other code."""
    emulated: tuple[str, ...] = ()
    """Extensions of Arm whose kernels it gets without their instructions, so as to test them."""
    tuning: str = ""
    """The processor to schedule instructions for, where `cpu` names only a baseline."""

    @staticmethod
    def with_features(triple: str, cpu: str, features: str, cache: int) -> CpuTarget:
        """The one that makes the most of these extensions."""
        given = CpuTarget(triple, cpu, features, 4, 32)
        if given.is_arm:
            # The kernels are written for NEON's registers, but a processor's name may imply SVE.
            features = ",".join([*(x for x in features.split(",") if x and "sve" not in x), "-sve"])
        has = given.has
        lanes = 16 if has("avx512bw") else 8 if has("avx") else 4
        registers = 16 if given.is_x86 and lanes < 16 else 32
        bfloat16 = has("avx512bf16") or has("bf16")
        return CpuTarget(triple, cpu, features, lanes, registers, bfloat16, cache)

    @property
    def rewrites(self) -> Sequence[str]:
        return "int8_inputs", "split_reductions", "winograd"

    def stages(self) -> Sequence[Stage]:
        from benday.cpu.stages import CpuStages

        return CpuStages(self).in_order()

    def has(self, feature: str) -> bool:
        """Whether the processor has the extension, by LLVM's name for it."""
        return f"+{feature}" in self.features.split(",")

    def uses(self, feature: str) -> bool:
        """Whether it gets the kernels that are written for this extension of Arm."""
        return self.has(feature) or feature in self.emulated

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def sums_bytes(self) -> bool:
        """Whether one x86 instruction adds four products of uint8 and int8 to an int32, exactly."""
        return self.has("avx512vnni") or (self.has("avxvnni") and not self.has("avx512bw"))

    @property
    def panel(self) -> int:
        """Columns of a product's register tile, and of a packed weight's panels."""
        return 2 * self.lanes

    @property
    def tile_rows(self) -> int:
        """Rows of the tile: two accumulators each, beside two operand vectors and a broadcast.

        Past eight, the rows' pointers overflow x86's registers, and their lines a cache's ways.
        """
        return min(8, (self.registers - 3) // 2)
