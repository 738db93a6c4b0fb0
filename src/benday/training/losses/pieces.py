"""A sum over the rows of a model's logits, in pieces, so that not all of them exist at once.

A Loop makes a piece's logits from the rows of the last product's operand, and takes their terms
and at once their gradient. So nothing is computed twice, and the step's backward pass only scales
what the Loop has found.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TypeAlias

from benday import ops
from benday.autodiff.backward import backward_pass
from benday.autodiff.bodies import Bodies
from benday.ir.dimensions import Dim, ceiling_divide, maximum, product, prove
from benday.ir.editing import prune_tail
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import BOOL, INT64, is_float
from benday.ops.apply import apply
from benday.ops.elementwise import to_compute_type
from benday.ops.products import MATMUL
from benday.ops.views import IDENTITY, RESHAPE, straight_through

Terms: TypeAlias = Callable[[Tensor, Tensor, int], Tensor]

_MANY_CLASSES = 2048
"""With fewer, the logits are no larger than the results of other layers."""
_LOGITS_IN_A_PIECE = 1 << 23
_FEWEST_ROWS = 128
"""Each piece reads all of the product's matrix, which this many rows repay."""
_DEEPEST = 32


def summed(
    terms: Terms, logits: Tensor, labels: Tensor, axis: int, wanted: Collection[Tensor] = ()
) -> Tensor:
    """The sum of `terms(logits, labels, axis)`, whose value for a row depends on no other row.

    The classes lie on `axis`, where `labels` has the extent 1. No tensor in `wanted` is passed by.
    """
    classes = logits.shape[axis]
    if axis % logits.rank == logits.rank - 1 and isinstance(classes, int):
        rows, most = product(logits.shape[:-1]), _LOGITS_IN_A_PIECE // max(classes, 1)
        if classes >= _MANY_CLASSES and not prove(rows, "<=", most := max(most, _FEWEST_ROWS)):
            head = _head(logits, rows, _DEEPEST)
            if head and not any(op.result in wanted for op in head):
                return _Pieces(logits, rows, most).total(terms, head, labels)
    return ops.reduce_sum(terms(to_compute_type(logits), labels, axis))


def _has_rows(tensor: Tensor) -> bool:
    return any(extent != 1 for extent in tensor.shape[:-1])


def _head(tensor: Tensor, rows: Dim, depth: int) -> list[Op] | None:
    """The ops from the last products to `tensor`, in order, if each takes its rows one by one."""
    op = tensor.producer
    if op is None or depth == 0 or product(tensor.shape[:-1]) != rows:
        return None
    if op.primitive is MATMUL:
        left, right = op.inputs
        is_one_matrix = all(extent == 1 for extent in right.shape[:-2])
        return [op] if is_one_matrix and left.shape[:-1] == tensor.shape[:-1] else None
    if op.kind is not Kind.ELEMENTWISE and op.primitive not in (IDENTITY, RESHAPE):
        return None
    found: list[Op] = []
    for operand in filter(_has_rows, dict.fromkeys(op.inputs)):
        # Several operands are followed less far, which bounds the search.
        earlier = _head(operand, rows, (depth - 1) // (2 if found else 1))
        if earlier is None or operand.shape[-1] != tensor.shape[-1]:
            return None
        found += earlier
    return list(dict.fromkeys([*found, op])) if found else None


class _Pieces:
    """The last piece is filled up with copies of the last row, whose terms are left out."""

    def __init__(self, logits: Tensor, rows: Dim, most: int) -> None:
        self.rows, self.count = rows, ceiling_divide(rows, most)
        self.length = ceiling_divide(rows, maximum(self.count, 1))
        self.main, self.body = logits.graph, logits.graph.ir.create_graph("a piece of the loss")
        self.trip = self.body.input(None, INT64, ())
        self.body.input(None, BOOL, ())
        self.cut: dict[Tensor, Tensor] = {}
        """For a tensor with rows, those of a piece."""
        self.whole: dict[Tensor, Tensor] = {}
        """For a tensor that all rows read, what stands for it in the body."""

    def total(self, terms: Terms, head: list[Op], labels: Tensor) -> Tensor:
        with self.body:
            self.places = self.trip * self.length + ops.iota(self.body, self.length)
            own = terms(to_compute_type(self._logits(head)), self._rows_of(labels), 1)
            total = ops.reduce_sum(ops.where(ops.unsqueeze(self.places < self.rows, 1), own, 0))
            whole, cut = (
                {x: inner for x, inner in each.items() if is_float(total.dtype) and _varies(x)}
                for each in (self.whole, self.cut)
            )
            of_whole, of_cut = self._gradients(total, [*whole.values()], [*cut.values()])
            sums = [self.body.input(None, *x.type) + x for x in (total, *of_whole)]
            # A Loop that is known to count its trips would have their products joined into one.
            goes_on = (self.trip + 1) * self.length < self.rows
            self.body.outputs = [goes_on, *sums, *of_cut]
        with self.main:
            zeros = [self.main.zeros(*x.type) for x in sums]
            total, *found = ops.loop(self.body, zeros, self.count)
            for tensor, gradient in zip([*whole, *cut], found, strict=True):
                if tensor in cut:
                    gradient = ops.reshape(gradient, [self.count * self.length, tensor.shape[-1]])
                    gradient = ops.narrow(gradient, 0, 0, self.rows)
                slopes = ops.reshape(gradient, tensor.shape)
                total = straight_through(
                    total, total + ops.reduce_sum(to_compute_type(tensor) * slopes)
                )
        return total

    def _logits(self, head: list[Op]) -> Tensor:
        made: dict[Tensor, Tensor] = {}
        for op in head:
            with self.body.ir.origin(*op.nodes):
                if op.primitive is MATMUL:
                    made[op.result] = self._rows_of(op.inputs[0]) @ self._all_of(op.inputs[1])
                elif op.kind is Kind.VIEW:
                    made[op.result] = made[op.inputs[0]]
                else:
                    operands = (made.get(x) or self._all_of(x) for x in op.inputs)
                    made[op.result] = apply(op.primitive, *operands, **op.attributes)
        return made[head[-1].result]

    def _rows_of(self, tensor: Tensor) -> Tensor:
        if tensor not in self.cut:
            matrix = self._outside(tensor, [self.rows, tensor.shape[-1]])
            places = ops.minimum(self.places, self.rows - 1)
            self.cut[tensor] = ops.take(matrix, places, checked=False)
        return self.cut[tensor]

    def _all_of(self, tensor: Tensor) -> Tensor:
        if tensor not in self.whole:
            self.whole[tensor] = self._outside(tensor, tensor.shape[-2:])
        return self.whole[tensor]

    def _outside(self, tensor: Tensor, shape: Collection[Dim]) -> Tensor:
        """The Loop itself has no gradient to give."""
        with self.main:
            shaped = ops.reshape(tensor, list(shape))
            shaped = ops.stop_gradient(shaped) if _varies(tensor) else shaped
        return self.body.capture(shaped)

    def _gradients(
        self, total: Tensor, whole: list[Tensor], cut: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        first, seed = len(self.body.ops), self.body.constant(1, total.dtype)
        found = backward_pass(self.body, [(total, seed)], [*whole, *cut], Bodies())
        gradients = [each.full() for each in found]
        prune_tail(self.body, first, gradients)
        return gradients[: len(whole)], gradients[len(whole) :]


def _varies(tensor: Tensor) -> bool:
    return is_float(tensor.dtype) and tensor.role != "constant"
