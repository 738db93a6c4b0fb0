"""Computing forward values again in the backward pass, in place of storing them.

These functions work on a graph whose ops before `first` are the forward pass, and whose later ops
read forward values. `anchor` is the forward pass's last result.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from benday.ir.dimensions import example, nominal
from benday.ir.editing import redirect
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import compute_dtype
from benday.ops import views
from benday.ops.apply import apply_in
from benday.ops.elementwise import COPY, REQUIRE
from benday.ops.host import HOST

_LONGEST_CHAIN = 32
"""Ops in a row. A dropout mask takes more, and is stored as a byte for each element."""
_SMALL_SHARE = 8
"""An operand this many times smaller than the result, such as a row statistic, is simply stored."""
_SHORTEST_SEGMENT = 0.6
"""Of the allowed size. Within that slack a segment starts where the least must be kept."""


def recompute_cheap(graph: Graph, first: int, anchor: Tensor) -> None:
    """Recompute each element-wise result that follows from what is stored anyway."""
    forward, backward = graph.ops[:first], graph.ops[first:]
    read = _owners(tensor for op in backward for tensor in views.sources(op))
    dense = _owners(
        tensor
        for op in backward
        if op.kind not in (Kind.ELEMENTWISE, Kind.VIEW, Kind.REDUCTION)
        for tensor in op.inputs
    )
    fixed = _fixed(forward)
    operands = {
        op: [
            x
            for x in views.sources(op)
            if x.producer and x not in fixed and not _is_small(x, op.result)
        ]
        for op in forward
        if _is_cheap(op) and op.result not in dense and op.result not in fixed
    }
    read |= _worth_storing(forward, operands, read)
    # For a value that costs no further storage: how many ops compute it from stored ones.
    depths: dict[Tensor, int] = {}
    dropped = set()
    for op in forward:
        if op in operands:
            depth = 1 + max((depths.get(x, _LONGEST_CHAIN) for x in operands[op]), default=0)
            if depth <= _LONGEST_CHAIN:
                depths[op.result] = depth
                dropped.add(op)
                continue
        depths.update({tensor: 0 for tensor in op.outputs if tensor in read})
    _rewrite(graph, first, anchor, dropped, lambda op: op.kind is Kind.ELEMENTWISE)


def _is_small(operand: Tensor, result: Tensor) -> bool:
    return nominal(operand.size) <= nominal(result.size) // _SMALL_SHARE


def _worth_storing(
    forward: Sequence[Op], operands: Mapping[Op, Sequence[Tensor]], read: set[Tensor]
) -> set[Tensor]:
    """Unread values that are smaller than the read ones that follow from each alone.

    The backward pass of a GELU reads two multiples of its input, but not the input.
    """
    # The unread values that a value needs. Two stand for any larger number.
    needs: dict[Tensor, list[Tensor]] = {}
    savings: Counter[Tensor] = Counter()
    for op in forward:
        for tensor in op.outputs:
            inherited = (root for x in operands.get(op, ()) for root in needs.get(x, ()))
            roots = list(dict.fromkeys(inherited))[:2] if op in operands else [tensor]
            if tensor not in read:
                needs[tensor] = roots
            elif len(roots) == 1:
                savings[roots[0]] += _nominal_bytes(tensor)
    return {root for root, saved in savings.items() if saved > _nominal_bytes(root)}


def store_slices(graph: Graph, first: int) -> int:
    """Copy a slice that alone would keep a larger result stored. Returns the new `first`.

    Of a joint product for queries, keys and values, only the values may be read again.
    """
    forward, backward = graph.ops[:first], graph.ops[first:]
    readers = defaultdict[Tensor, set[Op]](set)
    reached = list(backward)
    for op in reached:
        for tensor in views.sources(op):
            if not readers[tensor] and tensor.producer and tensor.producer.kind is Kind.VIEW:
                reached.append(tensor.producer)
            readers[tensor].add(op)

    def keeps_more(piece: Op) -> bool:
        op, whole = piece, piece.inputs[0]
        while (source := whole.producer) and readers[whole] == {op}:
            if source.primitive not in (views.RESHAPE, views.TRANSPOSE):
                is_larger = nominal(whole.size) >= 2 * nominal(piece.result.size)
                return is_larger and source.kind is not Kind.VIEW
            op, whole = source, source.inputs[0]
        return False

    slices = [op.result for op in forward if op.primitive is views.SLICE and keeps_more(op)]
    copies = {x: Tensor(graph, x.type) for x in slices}
    redirect(graph.ops, copies)
    graph.ops = []
    for op in forward:
        graph.ops.append(op)
        graph.ops += (Op(COPY, [x], [copies[x]], {}, op.nodes) for x in op.outputs if x in copies)
    graph.ops += backward
    return first + len(copies)


def stored_bytes(graph: Graph, first: int) -> list[int]:
    """For each forward op, the size of its results that the backward pass reads."""
    read = _owners(tensor for op in graph.ops[first:] for tensor in views.sources(op))
    return [sum(_bytes(x) for x in op.outputs if x in read) for op in graph.ops[:first]]


def recompute_segments(graph: Graph, first: int, anchor: Tensor, segment_bytes: int) -> None:
    """Cut the forward pass into segments that store about `segment_bytes` each.

    Only what crosses a cut is kept. Each segment but the last runs again when the backward pass
    reaches it.
    """
    forward, stored = graph.ops[:first], stored_bytes(graph, first)
    fixed = _fixed(forward)
    made = {tensor: at for at, op in enumerate(forward) for tensor in op.outputs}
    last_read = {
        tensor: at
        for at, op in enumerate(forward)
        for tensor in _owners(views.sources(op))
        if tensor in made and tensor not in fixed
    }
    changes = [0] * (first + 1)
    for tensor, at in last_read.items():
        changes[made[tensor] + 1] += _bytes(tensor)
        changes[at + 1] -= _bytes(tensor)
    cuts = _cuts(stored, list(itertools.accumulate(changes)), segment_bytes)
    segments = list(itertools.accumulate(at in cuts for at in range(first)))
    kept = {x for x, at in last_read.items() if segments[at] != segments[made[x]]}
    dropped = {
        op
        for op in forward[: max(cuts, default=0)]
        if _can_repeat(op, fixed) and op.result not in kept
    }
    _rewrite(graph, first, anchor, dropped, lambda op: False)


def recompute_nodes(graph: Graph, first: int, anchor: Tensor, nodes: frozenset[str]) -> None:
    """Recompute the ops that came from these nodes of the model."""
    forward = graph.ops[:first]
    fixed = _fixed(forward)
    dropped = {op for op in forward if _can_repeat(op, fixed) and not nodes.isdisjoint(op.nodes)}
    _rewrite(graph, first, anchor, dropped, lambda op: False)


def _can_repeat(op: Op, fixed: set[Tensor]) -> bool:
    always_checked = op.primitive in (REQUIRE, HOST)
    return op.kind is not Kind.CONTROL and not always_checked and op.result not in fixed


def _cuts(stored: Sequence[int], crossing: Sequence[int], segment_bytes: int) -> set[int]:
    """The first op of each segment but the first."""
    cuts: set[int] = set()
    end = len(stored)
    while True:
        start, total, choices = end, 0, []
        while start > 0 and (total == 0 or total + stored[start - 1] <= segment_bytes):
            start -= 1
            total += stored[start]
            if total >= _SHORTEST_SEGMENT * segment_bytes:
                choices.append(start)
        if start == 0:
            return cuts
        end = min(reversed(choices), key=crossing.__getitem__, default=start)
        cuts.add(end)


def _bytes(tensor: Tensor) -> int:
    return example(tensor.size) * compute_dtype(tensor.dtype).itemsize


def _nominal_bytes(tensor: Tensor) -> int:
    return nominal(tensor.size) * compute_dtype(tensor.dtype).itemsize


def _is_cheap(op: Op) -> bool:
    makes_numbers = op.kind is Kind.INDEXED and not op.inputs
    return makes_numbers or (
        op.kind in (Kind.ELEMENTWISE, Kind.VIEW) and op.primitive is not REQUIRE
    )


def _owners(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors whose storage these read, through any views."""
    pending = list(dict.fromkeys(tensors))
    seen, owners = set(pending), set()
    for tensor in pending:
        if tensor.producer is None or tensor.producer.kind is not Kind.VIEW:
            owners.add(tensor)
        else:
            fresh = set(views.sources(tensor.producer)) - seen
            seen |= fresh
            pending += fresh
    return owners


