"""Attention as exporters spell it out, where its keys and values lie in a cache."""

from __future__ import annotations

from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.types import FLOAT32
from benday.ops.attention import HIDDEN, attend_in_place, visible_span
from benday.ops.elementwise import CAST
from benday.ops.products import MATMUL, last_two_swapped
from benday.ops.views import BROADCAST, IDENTITY, RESHAPE, SLICE, TRANSPOSE
from benday.passes.attention_forms import unscaled, weights_of
from benday.passes.rewrites.table import rewrites, transposed


def _changes_only_heads(view: Op) -> bool:
    old, new = view.inputs[0].shape, view.result.shape
    if len(old) < 4 or (old[0], *old[-2:]) != (new[0], *new[-2:]):
        return False
    return view.primitive is not BROADCAST or old[:-3] == new[:-3]


def _held(x: Tensor, *, swapped: bool) -> tuple[Tensor, float] | None:
    """The rows of a cache that `x` is, with its heads repeated, and a factor."""
    scale = 1.0
    while True:
        x, factor = unscaled(x)
        scale *= factor
        op = x.produced_by(CAST, IDENTITY, RESHAPE, BROADCAST, TRANSPOSE)
        if op is None:
            break
        if op.primitive is TRANSPOSE:
            if op.attributes["order"] != last_two_swapped(x.rank):
                return None
            swapped = not swapped
        elif op.primitive is CAST:
            if x.dtype != FLOAT32:
                return None
        elif not _changes_only_heads(op):
            return None
        x = op.inputs[0]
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
