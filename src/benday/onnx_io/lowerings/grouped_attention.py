"""GroupQueryAttention, with its cache in each of the forms that it may have."""

from __future__ import annotations

from benday import ops
from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import Dim, guard, maximum, minimum, pin
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT32
from benday.onnx_io.lowerings.attention import (
    Bound,
    attend,
    band,
    check_heads,
    held_rows,
    merge_heads,
    per_batch,
    split_heads,
)
from benday.onnx_io.lowerings.common import check_broadcast, check_rank, check_shape, one_size
from benday.onnx_io.lowerings.microsoft import microsoft, simplified_normalization
from benday.onnx_io.lowerings.microsoft_attention import counted_from, refuse, rotated_at
from benday.ops.attention import attend_in_place
from benday.ops.caches import cache_of
from benday.ops.elementwise import converted, to_compute_type
from benday.ops.sharing import shared_by_layers


@shared_by_layers
def _new_rows(last: Tensor, counts: Tensor | None, length: Dim, capacity: Dim) -> list[Tensor]:
    """For each entry of the batch, where its new tokens start and end."""
    ends = per_batch(last) + 1
    ends = ops.require(ends, (ends >= 0) & (ends <= capacity), "seqlens_k is outside the cache")
    if counts is None:
        # A first prompt is padded on the right, so its rows may hold fewer tokens than `length`.
        return [ops.maximum(ends - length, 0), ends]
    counts = per_batch(counts)
    fits = (counts >= 0) & (counts <= ops.minimum(ends, length))
    return [ops.require(ends - counts, fits, "query_seqlens is more than a row holds"), ends]


@shared_by_layers
def _positions_read(given: Tensor, length: Dim, total: Dim) -> Tensor:
    """In a first prompt only the first position counts, as the start of every row."""
    check_rank(given, 2, 2)
    counted = counted_from(ops.slice(given, [0, 0], [1, 1]), length)
    return ops.where(ops.equal(ops.dimensions(given.graph, length), total), counted, given)


def _written(past: Tensor | None, new: Tensor, starts: Tensor, capacity: Dim) -> Tensor:
    """A cache with each row's `new` from its own start on, and zeros after that."""
    shape = (*new.shape[:2], capacity, new.shape[3])
    place = ops.unsqueeze(ops.iota(new.graph, capacity, INT32), 1) - starts
    fresh = ops.gather(new, [ops.maximum(place, 0)], [0, 1, None, 3], shape, checked=False)
    fresh = ops.where(place < new.shape[2], fresh, 0)
    if past is None:
        return fresh
    check_shape("the cache", past, [*new.shape[:2], past.shape[2], new.shape[3]])
    grown = ops.pad(past, [0] * 4, [0, 0, capacity - past.shape[2], 0])
    return ops.where(place < 0, grown, fresh)


def _appended(
    past: Tensor | None, new: Tensor, starts: Tensor, ends: Tensor, capacity: Dim
) -> Tensor:
    cache = cache_of(past)
    if past is None or cache is None:
        return _written(past, new, starts, capacity)
    check_shape("the cache", past, [*new.shape[:2], past.shape[2], new.shape[3]])
    rows = minimum(capacity, cache.room.shape[2])
    return cache.written(new, starts, ends).first_rows(rows, past.dtype)


def _is_empty(past: Tensor | None) -> bool:
    return past is None or (past.shape[2] == 0 and cache_of(past) is None)


def _evicted(tokens: Tensor, capacity: Dim, window: int) -> Tensor:
    """How many of its first tokens a sliding cache has dropped. It drops several at a time."""
    step = capacity - window + 1
    return (ops.maximum(tokens - capacity, 0) + (step - 1)) / step * step


def _slid(rows: Tensor, first: Tensor, capacity: Dim) -> Tensor:
    places = ops.unsqueeze(ops.iota(rows.graph, capacity, INT32), 1) + first
    shape = (*rows.shape[:2], capacity, rows.shape[3])
    return ops.gather(rows, [places], [0, 1, None, 3], shape, checked=False)


@shared_by_layers
def _span(starts: Tensor, ends: Tensor, length: Dim, window: int, causal: int) -> list[Tensor]:
    """For each query, its first key and the one after its last."""
    places, ends = counted_from(starts, length), ops.reshape(ends, [ends.size, 1])
    first = ops.maximum(places - min(window - 1, 2**30), 0) if window > 0 else places * 0
    return [first, ops.minimum(places + 1, ends) if causal else ends]


