"""What a `Program` tells about itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from benday.errors import InputError

if TYPE_CHECKING:
    from benday.runtime.program import Program


@dataclass(frozen=True)
class MemoryInfo:
    """In bytes. Each buffer counts as a whole number of cache lines."""

    arena_bytes: int
    lower_bound_bytes: int
    """The peak of live bytes under the schedule."""
    weight_bytes: int
    """The constants, packed weights and variables that the program reads."""


@dataclass(frozen=True)
class KernelInfo:
    kind: str
    nodes: tuple[str, ...]
    """The names of the model's nodes that it covers."""
    ops: tuple[str, ...]
    """The types of its ops."""
    flops: int
    """The floating-point operations of its products, as the model states them."""
    bytes: int
    """Read and written."""
    reason: str | None
    """Why the compiler added it, if it is a copy."""
    _ptx: Callable[[str], str] | None = field(default=None, repr=False, compare=False)

    def ptx(self, architecture: str) -> str:
        """On either CUDA device: its launches, compiled for "sm_80" or "sm_90". It needs no GPU."""
        if self._ptx is None:
            raise InputError(
                "only a GPU's kernels have PTX", hint='make the session with device="cuda-emulator"'
            )
        return self._ptx(architecture)


@dataclass(frozen=True)
class BufferInfo:
    """A part of the arena, live from kernel `first` to kernel `last`, both included."""

    offset: int
    size: int
    first: int
    last: int
    tensors: tuple[tuple[str, str], ...]
    """Names, each with how it comes to lie here: "owner", "inplace" or "view"."""


@dataclass(frozen=True)
class Timing:
    """A kernel's share of one run. `seconds`, `flops` and `bytes` are summed over its launches."""

    kernel: KernelInfo
    launches: int
    seconds: float
    program: Program | None = field(default=None, repr=False, compare=False)
    """The program or segment that the kernel belongs to. A host op has none."""

    @property
    def flops(self) -> int:
        return self.kernel.flops * self.launches

    @property
    def bytes(self) -> int:
        return self.kernel.bytes * self.launches

    @property
    def gflops(self) -> float:
        """GFLOP/s."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gbytes(self) -> float:
        """GB/s."""
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0

    def __str__(self) -> str:
        rate = f"{self.gflops:7.1f} GFLOP/s" if self.flops else f"{self.gbytes:7.1f} GB/s   "
        nodes = ", ".join(map(repr, self.kernel.nodes))
        return f"{self.seconds * 1e6:10.1f} us {rate}  {'+'.join(self.kernel.ops)}  {nodes}"
