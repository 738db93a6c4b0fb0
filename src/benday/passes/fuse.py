"""Group ops into kernels.

Ops join when they share one loop nest and no view lies between them. Every op starts as a group
of its own and tries to merge with the groups that produce its operands.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from benday.ir.dimensions import Shape, nominal
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.strides import apparent_strides, innermost_axis, placement
from benday.ir.types import FLOAT32
from benday.ops.elementwise import CAST
from benday.ops.groups import Form, Group
from benday.ops.prepared import PACKINGS
from benday.ops.products import MATMUL
from benday.ops.views import CONCAT
from benday.options import Options

_MOST_OPS = 96
_LONGEST_SEARCH = 96
_LONGEST_DEQUANTIZATION = 3
"""A Cast, a zero point and a scale."""


@dataclass(eq=False)
class _Node:
    group: Group
    rank: tuple[int, ...]
    """Sorts nodes topologically. No rank is a prefix of another, so one can be subdivided."""
    made: set[Tensor] = field(default_factory=set)
    read: dict[Tensor, None] = field(default_factory=dict)
    loaded: set[Tensor] = field(default_factory=set)
    """Operands that are read at other indices than the loop's own, and so from memory."""


def fuse(
    graph: Graph,
    options: Options,
    widest_heads: int | None = None,
    has_kernel: Callable[[Group], bool] = lambda attention: True,
) -> list[Group]:
    """The graph's groups, in an order in which they can run.

    A back end that has a kernel for attention says how wide a key and a value may be together, and
    which such groups it takes. Their `results` are not known yet.
    """
    fuser = _Fuser()
    for position, op in enumerate(graph.ops):
        fuser.add(op, position, merge=options.fuse and options._in_place(op.nodes))
    fuser.finish()
    outputs = set(graph.outputs_and_updates)
    positions = {op: position for position, op in enumerate(graph.ops)}
    for node in set(fuser.nodes.values()):
        node.group.ops.sort(key=positions.__getitem__)
    for op in graph.ops:
        if widest_heads and op.primitive is MATMUL and options.fuse and options._in_place(op.nodes):
            fuser.chain_attention(op, widest_heads, has_kernel)
    nodes = sorted(set(fuser.nodes.values()), key=lambda node: node.rank)
    for node in nodes:
        group, members = node.group, set(node.group.ops)
        for op in group.ops if group.form is not Form.FREE else ():
            if op.kind is not Kind.VIEW and not node.made.isdisjoint(op.inputs):
                op.inplace = not op.reason
            group.results += [
                tensor
                for tensor in op.outputs
                if len(members) == 1 or tensor in outputs or not members.issuperset(tensor.uses)
            ]
    return [node.group for node in nodes]


def _alone(op: Op) -> Group:
    if op.primitive in PACKINGS or op.kind is Kind.VIEW:
        stored = op.result.strided is not None and op.result.strided.root is op.result
        slotted = op.primitive is CONCAT and all(
            piece.strided is not None and piece.strided.root is op.result for piece in op.inputs
        )
        if op.primitive in PACKINGS or op.inplace or slotted or not stored:
            return Group(Form.FREE, [op])
        return Group(Form.ALONE, [op], op.result.shape)
    if op.kind in (Kind.ELEMENTWISE, Kind.INDEXED):
        return Group(Form.ELEMENTS, [op], op.result.shape)
    if op.kind is Kind.REDUCTION:
        shape = op.inputs[0].shape
        axes = tuple(axis for axis in op.attributes["axes"] if shape[axis] != 1)
        return Group(Form.ROWS, [op], shape, axes)
    if op.kind is Kind.PRODUCT:
        return Group(Form.PRODUCT, [op], op.result.shape)
    return Group(Form.ALONE, [op])


def _widens_bytes(cast: Op) -> bool:
    source = cast.inputs[0].dtype
    return source.kind in "iu" and source.itemsize == 1 and cast.result.dtype == FLOAT32


def _reduced(group: Group) -> Shape:
    return tuple(1 if axis in group.axes else n for axis, n in enumerate(group.shape))


def _leader(first: Group, second: Group) -> Group | None:
    """Of two groups that can share a loop nest, the one whose nest it is."""
    if len(first.ops) + len(second.ops) > _MOST_OPS:
        return None
    if first.form is Form.ELEMENTS:
        first, second = second, first
    if second.form is Form.ELEMENTS and first.form in (Form.ELEMENTS, Form.PRODUCT, Form.ROWS):
        return first if second.shape in (first.shape, _reduced(first)) else None
    rows = first.form is second.form is Form.ROWS
    return first if rows and (first.shape, first.axes) == (second.shape, second.axes) else None


def _is_attention(first: Op, second: Op, widest_heads: int) -> bool:
    """Whether the two products can go over the same few rows at a time."""
    query, weights = first.inputs[0], second.inputs[0]
    return (
        first.result.dtype == FLOAT32
        and first.result.shape == weights.shape
        and second.result.shape[:-1] == weights.shape[:-1]
        and placement(query).strides[-1] == 1
        and nominal(query.shape[-1] + second.result.shape[-1]) <= widest_heads
    )