@microsoft("GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    sink: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Tensor, ...]:
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    total = one_size(total_length)
    if key is None or value is None:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = ops.split(split_heads(query, sum(heads)), heads, 1)
    else:
        query = split_heads(query, num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if query_norm is not None and key_norm is not None:
        query = simplified_normalization(
            query, query_norm, epsilon=q_norm_epsilon or qk_norm_epsilon
        )[0]
        key = simplified_normalization(key, key_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)[0]
    length = query.shape[2]
    capacity = total if past_key is None else maximum(total, past_key.shape[2])
    # A state keeps every row, so that it can be truncated. An empty past has no room to slide in.
    slides = sliding_window_cache and not (cache_of(past_key) or _is_empty(past_key))
    # A layer that shares another's cache gets that layer's present as its past, and no new keys.
    appends = not guard(key.shape[2], "==", 0) or guard(total, "==", 0)
    if appends:
        check_shape("the keys", key, [*key.shape[:2], length, key.shape[3]])
    elif (
        past_key is None
        or past_value is None
        or not (slides or guard(total, "<=", past_key.shape[2]))
    ):
        raise ShapeError(f"with no new keys, past_key and past_value must hold all {total} tokens")
    else:
        key, value = past_key, past_value
    starts, ends = _new_rows(last_positions, query_lengths, length, capacity)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        if positions is None:
            positions = counted_from(starts, length)
        else:
            positions = _positions_read(positions, length, total)
        query = rotated_at(query, positions, cos, sin, rotary_interleaved)
        key = rotated_at(key, positions, cos, sin, rotary_interleaved) if appends else key
    if slides:
        if (
            past_key is None
            or not guard(past_key.shape[2], ">=", local_window_size)
            or local_window_size < 1
        ):
            raise ShapeError(
                "a sliding cache needs local_window_size, and a past of that many rows"
            )
        refuse(attention_bias=score_bias)
        kept = past_key.shape[2]
        dropped = _evicted(ends, kept, local_window_size)
        base = _evicted(starts, kept, local_window_size) if appends else dropped
        starts, ends, capacity = starts - base, ends - base, kept + length * appends
        total = capacity
    is_whole_text = _is_empty(past_key) and query_lengths is None
    if appends and not (is_whole_text and guard(total, "==", length)):
        key = _appended(past_key, key, starts, ends, capacity)
        value = _appended(past_value, value, starts, ends, capacity)
    presents = [_slid(x, dropped - base, kept) for x in (key, value)] if slides else [key, value]
    total = minimum(total, key.shape[2])
    bias = score_bias and ops.slice(score_bias, [0], [total], [3])
    if sink is not None:
        sink = ops.reshape(to_compute_type(sink), [num_heads, 1, 1])
    elif smooth_softmax > 0:
        sink = query.graph.constant(0, FLOAT32)
    if not qk_output and (held := held_rows(key, value, total)):
        key, value = held
        check_heads(query, key, value)
        if bias is not None:
            check_broadcast("the bias", bias, [*query.shape[:3], total])
        result = attend_in_place(
            converted(query, FLOAT32),
            key,
            value,
            *_span(starts, ends, length, local_window_size, causal),
            scale=scale or pin(query.shape[3]) ** -0.5,
            softcap=max(softcap, 0.0),
            bias=bias and converted(bias, FLOAT32),
            sink=sink,
        )
        result = ops.reshape(result, [*result.shape[:2], result.shape[2] * result.shape[3]])
        return ops.cast(result, query.dtype), *presents
    key, value = (ops.narrow(x, 2, 0, total) for x in (key, value))
    back = local_window_size - 1 if local_window_size > 0 else -1
    bounds = [Bound(ends - 1, is_first=False), *band(query, starts, back, 0 if causal else -1)]
    limits: list[Tensor | Bound] = [*bounds, bias] if bias else [*bounds]
    stages = attend(query, key, value, limits, scale or None, softcap, sink)
    scores = ops.cast(stages.weights if qk_output == 2 else stages.masked, query.dtype)
    return ops.cast(merge_heads(stages.result), query.dtype), *presents, scores
