"""The backward pass over one graph."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING

from benday import ops
from benday.autodiff.activity import differentiated
from benday.autodiff.shortcuts import Terms, shortcut
from benday.autodiff.signatures import gradient_dtype, zero_gradient
from benday.errors import UnsupportedError
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import BOOL, DType, is_float
from benday.ops import views
from benday.ops.elementwise import to_compute_type
from benday.ops.indexing import SCATTER
from benday.ops.reductions import sum_to

if TYPE_CHECKING:
    from benday.autodiff.bodies import Bodies


def backward_pass(
    graph: Graph,
    seeds: Iterable[tuple[Tensor, Tensor]],
    wrt: Sequence[Tensor],
    bodies: Bodies,
    wide: bool = True,
) -> list[Tensor]:
    """The gradient for each of `wrt`, given those of some results. It leaves dead ops behind.

    The gradients of small floats are float32, in which they do not underflow. Unless they are
    `wide`, each is rounded to its tensor's type once it is complete.
    """
    forward = list(graph.ops)
    active = bodies.activity.spread(forward, dict.fromkeys(wrt, 1))
    totals, kept = _Totals(), set(wrt)
    lacking: dict[str, None] = {}
    with graph:
        for tensor, seed in seeds:
            if tensor in active:
                totals.add(tensor, seed)
        for op in reversed(forward):
            reached = any(tensor in totals.sums for tensor in op.outputs)
            if not (reached and op.primitive.differentiable and any(map(active.get, op.inputs))):
                continue
            with graph.ir.origin(*op.nodes):
                if not wide:
                    totals.round(op.outputs)
                if op.kind is Kind.CONTROL:
                    terms = _control_terms(op, totals, active, bodies)
                elif op.primitive.gradient_rule is None:
                    lacking[f"{op.primitive.name} in {', '.join(map(repr, op.nodes))}"] = None
                    terms = [(x, graph.zeros(x.dtype, x.shape)) for x in op.inputs]
                else:
                    terms = shortcut(op, totals.full(op.result), kept) or _terms(op, totals)
                for tensor, term in terms:
                    if term is not None and tensor in active:
                        totals.add(tensor, term)
        if lacking:
            raise UnsupportedError(
                f"there is no gradient for {'; '.join(lacking)}",
                hint="train only weights that come after these nodes",
            )
        return [totals.full(tensor) for tensor in wrt]


def _control_terms(op: Op, totals: _Totals, active: Container[Tensor], bodies: Bodies) -> Terms:
    given = {at: totals.full(x) for at, x in enumerate(op.outputs) if x in totals.sums}
    wanted = sum(1 << at for at, x in enumerate(op.inputs) if x in active)
    return [(op.inputs[at], term) for at, term in bodies.gradients(op, given, wanted).items()]


def _terms(op: Op, totals: _Totals) -> Terms:
    rule, result = op.primitive.gradient_rule, op.result
    assert rule is not None
    # Rules see quantized operands as floats, and indices as they are.
    real = {result, *differentiated(op)}
    values = [
        _converted(x, gradient_dtype(x)) if x in real and x.dtype != BOOL else to_compute_type(x)
        for x in (result, *op.inputs)
    ]
    if op.kind is not Kind.ELEMENTWISE:
        terms = rule(totals.full(result), *values, **op.attributes)
        return list(zip(op.inputs, terms, strict=True))
    terms = rule(totals.sums[result], *values, **op.attributes)
    return [
        (x, term if term is None or x.shape == result.shape else _summed(term, result, x))
        for x, term in zip(op.inputs, terms, strict=True)
    ]


def _converted(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else ops.cast(x, dtype)


def _summed(term: Tensor, result: Tensor, operand: Tensor) -> Tensor:
    return sum_to(_shaped(term, result), operand.shape)


def _shaped(gradient: Tensor, tensor: Tensor) -> Tensor:
    return gradient if gradient.shape == tensor.shape else ops.broadcast(gradient, tensor.shape)


class _Totals:
    """The sum so far of each tensor's gradient, in any shape that broadcasts to the tensor's.

    Leaving broadcasts to the readers keeps views out of chains that should be one kernel.
    """

    def __init__(self) -> None:
        self.sums: dict[Tensor, Tensor] = {}

    def add(self, tensor: Tensor, term: Tensor) -> None:
        while spread := term.produced_by(views.BROADCAST):
            term = spread.inputs[0]
        term = _converted(term, gradient_dtype(tensor))
        if tensor in self.sums:
            term = self._plus(tensor, term)
        self.sums[tensor] = term

    def _plus(self, tensor: Tensor, term: Tensor) -> Tensor:
        scattered = term.produced_by(SCATTER)
        if (
            scattered
            and scattered.attributes["reduction"] == "add"
            and _is_zero(scattered.inputs[0])
        ):
            # Adding a few rows to the sum is cheaper than adding a tensor that is mostly zeros.
            _, updates, *indices = scattered.inputs
            return ops.scatter(self.full(tensor), updates, indices, **scattered.attributes)
        return self.sums[tensor] + term

    def round(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor in self.sums and is_float(tensor.dtype):
                self.sums[tensor] = to_compute_type(ops.cast(self.sums[tensor], tensor.dtype))

    def full(self, tensor: Tensor) -> Tensor:
        if tensor not in self.sums:
            return zero_gradient(tensor.graph, tensor)
        return _shaped(self.sums[tensor], tensor)


def _is_zero(tensor: Tensor) -> bool:
    spread = tensor.produced_by(views.BROADCAST)
    source = spread.inputs[0] if spread else tensor
    return source.role == "constant" and source.data is not None and not source.data.read().any()
