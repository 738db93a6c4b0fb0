"""Ensembles of decision trees.

Every kind of split becomes one test on integers, whether a key lies in a range, so that a step
down a tree has no branch. Keys are ordered as the floats that they stand for, and a NaN's is the
least or the largest, as its split needs.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from benday.errors import ModelError
from benday.ir.graph import Tensor
from benday.ir.primitive import Kind, primitive
from benday.ir.types import Array, DType, TensorType
from benday.machine import require_memory
from benday.ops.apply import apply
from benday.ops.elementwise import bitcast, equal, where
from benday.ops.indexing import take
from benday.ops.views import pad

TREES_ABREAST = 8
"""How many a kernel walks together. The roots are filled up to a multiple of it."""
AGGREGATES = {"Add": (np.add, 0.0), "Min": (np.minimum, np.inf), "Max": (np.maximum, -np.inf)}
"""By its primitive's name, each way to combine the trees' weights, and its neutral value."""


class Mode(enum.IntEnum):
    """What a split asks of a feature, numbered as in TreeEnsemble."""

    LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)


class Field(enum.IntEnum):
    """Of a node's record. The walk goes on at `NEXT`, or after it if `key - LOW > SPAN`, unsigned.

    A leaf spans all keys and is its own next. Its `LOW` is its number.
    """

    COLUMN, LOW, SPAN, NEXT = range(4)


class Splits(NamedTuple):
    """Vectors with an entry for each inner node. A child is a split's position, or `~leaf`."""

    features: Array
    modes: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    """Whether a NaN takes the true branch. It always does in `NEQ`."""


class Members(NamedTuple):
    """Vectors with an entry for each value in the set of a split of the mode `MEMBER`."""

    splits: Array
    values: Array


class Votes(NamedTuple):
    """Vectors with an entry for each weight. A leaf may have any number."""

    leaves: Array
    targets: Array
    weights: Array


@primitive("TreeScores", Kind.OPAQUE, differentiable=False)
def TREE_SCORES(
    keys: Tensor,
    records: Tensor,
    roots: Tensor,
    weights: Tensor,
    firsts: Tensor,
    *,
    targets: int,
    aggregate: str,
) -> TensorType:
    """Walks each row of `keys` down each tree, and combines the weights of the leaves in order.

    `roots` and `Field.NEXT` count the elements of `records`, a vector. A leaf's row of `weights`
    is for the targets from its entry of `firsts` on.
    """
    return TensorType(weights.dtype, (keys.shape[0], targets))


@TREE_SCORES.meaning
def _(
    keys: Array,
    records: Array,
    roots: Array,
    weights: Array,
    firsts: Array,
    *,
    targets: int,
    aggregate: str,
) -> Array:
    (combine, neutral), rows = AGGREGATES[aggregate], np.arange(len(keys))
    scores, unsigned = np.full((len(keys), targets), neutral, weights.dtype), f"u{keys.itemsize}"
    for root in roots:
        at = np.full(len(keys), root)
        while (records[at + Field.SPAN] != -1).any():
            column, low, span, following = (records[at + field] for field in Field)
            outside = (keys[rows, column] - low).view(unsigned) > span.view(unsigned)
            at = following + outside * len(Field)
        leaves = records[at + Field.LOW]
        places = rows[:, None], firsts[leaves, None] + np.arange(weights.shape[1])
        scores[places] = combine(scores[places], weights[leaves])
    return scores


