"""The reverse sweep over one graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from benday import ops
from benday.autodiff.shortcuts import shortcut
from benday.errors import UnsupportedError
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import Kind
from benday.ops import views
from benday.ops.indexing import SCATTER
from benday.ops.reductions import sum_to

if TYPE_CHECKING:
    from benday.autodiff.bodies import Bodies


def sweep(
    graph: Graph, seeds: Iterable[tuple[Tensor, Tensor]], wrt: Sequence[Tensor], bodies: Bodies
) -> list[Tensor]:
    """The gradient for each of `wrt`, given those of some results. It leaves dead ops behind."""
    forward = list(graph.ops)
    active = bodies.activity.spread(forward, dict.fromkeys(wrt, 1))
    totals = _Totals()
    lacking: dict[str, None] = {}
    kept = set(wrt)
    with graph:
        for tensor, seed in seeds:
            totals.add(tensor, seed)
        for op in reversed(forward):
            reached = any(tensor in totals.sums for tensor in op.outputs)
            if not (reached and op.primitive.differentiable and any(map(active.get, op.inputs))):
                continue
            with graph.ir.origin(*op.nodes):
                terms: Iterable[tuple[Tensor, Tensor | None]]
                if op.kind is Kind.CONTROL:
                    given = {
                        at: totals.full(x) for at, x in enumerate(op.outputs) if x in totals.sums
                    }
                    wanted = sum(1 << at for at, x in enumerate(op.inputs) if x in active)
                    found = bodies.gradients(op, given, wanted)
                    terms = [(op.inputs[at], gradient) for at, gradient in found.items()]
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


def _terms(op: Op, totals: _Totals) -> list[tuple[Tensor, Tensor | None]]:
    rule, result = op.primitive.gradient_rule, op.result
    assert rule is not None
    if op.kind is not Kind.ELEMENTWISE:
        terms = rule(totals.full(result), result, *op.inputs, **op.attributes)
        return list(zip(op.inputs, terms, strict=True))
    terms = rule(totals.sums[result], result, *op.inputs, **op.attributes)
    return [
        (x, term if term is None or x.shape == result.shape else _summed(term, result, x))
        for x, term in zip(op.inputs, terms, strict=True)
    ]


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

    def full(self, tensor: Tensor) -> Tensor:
        if tensor not in self.sums:
            return tensor.graph.zeros(tensor.dtype, tensor.shape)
        return _shaped(self.sums[tensor], tensor)


def _is_zero(tensor: Tensor) -> bool:
    spread = tensor.produced_by(views.BROADCAST)
    source = spread.inputs[0] if spread else tensor
    return source.role == "constant" and source.data is not None and not source.data.read().any()
