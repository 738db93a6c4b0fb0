"""Switches of the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from benday.errors import InputError


@dataclass(frozen=True)
class Options:
    """How a model is compiled. No setting changes what the model means."""

    inplace: bool = True
    """Views alias and results overwrite dead operands. Off: every op has storage of its own."""
    zero_copy: bool = True
    """Call, If and Loop share storage with their bodies where that is safe."""
    fuse: bool = True
    """Off: one kernel for each op."""
    rewrites: Sequence[str] | None = None
    """All rewrites, or only those named."""
    poison: bool = False
    """Fill dead storage with NaN bytes and check guard zones."""
    cache: bool = True
    """Keep compiled programs in the user's cache folder, or in `BENDAY_CACHE_DIR`."""

    def __post_init__(self) -> None:
        if isinstance(self.rewrites, str):
            raise InputError(
                "rewrites must be a list of names", hint=f"write rewrites=[{self.rewrites!r}]"
            )
        if self.rewrites is not None:
            object.__setattr__(self, "rewrites", tuple(self.rewrites))

    def _allows(self, rewrite: str) -> bool:
        return self.rewrites is None or rewrite in self.rewrites