def tree_scores(
    x: Tensor,
    roots: Array,
    splits: Splits,
    votes: Votes,
    *,
    leaves: int,
    targets: int,
    aggregate: str = "Add",
    members: Members | None = None,
) -> Tensor:
    """The scores [rows, targets] of `x` [rows, features], in the type of the votes' weights.

    `x` is float32 or float64, and the thresholds and members must have its type. `roots` are
    given as children are. A target that no leaf voted for scores 0.
    """
    members = members or Members(np.zeros(0, int), np.zeros(0, x.dtype))
    assert x.dtype == splits.thresholds.dtype == members.values.dtype and x.rank == 2
    features = x.shape[1] if isinstance(x.shape[1], int) else 2**31
    _check(roots, splits, votes, members, features, leaves, targets)
    tests = _ranges(splits, members)
    # One more leaf, without votes, fills up the roots.
    roots = np.pad(roots.astype(int), (0, -len(roots) % TREES_ABREAST), constant_values=~leaves)
    columns, tests.columns[...] = np.unique(tests.columns, return_inverse=True)
    keys = _keys(x, columns)
    records = _records(tests, roots, keys.dtype)
    starts = (2 * len(tests.lows) + np.arange(len(roots), dtype=keys.dtype)) * len(Field)
    weights, firsts = _weights(votes, leaves + 1, targets, aggregate)
    constants = map(x.graph.constant, (records.ravel(), starts, weights, firsts))
    scores = apply(TREE_SCORES, keys, *constants, targets=targets, aggregate=aggregate)
    neutral = AGGREGATES[aggregate][1]
    return where(equal(scores, neutral), 0, scores) if neutral else scores


def _check(
    roots: Array,
    splits: Splits,
    votes: Votes,
    members: Members,
    features: int,
    leaves: int,
    targets: int,
) -> None:
    hint = "convert the model again"
    for vectors in (splits, votes, members):
        if len({vector.shape for vector in vectors}) > 1:
            lengths = ", ".join(f"{len(x)} {name}" for name, x in vectors._asdict().items())
            raise ModelError(f"its trees have lists of different lengths: {lengths}", hint=hint)
    count, children = len(splits.features), np.concatenate([roots, splits.if_true, splits.if_false])
    for name, numbers, limit in [
        ("feature", splits.features, features),
        ("mode", splits.modes, len(Mode)),
        ("node", children[children >= 0], count),
        ("node", members.splits, count),
        ("leaf", ~children[children < 0].astype(int), leaves),
        ("leaf", votes.leaves, leaves),
        ("target", votes.targets, targets),
    ]:
        if (wrong := numbers[(numbers < 0) | (numbers >= limit)]).size:
            message = f"a tree names {name} {wrong[0]}, which is not from 0 to {limit - 1}"
            raise ModelError(message, hint=hint)
    # Splits that no other leads to are taken away, level by level. A cycle never comes free.
    edges = np.stack([splits.if_true, splits.if_false], 1).astype(int)
    parents = np.bincount(edges[edges >= 0], minlength=count)
    level = np.flatnonzero(parents == 0)
    while level.size:
        below, times = np.unique(edges[level][edges[level] >= 0], return_counts=True)
        parents[below] -= times
        level = below[parents[below] == 0]
    if parents.any():
        raise ModelError("a tree has a cycle: one of its nodes leads back to itself", hint=hint)


class _Tests(NamedTuple):
    """Whether the key in a column is from `lows` to `highs`, and the children for yes and no."""

    columns: Array
    """Twice the feature, and one more where a NaN has the largest key."""
    lows: Array
    highs: Array
    children: Array


def _key_type(dtype: DType) -> np.iinfo[np.signedinteger]:
    return np.iinfo(np.dtype(f"i{dtype.itemsize}"))


def _ordered(values: Array) -> Array:
    """Keys, with the least for a NaN. Both zeros have one."""
    limits = _key_type(values.dtype)
    sizes = np.abs(values).view(limits.dtype).astype(np.int64)
    return np.where(np.isnan(values), limits.min, np.where(values < 0, -sizes, sizes))


