"""The gradient of Loop: a second loop that undoes the trips, last first.

Where the number of trips has a bound, the forward loop stacks what each trip's backward graph
reads. Otherwise no stack has a size, so the trips are run again in blocks, from checkpoints.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from benday import ops
from benday.autodiff.activity import members, union
from benday.autodiff.backward import backward_pass
from benday.autodiff.called import GradOpInType
from benday.autodiff.signatures import copied_inputs, inputs_like, zero_gradient
from benday.autodiff.sums import Gradient, Terms, tensors_of, with_tensors
from benday.autodiff.trips import TripGradient
from benday.ir.dimensions import Dim, maximum, nominal
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.loops import Loop
from benday.ir.types import BOOL, INT64, TensorType
from benday.ops.control import bounded_loop, replay, trip_count
from benday.ops.folding import known_dims
from benday.ops.sparse import Gathered, Sparse

if TYPE_CHECKING:
    from benday.autodiff.bodies import Bodies

_LARGEST_STACK_BYTES = 1 << 30
"""Past this, a trip count is more likely an exporter's "for ever" than a plan."""
_BLOCK_BYTES = 1 << 24
_SHORTEST_BLOCK, _LONGEST_BLOCK = 8, 256
_MOST_READS = 4
"""How often the trips may read an element, on average, before one sum is smaller than a stack."""

Values = list[Tensor]
Undo = Callable[[Values, Tensor, Tensor, Values], Values]
"""(carried values at the first trip, that trip, a number of trips, gradients after them) gives the
gradients before them."""


def loop_gradients(op: Op, given: dict[int, Tensor], wrt: int, bodies: Bodies) -> Terms:
    return _Reversal(op, given, wrt, bodies).gradients()


def _bytes(tensors: Iterable[Tensor]) -> int:
    return INT64.itemsize + sum(nominal(x.size) * x.dtype.itemsize for x in tensors)


