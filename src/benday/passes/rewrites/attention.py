"""Attention as exporters spell it out, where its keys and values lie in a cache."""

from __future__ import annotations

from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import FLOAT32
from benday.ops.attention import HIDDEN, attend_in_place, visible_span
from benday.ops.elementwise import CAST
from benday.ops.products import MATMUL
from benday.ops.views import BROADCAST, IDENTITY, RESHAPE, SLICE, TRANSPOSE
from benday.passes.attention_forms import unscaled, weights_of
from benday.passes.rewrites.table import rewrites, transposed


def _held(x: Tensor, *, swapped: bool) -> tuple[Tensor, float] | None:
    """The rows of a cache that `x` is, with its heads repeated, and a factor."""
    scale = 1.0
    while True:
        x, factor = unscaled(x)
        scale *= factor
        op = x.produced_by(CAST, IDENTITY, RESHAPE, BROADCAST, TRANSPOSE)
        if op is None:
            break
        source = op.inputs[0]
        if op.primitive is TRANSPOSE:
            if op.attributes["order"] != (*range(x.rank - 2), x.rank - 1, x.rank - 2):
                return None
            swapped = not swapped
        elif op.primitive is CAST:
            if x.dtype != FLOAT32:
                return None
        elif (
            source.rank < 4
            or (source.shape[0], *source.shape[-2:])
            != (
                x.shape[0],
                *x.shape[-2:],
            )
            or (op.primitive is BROADCAST and source.shape[:-3] != x.shape[:-3])
        ):
            return None
        x = source
    room = cut.inputs[0] if (cut := x.produced_by(SLICE)) else x
    while room.producer is not None and room.producer.kind is Kind.UPDATE:
        room = room.producer.inputs[0]
    is_cache = room.role == "input" and room.name in room.graph.updates
    return (x, scale) if is_cache and x.rank == 4 and not swapped else None


@rewrites(MATMUL, changes_rounding=True)
def attend_to_cache(op: Op) -> Tensor | None:
    """The cache is then neither packed nor repeated for the heads that share it."""
    weights, values = op.inputs
    held = (
        _held(values, swapped=False) if op.result.dtype == FLOAT32 and weights.rank == 4 else None
    )
    found = weights_of(weights) if held else None
    if held is None or found is None:
        return None
    scores = found.scores
    keys = _held(scores.product.inputs[1], swapped=True)
    if keys is None or not all(x.filler is None or x.filler < HIDDEN for x in scores.masks):
        return None
    (query, factor), (key, key_factor), value = unscaled(scores.product.inputs[0]), keys, held[0]
    if query.shape[:3] != op.result.shape[:3] or key.shape[:3] != value.shape[:3] or held[1] != 1:
        return None
    if (key.shape[0], key.shape[2]) != (query.shape[0], weights.shape[3]):
        return None
    bias = scores.bias()
    result = attend_in_place(
        query,
        key,
        value,
        *visible_span(bias, key.shape[2]),
        scale=scores.scale * factor * key_factor,
        softcap=scores.softcap,
        bias=bias if scores.masks else None,
        blind_is_zero=found.blind_is_zero,
    )
    return transposed(result, (0, 2, 1, 3))