def _keys(x: Tensor, columns: Array) -> Tensor:
    limits = _key_type(x.dtype)
    if not columns.size:
        return pad(bitcast(x, limits.dtype), [0, 0], [0, 1])
    bits = bitcast(take(x, x.graph.constant(columns // 2), 1), limits.dtype)
    size, infinity = bits & limits.max, int(np.array(np.inf, x.dtype).view(limits.dtype))
    missing = x.graph.constant(np.where(columns % 2, limits.max, limits.min), limits.dtype)
    return where(size > infinity, missing, where(bits < 0, -size, size))


def _ranges(splits: Splits, members: Members) -> _Tests:
    """A test for each split. A set's further members are tested in turn by some more."""
    modes, limits = splits.modes, _key_type(splits.thresholds.dtype)
    unordered, missing = np.isnan(splits.thresholds), splits.missing_is_true.astype(bool)
    # Nothing is on either side of a NaN, so such a split has an empty set.
    is_set = (modes >= Mode.EQ) | unordered
    negated = (modes == Mode.NEQ) | (np.isin(modes, (Mode.GT, Mode.GTE)) & ~is_set)
    children = np.stack([splits.if_true, splits.if_false], 1).astype(np.int64)
    children[negated] = children[negated, ::-1]
    columns = 2 * splits.features.astype(np.int64) + ((missing == negated) & ~is_set)
    lows = np.where(is_set, limits.max, limits.min)
    highs = np.where(
        is_set, limits.max, _ordered(splits.thresholds) - np.isin(modes, (Mode.LT, Mode.GTE))
    )

    single = np.flatnonzero(np.isin(modes, (Mode.EQ, Mode.NEQ)) & ~unordered)
    of_nan = np.flatnonzero(is_set & missing & ~negated)
    listed = (modes[members.splits] == Mode.MEMBER) & ~np.isnan(members.values)
    owners = np.concatenate([single, of_nan, members.splits[listed]]).astype(np.int64)
    nans = np.full(len(of_nan), np.nan, members.values.dtype)
    keys = _ordered(np.concatenate([splits.thresholds[single], nans, members.values[listed]]))
    order = np.argsort(owners, kind="stable")
    owners, keys = owners[order], keys[order]
    further = np.diff(owners, prepend=-1) == 0
    places = np.where(further, len(modes) + np.cumsum(further) - 1, owners)
    tests = _Tests(
        *(np.concatenate([x, x[owners[further]]]) for x in (columns, lows, highs, children))
    )
    tests.lows[places] = tests.highs[places] = keys
    tests.children[places[np.flatnonzero(further) - 1], 1] = places[further]
    return tests


def _records(tests: _Tests, roots: Array, dtype: DType) -> Array:
    """Those of each test's two children, side by side, and then those of the roots."""
    nodes = np.concatenate([tests.children.ravel(), roots])
    if len(nodes) * len(Field) > np.iinfo(dtype).max:
        raise ModelError(
            f"its {len(nodes):,} nodes are too many", hint="use fewer or smaller trees"
        )
    records, inner = np.zeros((len(nodes), len(Field)), dtype), nodes >= 0
    records[:, Field.LOW], records[:, Field.SPAN] = ~nodes, -1
    records[:, Field.NEXT] = np.arange(len(nodes)) * len(Field)
    test = nodes[inner]
    spans = tests.highs[test] - tests.lows[test]
    records[inner] = np.stack(
        [tests.columns[test], tests.lows[test], spans, 2 * test * len(Field)], 1
    )
    return records


def _weights(votes: Votes, leaves: int, targets: int, aggregate: str) -> tuple[Array, Array]:
    """Each leaf's weights for a run of targets, as long as any leaf needs, and its first target."""
    (combine, neutral), dtype = AGGREGATES[aggregate], votes.weights.dtype
    firsts = np.full(leaves, targets)
    np.minimum.at(firsts, votes.leaves, votes.targets)
    width = int((votes.targets - firsts[votes.leaves]).max(initial=-1)) + 1
    require_memory(leaves * width * dtype.itemsize, "the weights of its leaves", ModelError)
    firsts = np.minimum(firsts, targets - width)
    weights = np.full((leaves, width), neutral, dtype)
    combine.at(weights, (votes.leaves, votes.targets - firsts[votes.leaves]), votes.weights)
    return weights, firsts.astype(np.int32 if targets < 2**31 else np.int64)
