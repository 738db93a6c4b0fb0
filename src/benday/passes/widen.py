"""Spell out the meaning of small floats: float32 ops, with a Cast wherever a value is rounded.

No op computes on a small float afterwards, so neither a rewrite nor fusion can change what a reader
sees. Ops that only move elements keep the small type where that loses nothing: a Gather reads its
table as it is stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from benday.ir.constants import SMALL, Unrounded
from benday.ir.editing import prune, visit_ops
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ir.loops import Loop
from benday.ir.primitive import Kind
from benday.ir.types import FLOAT32, DType, TensorType, is_half, is_small_float
from benday.ops.apply import apply_in
from benday.ops.control import LOOP, reapply
from benday.ops.elementwise import CAST, COPY
from benday.ops.folding import Folded
from benday.ops.precision import Effect, effect_of, for_float32
from benday.ops.products import CONV, MATMUL
from benday.ops.views import IDENTITY, PAD, RESHAPE, SLICE, TRANSPOSE, sources
from benday.passes.bodies import adopt


def has_small_floats(ir: Ir) -> bool:
    ops = (op for graph in ir.graphs.values() for op in graph.ops)
    return any(map(is_small_float, {x.dtype for op in ops for x in (*op.inputs, *op.outputs)}))


def widen(main: Graph) -> None:
    """Change a private copy of a main graph. Its control ops get graphs of their own."""
    graphs = [main]
    for graph in graphs:
        for op in graph.ops:
            if op.calls:
                adopt(op)
                graphs += [callee for callee, _ in op.calls]
    widener = _Widener([op for graph in graphs for op in graph.ops], main.outputs)
    widener.rewrite(main)
    main.outputs = [widener.stored(tensor) for tensor in main.outputs]
    main.updates = {name: widener.stored(tensor) for name, tensor in main.updates.items()}


def _moves(op: Op) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of a tensor and one that takes its elements. A pair both ways must have one type."""
    if op.kind is not Kind.CONTROL:
        if effect_of(op.primitive, op.attributes) is Effect.MOVES:
            yield from ((source, op.result) for source in sources(op))
        return
    receivers: dict[int, Tensor] = {}
    for graph, positions in op.calls:
        for inner, position in zip(graph.inputs, positions, strict=True):
            other = receivers.setdefault(position, inner)
            yield from ((op.inputs[position], inner), (inner, other), (other, inner))
        yield from zip(graph.outputs[op.primitive is LOOP :], op.outputs, strict=True)
    if op.primitive is LOOP:
        for inner, result in zip(Loop(op).current, Loop(op).final, strict=True):
            yield from ((inner, result), (result, inner))


def _reached(starts: Iterable[Tensor], edges: Mapping[Tensor, list[Tensor]]) -> set[Tensor]:
    reached = set(starts)
    pending = list(reached)
    for tensor in pending:
        fresh = set(edges.get(tensor, ())) - reached
        reached |= fresh
        pending += fresh
    return reached


def _to_widen(ops: list[Op], outputs: list[Tensor]) -> set[Tensor]:
    """Small floats that are computed, and those that carry one to a reader of all its bits."""
    onward, back = defaultdict[Tensor, list[Tensor]](list), defaultdict[Tensor, list[Tensor]](list)
    tensors, computed, read = set(outputs), set[Tensor](), set[Tensor]()
    for op in ops:
        tensors.update(op.inputs, *(graph.outputs for graph, _ in op.calls))
        for source, receiver in _moves(op):
            if is_small_float(source.dtype):
                onward[source].append(receiver)
                back[receiver].append(source)
        effect = None if op.calls else effect_of(op.primitive, op.attributes)
        if effect is Effect.COMPUTES and is_small_float(op.result.dtype):
            computed.add(op.result)
        if effect in (Effect.COMPUTES, Effect.ROUNDS):
            read.update(op.inputs)
    computed.update(tensor for tensor in tensors if isinstance(tensor.data, Unrounded))
    return computed | (_reached(computed, onward) & _reached(read, back))


