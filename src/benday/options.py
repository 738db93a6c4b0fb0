"""Switches of the compiler."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benday.errors import InputError

PRECISIONS = ("float32", "tf32", "bfloat16")


@dataclass(frozen=True)
class Options:
    """How a model is compiled. No setting but `precision` changes what the model means."""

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
    out_of_place: Sequence[str] = ()
    """The names of nodes whose ops get storage of their own, as all do with `inplace` off."""
    precision: str = "float32"
    """Products may round their operands to "bfloat16", or on a GPU "tf32". Sums stay float32."""

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            hint = f"the precisions are {', '.join(PRECISIONS)}"
            raise InputError(f"there is no precision named {self.precision!r}", hint=hint)
        for field in ("rewrites", "out_of_place"):
            names = getattr(self, field)
            if names is None and field == "rewrites":
                continue
            if isinstance(names, str) or not isinstance(names, Iterable):
                hint = f"write [{names!r}]" if isinstance(names, str) else "write [] for none"
                raise InputError(f"{field} must be a list of names", hint=hint)
            object.__setattr__(self, field, tuple(names))

    def _in_place(self, nodes: Sequence[str]) -> bool:
        return self.inplace and not any(node in self.out_of_place for node in nodes)

    def _allows(self, rewrite: str) -> bool:
        return self.rewrites is None or rewrite in self.rewrites
