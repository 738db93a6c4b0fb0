"""Counting n-grams of tokens, which are integers or strings."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from benday import ops
from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import guard
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT64, Array
from benday.machine import require_memory
from benday.onnx_io.importer.registry import lowers, runs_on_text
from benday.onnx_io.lowerings.common import check_choice, check_length, check_rank


class _Vocabulary(NamedTuple):
    """The operator's attributes, checked. The n-grams are numbered in the order of the pool."""

    pools: dict[int, Sequence[Any]]
    """By the length of an n-gram: the tokens of all such, one after another."""
    counted: range
    """The lengths whose n-grams are looked for."""
    skips: int
    only_presence: bool
    weights: Sequence[float]
    """One for each n-gram, or none if they are not to be applied."""
    columns: Sequence[int]
    width: int


def _vocabulary(
    pool: Sequence[Any],
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    weights: Sequence[float] = (),
) -> _Vocabulary:
    check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ModelError("it needs 1 <= min_gram_length <= max_gram_length and 0 <= max_skip_count")
    pools = {}
    for length, (start, end) in enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ModelError("ngram_counts does not cut the pool into whole n-grams")
        pools[length] = pool[start:end]
    if not (count := sum(len(tokens) // length for length, tokens in pools.items())):
        raise ModelError("its pool holds no n-gram")
    check_length("ngram_indexes", ngram_indexes, count)
    check_length("weights", weights or ngram_indexes, count)
    if min(ngram_indexes) < 0:
        raise ModelError(f"ngram_indexes holds {min(ngram_indexes)}, which is no position")
    return _Vocabulary(
        pools,
        counted=range(min_gram_length, max_gram_length + 1),
        skips=max_skip_count,
        only_presence=mode == "IDF",
        weights=() if mode == "TF" else weights,
        columns=ngram_indexes,
        width=max(ngram_indexes) + 1,
    )


@lowers("TfIdfVectorizer", since=9)
def count_ngrams(
    x: Tensor,
    *,
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    **attributes: Any,
) -> Tensor:
    check_rank(x, 1, 2)
    if pool_strings:
        raise ModelError(f"its pool holds strings, but it is given {x.describe()}")
    vocabulary, found = _vocabulary(pool_int64s, **attributes), []
    for length, tokens in vocabulary.pools.items():
        grams = x.graph.constant(np.array(tokens, INT64).reshape(-1, 1, length))
        counts = x.graph.zeros(FLOAT32, [*x.shape[:-1], grams.shape[0]])
        wanted = length in vocabulary.counted
        for dilation in range(1, (vocabulary.skips if length > 1 else 0) + 2):
            if not wanted or guard((length - 1) * dilation, ">=", x.shape[-1]):
                break
            framed = ops.unsqueeze(ops.windows(ops.cast(x, INT64), [length], [1], [dilation]), -3)
            matches = ops.reduce_min(ops.cast(ops.equal(framed, grams), FLOAT32), -1)
            counts = counts + ops.reduce_sum(matches, -1)
        found.append(counts)
    counts = ops.concat(found, -1)
    counts = ops.minimum(counts, 1) if vocabulary.only_presence else counts
    counts = counts * np.array(vocabulary.weights) if vocabulary.weights else counts
    result = x.graph.zeros(FLOAT32, [*x.shape[:-1], vocabulary.width])
    return ops.put(result, x.graph.constant(vocabulary.columns, INT64), counts, -1, reduction="add")


@runs_on_text("TfIdfVectorizer", prepares=True)
def count_string_ngrams(
    *, pool_strings: Sequence[str] = (), pool_int64s: Sequence[int] = (), **attributes: Any
) -> Callable[[Array], Array]:
    if not pool_strings or pool_int64s:
        raise ModelError("it is given strings, so its pool must be pool_strings")
    vocabulary, pools, count = _vocabulary(pool_strings, **attributes), {}, 0
    for length, tokens in vocabulary.pools.items():
        if length in vocabulary.counted:
            grams = zip(*(tokens[n::length] for n in range(length)))
            pools[length] = {gram: number for number, gram in enumerate(grams, count)}
        count += len(tokens) // length
    scales = np.array(vocabulary.weights or [1] * count, FLOAT32)
    columns, width = np.array(vocabulary.columns, INT64), vocabulary.width
    return functools.partial(
        _counted, pools, vocabulary.skips, vocabulary.only_presence, columns, width, scales
    )


def _counted(
    pools: Mapping[int, Mapping[tuple[str, ...], int]],
    skips: int,
    only_presence: bool,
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
    values = scales[numbers] if only_presence else scales[numbers] * counts.astype(FLOAT32)
    np.add.at(result, (places, columns[numbers]), values)
    return result if x.ndim == 2 else result[0]
