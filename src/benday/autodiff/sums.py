"""A gradient as a sum of terms, which stays as small as what was read until a reader needs it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from benday import ops
from benday.autodiff.signatures import gradient_dtype, zero_gradient
from benday.ir.dimensions import Dim, Shape, example, nominal, prove
from benday.ir.graph import Tensor
from benday.ops import views
from benday.ops.apply import apply
from benday.ops.elementwise import converted
from benday.ops.indexing import update_slice
from benday.ops.sparse import Gathered, Sliced, Sparse

Term: TypeAlias = "Tensor | Sparse | Gradient"
Terms: TypeAlias = "Sequence[tuple[Tensor, Term | None]]"
"""Tensors, each with a part of its gradient."""

_LARGE_SHARE = 4
"""Slices that hold one element in this many are read through a view, in the reader's own kernel."""


class Gradient:
    """The sum so far for a tensor of the type of `like`. Its ops go to the current graph."""

    def __init__(self, like: Tensor, *terms: Term) -> None:
        self.like = like
        self.dense: Tensor | None = None
        """In any shape that broadcasts, which keeps views out of what should be one kernel."""
        self.sparse: list[Sparse] = []
        for term in terms:
            self.add(term)

    @property
    def terms(self) -> list[Tensor | Sparse]:
        return [*([] if self.dense is None else [self.dense]), *self.sparse]

    def add(self, term: Term) -> None:
        dtype = gradient_dtype(self.like)
        for each in term.terms if isinstance(term, Gradient) else [term]:
            if isinstance(each, Tensor):
                while spread := each.produced_by(views.BROADCAST):
                    each = spread.inputs[0]
                each = converted(each, dtype)
                self.dense = each if self.dense is None else self.dense + each
            else:
                self.sparse.append(each._replace(values=converted(each.values, dtype)))

    def summed(self) -> Tensor:
        """All terms as one tensor, in any shape that broadcasts."""
        terms, self.sparse = self.sparse, []
        self._add_slices([term for term in terms if isinstance(term, Sliced)])
        for term in terms:
            if isinstance(term, Gathered):
                # The forward pass has checked these indices.
                self.dense = ops.scatter(self._spread(), *term[:3], reduction="add", checked=False)
        return self.dense or self._spread()

    def full(self) -> Tensor:
        """All terms as one tensor of the whole shape."""
        if self.sparse:
            self.summed()
        return self._spread()

    def _spread(self) -> Tensor:
        if self.dense is None:
            return zero_gradient(self.like.graph, self.like)
        return spread_like(self.dense, self.like)

    def _add_slices(self, terms: Sequence[Sliced]) -> None:
        shape, distinct = self.like.shape, _merged(terms)

        def are_large(some: Sequence[Sliced]) -> bool:
            size = sum(nominal(term.values.size) for term in some)
            return self.dense is None or size * _LARGE_SHARE >= nominal(self.like.size)

        joined = _joined(distinct, shape) if len(distinct) > 1 and are_large(distinct) else None
        if joined is not None:
            self.add(joined)
            return
        for term in distinct:
            if are_large([term]):
                self.add(_padded(term, shape))
                continue
            total, (values, starts, steps) = self._spread(), term
            held = apply(views.SLICE, total, starts=starts, steps=steps, shape=values.shape)
            self.dense = update_slice(total, held + values, starts, steps)

    @property
    def tensors(self) -> list[Tensor]:
        """What it is made of, for a graph to return."""
        return [tensor for term in self.terms for tensor in tensors_of(term)]

    def with_tensors(self, tensors: Iterator[Tensor], like: Tensor) -> Gradient:
        """The same sum, of other `tensors`."""
        return Gradient(like, *(with_tensors(term, tensors) for term in self.terms))


def tensors_of(term: Tensor | Sparse) -> list[Tensor]:
    if isinstance(term, Gathered):
        return [term.values, *term.indices, *([] if term.read is None else [term.read])]
    return [term if isinstance(term, Tensor) else term.values]


def with_tensors(term: Tensor | Sparse, tensors: Iterator[Tensor]) -> Tensor | Sparse:
    """The term, with the next of `tensors` in place of each of `tensors_of` it."""
    values = next(tensors)
    if isinstance(term, Gathered):
        indices = tuple(next(tensors) for _ in term.indices)
        return Gathered(values, indices, term.follows, term.read and next(tensors))
    return values if isinstance(term, Tensor) else term._replace(values=values)


def transposed(term: Sparse, order: Sequence[int]) -> Sparse:
    """The term of the transposed tensor."""
    if isinstance(term, Sliced):
        starts, steps = (tuple(each[axis] for axis in order) for each in term[1:])
        return Sliced(ops.transpose(term.values, order), starts, steps)  # type: ignore[arg-type]
    indexed = [axis for axis, followed in enumerate(term.follows) if followed is None]
    indices = tuple(term.indices[indexed.index(axis)] for axis in order if axis in indexed)
    return term._replace(indices=indices, follows=tuple(term.follows[axis] for axis in order))


def spread_like(gradient: Tensor, tensor: Tensor) -> Tensor:
    return gradient if gradient.shape == tensor.shape else ops.broadcast(gradient, tensor.shape)


def _merged(terms: Sequence[Sliced]) -> list[Sliced]:
    """One term for each place."""
    sums: dict[tuple[Shape, ...], Sliced] = {}
    for term in terms:
        place = term.starts, term.steps, term.values.shape
        earlier = sums.get(place)
        sums[place] = term._replace(values=earlier.values + term.values) if earlier else term
    return list(sums.values())


def _joined(terms: Sequence[Sliced], shape: Shape) -> Tensor | None:
    """The pieces of a split, side by side, with zeros for those that have no gradient."""
    cut = {a for term in terms for a, n in enumerate(term.values.shape) if n != shape[a]}
    if len(cut) != 1 or any(step != 1 for term in terms for step in term.steps):
        return None
    (axis,), model = cut, terms[0].values
    pieces: list[Tensor] = []
    end: Dim = 0

    def fill_up_to(start: Dim) -> None:
        if start != end:
            gap = (*shape[:axis], start - end, *shape[axis + 1 :])
            pieces.append(model.graph.zeros(model.dtype, gap))

    for values, starts, _ in sorted(terms, key=lambda term: example(term.starts[axis])):
        if not prove(starts[axis], ">=", end):
            return None
        fill_up_to(starts[axis])
        pieces.append(values)
        end = starts[axis] + values.shape[axis]
    fill_up_to(shape[axis])
    return ops.concat(pieces, axis)


def _padded(term: Sliced, shape: Shape) -> Tensor:
    values, starts, steps = term
    low, high = [], []
    for start, step, count, extent in zip(starts, steps, values.shape, shape, strict=True):
        span = (count - 1) * abs(step)
        low.append(start - span if step < 0 else start)
        high.append(extent - low[-1] - span - 1)
    backwards = [axis for axis, step in enumerate(steps) if step < 0]
    forwards = ops.flip(values, backwards) if backwards else values
    return ops.pad(forwards, low, high, interior=[abs(step) - 1 for step in steps])
