"""Before differentiation: spelled-out attention becomes an op whose gradient stores no scores."""

from __future__ import annotations

from benday.ir.editing import visit_ops
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ops import views
from benday.ops.attention import attend_in_blocks, pays_in_blocks, visible_span
from benday.ops.elementwise import retype
from benday.ops.products import MATMUL, swap_last
from benday.passes.attention_forms import weights_of


def block_attention(ir: Ir) -> None:
    """The second product becomes an Identity, so every name still finds its tensor."""
    folding, ir.folding = ir.folding, True
    for graph in ir.graph_schedule():
        visit_ops(graph, _visit)
    ir.folding = folding


def _visit(op: Op) -> None:
    if op.primitive is MATMUL and (result := _in_blocks(op, op.result.graph)):
        op.inputs.pop().uses.remove(op)
        op.replace_input(0, result)
        op.primitive = views.IDENTITY


def _in_blocks(op: Op, graph: Graph) -> Tensor | None:
    weights, values = op.inputs
    found = weights_of(weights) if weights.rank in (3, 4) else None
    if found is None or _returns_any(graph, found.scores.product.result, op):
        return None
    scores = found.scores
    query, keys = scores.product.inputs
    if not query.rank == keys.rank == values.rank == weights.rank:
        return None

    def with_heads(x: Tensor) -> Tensor:
        """With three axes, the first holds the batch and the heads."""
        return x if weights.rank == 4 else views.reshape(x, (x.shape[-3], 1, *x.shape[-2:]))

    query, key, value = map(with_heads, (query, swap_last(keys), values))
    batch, heads = query.shape[:2]
    fits = key.shape[:2] == value.shape[:2] in ((batch, heads), (batch, 1))
    if not (
        fits and scores.product.result.shape == weights.shape and pays_in_blocks(query, key, value)
    ):
        return None
    bias, kept = with_heads(scores.bias()), scores.kept()
    result = attend_in_blocks(
        query,
        key,
        value,
        *visible_span(bias, key.shape[2]),
        scale=scores.scale,
        softcap=scores.softcap,
        bias=bias if scores.masks else None,
        kept=kept and with_heads(views.broadcast(kept, weights.shape)),
        blind_is_zero=found.blind_is_zero,
    )
    return retype(views.reshape(views.move_axis(result, 1, 2), op.result.shape), op.result.dtype)


def _returns_any(graph: Graph, scores: Tensor, last: Op) -> bool:
    """A gradient may be asked for a tensor that is returned, so none of those is passed by."""
    pending, seen = [scores], {scores}
    for tensor in pending:
        fresh = {x for op in tensor.uses if op is not last for x in op.outputs} - seen
        pending += [x for x in fresh if x.shape[:-1] == scores.shape[:-1]]
        seen |= fresh
    return not seen.isdisjoint(graph.outputs)
