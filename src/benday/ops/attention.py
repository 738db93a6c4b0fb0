"""Attention whose keys and values are read where a cache holds them.

It has no gradient: everywhere else attention is two products and a softmax, which fuse.
"""

from __future__ import annotations

import numpy as np

from benday.ir.dimensions import Dim, ceiling_divide, maximum, minimum
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import FLOAT32, INT64, Array, TensorType
from benday.ops import elementwise, views
from benday.ops.apply import apply, as_tensor
from benday.ops.indexing import iota
from benday.ops.reductions import reduce_max, reduce_min, reduce_sum
from benday.ops.sharing import shared_by_layers

LOWEST = float(np.finfo(np.float32).min)
HIDDEN = -1e30
"""A bias below this leaves a key no weight beside one that has a usual bias."""

_WANTED_PARTS = 32
"""Over all key heads and queries, for threads to share."""
_KEYS_IN_A_PART = 128


@primitive("PartialAttention", Kind.OPAQUE, differentiable=False)
def PARTIAL_ATTENTION(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    stop: Tensor,
    *bias: Tensor,
    scale: float,
    softcap: float,
) -> TensorType:
    """The terms of a softmax's weighted sum, over the keys from `first` up to `stop`.

    The query is [batch, heads, queries, size], and neighbouring heads share a head of the keys and
    the values, which may be in half precision. `first` and `stop` are [batch, queries, parts]. The
    result is [batch, queries, heads, parts, size + 2]: the sum of the values times
    exp(score - peak), the peak, and the sum of those weights.
    """
    batch, heads, queries, _ = query.shape
    return TensorType(FLOAT32, (batch, queries, heads, first.shape[2], value.shape[3] + 2))


@PARTIAL_ATTENTION.meaning
def _(
    query: Array,
    key: Array,
    value: Array,
    first: Array,
    stop: Array,
    *bias: Array,
    scale: float,
    softcap: float,
) -> Array:
    key, value = (x.astype(float).repeat(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.swapaxes(2, 3) * scale
    scores = sum(bias, np.tanh(scores / softcap) * softcap if softcap else scores)
    positions = np.arange(key.shape[2])
    seen = (first[:, None, ..., None] <= positions) & (positions < stop[:, None, ..., None])
    scores = np.where(seen, scores[..., None, :], -np.inf)
    peak = scores.max(-1, keepdims=True, initial=LOWEST)
    weights = np.exp(scores - peak)
    terms = [weights @ value[:, :, None], peak, weights.sum(-1, keepdims=True)]
    return np.concatenate(terms, -1).swapaxes(1, 2).astype(FLOAT32)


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
    (batch, heads, queries, _), (_, shared, keys, size) = query.shape, value.shape
    # An even number, which does not depend on the threads, lest the result's bits do.
    pairs = minimum(
        _WANTED_PARTS // maximum(2 * batch * shared * queries, 1),
        ceiling_divide(keys, 2 * _KEYS_IN_A_PART),
    )
    bounds = _parts(first, stop, (batch, queries, maximum(2 * pairs, 1)))
    biases = [] if bias is None else [views.broadcast(bias, (batch, heads, queries, keys))]
    terms = apply(
        PARTIAL_ATTENTION, query, key, value, *bounds, *biases, scale=scale, softcap=softcap
    )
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