class _Widener:
    """Retypes tensors as float32, and adds a Cast wherever a reader needs the declared type."""

    def __init__(self, ops: list[Op], outputs: list[Tensor]) -> None:
        self._declared = {tensor: tensor.dtype for tensor in _to_widen(ops, outputs)}
        self._converted: dict[tuple[Tensor, DType], Tensor] = {}
        for tensor in self._declared:
            tensor.dtype = FLOAT32
            if isinstance(tensor.data, Unrounded):
                tensor.data = tensor.data.wide

    def stored(self, tensor: Tensor) -> Tensor:
        """The tensor in its declared type, which also takes its name."""
        with tensor.graph.ir.origin(*(tensor.producer.nodes if tensor.producer else ())):
            result = self._as(tensor, self._declared.get(tensor, tensor.dtype))
        if result is not tensor and tensor.graph.ir.trace:
            tensor.graph.ir.trace.roundings[tensor] = result
        if result is not tensor and tensor.graph.names.get(tensor.name) is tensor:
            tensor.graph.names[tensor.name] = result
            tensor.name, result.name = result.name, tensor.name
        return result

    def _as(self, tensor: Tensor, dtype: DType) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        if (tensor, dtype) not in self._converted:
            (cast,) = apply_in(tensor.graph, CAST, [tensor], {"dtype": dtype})
            self._converted[tensor, dtype] = cast
        return self._converted[tensor, dtype]

    def _is_small(self, tensor: Tensor) -> bool:
        return tensor in self._declared or is_small_float(tensor.dtype)

    def rewrite(self, graph: Graph) -> None:
        visit_ops(graph, lambda op: self._rewrite_control(op) if op.calls else self._rewrite_op(op))

    def _rewrite_control(self, op: Op) -> None:
        for graph, positions in op.calls:
            for inner, position in zip(graph.inputs, positions, strict=True):
                op.inputs[position] = self._as(op.inputs[position], inner.dtype)
            self.rewrite(graph)
            first = int(op.primitive is LOOP)
            pairs = zip(graph.outputs[first:], op.outputs, strict=True)
            graph.outputs[first:] = [self._as(inner, result.dtype) for inner, result in pairs]

    def _rewrite_op(self, op: Op) -> None:
        effect, result = effect_of(op.primitive, op.attributes), op.result
        for position, tensor in enumerate(sources(op)):
            if not self._is_small(tensor) or op.primitive is CAST:
                continue
            if effect is Effect.STORES:
                op.inputs[position] = self._as(tensor, self._declared.get(tensor, tensor.dtype))
            else:
                dtype = result.dtype if effect is Effect.MOVES else FLOAT32
                op.inputs[position] = self._as(tensor, dtype)
        if result in self._declared:
            op.attributes = for_float32(op.attributes)
        if op.primitive is CAST and op.inputs[0].dtype == result.dtype:
            op.primitive, op.attributes = IDENTITY, {}
        if op.primitive is PAD and self._is_small(result):
            # A kernel that reads through the Pad takes the number as it stands.
            with np.errstate(over="ignore"):
                value = np.array(op.attributes["value"], np.float64)
                value = value.astype(self._declared.get(result, result.dtype))
            op.attributes = {**op.attributes, "value": float(value)}


def read_halves_as_stored(ir: Ir) -> None:
    """Kernels widen what they load, so a weight in half precision needs no float32 copy.

    This leaves ops with operands of two types, so it must follow all rewrites.
    """
    for graph in ir.graph_schedule():
        visit_ops(graph, _read_halves)
        prune(graph)


def _read_halves(op: Op) -> None:
    if op.primitive in (MATMUL, CONV):
        if half := _before_widening(op.inputs[1]):
            op.replace_input(1, half)
    elif op.kind is Kind.ELEMENTWISE and op.primitive is not COPY and op.result.dtype == FLOAT32:
        for position, tensor in enumerate(op.inputs):
            if half := _widened_constant(tensor):
                op.replace_input(position, half)


def _before_widening(tensor: Tensor) -> Tensor | None:
    """For a view of a widened tensor, such as a gradient reads: that view in half precision."""
    views = []
    while view := tensor.produced_by(RESHAPE, SLICE, TRANSPOSE):
        views.append(view)
        tensor = view.inputs[0]
    cast = tensor.produced_by(CAST)
    if cast is None or tensor.dtype != FLOAT32 or not is_half(cast.inputs[0].dtype):
        return None
    half = cast.inputs[0]
    for view in reversed(views):
        (half,) = reapply(view, half.graph, [half])
    return half


def _widened_constant(tensor: Tensor) -> Tensor | None:
    """The large constant in half precision that this one was cast from."""
    origin = tensor.data.read if tensor.data else None
    if not isinstance(origin, Folded) or origin.op is not CAST or int(tensor.size) <= SMALL:
        return None
    if tensor.dtype != FLOAT32 or not is_half(origin.dtypes[0]):
        return None
    return tensor.graph.stored(TensorType(origin.dtypes[0], tensor.shape), origin.data[0])
