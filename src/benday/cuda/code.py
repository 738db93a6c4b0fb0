"""A program for a GPU as plain data: the instructions that the host follows, and their numbers.

An instruction's fields are positions in a table of *words*. A word is a constant, plus a formula's
value, plus the address of a *region*, so one array operation gives all of them for a run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from benday.cuda.kernel import Source
    from benday.ir.types import Array, DType
    from benday.memory.formulas import Formula
    from benday.ops.host import Invocation

RegionKind: TypeAlias = Literal[
    "none", "failure", "scratch", "input", "output", "row", "arena", "weight", "variable"
]
Region: TypeAlias = tuple[RegionKind, int]


class Run(NamedTuple):
    """A launch. Its words are the number of blocks, and then its arguments."""

    source: int
    kernel: int
    words: slice
    is_first: bool
    """Among its kernel's launches."""


class Fill(NamedTuple):
    address: int
    size: int
    byte: int


class Guard(NamedTuple):
    """With poison: the zone at `address` must be whole."""

    address: int
    owner: str


class Operand(NamedTuple):
    dtype: DType
    address: int
    shape: slice
    strides: slice


class HostCall(NamedTuple):
    """A NumPy operator. The last of the tensors is its result."""

    kernel: int
    invocation: Invocation
    tensors: list[Operand]


class Row(NamedTuple):
    """A trip writes its row of a stack at an address of its own, which is aligned and constant."""

    address: int
    stack: int
    size: int


class Enter(NamedTuple):
    """A `LoopStart`. `end` is the position of its `Again`."""

    trip: int
    trips: int
    condition: int
    limit: int
    rows: list[Row]
    reverse: bool
    end: int


class Again(NamedTuple):
    start: int


class Branch(NamedTuple):
    condition: int
    otherwise: int


class Jump(NamedTuple):
    to: int


Instruction: TypeAlias = Run | Fill | Guard | HostCall | Enter | Again | Branch | Jump


class CudaCode(NamedTuple):
    """A GPU's `Executable.code`."""

    sources: list[Source]
    instructions: list[Instruction]
    stretches: dict[int, int]
    """From the start to the end of launches that always follow each other, which make one graph."""
    commit: int
    """No instruction before this one writes a variable."""
    constants: Array
    formula_of: Array
    region_of: Array
    regions: list[Region]
    inputs: dict[int, Formula]
    """By position, the bytes of each input that is read and not written."""
    updated: list[int]
    """The inputs that are written: a state's tensors, which are used where they lie."""
    rows: list[Formula]
    scratches: list[Formula]
    narrow: list[Formula]
    """Those that must fit 32 bits."""
    on_disk: bool
    """Whether compiled kernels are kept in the disk cache."""
