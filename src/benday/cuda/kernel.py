"""A kernel as the rest of the back end sees it. Nothing here imports Triton."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from benday.ir.dimensions import Dim
    from benday.ir.graph import Tensor
    from benday.memory.placement import KernelSummary

DIGITS = 16
"""Of the digest in a source's name."""
FAILURE_WORDS = 4
"""The failure record is this many int64, which are zeros when a run starts.

The first check that fails stores its kernel's `step` plus one, its position in `summary.checks`,
the index at fault, and its axis's extent. Later kernels still run, and stay in bounds.
"""


class Source(NamedTuple):
    """One Triton function, as plain data.

    Its parameters are the launch's pointers, the pointers `scratch` and `failure`, the int32 `step`
    (the position of its `CudaKernel` among the program's), and then the launch's symbols.
    """

    name: str
    """Ends in a digest of all the other fields, so equal layers compile once."""
    text: str
    """A Python module that defines the function of that name, and its helpers."""
    types: tuple[str, ...]
    """Of all parameters, as Triton spells them: "*fp32", "i32", "i64"."""
    divisible: tuple[int, ...]
    """The positions of the parameters that are multiples of 16."""
    warps: int
    stages: int

    def changed(self, **fields: Any) -> Source:
        """With these fields, and the digest in its name renewed."""
        new, kind = self._replace(**fields), self.name.rpartition("_")[0]
        contents = repr((new.text.replace(self.name, kind), *new[2:]))
        name = f"{kind}_{hashlib.sha256(contents.encode()).hexdigest()[:DIGITS]}"
        return new._replace(name=name, text=new.text.replace(self.name, name))


class Launch(NamedTuple):
    source: Source
    pointers: list[tuple[Tensor, Dim]]
    """A root tensor, and a number of bytes into its buffer."""
    symbols: list[Dim]
    blocks: Dim
    """Of a one-dimensional grid. With 0, nothing is launched."""


class CudaKernel(NamedTuple):
    """The code of one group."""

    launches: list[Launch]
    """In order. There may be none."""
    scratch: Dim
    """Bytes, aligned to 16, that its launches share. They have no particular contents at first."""
    summary: KernelSummary
