"""A kernel as the rest of the back end sees it."""

from __future__ import annotations

from dataclasses import dataclass

from benday.cpu.codegen.builder import Routine
from benday.cpu.codegen.values import POINTER
from benday.ir.dimensions import Dim, Symbol
from benday.ir.graph import Tensor
from benday.ir.types import INT64
from benday.memory.placement import KernelSummary

PARAMETERS = (POINTER, INT64, INT64, POINTER, POINTER)
"""kernel(arguments, first, last, scratch, failure) does the units from `first` up to `last`.

`arguments` holds a word for each of the kernel's pointers, then one for each of its symbols.
`scratch` is the calling thread's own, aligned to 64 bytes. A failed check stores three words in
`failure`: its position in `summary.checks` plus one, the index at fault, and its axis's extent.
"""


@dataclass(frozen=True)
class NativeKernel:
    """Units are independent, and any way of sharing them out gives the same bits."""

    routine: Routine
    pointers: list[tuple[Tensor, Dim]]
    """A root tensor, and a number of bytes into its buffer."""
    symbols: list[Symbol]
    units: Dim
    work: Dim
    """Roughly the processor cycles that all units take on one thread."""
    scratch: Dim
    """In bytes."""
    summary: KernelSummary
