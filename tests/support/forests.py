"""Random decision trees with every kind of split, and a plain walk down them."""

import operator

import numpy as np

from benday.ops.trees import Members, Mode, Splits, Votes

SPLITS, LEAVES, FEATURES = 60, 25, 5
COMPARISONS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne]


def edge_values(dtype):
    """Few enough that features often equal thresholds."""
    tiny, one = np.finfo(dtype).smallest_subnormal, np.ones((), dtype)
    sizes = [0, tiny, np.nextafter(one, 0 * one), 1, 2, np.finfo(dtype).max, np.inf, np.nan]
    return np.array([*sizes, *np.negative(sizes)], dtype)


def random_forest(random, dtype, trees, targets, votes_per_leaf=2):
    """Children come after their parents, and trees share nodes."""
    values = edge_values(dtype)

    def children():
        later = random.integers(np.arange(SPLITS) + 1, SPLITS + 12)
        return np.where(later < SPLITS, later, ~random.integers(0, LEAVES, SPLITS))

    features, modes, missing = (random.integers(0, n, SPLITS) for n in (FEATURES, len(Mode), 2))
    splits = Splits(features, modes, random.choice(values, SPLITS), children(), children(), missing)
    voters = random.permutation(np.repeat(np.arange(LEAVES - 1), votes_per_leaf))
    weights = random.integers(-99, 99, len(voters)).astype(dtype) / 8
    votes = Votes(voters, random.integers(0, targets, len(voters)), weights)
    members = Members(
        random.choice(np.flatnonzero(modes == Mode.MEMBER), 25), random.choice(values, 25)
    )
    return random.integers(-2, 12, trees), splits, votes, members


def leaf_of(row, node, splits, members):
    while node >= 0:
        value, mode = row[splits.features[node]], splits.modes[node]
        if mode == Mode.MEMBER:
            holds = value in members.values[members.splits == node]
        else:
            holds = COMPARISONS[mode](value, splits.thresholds[node])
        holds = holds or (np.isnan(value) and splits.missing_is_true[node])
        node = (splits.if_true if holds else splits.if_false)[node]
    return ~node
