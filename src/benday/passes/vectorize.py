"""Computing a value of a Loop's body for all trips at once, outside the loop.

The result has a leading axis of trips. This needs a loop whose sizes decide its number of trips.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence

from benday.ir.dimensions import Dim, nominal, terms_of
from benday.ir.graph import Op, Tensor
from benday.ir.loops import Loop
from benday.ir.primitive import Kind
from benday.ir.types import LARGEST_RANK, TensorType
from benday.ops import views
from benday.ops.apply import apply
from benday.ops.folding import may_fail
from benday.ops.indexing import GATHER, iota
from benday.ops.products import MATMUL
from benday.passes.copying import copy_ops
from benday.passes.rewrites.table import padded_shape, reshaped, spread

_GROWTH = 16
"""A new stack may be this many times as large as those that the loop reads and writes anyway."""
_SMALL_STACK_BYTES = 1 << 24

_PREFIXES: dict[str, Dim] = {"starts": 0, "steps": 1, "low": 0, "interior": 0}
"""What these attributes of views say of an axis that is left as it is."""
_VIEWS = (views.IDENTITY, views.RESHAPE, views.TRANSPOSE, views.SLICE, views.BROADCAST, views.PAD)


def _bytes(tensor: Tensor) -> int:
    return nominal(tensor.size) * tensor.dtype.itemsize


def _rows_read(loop: Loop) -> Iterator[Tensor]:
    """What each trip looks up in a tensor that is the same for all."""
    varying = set(loop.body.inputs[: loop.first_invariant])
    for op in (op for op in loop.body.ops if not varying.isdisjoint(op.inputs)):
        varying.update(op.outputs)
        if op.primitive is GATHER and op.inputs[0] not in varying:
            yield op.result


class Vectorizer:
    """What varies in one Loop, and the ops that compute it in the Loop's own graph."""

    def __init__(self, loop: Loop, count: Dim) -> None:
        self.loop, self.count, self.graph = loop, count, loop.op.result.graph
        self.varying = set(loop.body.inputs[: loop.first_invariant])
        rows = [*loop.rows, *_rows_read(loop)]
        self._allowance = 0 if self.graph.ir.frugal else _GROWTH * sum(map(_bytes, rows))
        if isinstance(count, int) and not self.graph.ir.frugal:
            self._allowance = max(self._allowance, _SMALL_STACK_BYTES // count)
        self._open_sizes = [Counter(), *(Counter(m) for x in rows for m in terms_of(x.size))]
        self.stateless: set[Op] = set()
        """The varying ops that follow from the trip's number alone, and can be vectorized."""
        self._stateful = self.varying - {loop.trip}
        for op in loop.body.ops:
            pinned = op.calls or op.primitive is views.AFTER
            fails = may_fail(op.primitive, op.attributes) and self.varying.isdisjoint(op.inputs)
            if not (pinned or fails) and self.varying.isdisjoint(op.inputs):
                continue
            self.varying.update(op.outputs)
            if not fails and self._stateful.isdisjoint(op.inputs) and self.accepts(op):
                self.stateless.add(op)
            else:
                self._stateful.update(op.outputs)

        stacked = map(views.without_identities, loop.rows)
        self.stacks = {row: self._stack_for(row) for row in stacked}
        """For each row that the loop has, or has been asked for: a stack with no producer yet."""

    def is_stateless(self, tensor: Tensor) -> bool:
        return tensor in self.varying and tensor not in self._stateful

    def can_stack(self, tensor: Tensor) -> bool:
        """Whether its values of all trips take no more memory than the job calls for."""
        # A nominal size says nothing of a symbol that no row has, which may be in the millions.
        terms = map(Counter, terms_of(tensor.size))
        bounded = all(any(term <= sizes for sizes in self._open_sizes) for term in terms)
        return bounded and _bytes(tensor) <= self._allowance

    def accepts(self, op: Op) -> bool:
        known = op.kind in (Kind.ELEMENTWISE, Kind.REDUCTION) or op.primitive in _VIEWS
        known |= op.primitive in (views.CONCAT, GATHER, MATMUL)
        return known and op.result.rank < LARGEST_RANK and self.can_stack(op.result)

    def _stack_for(self, row: Tensor) -> Tensor:
        return Tensor(self.graph, TensorType(row.dtype, (self.count, *row.shape)))

    def __call__(self, wanted: Sequence[Tensor], moved: Container[Op] = ()) -> list[Tensor]:
        """Vectorize the stateless ops and those in `moved`. Any other value comes from a stack."""
        needed, ops = dict.fromkeys(wanted), []
        for op in reversed(self.loop.body.ops):
            if op.result in needed and (op in self.stateless or op in moved):
                needed.update(dict.fromkeys(op.inputs))
                ops.append(op)
        fixed = [tensor for tensor in needed if tensor not in self.varying]
        outer = dict(zip(self.loop.body.inputs, self.loop.op.inputs, strict=True))
        values = dict(zip(fixed, copy_ops(self.loop.body, self.graph, outer, fixed)))
        if self.loop.trip in needed:
            values[self.loop.trip] = iota(self.graph, self.count)
        made = {op.result for op in ops}
        for tensor in (x for x in needed if x not in values and x not in made):
            values[tensor] = self.stacks.setdefault(tensor, self._stack_for(tensor))
        for op in reversed(ops):
            with self.graph.ir.origin(*op.nodes):
                values[op.result] = self._vectorized(op, [values[x] for x in op.inputs])
        return [self._for_each_trip(tensor, values[tensor]) for tensor in wanted]

    def _for_each_trip(self, tensor: Tensor, value: Tensor) -> Tensor:
        return spread(value, (self.count, *tensor.shape))

    def _vectorized(self, op: Op, operands: list[Tensor]) -> Tensor:
        given, pairs = dict(op.attributes), list(zip(op.inputs, operands, strict=True))
        first_varies = op.inputs[0] in self.varying
        if op.primitive is views.CONCAT:
            operands = [self._for_each_trip(*pair) for pair in pairs]
        elif op.kind is not Kind.VIEW or op.primitive is views.BROADCAST:
            # Broadcasting aligns the last axes, so a varying operand needs the result's rank.
            for at, (x, value) in enumerate(pairs):
                if x in self.varying and (at or op.primitive is not GATHER):
                    operands[at] = reshaped(value, (self.count, *padded_shape(x, op.result.rank)))
        for name, value in op.attributes.items():
            if name in _PREFIXES:
                given[name] = (_PREFIXES[name], *value)
            elif name == "shape":
                given[name] = (self.count, *value)
            elif name == "axis":
                given[name] = value + 1
            elif name in ("axes", "order", "follows"):
                later = (None if axis is None else axis + 1 for axis in value)
                given[name] = (*[0] * (first_varies and name != "axes"), *later)
        return apply(op.primitive, *operands, **given)
