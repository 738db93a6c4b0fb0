"""Making a call again with a few inputs changed, as for each token of a text.

A run that streams a model's weights leaves nothing of Python's in the processor's caches. Checking
every input and binding anew would then take a fifth of a small model's time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from benday.ir.dimensions import LARGEST_NUMBER
from benday.memory.formulas import Instruction, Register, execute
from benday.runtime.device_arrays import ARRAYS, offers
from benday.runtime.ports import dense
from benday.runtime.program import Call
from benday.runtime.program_cache import Guards

if TYPE_CHECKING:
    from benday.ir.types import Array


class _Change(NamedTuple):
    """What follows from new values in the registers `given`."""

    given: list[Register]
    instructions: Sequence[Instruction]
    results: Sequence[Register]
    ranges: Sequence[tuple[Register, int, int]]
    """The least and the greatest value that the call's arena and outputs serve."""
    patch: Callable[[Sequence[int]], None]


class Rerun:
    """It keeps the call's arena and outputs' shapes, and patches the numbers that change.

    Only one thread may use it, and none after it has given None.
    """

    def __init__(self, call: Call, guards: Guards, changing: Collection[str]) -> None:
        self.program, self._arrays = call.program, list(call.arrays)
        self._binding = call.program._new_binding(call.binding.footprint)
        self._names, self._exact = frozenset(changing), guards.exact
        self._inputs: list[tuple[str, int, bool, Register]] = []
        executable, given = call.program._executable, list[int]()
        for position, (record, array) in enumerate(zip(executable.inputs, call.arrays)):
            if record.name in changing:
                self._inputs.append((record.name, position, record.holds_sizes, len(given)))
            given += [
                *array.shape,
                *(map(int, np.asarray(array).flat) if record.holds_sizes else ()),
            ]
        self._registers = [*given, *executable.formulas.registers[len(given) :]]
        execute(executable.formulas.instructions, self._registers)
        self._change: _Change | None = None

    def __call__(self, values: Mapping[str, Any], resident: range = range(0)) -> list[Array] | None:
        """The outputs for new values of the changing inputs, or None if they need a new call.

        Those at the positions `resident` stay on the device, if it is not the host.
        """
        if values.keys() != self._names:
            return None
        for name, content in self._exact:
            array = values.get(name)
            if type(array) is not np.ndarray or (array.shape, array.tobytes()) != content:
                return None
        registers, arrays, changes = self._registers, self._arrays, {}
        for name, position, holds_sizes, first in self._inputs:
            array, old = values[name], arrays[position]
            if type(array) not in ARRAYS or (array.dtype, array.ndim) != (old.dtype, old.ndim):
                return None
            sizes = array.shape
            if holds_sizes:
                if sizes != old.shape or array.dtype.kind == "f":
                    return None
                sizes += tuple(np.asarray(array).ravel().tolist())
            arrays[position] = dense(array) if type(array) is np.ndarray else array
            for register, size in enumerate(sizes, first):
                if registers[register] != size:
                    changes[register] = size
        if changes and not self._adjust(changes):
            return None
        offered = offers(self.program._memory.accelerator, self._binding.footprint, resident)
        return self.program.run(self._binding, arrays, None, offered)

    def _adjust(self, changes: Mapping[Register, int]) -> bool:
        change, registers = self._change, self._registers
        if change is None or change.given != list(changes):
            change = self._change = self._planned(list(changes))
        for register, size in changes.items():
            registers[register] = size
        if not execute(change.instructions, registers):
            return False
        for register, least, most in change.ranges:
            if not least <= registers[register] <= most:
                return False
        values = [registers[register] for register in change.results]
        if max(map(abs, values), default=0) > LARGEST_NUMBER:
            return False
        change.patch(values)
        return True

    def _planned(self, given: list[Register]) -> _Change:
        executable, (footprint, arguments) = self.program._executable, self._binding
        instructions, formulas = executable.formulas.affected_by(given)
        results = [executable.formulas.results[formula] for formula in formulas]
        patch = self.program._loaded.patch(
            arguments, formulas, [self._registers[x] for x in results]
        )
        limits = [*patch.limits.items(), *set(zip(executable.sizes, footprint.sizes))]
        ranges = [(formula, 0, most) for formula, most in limits]
        ranges += [
            (x, footprint.values[x], footprint.values[x])
            for each in executable.outputs
            for x in each.shape
        ]
        changing = dict(zip(formulas, results))
        kept = [(changing[x], least, most) for x, least, most in ranges if x in changing]
        return _Change(given, instructions, results, kept, patch.apply)
