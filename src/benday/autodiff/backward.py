"""The backward pass over one graph."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from benday import ops
from benday.autodiff.activity import differentiated
from benday.autodiff.shortcuts import shortcut
from benday.autodiff.signatures import gradient_dtype
from benday.autodiff.sums import Gradient, Term, Terms, spread_like, transposed
from benday.errors import UnsupportedError
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import BOOL, is_float
from benday.ops import views
from benday.ops.aliases import VERSION
from benday.ops.elementwise import CAST, converted, to_compute_type
from benday.ops.reductions import sum_to

if TYPE_CHECKING:
    from benday.autodiff.bodies import Bodies

_KEEP_PLACES = (views.IDENTITY, views.STOP_GRADIENT, VERSION, CAST)
"""The gradient of their operand is that of their result."""


def backward_pass(
    graph: Graph,
    seeds: Iterable[tuple[Tensor, Term | None]],
    wrt: Sequence[Tensor],
    bodies: Bodies,
    wide: bool = True,
    forward: Sequence[Op] | None = None,
) -> list[Gradient]:
    """The gradient for each of `wrt`, given those of some results. It leaves dead ops behind.

    It passes over the ops in `forward`, by default all. The gradients of small floats are float32,
    in which they do not underflow. Unless they are `wide`, each is rounded to its tensor's type
    once it is complete.
    """
    forward = list(graph.ops if forward is None else forward)
    active = bodies.activity.spread(forward, dict.fromkeys(wrt, 1))
    totals: dict[Tensor, Gradient] = {}
    kept, lacking = set(wrt), dict[str, None]()

    def add(terms: Iterable[tuple[Tensor, Term | None]]) -> None:
        for tensor, term in terms:
            if term is not None and tensor in active:
                totals.setdefault(tensor, Gradient(tensor)).add(term)

    with graph:
        add(seeds)
        for op in reversed(forward):
            reached = [tensor for tensor in op.outputs if tensor in totals and totals[tensor].terms]
            if not (reached and op.primitive.differentiable and any(map(active.get, op.inputs))):
                continue
            with graph.ir.origin(*op.nodes):
                if not wide:
                    totals.update((x, _rounded(totals[x])) for x in reached if is_float(x.dtype))
                if op.kind is Kind.CONTROL:
                    add(_control_terms(op, totals, active, bodies))
                elif op.primitive.gradient_rule is None:
                    lacking[f"{op.primitive.name} in {', '.join(map(repr, op.nodes))}"] = None
                    add((x, graph.zeros(x.dtype, x.shape)) for x in op.inputs)
                else:
                    total = totals[op.result]
                    add(
                        _passed_on(op, total)
                        or shortcut(op, total.full(), kept)
                        or _terms(op, total)
                    )
    if lacking:
        raise UnsupportedError(
            f"there is no gradient for {'; '.join(lacking)}",
            hint="train only weights that come after these nodes",
        )
    return [totals.get(tensor) or Gradient(tensor) for tensor in wrt]


def _rounded(total: Gradient) -> Gradient:
    return Gradient(total.like, to_compute_type(ops.cast(total.summed(), total.like.dtype)))


def _control_terms(
    op: Op, totals: Mapping[Tensor, Gradient], active: Container[Tensor], bodies: Bodies
) -> Terms:
    given = {at: totals[x].full() for at, x in enumerate(op.outputs) if x in totals}
    wanted = sum(1 << at for at, x in enumerate(op.inputs) if x in active)
    return bodies.gradients(op, given, wanted)


def _passed_on(op: Op, total: Gradient) -> Terms:
    """Sparse terms stay so through an op that only renames elements."""
    if total.sparse and op.primitive in _KEEP_PLACES:
        return [(x, total) for x in differentiated(op)]
    if total.dense is None and op.primitive is views.TRANSPOSE:
        order = op.attributes["order"]
        back = sorted(range(len(order)), key=order.__getitem__)
        return [(op.inputs[0], transposed(term, back)) for term in total.sparse]
    return []


def _terms(op: Op, total: Gradient) -> Terms:
    rule, result = op.primitive.gradient_rule, op.result
    assert rule is not None
    # Rules see quantized operands as floats, and indices as they are.
    real = {result, *differentiated(op)}
    values = [
        converted(x, gradient_dtype(x)) if x in real and x.dtype != BOOL else to_compute_type(x)
        for x in (result, *op.inputs)
    ]
    if op.kind is not Kind.ELEMENTWISE:
        return list(zip(op.inputs, rule(total.full(), *values, **op.attributes), strict=True))
    terms = rule(total.summed(), *values, **op.attributes)
    return [
        (x, sum_to(spread_like(term, result), x.shape))
        if isinstance(term, Tensor) and x.shape != result.shape
        else (x, term)
        for x, term in zip(op.inputs, terms, strict=True)
    ]
