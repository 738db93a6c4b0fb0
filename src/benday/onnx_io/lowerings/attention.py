"""Attention and rotary position embeddings."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benday import ops
from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import Dim, guard, pin
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, FLOAT32, FLOAT64, INT32, DType
from benday.onnx_io.file.tensors import number_type
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings.common import (
    as_float,
    check_broadcast,
    check_choice,
    check_rank,
    check_shape,
)
from benday.ops.apply import as_tensor
from benday.ops.attention import attend_in_blocks, attend_in_place, pays_in_blocks, visible_span
from benday.ops.caches import cache_of, joined
from benday.ops.elementwise import converted, to_compute_type
from benday.ops.products import swap_last
from benday.ops.sharing import shared_by_layers


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    check_rank(x, 3, 3)
    if heads < 1 or not guard(x.shape[2] % heads, "==", 0):
        raise ShapeError(f"cannot split the last axis of {x.describe()} into {heads} heads")
    return ops.transpose(ops.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), [0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return ops.reshape(ops.transpose(x, [0, 2, 1, 3]), [batch, length, heads * size])


def after_past(past: Tensor | None, x: Tensor) -> Tensor:
    return x if past is None else joined(past, x, 2)


def key_positions(key: Tensor) -> Tensor:
    return ops.iota(key.graph, key.shape[2], INT32)


def per_batch(numbers: Tensor) -> Tensor:
    """One integer for each entry of the batch, to broadcast against scores."""
    return ops.reshape(ops.cast(numbers, INT32), [numbers.size, 1, 1, 1])


class Bound(NamedTuple):
    """For each query, the first key that it may see, or the last. It broadcasts against scores."""

    position: Tensor
    is_first: bool

    def mask(self, key: Tensor) -> Tensor:
        positions = key_positions(key)
        return positions >= self.position if self.is_first else positions <= self.position


def band(query: Tensor, offset: Tensor | Dim, back: int, ahead: int) -> list[Bound]:
    """The keys from `back` before a query to `ahead` after it. -1 is no bound."""
    place = ops.unsqueeze(ops.iota(query.graph, query.shape[2], INT32), 1) + offset
    # A wider window than any tensor has could overflow.
    bounds = [Bound(place - min(back, 2**30), is_first=True)] if back >= 0 else []
    return bounds + ([Bound(place + min(ahead, 2**30), is_first=False)] if ahead >= 0 else [])


def check_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    for operand in (query, key, value):
        check_rank(operand, 4, 4)
    (batch, heads, _, size), (_, shared, keys, _) = query.shape, key.shape
    check_shape("the keys", key, [batch, shared, keys, size])
    check_shape("the values", value, [batch, shared, keys, value.shape[3]])
    if not guard(heads % shared, "==", 0):
        raise ShapeError(f"{heads} query heads cannot share {shared} key heads evenly")


class Attended(NamedTuple):
    """All are [batch, heads, queries, ...], in the type of arithmetic."""

    scaled: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor
    result: Tensor


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    limits: Sequence[Tensor | Bound] = (),
    scale: float | None = None,
    softcap: float = 0.0,
    sink: Tensor | None = None,
) -> Attended:
    """Attention over [batch, heads, length, size]. A query that may see no key gives zeros.

    A boolean mask says which keys count; any other is added to the scores. `sink` is the score of
    one more key, whose value is zero. Everything between the two products keeps one shape, so that
    the whole becomes one kernel.
    """
    check_heads(query, key, value)
    (batch, heads, length, size), (_, shared, keys, _) = query.shape, key.shape
    masks = [x.mask(key) if isinstance(x, Bound) else x for x in limits]

    def grouped(x: Tensor) -> Tensor:
        """The heads that share a key head get an axis, along which keys broadcast."""
        if heads == shared:
            return x
        first, count, *rest = (1,) * (4 - x.rank) + x.shape
        pair = [shared, heads // shared] if guard(count, "==", heads) else [count, 1]
        return ops.reshape(x, [first, *pair, *rest])

    scaled = grouped(to_compute_type(query)) @ swap_last(grouped(to_compute_type(key)))
    dtype = scaled.dtype
    if scale is None:
        scaled = scaled * (1 / ops.sqrt(ops.cast(ops.dimensions(query.graph, size), dtype)))
    else:
        scaled = scaled * scale
    masked = capped = ops.tanh(scaled * (1 / softcap)) * softcap if softcap > 0 else scaled
    for mask in masks:
        check_broadcast("the mask", mask, [batch, heads, length, keys])
        if mask.dtype != BOOL:
            masked = masked + grouped(ops.cast(mask, dtype))
    if allowed := [grouped(mask) for mask in masks if mask.dtype == BOOL]:
        masked = ops.where(functools.reduce(operator.and_, allowed), masked, -math.inf)
    floor = np.finfo(dtype).min if sink is None else grouped(ops.cast(sink, dtype))
    peak = ops.reduce_max(masked, -1, keepdims=True)
    peak = ops.stop_gradient(ops.maximum(peak, floor) if masks or sink is not None else peak)
    weights = ops.exp(masked - peak)
    total = ops.reduce_sum(weights, -1, keepdims=True)
    if sink is not None:
        total = total + ops.exp(floor - peak)
    weights = weights * (1 / (ops.where(ops.equal(total, 0), 1, total) if masks else total))
    stages = scaled, capped, masked, weights, weights @ grouped(ops.cast(value, dtype))
    attended = Attended(*(ops.reshape(x, [batch, heads, length, x.shape[-1]]) for x in stages))
    held = held_rows(key, value) if dtype == FLOAT32 else None
    if held is None and not pays_in_blocks(query, key, value):
        return attended
    bounds = [x for x in limits if isinstance(x, Bound)]
    bias = _as_bias([x for x in limits if isinstance(x, Tensor)], query)
    result = (attend_in_blocks if held is None else attend_in_place)(
        to_compute_type(query),
        *(held or (key, value)),
        *(visible_span(bias, keys) if bias and not bounds else _span(bounds, key)),
        scale=pin(size) ** -0.5 if scale is None else scale,
        softcap=max(softcap, 0.0),
        bias=bias,
        sink=sink,
    )
    return attended._replace(result=ops.transpose(result, [0, 2, 1, 3]))


def _as_bias(masks: Sequence[Tensor], query: Tensor) -> Tensor | None:
    bias = ops.reshape(query.graph.constant(0, FLOAT32), [1] * 4)
    for mask in masks:
        hides = mask.dtype == BOOL
        bias = ops.where(mask, bias, -math.inf) if hides else bias + ops.cast(mask, FLOAT32)
    return bias if masks else None


def _span(bounds: Sequence[Bound], key: Tensor) -> list[Tensor]:
    """For each entry of the batch and each query, its first key and the one after its last."""
    first, stop = (as_tensor(end, key.graph, INT32) for end in (0, key.shape[2]))
    for position, is_first in bounds:
        if is_first:
            first = ops.maximum(first, position)
        else:
            stop = ops.minimum(stop, position + 1)
    return [ops.reshape(x, ((1,) * (4 - x.rank) + x.shape)[::2]) for x in (first, stop)]


def held_rows(key: Tensor, value: Tensor, count: Dim | None = None) -> tuple[Tensor, Tensor] | None:
    """If both lie in caches: their first rows, or all, in the type that they are stored in."""
    caches = [cache for x in (key, value) if (cache := cache_of(x)) and cache.axis == 2]
    if len(caches) < 2 or key.dtype == FLOAT64:
        return None
    keys, values = (
        ops.narrow(x.room, 2, 0, key.shape[2] if count is None else count) for x in caches
    )
    return keys, values


@lowers("Attention", since=23)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> tuple[Tensor, ...]:
    check_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    dtype, merged = query.dtype, query.rank == 3
    if merged:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    key, value = after_past(past_key, key), after_past(past_value, value)
    masks: list[Tensor | Bound] = []
    offset: Tensor | Dim = 0 if past_key is None else past_key.shape[2]
    if mask is not None:
        masks.append(_lengthened(mask, key.shape[2]))
    if lengths is not None:
        masks.append(Bound(per_batch(lengths) - 1, is_first=False))
        offset = per_batch(lengths) - query.shape[2] if past_key is None else offset
    masks += band(query, offset, left_window_size, 0 if is_causal else right_window_size)
    operands = [query, key]
    if number_type(softmax_precision) == FLOAT64:
        operands = [ops.cast(operand, FLOAT64) for operand in operands]
    stages = attend(operands[0], operands[1], value, masks, scale, softcap)
    result = ops.cast(merge_heads(stages.result) if merged else stages.result, dtype)
    return result, key, value, ops.cast(stages[qk_matmul_output_mode], dtype)


def _lengthened(mask: Tensor, keys: Dim) -> Tensor:
    """Keys past the end of a short mask do not count."""
    if mask.rank == 0 or guard(mask.shape[-1], ">=", keys):
        return mask
    filler, wide = (0, mask) if mask.dtype == BOOL else (-math.inf, as_float(mask))
    return ops.pad(wide, [0] * mask.rank, [*[0] * (mask.rank - 1), keys - mask.shape[-1]], filler)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """[batch, heads, length, size], its first pairs turned by angles [batch, length, pairs]."""
    pairs = cos.shape[-1]
    for table in (cos, sin):
        check_broadcast("a table of rotations", table, [x.shape[0], x.shape[2], pairs])
    rest = x.shape[3] - 2 * pairs
    turning = x if rest == 0 else ops.narrow(x, 3, 0, 2 * pairs)
    # Each element meets its partner through a flip, so the result is written in one pass.
    axis, pair_shape = (-1, [pairs, 2]) if interleaved else (-2, [2, pairs])
    paired = ops.reshape(to_compute_type(turning), [*x.shape[:3], *pair_shape])
    cos, sin = _rotation_factors(cos, sin, axis, paired.dtype)
    turned = paired * cos + ops.flip(paired, axis) * sin
    result = ops.reshape(converted(turned, x.dtype), turning.shape)
    return result if rest == 0 else ops.concat([result, ops.narrow(x, 3, 2 * pairs, rest)], 3)


@shared_by_layers
def _rotation_factors(cos: Tensor, sin: Tensor, axis: int, dtype: DType) -> tuple[Tensor, Tensor]:
    signs = cos.graph.constant([-1, 1] if axis == -1 else [[-1], [1]], dtype)
    cos, sin = (ops.unsqueeze(ops.cast(table, dtype), [-4, axis]) for table in (cos, sin))
    return cos, sin * signs


@lowers("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    check_rank(x, 3, 4)
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    if positions is not None:
        cos, sin = ops.take(cos, positions), ops.take(sin, positions)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    check_shape("the cosines", cos, [*cos.shape[:-1], pairs])
    check_rank(cos, 2, 3)
    result = rotated(heads, cos, sin, interleaved)
    return merge_heads(result) if x.rank == 3 else result
