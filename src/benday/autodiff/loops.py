"""The gradient of Loop: a second loop that undoes the trips, last first.

Where the number of trips has a bound, the forward loop stacks what each trip's backward graph
reads. Otherwise no stack has a size, so the trips are run again in blocks, from checkpoints.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from benday import ops
from benday.autodiff.activity import members, union
from benday.autodiff.called import GradOpInType
from benday.autodiff.signatures import copied_inputs, inputs_like, zero_gradient
from benday.ir.dimensions import Dim, maximum, nominal
from benday.ir.graph import Op, Tensor
from benday.ir.loops import Loop
from benday.ir.types import BOOL, INT64, TensorType
from benday.ops.control import replay
from benday.ops.folding import known_dims

if TYPE_CHECKING:
    from benday.autodiff.bodies import Bodies

_LARGEST_STACK_BYTES = 1 << 28
"""Past this, a trip count is more likely an exporter's "for ever" than a plan."""
_BLOCK_BYTES = 1 << 24
_SHORTEST_BLOCK, _LONGEST_BLOCK = 8, 256

Values = list[Tensor]
Undo = Callable[[Values, Tensor, Tensor, Values], Values]
"""(carried values at the first trip, that trip, a number of trips, gradients after them) gives the
gradients before them."""


def loop_gradients(op: Op, given: dict[int, Tensor], wrt: int, bodies: Bodies) -> dict[int, Tensor]:
    return _Reversal(op, given, wrt, bodies).gradients()