def _rows_that_fit(tensors: Iterable[Tensor]) -> int:
    return min(max(_BLOCK_BYTES // _bytes(tensors), _SHORTEST_BLOCK), _LONGEST_BLOCK)


class _Reversal:
    """Builds the backward loop of one Loop, from the gradients `given` for its results.

    That loop carries a gradient for each operand in `summed`: the carried values, and invariants.
    What a trip gathered from an invariant is stacked instead, and so stays sparse.
    """

    def __init__(self, op: Op, given: dict[int, Tensor], wrt: int, bodies: Bodies) -> None:
        ((body, positions),) = op.calls
        assert positions == tuple(range(len(op.inputs)))
        self.op, self.loop, self.given, self.bodies = op, Loop(op), given, bodies
        self.graph, self.carried = op.result.graph, self.loop.carried
        self.body = bodies.closed(body, inline=True)

        # A carried value needs a gradient if it lies on a path from `wrt` to a given result.
        masks = bodies.activity.of_loop(op)
        wrt |= sum(4 << at for at in range(self.carried) if masks[at] & wrt)
        self.wrt = members(wrt & union(masks[at] for at in given))
        results = [at - 2 for at in self.wrt if at < 2 + self.carried]
        results += [at for at in given if at >= self.carried]
        self.trip = TripGradient(op, self.body, self.wrt, results, bodies)
        if self._stores_too_much():
            self.trip = TripGradient(op, self.body, self.wrt, results, bodies, repeats=True)
        self.operands, self.length = self.trip.operands, self._bound()
        self.summed = [
            at
            for at, gradient in self.trip.gradients.items()
            if not all(self._is_stacked(term, at) for term in gradient.terms)
        ]

    def gradients(self) -> Terms:
        given = {2 + at: gradient for at, gradient in self.given.items() if at < self.carried}
        last = [given.get(at) or zero_gradient(self.graph, self.operands[at]) for at in self.summed]
        gathered: Terms = []
        if self.length is None:
            first = self._from_checkpoints(last)
        elif self.length == 0 or not any(each.terms for each in self.trip.gradients.values()):
            first = last
        else:
            first, gathered = self._from_stacks(self.length, last)
        terms = [*zip([self.operands[at] for at in self.summed], first, strict=True), *gathered]
        sources = list(dict.fromkeys(self.operands[at] for at in self.wrt))
        found = backward_pass(self.graph, terms, sources, self.bodies, forward=self.trip.hoisted)
        return list(zip(sources, found, strict=True))

    def _stores_too_much(self) -> bool:
        """Whether the carried values are the better stack. A mere bound is often generous."""
        size, trips = _bytes(self.trip.stored), known_dims(self.loop.trips)
        if size <= _bytes(self.loop.initial):
            return False
        bound = self.loop.length if self.loop.stacks or trips is None else trips.item()
        most = _BLOCK_BYTES if trip_count(self.loop) is None else _LARGEST_STACK_BYTES
        return self.graph.ir.frugal or nominal(bound) * size > most

    def _bound(self) -> Dim | None:
        if self.loop.stacks or self.loop.length != 0:
            return self.loop.length
        trips = known_dims(self.loop.trips)
        size = _bytes(self.trip.stored)
        if trips is None or nominal(trips.item()) * size > _LARGEST_STACK_BYTES:
            return None
        return maximum(trips.item(), 0)

    def _is_stacked(self, term: Tensor | Sparse, at: int) -> bool:
        if not isinstance(term, Gathered) or self.length is None:
            return False
        reads, size = nominal(term.values.size * self.length), nominal(self.operands[at].size)
        return reads <= _MOST_READS * size or _bytes([term.values]) <= _bytes(self.trip.stored)

    def _from_stacks(self, length: Dim, last: Values) -> tuple[Values, Terms]:
        count: Tensor | Dim = length
        counted = trip_count(self.loop) == length
        ones = [] if counted else [self.body.constant(1, INT64)]
        self._stack_in_forward_loop([*self.trip.stored, *ones], length)
        if not counted:
            count = ops.reduce_sum(self.loop.stacks[-1])
        results = self._undo(self.loop.stacks, 0, count, length, last)
        rows, ran = iter(results[len(last) :]), ops.iota(self.graph, length) < count
        gathered = [
            (self.operands[at], _of_all_trips(with_tensors(term, rows), None if counted else ran))
            for at, gradient in self.trip.gradients.items()
            for term in gradient.terms
            if self._is_stacked(term, at)
        ]
        return results[: len(last)], gathered

    def _stack_in_forward_loop(self, rows: Values, length: Dim) -> None:
        if not rows:
            return
        for row in rows:
            self.op.outputs.append(Tensor(self.graph, TensorType(row.dtype, (length, *row.shape))))
            self.op.outputs[-1].producer = self.op
        body = self._returning("stacking", [*self.body.outputs, *rows])
        self.op.attributes = {**self.op.attributes, "graphs": (body,), "length": length}

    def _returning(self, name: str, tensors: Sequence[Tensor]) -> Graph:
        """A copy of the body that has other outputs."""
        with self.graph.ir.create_graph(f"{self.body.name}.{name}") as copy:
            mapped = replay(self.body, copy, copied_inputs(copy, self.body))
            copy.outputs = [mapped.get(tensor, tensor) for tensor in tensors]
        return copy

    def _repeat(
        self,
        name: str,
        step: Callable[[Tensor, Values], Values],
        carried: Values,
        count: Tensor | Dim,
        length: Dim = 0,
        reverse: bool = False,
    ) -> Values:
        """A loop of `count` trips over (trip, carried). A `length` bounds the count."""
        with self.graph.ir.create_graph(f"{self.body.name}.{name}") as body:
            trip, going = body.input(None, INT64, ()), body.input(None, BOOL, ())
            body.outputs = [going, *step(trip, inputs_like(body, carried))]
        return bounded_loop(body, carried, count, length, reverse) if body.outputs[1:] else []

    def _undo(
        self, stacks: Values, first: Tensor | int, count: Tensor | Dim, length: Dim, after: Values
    ) -> Values:
        """Undo `count` trips from `first` on, whose stored values are the rows of `stacks`."""
        helper = self.trip.helper

        def step(row: Tensor, gradients: Values) -> Values:
            trip, sums = row + first if first else row, dict(zip(self.summed, gradients))
            steady = [trip, self.graph.constant(True), *self.operands[2:]]
            operands = []
            for mapper in helper.grad_input_info(0):
                at = mapper.forward_index
                if mapper.source is GradOpInType.In:
                    operands.append(steady[at])
                elif mapper.source is GradOpInType.Out:
                    operands.append(ops.take(stacks[at - self.carried], row, checked=False))
                elif at < self.carried:
                    operands.append(sums[2 + at])
                else:
                    operands.append(ops.take(self.given[at], trip, checked=False))
            results, rows = iter(ops.call(helper.bwd_graph(0), *operands)), []
            for at in dict.fromkeys(helper.grad_output_to_forward_input(0).values()):
                total = Gradient(self.operands[at])
                if at in sums and at >= self.loop.first_invariant:
                    total.add(sums[at])
                for term in self.trip.gradients[at].with_tensors(results, total.like).terms:
                    if self._is_stacked(term, at):
                        rows += tensors_of(term)
                    else:
                        total.add(term)
                if at in sums:
                    sums[at] = total.full()
            return [*sums.values(), *rows]

        return self._repeat("backward", step, after, count, length, not self.loop.reverse)

    # Checkpoints

    def _trip(self, body: Graph, trip: Tensor, state: Values) -> Values:
        invariants = self.op.inputs[self.loop.first_invariant :]
        return list(ops.call(body, trip, self.graph.constant(True), *state, *invariants))

    def _advance(self, state: Values, first: Tensor, count: Tensor) -> Values:
        def step(trip: Tensor, state: Values) -> Values:
            return self._trip(self.body, first + trip, state)[1 : 1 + self.carried]

        return self._repeat("again", step, state, count)

    def _count_trips(self) -> Tensor:
        start = self.loop.initial
        with self.graph.ir.create_graph(f"{self.body.name}.counting") as body:
            trip, _, _ = (body.input(None, dtype, ()) for dtype in (INT64, BOOL, INT64))
            outputs = self._trip(self.body, trip, inputs_like(body, start))
            body.outputs = [outputs[0], trip + 1, *outputs[1 : 1 + self.carried]]
        return ops.loop(body, [self.graph.constant(0, INT64), *start], *self.op.inputs[:2])[0]

    def _from_checkpoints(self, last: Values) -> Values:
        """The time is linear for up to `block * most` trips."""
        block, most = _rows_that_fit(self.trip.stored), _rows_that_fit(self.loop.initial)
        following = self.body.outputs[1 : 1 + self.carried]
        storing = self._returning("storing", [*following, *self.trip.stored])

        def undo_block(state: Values, first: Tensor, count: Tensor, after: Values) -> Values:
            def step(trip: Tensor, state: Values) -> Values:
                return self._trip(storing, first + trip, state)

            stacks = self._repeat("block", step, state, count, block)[self.carried :]
            return self._undo(stacks, first, count, block, after)

        def undo_blocks(state: Values, first: Tensor, count: Tensor, after: Values) -> Values:
            def step(index: Tensor, state: Values) -> Values:
                # The last block's end is never needed.
                trips = ops.where((index + 1) * block < count, index * 0 + block, 0)
                return self._advance(state, first + index * block, trips) + state

            blocks = (count + (block - 1)) / block
            checkpoints = self._repeat("checkpoints", step, state, blocks, most)[self.carried :]

            def restore(index: Tensor) -> Values:
                return [ops.take(stack, index, checked=False) for stack in checkpoints]

            return self._in_parts(undo_block, restore, first, count, block, after)

        def rerun(index: Tensor) -> Values:
            return self._advance(self.loop.initial, zero, index * (block * most))

        zero = self.graph.constant(0, INT64)
        return self._in_parts(undo_blocks, rerun, zero, self._count_trips(), block * most, last)

    def _in_parts(
        self,
        undo: Undo,
        state_at: Callable[[Tensor], Values],
        first: Tensor,
        count: Tensor,
        span: int,
        after: Values,
    ) -> Values:
        """Undo `count` trips in parts of `span`, each from the state that its index gives."""
        parts = (count + (span - 1)) / span

        def step(turn: Tensor, gradients: Values) -> Values:
            index = parts - 1 - turn
            trips = ops.minimum(count - index * span, span)
            return undo(state_at(index), first + index * span, trips, gradients)

        return self._repeat("parts", step, after, parts)


def _of_all_trips(stacked: Tensor | Sparse, ran: Tensor | None) -> Gathered:
    """One term, from one whose tensors have each been stacked."""
    assert isinstance(stacked, Gathered)

    def aligned(x: Tensor) -> Tensor:
        return ops.reshape(x, (x.shape[0], *[1] * (stacked.values.rank - x.rank), *x.shape[1:]))

    read = stacked.read or ran
    follows = tuple(None if axis is None else axis + 1 for axis in stacked.follows)
    indices = tuple(map(aligned, stacked.indices))
    return Gathered(stacked.values, indices, follows, read and aligned(read))
