"""A compiled program as plain data, which runs without the compiler and can be kept on disk."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from benday.ir.types import Array, DType
    from benday.memory.arena import Lifetime, Stacking

Formula: TypeAlias = int
"""A position among the numbers that `Executable.formulas` computes from the inputs' shapes."""


class Input(NamedTuple):
    name: str
    dtype: DType
    rank: int
    holds_sizes: bool
    """Whether its values, and not only its shape, decide the symbols."""


class Output(NamedTuple):
    dtype: DType
    shape: tuple[Formula, ...]


class Check(NamedTuple):
    nodes: tuple[str, ...]
    message: str | None
    """None for an index out of range."""


class KernelRecord(NamedTuple):
    kind: str
    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    reason: str | None
    operations: Formula
    traffic: Formula
    checks: tuple[Check, ...]


class BufferRecord(NamedTuple):
    kernels: Lifetime
    tensors: tuple[tuple[str, str], ...]


class Executable(NamedTuple):
    routines: list[str]
    objects: dict[str, bytes]
    driver: dict[str, bytes]
    formulas: str
    """Python's source for `evaluate(given)`; see `formulas.Formulas`."""
    example: tuple[int, ...]
    """What `evaluate` is given for the shapes that were compiled for."""
    inputs: list[Input]
    outputs: list[Output]
    table: Array
    """The driver's entries. `formula_of`, `buffer_of` and `address_of` each add to their values."""
    formula_of: Array
    buffer_of: Array
    """An arena buffer's number plus one, or 0."""
    address_of: Array
    """A position plus one among the routines, the weights and the variables in turn, or 0."""
    slots: int
    most_arguments: int
    scratches: list[Formula]
    works: list[Formula]
    sizes: list[Formula]
    """Of each arena buffer, with its guard zone."""
    lifetimes: list[Lifetime]
    stackings: list[Stacking]
    variables: list[str]
    written: frozenset[str]
    poison: bool
    kernels: list[KernelRecord]
    buffers: list[BufferRecord]
