"""Tensors that lie at the start of a larger input, to which a program appends in place.

The caller owns that input and counts its rows. A program writes only rows past those, so it need
not wait until it is sure to succeed, as it must for a variable.
"""

from __future__ import annotations

from typing import NamedTuple

from benday.errors import InputError
from benday.ir.dimensions import Dim, example, guard
from benday.ir.graph import Tensor
from benday.ir.types import INT64, DType, compute_dtype
from benday.ops import views
from benday.ops.apply import apply
from benday.ops.elementwise import CAST, converted, equal, require
from benday.ops.indexing import iota, scatter, update_slice
from benday.ops.reductions import reduce_max
from benday.ops.sharing import shared_by_layers

_FULL = "the state has reached its capacity: truncate it, or make one with a larger capacity"
_BEYOND_FLOAT16 = 65520


class Cache(NamedTuple):
    """The input `name` has become `room`, of which `length` rows along `axis` are in use."""

    name: str
    room: Tensor
    axis: int
    length: Dim | Tensor

    def first_rows(self, count: Dim, dtype: DType) -> Tensor:
        """A view in the model's type, by which `cache_of` finds this."""
        rows = converted(views.narrow(self.room, self.axis, 0, count), dtype)
        rows.graph.caches[rows] = self
        return rows

    def appended(self, rows: Tensor) -> Cache:
        assert not isinstance(self.length, Tensor)
        length, capacity = self.length + rows.shape[self.axis], self.room.shape[self.axis]
        if not guard(length, "<=", capacity):
            raise InputError(
                f"{example(length)} rows are more than the state's capacity, {example(capacity)}",
                hint="truncate the state, or make one with a larger capacity",
            )
        starts = tuple(self.length if axis == self.axis else 0 for axis in range(rows.rank))
        room = update_slice(self.room, self._stored(rows), starts, (1,) * rows.rank)
        return self._replace(room=room, length=length)

    def written(self, rows: Tensor, starts: Tensor, ends: Tensor | None = None) -> Cache:
        """Each entry of the batch has a start of its own, and with `ends` a length too.

        Without those the rows past `length` are zeros, and so a write may skip some.
        """
        capacity, count, rank = self.room.shape[self.axis], rows.shape[self.axis], rows.rank
        places, length = _places(starts, ends, count, self.length, capacity, self.axis, rank)
        follows = [None if axis == self.axis else axis for axis in range(rank)]
        room = scatter(self.room, self._stored(rows), [places], follows, checked=False)
        return self._replace(room=room, length=length)

    def _stored(self, rows: Tensor) -> Tensor:
        dtype, wide = self.room.dtype, compute_dtype(rows.dtype)
        if dtype == rows.dtype == wide:
            return rows
        # An unrounded half would make the compiler keep all of the room as float32.
        exact = converted(rows, wide)
        if dtype != rows.dtype:
            fits = ~(abs(exact) >= _BEYOND_FLOAT16)
            exact = require(exact, fits, "a number is beyond the range of the state's float16")
        return apply(CAST, exact, dtype=dtype)


@shared_by_layers
def _places(
    starts: Tensor,
    ends: Tensor | None,
    count: Dim,
    length: Dim | Tensor,
    capacity: Dim,
    axis: int,
    rank: int,
) -> tuple[Tensor, Tensor]:
    """Where `count` new rows go, and the length after them."""
    starts = views.reshape(converted(starts, INT64), [starts.size, *[1] * (rank - 1)])
    # A shorter entry writes over its padding, but the longest would lose rows.
    last = reduce_max(starts)
    starts = require(
        starts,
        (last >= length if ends is None else equal(last, length)) & (starts >= 0),
        "the feeds would overwrite or skip rows of the state: an attention mask must count the "
        "state's rows and the new ones; to go back, truncate the state",
    )
    starts = require(starts, starts + count <= capacity, _FULL)
    shape = [count if each == axis else 1 for each in range(rank)]
    places = starts + views.reshape(iota(starts.graph, count), shape)
    return places, reduce_max(starts + count if ends is None else converted(ends, INT64))


def cache_of(tensor: Tensor | None) -> Cache | None:
    while tensor is not None and tensor not in tensor.graph.caches:
        identity = tensor.produced_by(views.IDENTITY)
        tensor = identity.inputs[0] if identity else None
    return None if tensor is None else tensor.graph.caches[tensor]


def joined(past: Tensor, rows: Tensor, axis: int) -> Tensor:
    """Their Concat, in place if `past` is all that a cache holds."""
    cache = cache_of(past)
    if cache is None or cache.length != past.shape[cache.axis] or axis % past.rank != cache.axis:
        return views.concat([past, rows], axis)
    # The type rule checks the operands.
    total = views.CONCAT.type_rule(past, rows, axis=cache.axis)
    assert not isinstance(total, list)
    return cache.appended(rows).first_rows(total.shape[cache.axis], past.dtype)
