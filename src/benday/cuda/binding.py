"""A program's numbers for one set of shapes, and where its tensors lie in a workspace."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from benday.cuda.code import CudaCode, Region
from benday.cuda.kernel import FAILURE_WORDS
from benday.device import Patch
from benday.errors import InputError
from benday.memory.arena import GUARD_BYTES, aligned

if TYPE_CHECKING:
    from benday.ir.types import Array
    from benday.memory.executable import Footprint

FAILURE_BYTES = 8 * FAILURE_WORDS
MAILBOX_BYTES = 128
"""Pinned memory for what the host reads and writes during a run, after all that is mirrored."""

_LARGEST_INT32 = 2**31 - 1
_SLACK = 4096
"""Room for an input or the scratch memory to grow by, as a decoder's do with each token."""


class BoundCode:
    """A workspace holds the inputs, the failure record, the outputs, and then all the rest.

    Pinned memory mirrors the first three. So one copy brings the inputs and clears the record,
    and one fetches the record and the outputs.
    """

    def __init__(self, code: CudaCode, footprint: Footprint, poison: bool) -> None:
        values, self.outputs = footprint.values, footprint.outputs
        if any(abs(values[formula]) > _LARGEST_INT32 for formula in code.narrow):
            raise InputError("a size is too large for a GPU's kernel", hint="use smaller inputs")
        self.values: Array = np.array(values, np.int64)
        self.key: Hashable = values
        """Bindings with equal keys share their graphs."""
        if code.updated:
            # A decoder is bound anew whenever its arena grows, and should keep its graph then.
            self.key = *self.outputs, *(values[formula] > 0 for formula in code.narrow)
        self.timers: Array | None = None
        self.offsets: dict[Region, int] = {}
        self.limits = dict.fromkeys(code.narrow, _LARGEST_INT32)
        self.size, self._guard = 0, GUARD_BYTES * poison

        for position, formula in code.inputs.items():
            slack = min(_SLACK, 16 * values[formula])
            self._place(("input", position), values[formula] + slack, [formula])
        self.failure = self._place(("failure", 0), FAILURE_BYTES)
        for position, (_, _, size) in enumerate(self.outputs):
            self._place(("output", position), size)
        self.mirrored = self.size
        for position, formula in enumerate(code.rows):
            self._place(("row", position), values[formula], [formula])
        scratch = max(values[formula] for formula in code.scratches)
        self._place(("scratch", 0), scratch + _SLACK, code.scratches)
        arena = self._place(("none", 0), footprint.arena_bytes)
        del self.offsets["none", 0]
        self.offsets |= {("arena", n): arena + x for n, x in enumerate(footprint.offsets)}

    def _place(self, region: Region, size: int, formulas: Sequence[int] = ()) -> int:
        self.offsets[region] = start = self.size
        self.size += aligned(size + self._guard)
        for formula in formulas:
            self.limits[formula] = min(size, self.limits.get(formula, size))
        return start

    def patch(self, formulas: Sequence[int]) -> Patch:
        positions = np.array(formulas, np.intp)

        def apply(new: Sequence[int]) -> None:
            # A new array, since `LinkedCode` tells a change by its identity.
            self.values = self.values.copy()
            self.values[positions] = new

        return Patch(apply, self.limits)
