"""Attention a block of keys at a time, for a cache that is read in place and for training.

Everywhere else attention is two products and a softmax, which fuse.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from benday.ir.dimensions import Dim, ceiling_divide, maximum, minimum, prove
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import FLOAT32, INT64, Array, TensorType, compute_dtype
from benday.ops import elementwise, views
from benday.ops.apply import apply, as_tensor
from benday.ops.indexing import iota
from benday.ops.products import swap_last
from benday.ops.reductions import reduce_max, reduce_min, reduce_sum
from benday.ops.sharing import shared_by_layers

LOWEST = float(np.finfo(np.float32).min)
HIDDEN = -1e30
"""A bias below this leaves a key no weight beside one that has a usual bias."""

_WANTED_PARTS = 32
"""Over all key heads and queries, for threads to share."""
_KEYS_IN_A_PART = 128
_WANTED_SHARES = 12
"""Of a gradient's work, over all key heads. Each has gradients of its own for keys and values."""
_QUERIES_IN_A_SHARE = 64
_FEW_KEYS = 256
"""Their scores take no more room than a layer's other results, and storing them saves a product."""
_WIDEST_HEAD = 256


@primitive("PartialAttention", Kind.OPAQUE)
def PARTIAL_ATTENTION(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    stop: Tensor,
    *masks: Tensor,
    scale: float,
    softcap: float,
    precision: str | None = None,
) -> TensorType:
    """The terms of a softmax's weighted sum, over the keys from `first` up to `stop`.

    The query is [batch, heads, queries, size], and neighbouring heads share a head of the keys and
    the values, which may be in half precision. `first` and `stop` are [batch, queries, parts]. The
    result is [batch, queries, heads, parts, size + 2]: the sum of the values times
    exp(score - peak), the peak, and the sum of those weights.

    The first mask is added to the scores. Before that, a second makes them 0 where it is false.
    Its products may round their operands to `precision`, which the meaning does not.
    """
    batch, heads, queries, _ = query.shape
    return TensorType(FLOAT32, (batch, queries, heads, first.shape[2], value.shape[3] + 2))