class _Fuser:
    """Keeps the groups in an order in which they can run, while merges move them about."""

    def __init__(self) -> None:
        self.nodes: dict[Tensor, _Node] = {}
        self._dequantized: dict[Tensor, tuple[Op, int]] = {}
        """For a short chain of ops from bytes to floats: its Cast, and its length so far.

        It joins its reader before its source, so that only the bytes are stored between them.
        """

    def add(self, op: Op, position: int, *, merge: bool) -> None:
        node = _Node(_alone(op), (position,), set(op.outputs), dict.fromkeys(op.inputs))
        if op.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION):
            node.loaded.update(op.inputs)
        self.nodes.update(dict.fromkeys(op.outputs, node))
        if not merge or node.loaded or op.reason:
            return
        chains = [self._dequantized[x] for x in op.inputs if x in self._dequantized]
        varying = [tensor for tensor in op.inputs if tensor.role != "constant"]
        if op.primitive is CAST and _widens_bytes(op):
            self._dequantized[op.result] = op, 1
            return
        self._join_producers(op)
        if op.kind is Kind.ELEMENTWISE and len(varying) == len(chains) == 1:
            ((cast, length),) = chains
            if length < _LONGEST_DEQUANTIZATION:
                self._dequantized[op.result] = cast, length + 1
                return
        # The latest source comes first, as among the op's own operands.
        sources = [cast for cast, _ in chains if cast.inputs[0] in self.nodes]
        for cast in sorted(sources, key=lambda x: self.nodes[x.inputs[0]].rank, reverse=True):
            if self.nodes[cast.result] is self.nodes[op.result]:
                self._join_producers(cast)

    def finish(self) -> None:
        for cast in dict.fromkeys(cast for cast, _ in self._dequantized.values()):
            self._join_producers(cast)

    def _join_producers(self, op: Op) -> None:
        produced = [tensor for tensor in dict.fromkeys(op.inputs) if tensor in self.nodes]
        for tensor in sorted(produced, key=lambda each: self.nodes[each].rank, reverse=True):
            if op.kind is Kind.ELEMENTWISE and tensor.shape == op.result.shape:
                vectors = {innermost_axis(apparent_strides(x)) for x in (tensor, op.result)}
                if len(vectors) > 1:
                    continue
            self._merge(self.nodes[tensor], self.nodes[op.result])

    def chain_attention(
        self, second: Op, widest_heads: int, has_kernel: Callable[[Group], bool]
    ) -> None:
        """Join a MatMul to the row kernel that makes its left operand, and the MatMul before."""
        weights = second.inputs[0]
        rows, last = self.nodes.get(weights), self.nodes[second.result]
        if rows is None or rows.group.form is not Form.ROWS or second.result.dtype != FLOAT32:
            return
        if rows.group.axes != (weights.rank - 1,) or rows.group.shape != weights.shape:
            return
        for head in self._producers(rows):
            first = next((op for op in head.group.ops if op.primitive is MATMUL), None)
            if first is None or head.group.form is not Form.PRODUCT:
                continue
            if not _is_attention(first, second, widest_heads):
                continue
            early, epilogue = head.made | rows.made, [x for x in last.group.ops if x is not second]
            # Whatever else reads the early values must be able to wait for the whole chain.
            readers = {self.nodes[op.result] for tensor in early for op in tensor.uses}
            if not all(node in (head, rows, last) or node.rank > last.rank for node in readers):
                continue
            loaded = [*rows.loaded, second.inputs[1], *(x for op in epilogue for x in op.inputs)]
            # No shape: its results overwrite no operand.
            group = Group(Form.ATTENTION, [*head.group.ops, *rows.group.ops, second, *epilogue])
            if early.isdisjoint(loaded) and has_kernel(group):
                last.group = group
                last.made |= early
                last.read.update({**head.read, **rows.read})
                self.nodes.update(dict.fromkeys(early, last))
                return

    def _producers(self, node: _Node) -> list[_Node]:
        found = (self.nodes.get(tensor) for tensor in node.read)
        return list(dict.fromkeys(each for each in found if each is not None and each is not node))

    def _between(self, early: _Node, late: _Node) -> list[_Node] | None:
        """What `late` needs that now comes after `early`. None if some of it needs `early`."""
        pending = [x for x in self._producers(late) if x.rank > early.rank]
        seen = set(pending)
        for node in pending:
            producers = self._producers(node)
            if early in producers or len(pending) > _LONGEST_SEARCH:
                return None
            fresh = [x for x in producers if x.rank > early.rank and x not in seen]
            seen.update(fresh)
            pending += fresh
        return pending

    def _merge(self, early: _Node, late: _Node) -> None:
        leader = None if early is late else _leader(early.group, late.group)
        if leader is None or not early.made.isdisjoint(late.loaded):
            return
        between = self._between(early, late)
        if between is None:
            return
        if between:
            prefix = early.rank
            for step, node in enumerate([*sorted(between, key=lambda x: x.rank), early]):
                node.rank = (*prefix, step)
        ops = early.group.ops + late.group.ops
        early.group = Group(leader.form, ops, leader.shape, leader.axes)
        early.made |= late.made
        early.read.update(late.read)
        early.loaded |= late.loaded
        self.nodes.update(dict.fromkeys(late.made, early))