def _fixed(ops: Iterable[Op]) -> set[Tensor]:
    """Views of weights, which take no storage and must stay recognizable to be packed."""
    fixed: set[Tensor] = set()
    for op in ops:
        if op.kind is Kind.VIEW and all(x.data is not None or x in fixed for x in op.inputs):
            fixed.add(op.result)
    return fixed


def _rewrite(
    graph: Graph, first: int, anchor: Tensor, dropped: set[Op], apart: Callable[[Op], bool]
) -> None:
    """Give the backward pass its own copies of the `dropped` ops, each just before its first use.

    Copies, and the backward ops that are `apart`, read stored values through After, so that the
    compiler does not merge them with the forward pass.
    """
    forward, backward = graph.ops[:first], graph.ops[first:]
    order = {op: at for at, op in enumerate(forward)}
    fixed = _fixed(forward)
    copies: dict[Tensor, Tensor] = {}
    delayed: dict[Tensor, Tensor] = {}

    def late(tensor: Tensor) -> Tensor:
        if tensor in copies:
            return copies[tensor]
        if tensor in fixed or not (tensor.role == "input" or tensor.producer in order):
            return tensor
        if tensor not in delayed:
            delayed[tensor] = views.after(tensor, anchor)
        return delayed[tensor]

    def copy_all(tensors: Iterable[Tensor]) -> None:
        pending, missing = list(tensors), set()
        for tensor in pending:
            op = tensor.producer
            if op is not None and op in dropped and op not in missing and tensor not in copies:
                missing.add(op)
                pending += op.inputs
        for op in sorted(missing, key=order.__getitem__):
            # The forward pass has checked the indices, and a second check would hold up updates.
            attributes = op.attributes | ({"checked": False} if "checked" in op.attributes else {})
            with graph.ir.origin(*op.nodes):
                operands = [late(tensor) for tensor in op.inputs]
                copies[op.result] = apply_in(graph, op.primitive, operands, attributes)[0]

    # A view of a dropped value is dropped with it.
    for op in forward:
        if op.kind is Kind.VIEW and any(x.producer in dropped for x in views.sources(op)):
            dropped.add(op)
    graph.ops[first:] = []
    with graph:
        for op in backward:
            copy_all(views.sources(op))
            for position, tensor in enumerate(views.sources(op)):
                new = late(tensor) if apart(op) else copies.get(tensor, tensor)
                if new is not tensor:
                    op.replace_input(position, new)
            graph.ops.append(op)
