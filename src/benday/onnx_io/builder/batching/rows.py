"""Where a tensor holds the rows of the batch, and the nodes that put them somewhere else.

All shapes here are those of the file, with its own batch size. In the opened model a tensor that
holds rows is longer on one axis. Every other tensor keeps its value, sizes included, and is
*spread* over the rows where it meets them. So each row gets what the file computes for it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from benday.errors import UnsupportedError
from benday.ir.dimensions import Dim, Shape, example
from benday.ir.types import INT64, Array, DType
from benday.onnx_io.builder.editing import Emitter
from benday.onnx_io.builder.lowered import Lowered

EXPORT_AGAIN = (
    "end the model before that node with keep(), or export it with a dynamic batch axis; "
    "if an input's batch is not its first axis, or it has none, give axes={name: axis or None}"
)


@dataclass(frozen=True)
class Rows:
    """The tensor's `axis` has the factors (`outer`, batch, inner), of which the last runs fastest.

    At a batch of 1, a Reshape may leave it open which axis the rows went to. They are then
    `guessed`, and may be moved if a later node shows the guess to be wrong.
    """

    axis: int
    outer: Dim = 1
    guessed: bool = False


@dataclass(frozen=True)
class PerRow:
    """A size of the opened model: so many for each row that it is given."""

    count: Dim = 1


Size: TypeAlias = "Dim | PerRow"


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """None unless it is whole for all sizes."""
    if divisor == 0:
        return None
    result = dividend // divisor
    return result if result * divisor == dividend else None


class Batch:
    """The rows of a model's tensors. `size` is the batch size of the file."""

    def __init__(self, size: int, lowered: Lowered, emitter: Emitter) -> None:
        self.size, self.lowered, self.emitter = size, lowered, emitter
        self.rows: dict[str, Rows] = {}
        self.lifted: set[str] = set()
        """The tensors whose batch axis the file squeezes. They keep it, as a first axis."""
        self.steps: dict[str, tuple[int, ...]] = {}
        """Indices that grow from row to row in the file, and have the first row's offset in the
        opened model. The step is one number, or one for each element of the last axis."""
        self._shapes: dict[str, Shape] = {}
        self._measurable: dict[Dim, tuple[str, int]] = {}
        self._integers: dict[str, list[int]] = {}
        self._emitted: dict[object, str] = {}

    def has_shape(self, name: str) -> bool:
        return name in self._shapes or name in self.lowered

    def shape(self, name: str) -> Shape:
        if name in self._shapes:
            return self._shapes[name]
        if name not in self.lowered:
            raise UnsupportedError(f"{name!r} is no tensor of numbers", EXPORT_AGAIN)
        return (1,) * (name in self.lifted) + self.lowered.shape(name)

    def inner(self, name: str) -> Dim:
        rows = self.rows[name]
        return self.shape(name)[rows.axis] // (rows.outer * self.size)

    def opened_shape(self, shape: Shape, rows: Rows) -> list[Size]:
        return [PerRow(n // self.size) if i == rows.axis else n for i, n in enumerate(shape)]

    def note_computed(self, name: str) -> None:
        """From here on, new nodes may measure this tensor for a size that the file leaves open."""
        rows = self.rows.get(name)
        for axis, size in enumerate(self.shape(name) if self.has_shape(name) else ()):
            if not isinstance(size, int) and (rows is None or rows.axis != axis):
                self._measurable.setdefault(size, (name, axis))

    def _measured(self, name: str, axis: int) -> str:
        if (name, axis) not in self._emitted:
            add = self.emitter.add
            self._emitted[name, axis] = add("Gather", add("Shape", name), axis)
        return self._emitted[name, axis]

    def number(self, size: Size) -> str:
        """A scalar tensor."""
        add = self.emitter.add
        if isinstance(size, PerRow):
            first, rows = next(iter(self.rows.items()))
            count = self._measured(first, rows.axis)
            return count if size.count == 1 else add("Mul", count, self.number(size.count))
        if isinstance(size, int):
            return self.emitter.constant(size)
        if size in self._measurable:
            return self._measured(*self._measurable[size])
        for known, place in self._measurable.items():
            if (factor := quotient(size, known)) is not None:
                return add("Mul", self._measured(*place), self.number(factor))
        raise UnsupportedError(f"no tensor before it has the size {size}", EXPORT_AGAIN)

    def constant(self, numbers: Sequence[int], dtype: DType = INT64) -> str:
        name = self.emitter.constant(np.array(numbers, dtype))
        self._integers[name] = list(numbers)
        return name

    def integers(self, name: str) -> list[int]:
        """The elements of a list of axes, or the like."""
        if name in self._integers:
            return self._integers[name]
        sizes = self.lowered.sizes(name)
        numbers = [size for size in sizes or () if isinstance(size, int)]
        if sizes is None or len(numbers) < len(sizes):
            raise UnsupportedError(f"the value of {name!r} changes between runs", EXPORT_AGAIN)
        return numbers

    def vector(self, sizes: Sequence[Size]) -> str:
        key = ("vector", *sizes)
        if len(numbers := [size for size in sizes if isinstance(size, int)]) == len(sizes):
            return self.constant(numbers)
        if key not in self._emitted:
            add = self.emitter.add
            pieces = [
                [x] if isinstance(x, int) else add("Reshape", self.number(x), [1]) for x in sizes
            ]
            self._emitted[key] = add("Concat", *pieces, axis=0)
        return self._emitted[key]

    def patched(self, vector: str, sizes: Mapping[int, Size]) -> str:
        """A vector of the file, such as a shape, with these elements in place of its own."""
        known = self.lowered.constant(vector)
        if known is not None:
            result = self.vector([sizes.get(i, n) for i, n in enumerate(known.tolist())])
            return self.cast(result, INT64, known.dtype)
        places = range(int(self.shape(vector)[0]))
        given = self.vector([sizes.get(i, 0) for i in places])
        given = self.cast(given, INT64, self.lowered.dtype(vector))
        return self.emitter.add("Where", np.array([i in sizes for i in places]), given, vector)

    def cast(self, name: str, dtype: DType, wanted: DType) -> str:
        return name if dtype == wanted else self.emitter.add("Cast", name, to=wanted)

    def holding(self, name: str, shape: Shape, rows: Rows) -> str:
        """Record what a new tensor is."""
        self._shapes[name], self.rows[name] = shape, rows
        return name

    def reshaped(self, name: str, sizes: Sequence[Size]) -> str:
        return self.emitter.add("Reshape", name, self.shape_operand(sizes))

    def shape_operand(self, sizes: Sequence[Size]) -> str:
        """For a Reshape, which can work out one size by itself."""
        if self.lowered.is_static and not {0, PerRow(0)} & set(sizes):
            sizes = [-1 if isinstance(size, PerRow) else size for size in sizes]
        return self.vector(sizes)

    def conformed(self, name: str, axis: int, rows: Rows, extent: Dim) -> str:
        """The operand with the rows on its `axis`, as `rows` has them in an axis of `extent`.

        A negative axis is one that is broadcast: the operand may lack it, or have the size 1.
        """
        shape, own = self.shape(name), self.rows.get(name)
        missing = max(0, -axis - len(shape))
        if own is None and axis < 0 and (missing or shape[axis] == 1):
            return name
        if own is not None and missing:
            shape, own = (1,) * missing + shape, replace(own, axis=own.axis + missing)
            name = self.holding(self.reshaped(name, self.opened_shape(shape, own)), shape, own)
        wanted = replace(rows, axis=axis % len(shape))
        if own is None:
            return self.spread_equal(name, wanted)
        is_narrow = shape[axis] != extent
        place = replace(wanted, outer=1) if is_narrow else wanted
        if (own.axis, own.outer) != (place.axis, place.outer):
            name = self.moved(name, place)
        return self._widened(name, wanted, extent) if is_narrow else name

    def by_row(self, value: Array, rows: Rows) -> Array:
        """The elements of a tensor that holds no rows yet, with the row as a first axis."""
        before, after = value.shape[: rows.axis], value.shape[rows.axis + 1 :]
        factored = value.reshape(*before, example(rows.outer), self.size, -1, *after)
        return np.moveaxis(factored, rows.axis + 1, 0)

    def spread_equal(self, name: str, rows: Rows) -> str:
        """As `spread`, for a tensor that must be the same for each of the file's rows."""
        if self.size == 1:
            return self.spread(name, rows)
        value = self.lowered.example(name)
        if value is None or len({row.tobytes() for row in self.by_row(value, rows)}) > 1:
            raise self.differing(name)
        return self.spread(name, rows)

    def differing(self, name: str) -> UnsupportedError:
        return UnsupportedError(
            f"{name!r} may differ between the file's {self.size} rows, "
            "so it has no value for another row",
            hint="export the model at a batch of 1, or with a dynamic batch axis",
        )

    def spread(self, name: str, rows: Rows) -> str:
        """What a tensor that holds no rows has in the place of the first, for every row."""
        key = ("spread", name, rows)
        if key not in self._emitted:
            shape, axis = self.shape(name), rows.axis
            is_merged = shape[axis] != self.size
            if is_merged:
                name = self.reshaped(name, _factored(shape, rows, self.size, self.size))
            if self.size > 1:
                name = self._first(name, axis + is_merged)
            after = len(shape) - axis - 1 + is_merged
            name = self.emitter.add("Expand", name, self.vector([PerRow(), *[1] * after]))
            if is_merged:
                name = self.reshaped(name, self.opened_shape(shape, rows))
            self._emitted[key] = self.holding(name, shape, rows)
        return self._emitted[key]

    def _first(self, name: str, axis: int) -> str:
        if self.emitter.opset < 10:
            return self.emitter.add("Slice", name, starts=[0], ends=[1], axes=[axis])
        return self.emitter.add("Slice", name, [0], [1], [axis])

    def moved(self, name: str, rows: Rows) -> str:
        """At a batch of 1, the same tensor for each row, with the rows in another place."""
        shape, own = self.shape(name), self.rows[name]
        if shape[own.axis] == shape[rows.axis] == 1:
            order = list(range(len(shape)))
            order[own.axis], order[rows.axis] = rows.axis, own.axis
            return self.holding(self.emitter.add("Transpose", name, perm=order), shape, rows)
        rank = len(shape) + 2
        name = self.reshaped(name, _factored(shape, own, 1, PerRow()))
        name = self.transposed(name, rank, own.axis + 1, 0)
        factors = _factored(shape, rows, 1, PerRow())
        name = self.reshaped(name, [factors.pop(rows.axis + 1), *factors])
        name = self.transposed(name, rank, 0, rows.axis + 1)
        return self.holding(self.reshaped(name, self.opened_shape(shape, rows)), shape, rows)

    def transposed(self, name: str, rank: int, source: int, destination: int) -> str:
        order = [axis for axis in range(rank) if axis != source]
        order.insert(destination, source)
        return self.emitter.add("Transpose", name, perm=order)

    def _widened(self, name: str, rows: Rows, extent: Dim) -> str:
        """From an axis of the rows alone to one of `extent`, by repeating each row."""
        narrow = self.shape(name)
        shape = (*narrow[: rows.axis], extent, *narrow[rows.axis + 1 :])
        name = self.reshaped(name, _factored(narrow, Rows(rows.axis), self.size, PerRow()))
        name = self.emitter.add("Expand", name, self.vector(_factored(shape, rows, self.size, 1)))
        return self.holding(self.reshaped(name, self.opened_shape(shape, rows)), shape, rows)

    def row_numbers(self, rank: int, rows: Rows, extent: Dim) -> str:
        """Each element's row, to be broadcast to a tensor of that rank."""
        shape = tuple(self.size if axis == rows.axis else 1 for axis in range(rank))
        numbers = self.emitter.add("Range", 0, self.number(PerRow()), 1)
        numbers = self.reshaped(numbers, self.opened_shape(shape, rows))
        self.holding(numbers, shape, Rows(rows.axis))
        return numbers if extent == self.size else self._widened(numbers, rows, extent)


def _factored(shape: Shape, rows: Rows, batch: int, middle: Size) -> list[Size]:
    """The shape with three axes for the one that holds the rows."""
    inner = shape[rows.axis] // (rows.outer * batch)
    return [*shape[: rows.axis], rows.outer, middle, inner, *shape[rows.axis + 1 :]]
