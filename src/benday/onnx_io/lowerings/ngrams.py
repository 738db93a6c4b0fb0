"""Counting n-grams of tokens, which are integers or strings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from benday import ops
from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import guard
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT64, Array
from benday.machine import require_memory
from benday.onnx_io.importer.registry import lowers, runs_on_text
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
        raise ModelError(f"its pool holds strings, but it is given {x.describe()}")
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


@runs_on_text("TfIdfVectorizer", prepares=True)
def count_string_ngrams(
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_strings: Sequence[str] = (),
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> Callable[[Array], Array]:
    check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    if not pool_strings or pool_int64s:
        raise ModelError("it is given strings, so its pool must be pool_strings")
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ModelError("it needs 1 <= min_gram_length <= max_gram_length and 0 <= max_skip_count")
    pools, count = {}, 0
    ends = [*ngram_counts[1:], len(pool_strings)]
    for length, (start, end) in enumerate(zip(ngram_counts, ends), 1):
        if not 0 <= start <= end <= len(pool_strings) or (end - start) % length:
            raise ModelError("ngram_counts does not cut the pool into whole n-grams")
        grams = zip(*(pool_strings[start + n : end : length] for n in range(length)))
        if min_gram_length <= length <= max_gram_length:
            pools[length] = {gram: number for number, gram in enumerate(grams, count)}
        count += (end - start) // length
    check_length("ngram_indexes", ngram_indexes, count)
    check_length("weights", weights or ngram_indexes, count)
    if min(ngram_indexes) < 0:
        raise ModelError(f"ngram_indexes holds {min(ngram_indexes)}, which is no position")
    scales = np.array(weights, FLOAT32) if weights and mode != "TF" else np.ones(count, FLOAT32)
    columns, width = np.array(ngram_indexes, INT64), max(ngram_indexes) + 1
    return functools.partial(_counted, pools, max_skip_count, mode, columns, width, scales)


def _counted(
    pools: Mapping[int, Mapping[tuple[str, ...], int]],
    skips: int,
    mode: str,
    columns: Array,
    width: int,
    scales: Array,
    x: Array,
) -> Array:
    if x.ndim > 2:
        raise ShapeError(f"the tokens must have rank 1 or 2, but have the shape {list(x.shape)}")
    rows, found = np.atleast_2d(x).tolist(), []
    require_memory(4 * len(rows) * width, "the counts of n-grams")
    for index, row in enumerate(rows):
        first = index * len(columns)
        for length, pool in pools.items():
            widest = min(skips + 1, len(row) // (length - 1)) if length > 1 else 1
            for step in range(1, widest + 1):
                grams = zip(*(row[n * step :] for n in range(length)))
                found += [first + number for number in map(pool.get, grams) if number is not None]
    pairs, counts = np.unique(np.array(found, INT64), return_counts=True)
    places, numbers = np.divmod(pairs, len(columns))
    result = np.zeros((len(rows), width), FLOAT32)
    values = scales[numbers] if mode == "IDF" else scales[numbers] * counts.astype(FLOAT32)
    np.add.at(result, (places, columns[numbers]), values)
    return result if x.ndim == 2 else result[0]
