"""Loop nests over a shape: which axes merge, which is the vector, and what makes a unit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from benday.codegen.indices import Index, unravel
from benday.cpu.codegen.values import Value
from benday.cpu.kernels.access import Lanes, TensorAccess
from benday.ir.dimensions import Dim, Shape, ceiling_divide, minimum, nominal, product

Body: TypeAlias = Callable[[Index, Lanes], None]

_UNIT_ELEMENTS = 1024
_SHORT_AXIS = 4
_MOST_UNROLLED = 9


@dataclass(eq=False)
class AxisRun:
    """Neighbouring axes that all tensors step through as one. Its counter indexes the last."""

    axes: list[int]
    extent: Dim
    inner: bool


class Nest:
    """Outer loops over the axes that are not `inner`, shared out as units, and inner loops.

    `strides` holds those of every tensor that is accessed, broadcast to `shape`, or is None if
    some access needs true indices. With `serial`, the inner loops visit one element at a time.
    """

    def __init__(
        self,
        shape: Shape,
        order: Sequence[int],
        inner: Sequence[int],
        strides: Sequence[Shape] | None,
        *,
        serial: bool = False,
    ) -> None:
        self.shape = shape
        runs: list[AxisRun] = []
        for axis in (axis for axis in order if shape[axis] != 1):
            last = runs[-1] if runs and runs[-1].inner == (axis in inner) else None
            if last and strides and all(s[last.axes[-1]] == s[axis] * shape[axis] for s in strides):
                last.axes.append(axis)
                last.extent *= shape[axis]
            else:
                runs.append(AxisRun([axis], shape[axis], axis in inner))
        long = [run for run in runs if nominal(run.extent) >= _SHORT_AXIS]
        self.vector = (long or runs)[-1] if runs else None
        if (
            serial
            and self.vector is not None
            and (self.vector.inner or self.vector is not runs[-1])
        ):
            self.vector = None
        runs.sort(key=lambda run: run is self.vector)
        self.inner = [run for run in runs if run.inner]
        self.outer = [run for run in runs if not run.inner]
        if serial:
            self.inner.sort(key=lambda run: run.axes[0])
        self.width = 1

    @property
    def along_rows(self) -> bool:
        """Whether the lanes lie along an inner axis."""
        return self.vector is not None and self.vector.inner

    @property
    def row_size(self) -> Dim:
        return product(run.extent for run in self.inner)

    @property
    def row_steps(self) -> Dim:
        """How often `across` runs its body."""
        widths = (self.width if run is self.vector else 1 for run in self.inner)
        return product(ceiling_divide(run.extent, n) for run, n in zip(self.inner, widths))

    def _are_few(self, runs: Sequence[AxisRun]) -> bool:
        """Whether loops over these inner runs would cost more than their elements."""
        size = product(run.extent for run in runs)
        return not self.along_rows and isinstance(size, int) and size <= _MOST_UNROLLED

    def choose_width(self, least: int, most: int) -> None:
        """Up to `most` lanes if they divide the vector axis, else `least` or what covers it."""
        if self.vector is None:
            return
        extent, self.width = self.vector.extent, most
        while self.width > least and extent % self.width != 0:
            self.width //= 2
        while isinstance(extent, int) and self.width >= 2 * extent > 0:
            self.width //= 2

    def _split(self) -> tuple[int, int]:
        """The outer run that is cut into blocks, and their length. Those after it stay whole."""
        volume = max(1, nominal(self.row_size))
        for position in reversed(range(len(self.outer))):
            run = self.outer[position]
            step = self.width if run is self.vector else 1
            block = -(-_UNIT_ELEMENTS // (volume * step)) * step
            if position == 0 or block <= nominal(run.extent):
                return position, block
            volume *= max(1, nominal(run.extent))
        return 0, 1

    @property
    def units(self) -> Dim:
        if not self.outer:
            return 1
        position, block = self._split()
        if any(run.extent == 0 for run in self.outer):
            return 0
        blocks = ceiling_divide(self.outer[position].extent, block)
        return product(run.extent for run in self.outer[:position]) * blocks

    def each(self, access: TensorAccess, first: Value, last: Value, body: Body) -> None:
        """Run `body` at each outer index of the units. Its inner indices are 0."""
        code, index = access.code, [0] * len(self.shape)
        if not self.outer:
            with code.when(first < last):
                body(index, Lanes())
            return
        position, block = self._split()
        cut = self.outer[position]
        extents = [run.extent for run in self.outer[:position]]
        with code.loop(last, first) as unit:
            *leading, number = unravel(unit, [*extents, ceiling_divide(cut.extent, block)])
            start = code.symbol(number) * block
            placed: Index = index
            for run, counter in zip(self.outer, leading, strict=False):
                placed = _placed(placed, run, code.symbol(counter))
            length: Dim = block
            if cut.extent % block != 0:
                whole = isinstance(cut.extent, int) and cut.extent < block
                length = (
                    cut.extent
                    if whole
                    else code.symbol(minimum(cut.extent - start, block), 0, block)
                )
            self._loops(access, self.outer[position:], placed, Lanes(), body, start, length)

    def across(self, access: TensorAccess, index: Index, lanes: Lanes, body: Body) -> None:
        """Run `body` at each inner index of one row."""
        self._loops(access, self.inner, index, lanes, body)

    def position(self, index: Index) -> Dim:
        """The flat position of an index within its row."""
        flat: Dim = 0
        for run in self.inner:
            flat = flat * run.extent + index[run.axes[-1]]
        return flat

    def _loops(
        self,
        access: TensorAccess,
        runs: Sequence[AxisRun],
        index: Index,
        lanes: Lanes,
        body: Body,
        start: Dim = 0,
        length: Dim | None = None,
    ) -> None:
        if not runs:
            body(index, lanes)
            return
        run = runs[0]
        count = run.extent if length is None else length

        def step(counter: Dim, active: Lanes, offset: Dim = 0) -> None:
            placed = _placed(index, run, start + counter + offset)
            self._loops(access, runs[1:], placed, active, body)

        if run is self.vector:
            tail = run.extent % self.width
            access.vector_loop(
                count,
                self.width,
                lambda counter, active: step(counter, active, active.offset),
                tail=tail if isinstance(tail, int) else None,
            )
        elif run.inner and self._are_few(runs) and isinstance(count, int):
            for position in range(count):
                step(position, lanes)
        else:
            with access.code.loop(count) as counter:
                step(counter, lanes)


def _placed(index: Index, run: AxisRun, counter: Dim) -> Index:
    return [counter if axis == run.axes[-1] else i for axis, i in enumerate(index)]
