"""ONNX Runtime's own attention operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from benday import ops
from benday.errors import ModelError, ShapeError, UnsupportedError
from benday.ir.dimensions import Dim, guard, pin, prove
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT32
from benday.onnx_io.lowerings.attention import (
    Bound,
    after_past,
    attend,
    band,
    key_positions,
    merge_heads,
    per_batch,
    rotated,
    split_heads,
)
from benday.onnx_io.lowerings.common import check_rank
from benday.onnx_io.lowerings.microsoft import microsoft
from benday.ops.sharing import shared_by_layers


def refuse(**features: object) -> None:
    for name, given in features.items():
        if given:
            raise UnsupportedError(f"{name} is not supported", hint="export the model without it")


def _padding(mask: Tensor, query: Tensor, key: Tensor, filler: float) -> Tensor:
    """What to add to the scores, for each way in which a padding mask can be written."""
    batch, length, keys = query.shape[0], query.shape[2], key.shape[2]
    if mask.rank == 1:
        if not guard(mask.size, ">=", batch):
            raise ShapeError(f"the mask {mask.describe()} needs a length for each of {batch} rows")
        kept = key_positions(key) < per_batch(ops.narrow(mask, 0, 0, batch))
        if guard(mask.size, "==", 2 * batch):
            kept &= key_positions(key) >= per_batch(ops.narrow(mask, 0, batch, batch))
    elif mask.rank == 4:
        kept = ops.slice(mask, [keys - length, 0], [keys, keys], [2, 3]) > 0
    else:
        kept = ops.unsqueeze(mask, [1, 2] if mask.rank == 2 else [1]) > 0
    return ops.where(kept, 0, mask.graph.constant(filler, FLOAT32))


def _causal(query: Tensor, key: Tensor, past: Dim) -> Tensor | Bound:
    """The last query sees every key, even where there are more new keys than queries."""
    (bound,) = band(query, past, -1, 0)
    length = query.shape[2]
    if prove(key.shape[2], "<=", past + length):
        return bound
    is_last = ops.equal(ops.iota(query.graph, length, INT32), length - 1)
    return bound.mask(key) | ops.unsqueeze(is_last, 1)


@microsoft("MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    beams: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    refuse(past_sequence_length=past_length, cache_indirection=beams)
    parts = []
    for part in filter(None, (query, key, value)):
        if part.rank == 5:
            packed = ops.split(part, [1] * pin(part.shape[3]), 3)
            parts += [ops.reshape(x, [*x.shape[:2], x.shape[2] * x.shape[4]]) for x in packed]
        else:
            parts.append(part)
    if len(parts) != 3:
        raise ModelError("it needs a query, a key and a value, packed or apart")
    if bias is not None:
        widths = [x.shape[2] if x.rank == 3 else num_heads * x.shape[3] for x in parts]
        # Keys and values that are already split into heads have had their bias.
        parts = [x + b if x.rank == 3 else x for x, b in zip(parts, ops.split(bias, widths))]
    query, key, value = (split_heads(x, num_heads) if x.rank == 3 else x for x in parts)
    key, value = after_past(past_key, key), after_past(past_value, value)
    masks: list[Tensor | Bound] = [] if score_bias is None else [score_bias]
    if mask is not None:
        masks.append(_padding(mask, query, key, mask_filter_value))
    if unidirectional:
        masks.append(_causal(query, key, 0 if past_key is None else past_key.shape[2]))
    stages = attend(query, key, value, masks, scale or None)
    result = ops.cast(merge_heads(stages.result), query.dtype)
    return result, key, value, ops.cast(stages.masked, query.dtype)


@microsoft("Attention")
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    projected = x @ weights if bias is None else x @ weights + bias
    return attend_to_projection(projected, mask, past, score_bias, **attributes)


def attend_to_projection(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    check_rank(projected, 3, 3)
    query, key, value = ops.split(projected, qkv_hidden_sizes or [projected.shape[2] // 3] * 3, 2)
    pasts = [] if past is None else [ops.squeeze(half, 0) for half in ops.split(past, [1, 1])]
    result, *presents, _ = multi_head_attention(
        query, key, value, None, mask, score_bias, *pasts, **attributes
    )
    if presents[0].shape != presents[1].shape:
        return [result]
    return [result, ops.concat([ops.unsqueeze(present, 0) for present in presents])]


def rotated_at(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    return rotated(x, _rows_at(cos, positions), _rows_at(sin, positions), interleaved)


@shared_by_layers
def _rows_at(table: Tensor, positions: Tensor) -> Tensor:
    return ops.take(table, positions)


@shared_by_layers
def counted_from(starts: Tensor, length: Dim) -> Tensor:
    return ops.reshape(starts, [starts.size, 1]) + ops.iota(starts.graph, length, starts.dtype)


@microsoft("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    check_rank(x, 3, 4)
    check_rank(cos, 2, 2)
    if rotary_embedding_dim:
        cos, sin = (ops.slice(table, [0], [rotary_embedding_dim // 2], [1]) for table in (cos, sin))
    heads = x if x.rank == 4 else split_heads(x, num_heads or pin(x.shape[2] // 2 // cos.shape[1]))
    if positions.rank < 2:
        positions = counted_from(positions, heads.shape[2])
    result = rotated_at(heads, positions, cos, sin, interleaved)
    return result if x.rank == 4 else merge_heads(result)
