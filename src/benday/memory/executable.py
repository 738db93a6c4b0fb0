"""A compiled program as plain data, which runs without the compiler and can be kept on disk."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from benday.errors import InputError
from benday.ir.dimensions import LARGEST_NUMBER
from benday.machine import require_memory
from benday.memory import arena
from benday.memory.formulas import Formula, Formulas

if TYPE_CHECKING:
    from benday.ir.types import Array, DType


class InputRecord(NamedTuple):
    name: str
    dtype: DType
    rank: int
    holds_sizes: bool
    """Whether its values, and not only its shape, decide the symbols."""


class OutputRecord(NamedTuple):
    dtype: DType
    shape: tuple[Formula, ...]


class Check(NamedTuple):
    """A test that a kernel makes of its data."""

    nodes: tuple[str, ...]
    message: str | None
    """None for an index out of range."""

    @property
    def place(self) -> str:
        return f"node {self.nodes[0]!r}: " if self.nodes else ""

    def error(self, index: int, extent: int) -> InputError:
        if self.message is not None:
            return InputError(self.place + self.message, hint="check the values that are fed")
        return InputError(
            f"{self.place}index {index} is out of the range [{-extent}, {extent - 1}]",
            hint=f"the axis has {extent} entries; check the indices that are fed",
        )


class KernelRecord(NamedTuple):
    kind: str
    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    reason: str | None
    operations: Formula
    traffic: Formula
    checks: tuple[Check, ...]


class BufferRecord(NamedTuple):
    kernels: arena.Lifetime
    tensors: tuple[tuple[str, str], ...]


class Executable(NamedTuple):
    code: Any
    """Plain data, which only the back end that made it reads."""
    formulas: Formulas
    inputs: list[InputRecord]
    outputs: list[OutputRecord]
    sizes: list[Formula]
    """Of each arena buffer, with its guard zone."""
    lifetimes: list[arena.Lifetime]
    stackings: list[arena.Stacking]
    variables: list[str]
    written: frozenset[str]
    draws: bool
    """Whether it takes the values of `RANDOM_VARIABLES` after its `inputs`."""
    poison: bool
    kernels: list[KernelRecord]
    buffers: list[BufferRecord]

    def values_for(self, arrays: Sequence[Array]) -> tuple[int, ...] | None:
        """The formulas' values for these inputs, or None if the program does not serve them."""
        given: list[int] = []
        for array, declared in zip(arrays, self.inputs, strict=True):
            if len(array.shape) != declared.rank:
                return None
            given += array.shape
            if declared.holds_sizes:
                given += map(int, np.asarray(array).flat)
        return self.formulas.evaluate(given)

    def example_inputs(self) -> dict[str, Array]:
        """Arrays like those that it was compiled for. Values that are no sizes are ones."""
        given, arrays = iter(self.formulas.example), {}
        for name, dtype, rank, holds_sizes in self.inputs:
            shape = list(itertools.islice(given, rank))
            arrays[name] = np.broadcast_to(np.ones((), dtype), shape)
            if holds_sizes:
                arrays[name] = np.fromiter(given, dtype, math.prod(shape)).reshape(shape)
        return arrays

    def example_footprint(self) -> Footprint:
        values = self.formulas.evaluate(self.formulas.example)
        assert values is not None
        return Footprint(self, values)


class Footprint:
    """The sizes of the arena and of the outputs, for one set of values of the formulas."""

    def __init__(self, executable: Executable, values: tuple[int, ...]) -> None:
        self.values = values
        rounded = {formula: arena.aligned(values[formula]) for formula in set(executable.sizes)}
        self.sizes = [rounded[formula] for formula in executable.sizes]
        self.arena_bytes, self.offsets = min(
            arena.offsets(stacking, self.sizes) for stacking in executable.stackings
        )
        self.outputs: list[tuple[tuple[int, ...], DType, int]] = []
        """The shape, type and bytes of each."""
        for dtype, formulas in executable.outputs:
            shape = tuple([values[formula] for formula in formulas])
            self.outputs.append((shape, dtype, math.prod(shape) * dtype.itemsize))

    def require_room(self, capacity: int, scratch_bytes: int = 0) -> None:
        total = self.arena_bytes + scratch_bytes + sum(size for _, _, size in self.outputs)
        require_memory(total, "the outputs and intermediate tensors", capacity=capacity)

    def check(self, capacity: int) -> None:
        self.require_room(capacity)
        spans = (math.prod(filter(None, shape)) * 8 for shape, _, _ in self.outputs)
        if max(*map(abs, self.values), *spans, 0) > LARGEST_NUMBER:
            raise InputError(
                "a tensor has more elements than 64 bits can count",
                hint="use smaller inputs, or check the model's shapes",
            )