def _repeated(query: Array, x: Array) -> Array:
    return x.astype(float).repeat(query.shape[1] // x.shape[1], 1)


def _scores(
    query: Array, key: Array, masks: tuple[Array, ...], scale: float, softcap: float, **_: Any
) -> tuple[Array, Array]:
    """With their slopes by the product."""
    scores, slopes = query @ _repeated(query, key).swapaxes(2, 3) * scale, np.array(scale)
    if softcap:
        scores = np.tanh(scores / softcap) * softcap
        slopes = slopes * (1 - (scores / softcap) ** 2)
    for kept in masks[1:]:
        scores, slopes = np.where(kept, scores, 0), slopes * kept
    return sum(masks[:1], scores), slopes


def _within(scores: Array, first: Array, stop: Array) -> Array:
    """[batch, heads, queries, parts, keys], with minus infinity outside each part."""
    positions = np.arange(scores.shape[-1])
    seen = (first[:, None, ..., None] <= positions) & (positions < stop[:, None, ..., None])
    return np.where(seen, scores[..., None, :], -np.inf)


@PARTIAL_ATTENTION.meaning
def _(
    query: Array, key: Array, value: Array, first: Array, stop: Array, *masks: Array, **given: Any
) -> Array:
    scores = _within(_scores(query, key, masks, **given)[0], first, stop)
    peak = scores.max(-1, keepdims=True, initial=LOWEST)
    weights = np.exp(scores - peak)
    terms = [weights @ _repeated(query, value)[:, :, None], peak, weights.sum(-1, keepdims=True)]
    return np.concatenate(terms, -1).swapaxes(1, 2).astype(FLOAT32)


@primitive("AttentionGradient", Kind.OPAQUE)
def ATTENTION_GRADIENT(
    gradient: Tensor,
    peaks: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    stop: Tensor,
    *masks: Tensor,
    scale: float,
    softcap: float,
    shares: Dim,
    precision: str | None = None,
) -> TensorType:
    """The gradients of the query, keys and values of a PartialAttention that has one part.

    The result is [batch, key heads, rows, the larger size]. The first rows are the queries', with
    the heads of each position side by side. Then each of `shares` has terms for all keys and for
    all values. How those are divided is the kernel's choice: only their sums mean anything.
    """
    (batch, heads, queries, size), (_, shared, keys, value_size) = query.shape, value.shape
    rows = queries * (heads // shared) + shares * 2 * keys
    return TensorType(FLOAT32, (batch, shared, rows, maximum(size, value_size)))


@ATTENTION_GRADIENT.meaning
def _(
    gradient: Array,
    peaks: Array,
    query: Array,
    key: Array,
    value: Array,
    first: Array,
    stop: Array,
    *masks: Array,
    shares: int,
    **given: Any,
) -> Array:
    (batch, heads, queries, size), (_, shared, keys, value_size) = query.shape, value.shape
    gradient, peaks = (x[:, :, :, 0].swapaxes(1, 2).astype(float) for x in (gradient, peaks))
    scores, slopes = _scores(query, key, masks, **given)
    weights = np.exp(_within(scores, first, stop)[..., 0, :] - peaks)
    of_sums, of_totals = gradient[..., :value_size], gradient[..., -1:]
    of_scores = weights * (of_sums @ _repeated(query, value).swapaxes(2, 3) + of_totals) * slopes

    def grouped(x: Array) -> Array:
        return x.reshape(batch, shared, heads // shared, *x.shape[2:])

    rows = queries * (heads // shared)
    result = np.zeros((batch, shared, rows + shares * 2 * keys, max(size, value_size)), FLOAT32)
    of_query, of_keys, of_values, _ = np.split(result, rows + keys * np.arange(3), 2)
    by_position = grouped(of_scores @ _repeated(query, key)).swapaxes(2, 3)
    of_query[..., :size] = by_position.reshape(batch, shared, rows, size)
    of_keys[..., :size] = grouped(of_scores.swapaxes(2, 3) @ query).sum(2)
    of_values[..., :value_size] = grouped(weights.swapaxes(2, 3) @ of_sums).sum(2)
    return result


@PARTIAL_ATTENTION.gradient
def _(
    gradient: Tensor, result: Tensor, *operands: Tensor, scale: float, softcap: float
) -> list[Tensor | None]:
    """The peak counts as a constant: it cancels out of the quotient that the terms are for."""
    query, key, value, first, _, *masks = operands
    assert first.shape[2] == 1, "only a cache is read in several parts"
    (batch, heads, queries, size), (_, shared, keys, value_size) = query.shape, value.shape
    rows, peaks = queries * (heads // shared), views.narrow(result, 4, value_size, 1)
    pairs = minimum(
        _WANTED_SHARES // maximum(2 * batch * shared, 1), rows // (2 * _QUERIES_IN_A_SHARE)
    )
    shares = maximum(2 * pairs, 1)
    given = {"scale": scale, "softcap": softcap}
    found = apply(ATTENTION_GRADIENT, gradient, peaks, *operands, shares=shares, **given)
    of_query, others = views.split(found, [rows, shares * 2 * keys], 2)
    of_query = views.reshape(of_query, [batch, shared, queries, heads // shared, found.shape[3]])
    of_query = views.reshape(
        views.move_axis(of_query, 3, 2), [batch, heads, queries, found.shape[3]]
    )
    others = views.reshape(others, [batch, shared, shares, 2, keys, found.shape[3]])
    of_keys, of_values = (
        views.reshape(reduce_sum(views.narrow(half, 5, 0, like.shape[3]), 2), like.shape)
        for half, like in zip(views.split(others, [1, 1], 3), (key, value))
    )
    of_masks = [_bias_gradient(gradient, peaks, *operands, **given), None] if masks else []
    terms = [views.narrow(of_query, 3, 0, size), of_keys, of_values, None, None, *of_masks]
    return terms[: len(operands)]


def _bias_gradient(
    gradient: Tensor, peaks: Tensor, *operands: Tensor, scale: float, softcap: float
) -> Tensor:
    """By plain ops, since only a learned bias needs it, and it is as large as the scores."""
    query, key, value, first, stop, bias, *kept = operands
    (batch, heads, queries, _), (_, shared, keys, size) = query.shape, value.shape

    def times(left: Tensor, right: Tensor) -> Tensor:
        rows = views.reshape(left, [batch, shared, heads // shared * queries, left.shape[3]])
        return views.reshape(rows @ swap_last(right), [batch, heads, queries, keys])

    gradient, peaks = (views.move_axis(views.squeeze(x, 3), 2, 1) for x in (gradient, peaks))
    scores = times(query, key) * scale
    scores = elementwise.tanh(scores / softcap) * softcap if softcap else scores
    scores = (elementwise.where(kept[0], scores, 0) if kept else scores) + bias
    positions = iota(query.graph, keys)
    seen = (views.unsqueeze(first, 1) <= positions) & (positions < views.unsqueeze(stop, 1))
    of_sums, _, of_totals = views.split(gradient, [size, 1, 1], 3)
    weights = elementwise.where(seen, elementwise.exp(scores - peaks), 0)
    return weights * (times(of_sums, value) + of_totals)


def pays_in_blocks(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether attention over these, of [batch, heads, length, size], should store no scores."""
    fixed = [x.shape[axis] for x in (query, key, value) for axis in (1, 3)]
    return (
        query.graph.ir.recomputes_scores
        and compute_dtype(query.dtype) == FLOAT32
        and all(isinstance(extent, int) and extent > 0 for extent in fixed)
        and all(int(size) <= _WIDEST_HEAD for size in fixed[1::2])
        and query.size != 0
        and not prove(key.shape[2], "<=", _FEW_KEYS)
    )


def attend_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    stop: Tensor,
    *,
    scale: float,
    softcap: float = 0.0,
    bias: Tensor | None = None,
    kept: Tensor | None = None,
    sink: Tensor | None = None,
    blind_is_zero: bool = True,
) -> Tensor:
    """As `attend_in_place`, with a gradient. Where `kept` is false, the bias is the whole score."""
    limits = _limits(query, value, first, stop, 1, bias, kept)
    operands = [elementwise.converted(x, FLOAT32) for x in (query, key, value)]
    terms = apply(PARTIAL_ATTENTION, *operands, *limits, scale=scale, softcap=softcap)
    sums, peak, total = views.split(views.squeeze(terms, 3), [value.shape[3], 1, 1], 3)
    blind = elementwise.equal(total, 0)
    total, share = elementwise.where(blind, 1, total), query.graph.constant(1, FLOAT32)
    if sink is not None:
        sink = views.reshape(sink, [sink.size, 1])
        share = elementwise.sigmoid(peak + elementwise.log(total) - sink)
    result = sums * (share / total)
    return result if blind_is_zero else elementwise.where(blind, math.nan, result)


def attend_in_place(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    stop: Tensor,
    *,
    scale: float,
    softcap: float = 0.0,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    blind_is_zero: bool = True,
) -> Tensor:
    """[batch, queries, heads, size]. `first` and `stop` broadcast to [batch, queries].

    `sink` is, for each head, the score of one more key, whose value is zero. A query that sees no
    key gives zeros, or else NaN.
    """
    (batch, _, queries, _), (_, shared, keys, size) = query.shape, value.shape
    # An even number, which does not depend on the threads, lest the result's bits do.
    pairs = minimum(
        _WANTED_PARTS // maximum(2 * batch * shared * queries, 1),
        ceiling_divide(keys, 2 * _KEYS_IN_A_PART),
    )
    limits = _limits(query, value, first, stop, maximum(2 * pairs, 1), bias)
    terms = apply(PARTIAL_ATTENTION, query, key, value, *limits, scale=scale, softcap=softcap)
    sums, peaks, totals = views.split(terms, [size, 1, 1], 4)
    peak = reduce_max(peaks, 3, keepdims=True)
    if sink is not None:
        sink = views.reshape(sink, [sink.size, 1, 1])
        peak = elementwise.maximum(peak, sink)
    weights = elementwise.exp(peaks - peak)
    total = reduce_sum(weights * totals, 3, keepdims=True)
    total = total if sink is None else total + elementwise.exp(sink - peak)
    if blind_is_zero:
        total = elementwise.where(elementwise.equal(total, 0), 1, total)
    return reduce_sum(sums * (weights / total), 3)


def _limits(
    query: Tensor, value: Tensor, first: Tensor, stop: Tensor, parts: Dim, *masks: Tensor | None
) -> list[Tensor]:
    """The operands of a PartialAttention that say which keys each part sees."""
    batch, heads, queries, _ = query.shape
    shape = batch, heads, queries, value.shape[2]
    bounds = _parts(first, stop, (batch, queries, parts))
    return [*bounds, *(views.broadcast(mask, shape) for mask in masks if mask is not None)]


@shared_by_layers
def _parts(first: Tensor, stop: Tensor, shape: tuple[Dim, Dim, Dim]) -> list[Tensor]:
    graph, parts = first.graph, shape[2]
    first, stop = (views.unsqueeze(elementwise.converted(x, INT64), -1) for x in (first, stop))
    count, divisor = elementwise.maximum(stop - first, 0), as_tensor(parts, graph, INT64)
    ends = (first + count * (iota(graph, parts) + side) / divisor for side in (0, 1))
    return [views.broadcast(end, shape) for end in ends]


@shared_by_layers
def visible_span(bias: Tensor, keys: Dim) -> tuple[Tensor, Tensor]:
    """For a bias of [batch, heads, queries, keys], the `first` and `stop` outside which it hides.

    If it hides all of a query's keys from some head, all count: a finite bias leaves an average.
    """
    positions, hidden = iota(bias.graph, keys), bias < HIDDEN
    count = as_tensor(keys, bias.graph, INT64)
    first = reduce_min(elementwise.where(hidden, count, positions), 3)
    stop = reduce_max(elementwise.where(hidden, 0, positions + 1), 3)
    blind = elementwise.equal(stop, 0)
    first, stop = elementwise.where(blind, 0, first), elementwise.where(blind, count, stop)
    return reduce_min(first, 1), reduce_max(stop, 1)
