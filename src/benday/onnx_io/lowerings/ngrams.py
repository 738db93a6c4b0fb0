"""Counting n-grams of integer tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from benday import ops
from benday.errors import ModelError, UnsupportedError
from benday.ir.dimensions import guard
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT64
from benday.onnx_io.importer.registry import lowers
from benday.onnx_io.lowerings.common import check_choice, check_length, check_rank


@lowers("TfIdfVectorizer", since=9)
def count_ngrams(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    check_rank(x, 1, 2)
    if pool_strings:
        raise UnsupportedError("strings are not supported", hint="map the tokens to integers first")
    pools = np.split(np.array(pool_int64s, INT64), ngram_counts)[1:]
    if not pools or any(len(pool) % length for length, pool in enumerate(pools, 1)):
        raise ModelError("ngram_counts does not cut the pool into whole n-grams")
    found = []
    for length, pool in enumerate(pools, 1):
        grams = x.graph.constant(pool.reshape(-1, 1, length))
        counts = x.graph.zeros(FLOAT32, [*x.shape[:-1], grams.shape[0]])
        wanted = min_gram_length <= length <= max_gram_length
        for dilation in range(1, (max_skip_count if length > 1 else 0) + 2):
            if not wanted or guard((length - 1) * dilation, ">=", x.shape[-1]):
                break
            framed = ops.unsqueeze(ops.windows(ops.cast(x, INT64), [length], [1], [dilation]), -3)
            matches = ops.reduce_min(ops.cast(ops.equal(framed, grams), FLOAT32), -1)
            counts = counts + ops.reduce_sum(matches, -1)
        found.append(counts)
    counts = ops.concat(found, -1)
    check_length("ngram_indexes", ngram_indexes, sum(len(p) // n for n, p in enumerate(pools, 1)))
    counts = ops.minimum(counts, 1) if mode == "IDF" else counts
    counts = counts * np.array(weights) if weights and mode != "TF" else counts
    result = x.graph.zeros(FLOAT32, [*x.shape[:-1], max(ngram_indexes) + 1])
    return ops.put(result, x.graph.constant(ngram_indexes, INT64), counts, -1, reduction="add")
