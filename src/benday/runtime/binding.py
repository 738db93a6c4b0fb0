"""A program's table, filled in for one set of shapes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.cpu.driver.abi import PARALLEL_WORK, Header, Workspace
from benday.cpu.executable import Executable
from benday.errors import InputError
from benday.memory import arena
from benday.memory.checker import check_placement
from benday.runtime.blocks import LARGE, require_memory

if TYPE_CHECKING:
    from benday.ir.types import Array

_LARGEST = 2**63 - 1


def _floor(numerator: int, divisor: int) -> int:
    return numerator // divisor if divisor else 0


def evaluator(executable: Executable) -> Callable[[Sequence[int]], Any]:
    names: dict[str, Any] = {"floor": _floor}
    exec(executable.formulas, names)  # Numbers and operators only: no text from a model.
    evaluate: Callable[[Sequence[int]], Any] = names.pop("evaluate")
    return evaluate


def values_for(
    executable: Executable, evaluate: Callable[[Sequence[int]], Any], arrays: Sequence[Array]
) -> tuple[int, ...] | None:
    """The formulas' values for these inputs, or None if the program does not serve them."""
    given: list[int] = []
    for array, declared in zip(arrays, executable.inputs, strict=True):
        if len(array.shape) != declared.rank:
            return None
        given += array.shape
        if declared.holds_sizes:
            given += map(int, array.flat)
    return evaluate(given) if len(given) == len(executable.example) else None


class Layout:
    """The sizes that follow from the formulas' values."""

    def __init__(self, executable: Executable, values: tuple[int, ...], threads: int) -> None:
        self.values = values
        rounded = {formula: arena.aligned(values[formula]) for formula in set(executable.sizes)}
        self.sizes = [rounded[formula] for formula in executable.sizes]
        self.arena_bytes, self.offsets = min(
            arena.offsets(stacking, self.sizes) for stacking in executable.stackings
        )
        self.outputs = []
        for dtype, formulas in executable.outputs:
            shape = tuple([values[formula] for formula in formulas])
            self.outputs.append((shape, dtype, math.prod(shape) * dtype.itemsize))
        parallel = max(values[formula] for formula in executable.works) >= PARALLEL_WORK
        self.threads = threads if parallel else 1
        scratch = arena.aligned(max(values[formula] for formula in executable.scratches))
        arguments = arena.aligned(8 * (Workspace.SLOTS + executable.slots))
        first_scratch = arguments + arena.aligned(8 * executable.most_arguments)
        self.header = {
            Header.THREADS: self.threads,
            Header.ARGUMENTS: arguments,
            Header.SCRATCH: first_scratch,
            Header.SCRATCH_BYTES: scratch,
            Header.ARENA: first_scratch + scratch * self.threads,
        }
        self.workspace_bytes = self.header[Header.ARENA] + self.arena_bytes

    def check(self) -> None:
        outputs = sum(size for _, _, size in self.outputs)
        require_memory(self.workspace_bytes + outputs, "the outputs and intermediate tensors")
        spans = (math.prod(filter(None, shape)) * 8 for shape, _, _ in self.outputs)
        if max(*map(abs, self.values), *spans, 0) > _LARGEST:
            raise InputError(
                "a tensor has more elements than 64 bits can count",
                hint="use smaller inputs, or check the model's shapes",
            )


class Binding(Layout):
    def __init__(
        self, executable: Executable, values: tuple[int, ...], threads: int, table: Array
    ) -> None:
        super().__init__(executable, values, threads)
        self.check()
        if executable.poison:
            check_placement(executable.lifetimes, self.sizes, self.offsets, self.arena_bytes)
        self.table = table.copy()
        words = self.table[:, 0]
        words += np.array(values, np.int64)[executable.formula_of]
        words += np.array([0, *self.offsets], np.int64)[executable.buffer_of]
        for field, value in self.header.items():
            words[field] = value
        self.address: int = self.table.ctypes.data
        self.plain_outputs = not executable.poison and all(x[2] < LARGE for x in self.outputs)

    def timed(self, timers: Array) -> Binding:
        """A copy whose runs add each kernel's nanoseconds and launches to its row of `timers`."""
        timed = copy.copy(self)
        timed.table = self.table.copy()
        timed.table[Header.TIMERS, 0] = timers.ctypes.data
        timed.address = timed.table.ctypes.data
        return timed
