"""What the stages and kernel generators need to know about a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benday.passes.stages import Stage


@dataclass(frozen=True)
class CudaTarget:
    """A GPU. The defaults are those of an H100."""

    architecture: int = 90
    """The compute capability, times ten."""
    shared_memory: int = 227 << 10
    """The most bytes that one block may ask for."""
    multiprocessors: int = 132
    generator: str = ""
    """Triton's version. The cache keys code by its target, and another may write other code."""

    @property
    def rewrites(self) -> Sequence[str]:
        return ()

    def stages(self) -> Sequence[Stage]:
        from benday.cuda.stages import STAGES

        return STAGES


A100 = CudaTarget(80, 163 << 10, 108)
H100 = CudaTarget()