class _Reversal:
    """Builds the backward loop of one Loop, from the gradients `given` for its results."""

    def __init__(self, op: Op, given: dict[int, Tensor], wrt: int, bodies: Bodies) -> None:
        ((body, positions),) = op.calls
        assert positions == tuple(range(len(op.inputs)))
        self.op, self.given = op, given
        self.graph = op.outputs[0].graph
        self.carried, self.start = Loop(op).carried, Loop(op).initial
        self.operands = list(op.inputs)
        self.body = bodies.closed(body)

        # A carried value needs a gradient if it lies on a path from `wrt` to a given result.
        masks = bodies.activity.of_loop(op)
        wrt |= sum(4 << at for at in range(self.carried) if masks[at] & wrt)
        wrt &= union(masks[at] for at in given)
        self.inputs = members(wrt)
        """The body's inputs whose gradients the backward loop carries."""
        results = [at - 2 for at in self.inputs if at < 2 + self.carried]
        results += [at for at in given if at >= self.carried]
        self.helper = bodies.helper(op, wrt, results)
        self.mappers = self.helper.grad_input_info(0)
        self.varying = [
            mapper
            for mapper in self.mappers
            if mapper.source is GradOpInType.Out
            or (mapper.source is GradOpInType.In and 2 <= mapper.forward_index < 2 + self.carried)
        ]
        """The forward values that differ from trip to trip."""

    def gradients(self) -> dict[int, Tensor]:
        last = []
        for at in self.inputs:
            seed = self.given.get(at - 2) if at < 2 + self.carried else None
            last.append(seed or zero_gradient(self.graph, self.operands[at]))
        length = self._bound()
        if length is None:
            first = self._from_checkpoints(last)
        elif length == 0:
            first = last
        else:
            ran, *stacks = self._stack_in_forward_loop(length)
            zero = self.graph.constant(0, INT64)
            first = self._undo(stacks, zero, ops.reduce_sum(ran), length, last)
        return dict(zip(self.inputs, first, strict=True))

    def _bound(self) -> Dim | None:
        if len(self.op.outputs) > self.carried:
            length: Dim = self.op.attributes["length"]
            return length
        trips = known_dims(self.operands[0])
        if trips is None or nominal(trips.item()) * self._trip_bytes() > _LARGEST_STACK_BYTES:
            return None
        return maximum(trips.item(), 0)

    def _trip_bytes(self) -> int:
        return INT64.itemsize + sum(nominal(x.size) * x.dtype.itemsize for x in self.start)

    def _kept(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Values:
        """The `varying` values of one trip, among the body's inputs and outputs."""
        return [
            inputs[x.forward_index] if x.source is GradOpInType.In else outputs[1 + x.forward_index]
            for x in self.varying
        ]

    def _stack_in_forward_loop(self, length: Dim) -> Values:
        """Give the forward op more results: a 1 for each trip that ran, and the kept values."""
        with self.graph.ir.create_graph(f"{self.body.name}.stacking") as body:
            inputs = copied_inputs(body, self.body)
            mapped = replay(self.body, body, inputs)
            outputs = [mapped[tensor] for tensor in self.body.outputs]
            rows = [body.constant(1, INT64), *self._kept(inputs, outputs)]
            body.outputs = outputs + rows
        stacks = [Tensor(self.graph, TensorType(x.dtype, (length, *x.shape))) for x in rows]
        for stack in stacks:
            stack.producer = self.op
        self.op.outputs += stacks
        self.op.attributes = {**self.op.attributes, "graphs": (body,), "length": length}
        return stacks

    def _repeat(
        self,
        name: str,
        step: Callable[[Tensor, Values], Values],
        carried: Values,
        count: Tensor,
        length: Dim | None = None,
    ) -> Values:
        """A loop of `count` trips, which is at most `length`, over (trip, carried)."""
        with self.graph.ir.create_graph(f"{self.body.name}.{name}") as body:
            trip, going = body.input(None, INT64, ()), body.input(None, BOOL, ())
            results = step(trip, inputs_like(body, carried))
            body.outputs = [going if length is None else trip + 1 < count, *results]
        if length is None:
            return list(ops.loop(body, carried, count))
        # With the bound as its trip count, this loop's own gradient can stack too.
        return list(ops.loop(body, carried, length, count > 0))

    def _trip(self, trip: Tensor, state: Values) -> tuple[Values, Values]:
        """The body's inputs and outputs for one trip."""
        going = self.graph.constant(True)
        inputs = [trip, going, *state, *self.operands[2 + self.carried :]]
        return inputs, list(ops.call(self.body, *inputs))

    def _undo(
        self, stacks: Values, first: Tensor, count: Tensor, length: Dim, after: Values
    ) -> Values:
        """Undo `count` trips from `first` on, whose kept values are the rows of `stacks`."""

        def step(turn: Tensor, gradients: Values) -> Values:
            row = count - 1 - turn
            totals = dict(zip(self.inputs, gradients, strict=True))
            kept = dict(zip(self.varying, stacks, strict=True))
            steady = [first + row, self.graph.constant(True), *self.operands[2:]]
            operands = []
            for mapper in self.mappers:
                at = mapper.forward_index
                if mapper in kept:
                    operands.append(ops.take(kept[mapper], row, checked=False))
                elif mapper.source is GradOpInType.In:
                    operands.append(steady[at])
                elif at < self.carried:
                    operands.append(totals[2 + at])
                else:
                    operands.append(ops.take(self.given[at], first + row, checked=False))
            results = ops.call(self.helper.bwd_graph(0), *operands)
            mapping = self.helper.grad_output_to_forward_input(0)
            terms = {at: results[index] for index, at in mapping.items()}
            return [
                totals[at] + terms[at] if at >= 2 + self.carried else terms[at]
                for at in self.inputs
            ]

        return self._repeat("backward", step, after, count, length)

    def _advance(self, state: Values, first: Tensor, count: Tensor) -> Values:
        def step(trip: Tensor, state: Values) -> Values:
            return self._trip(first + trip, state)[1][1 : 1 + self.carried]

        return self._repeat("again", step, state, count) if state else []

    def _count_trips(self) -> Tensor:
        with self.graph.ir.create_graph(f"{self.body.name}.counting") as body:
            trip, _, _ = (body.input(None, dtype, ()) for dtype in (INT64, BOOL, INT64))
            outputs = self._trip(trip, inputs_like(body, self.start))[1]
            body.outputs = [outputs[0], trip + 1, *outputs[1 : 1 + self.carried]]
        return ops.loop(body, [self.graph.constant(0, INT64), *self.start], *self.operands[:2])[0]

    def _from_checkpoints(self, last: Values) -> Values:
        """With two stacks of `block` rows, the time is linear for up to block² trips."""
        block = min(max(_BLOCK_BYTES // self._trip_bytes(), _SHORTEST_BLOCK), _LONGEST_BLOCK)

        def undo_block(state: Values, first: Tensor, count: Tensor, after: Values) -> Values:
            def step(trip: Tensor, state: Values) -> Values:
                inputs, outputs = self._trip(first + trip, state)
                return outputs[1 : 1 + self.carried] + self._kept(inputs, outputs)

            stacks = self._repeat("block", step, state, count, block)[self.carried :]
            return self._undo(stacks, first, count, block, after)

        def undo_blocks(state: Values, first: Tensor, count: Tensor, after: Values) -> Values:
            def step(index: Tensor, state: Values) -> Values:
                # The last block's end is never needed.
                trips = ops.where((index + 1) * block < count, index * 0 + block, 0)
                return self._advance(state, first + index * block, trips) + state

            blocks = (count + (block - 1)) / block
            checkpoints = self._repeat("checkpoints", step, state, blocks, block)[self.carried :]

            def restore(index: Tensor) -> Values:
                return [ops.take(stack, index, checked=False) for stack in checkpoints]

            return self._in_parts(undo_block, restore, first, count, block, after)

        def rerun(index: Tensor) -> Values:
            return self._advance(self.start, zero, index * block**2)

        zero = self.graph.constant(0, INT64)
        return self._in_parts(undo_blocks, rerun, zero, self._count_trips(), block**2, last)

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
