"""Moving reshapes and transposes out from between ops that could be one kernel.

A view is lifted to the leaves of the expression above it if that separates no ops there. Failing
that it sinks below the op that reads it. Neither adds a separation, so the two cannot take turns.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from benday.ir.dimensions import Dim, Shape
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ops.products import MATMUL, swap_last
from benday.ops.views import RESHAPE, TRANSPOSE
from benday.passes.rewrites.table import padded_shape, remake, reshaped, rewrites, sole, transposed

_LARGEST_EXPRESSION = 48
_FUSING = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.PRODUCT)

AxisTuple = tuple[int, ...]


def matching_axes(old: Shape, new: Shape) -> list[tuple[AxisTuple, AxisTuple]]:
    """The shortest runs of axes, those of extent 1 aside, with one size in both shapes."""
    sides = [[axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new)]
    starts: dict[Dim, int] = {}
    size: Dim = 1
    for count, axis in enumerate(sides[0], 1):
        size = size * old[axis]
        starts[size] = count
    runs, done, size = [], (0, 0), 1
    for count, axis in enumerate(sides[1], 1):
        size = size * new[axis]
        if count < len(sides[1]) and done[0] < starts.get(size, 0) < len(sides[0]):
            runs.append((tuple(sides[0][done[0] : starts[size]]), tuple(sides[1][done[1] : count])))
            done = starts[size], count
    return [*runs, (tuple(sides[0][done[0] :]), tuple(sides[1][done[1] :]))]


@dataclass
class _Move:
    """A reshape or transpose, as it applies to anything that broadcasts to its source."""

    old: Shape
    new: Shape
    order: AxisTuple | None = None

    def __post_init__(self) -> None:
        if self.order is None:
            self.runs = matching_axes(self.old, self.new)
        else:
            self.runs = [((a,), (b,)) for b, a in enumerate(self.order) if self.old[a] != 1]

    @staticmethod
    def of(view: Op) -> _Move:
        return _Move(view.inputs[0].shape, view.result.shape, view.attributes.get("order"))

    def inverse(self) -> _Move:
        order = self.order and tuple(sorted(range(len(self.order)), key=self.order.__getitem__))
        return _Move(self.new, self.old, order)

    def shape(self, x: Tensor) -> Shape | None:
        """None if `x` repeats along a part of a run."""
        given = padded_shape(x, len(self.old))
        if x.rank > len(self.old) or any(n not in (1, full) for n, full in zip(given, self.old)):
            return None
        result: list[Dim] = [1] * len(self.new)
        for before, after in self.runs:
            present = {given[axis] != 1 for axis in before}
            if len(present) > 1:
                return None
            for axis in after if True in present else ():
                result[axis] = self.new[axis]
        return tuple(result)

    def axes(self, reduced: AxisTuple) -> AxisTuple:
        return tuple(sorted(a for old, new in self.runs if set(old) & set(reduced) for a in new))

    def __call__(self, x: Tensor) -> Tensor:
        if x.size == 1:
            return x if x.rank <= len(self.new) else reshaped(x, ())
        if self.order is not None:
            return transposed(reshaped(x, padded_shape(x, len(self.old))), self.order)
        shape = self.shape(x)
        assert shape is not None
        return x if padded_shape(x, len(shape)) == shape else reshaped(x, shape)

    def undoes(self, x: Tensor) -> bool:
        view = x.produced_by(RESHAPE if self.order is None else TRANSPOSE)
        if view is None or view.inputs[0].shape != self.new:
            return False
        return view.attributes.get("order") == self.inverse().order

    def passes(self, product: Op) -> bool:
        """Whether the product can give the moved result from moved operands."""
        if product.primitive is not MATMUL or product.result.shape != self.old:
            return False
        left, right = product.inputs
        if self.order is not None:
            # A weight's gradient, xᵀ g, transposed back for the weight's own layout.
            return self.order == (1, 0) and left.produced_by(TRANSPOSE) is not None
        if right.rank == 2:
            return len(self.new) >= 2 and self.new[-1] == self.old[-1]
        return self.new[-2:] == self.old[-2:] and left.shape[:-2] == right.shape[:-2]

    def product(self, product: Op) -> Tensor:
        left, right = product.inputs
        if self.order is not None:
            return remake(product, [swap_last(right), swap_last(left)])
        if right.rank > 2:
            right = reshaped(right, (*self.new[:-2], *right.shape[-2:]))
        return remake(product, [reshaped(left, (*self.new[:-1], left.shape[-1])), right])


def _fuses(tensor: Tensor) -> bool:
    return tensor.producer is not None and tensor.producer.kind in _FUSING


def _expression(top: Tensor, move: _Move) -> tuple[list[Op], list[Tensor]] | None:
    """The ops that serve only `top`, readers first, and their leaves, if all can be moved."""
    ops: list[Op] = []
    reads = Counter([top])
    pending = [top] if len(top.uses) == 1 else []
    inner: set[Tensor] = set()
    for tensor in pending:
        op = tensor.producer
        if op is None or op.kind not in _FUSING:
            continue
        if op.kind is Kind.ELEMENTWISE and tensor.shape != move.old and not _follows_reduction(op):
            continue
        if move.shape(tensor) is None or len(ops) == _LARGEST_EXPRESSION:
            return None
        if op.kind is Kind.PRODUCT and not move.passes(op):
            return None
        if op.kind is Kind.REDUCTION and (
            op.inputs[0].shape != move.old or op.attributes.get("first")
        ):
            return None
        ops.append(op)
        inner.add(tensor)
        for operand in op.inputs if op.kind is not Kind.PRODUCT else ():
            reads[operand] += 1
            if reads[operand] == len(operand.uses):
                pending.append(operand)
    leaves = [tensor for tensor in reads if tensor not in inner]
    for leaf in leaves:
        joined = _fuses(leaf) or (_ends_a_kernel(leaf) and not move.undoes(leaf))
        if move.shape(leaf) is None or (joined and (leaf.shape == move.old or _is_statistic(leaf))):
            return None
    return (ops, leaves) if ops else None


def _follows_reduction(op: Op) -> bool:
    return any(map(_is_statistic, op.inputs))


def _is_statistic(tensor: Tensor) -> bool:
    """Whether it is a few element-wise steps from a reduction, as a mean or a deviation is."""
    level = [tensor]
    for _ in range(6):
        ops = dict.fromkeys(x.producer for x in level if x.producer and x.shape == tensor.shape)
        if any(op.kind is Kind.REDUCTION for op in ops):
            return True
        level = [x for op in ops if op.kind is Kind.ELEMENTWISE for x in op.inputs]
    return False


def _feeds_a_kernel(x: Tensor) -> bool:
    """Whether some reader could be one kernel with what computes `x`."""
    return any(
        op.kind is Kind.REDUCTION or (op.kind is Kind.ELEMENTWISE and op.result.shape == x.shape)
        for op in x.uses
    )


@rewrites(RESHAPE, TRANSPOSE)
def lift_views(view: Op) -> Tensor | None:
    """A view moves to the leaves if it separates fusing ops, or if it undoes a view there."""
    top = view.inputs[0]
    if not _fuses(top) or len(top.uses) != 1 or top.size in (0, 1):
        return None
    move = _Move.of(view)
    found = _expression(top, move)
    if found is None:
        return None
    ops, leaves = found
    if not _feeds_a_kernel(view.result) and not any(map(move.undoes, leaves)):
        return None
    moved = {leaf: move(leaf) for leaf in leaves}
    for op in reversed(ops):
        if op.kind is Kind.PRODUCT:
            moved[op.result] = move.product(op)
        elif op.kind is Kind.REDUCTION:
            x = reshaped(moved[op.inputs[0]], move.new)
            moved[op.result] = remake(op, [x], axes=move.axes(op.attributes["axes"]))
        else:
            moved[op.result] = _in_rank(op, [moved[x] for x in op.inputs], move)
    return moved[top]


def _in_rank(op: Op, operands: list[Tensor], move: _Move) -> Tensor:
    """The element-wise op, with a result of the full rank even if no operand has it yet."""
    rank = len(move.new)
    if all(x.rank < rank for x in operands):
        operands = [
            reshaped(x, padded_shape(x, rank)) if x.size != 1 or x is operands[0] else x
            for x in operands
        ]
    return remake(op, operands)


def _ends_a_kernel(operand: Tensor) -> bool:
    """Whether the operand is a chain of views, all unshared, of a result that others could join."""
    for _ in range(4):
        view = sole(operand, RESHAPE, TRANSPOSE)
        if view is None:
            break
        operand = view.inputs[0]
    return _fuses(operand) and len(operand.uses) == 1


@rewrites(Kind.ELEMENTWISE)
def sink_views(op: Op) -> Tensor | None:
    """The op joins the kernel that makes its operand, and the view is taken of its result."""
    for operand in op.inputs:
        view = operand.produced_by(RESHAPE, TRANSPOSE)
        if view is None or operand.shape != op.result.shape or not _ends_a_kernel(operand):
            continue
        if operand.size in (0, 1):
            return None
        back = _Move.of(view).inverse()
        others = [x for x in op.inputs if x is not operand]
        joined = any(_fuses(x) and (len(x.uses) == 1 or _is_statistic(x)) for x in others)
        rivals = any(_ends_a_kernel(x) and not back.undoes(x) for x in others)
        if not joined and not rivals and all(back.shape(x) is not None for x in others):
            operands = [view.inputs[0] if x is operand else back(x) for x in op.inputs]
            return remake(view, [remake(op, operands)])
    return None


@rewrites(RESHAPE)
def transpose_merged_axes(op: Op) -> Tensor | None:
    """Merging axes, transposing and splitting them again is one transpose, which has strides."""
    turn = op.inputs[0].produced_by(TRANSPOSE)
    merge = turn and turn.inputs[0].produced_by(RESHAPE)
    if turn is None or merge is None or op.result.size == 0:
        return None
    x = merge.inputs[0]
    runs = matching_axes(x.shape, merge.result.shape)
    if any(len(after) != 1 for _, after in runs):
        return None
    merged = {after[0]: before for before, after in runs}
    order = [axis for moved in turn.attributes["order"] for axis in merged.get(moved, ())]
    if [x.shape[axis] for axis in order] != [n for n in op.result.shape if n != 1]:
        return None
    units = [axis for axis, n in enumerate(x.shape) if n == 1]
    if x.rank == op.result.rank:
        others, ones = iter(order), iter(units)
        return transposed(x, [next(ones if n == 1 else others) for n in op.result.shape])
    return reshaped(transposed(x, units + order), op.result.shape)
