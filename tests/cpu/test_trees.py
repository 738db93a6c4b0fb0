"""Ensembles of trees against a plain walk, at the values where comparisons are delicate."""

import numpy as np
import pytest

import benday
from benday.ops.trees import Splits, tree_scores
from forests import FEATURES, LEAVES, SPLITS, edge_values, leaf_of, random_forest


def session_for(dtype, roots, splits, votes, members, targets=3, aggregate="Add"):
    ir = benday.Ir()
    x = ir.main.input("x", dtype, ["rows", FEATURES])
    given = {"leaves": LEAVES, "targets": targets, "aggregate": aggregate, "members": members}
    ir.main.outputs = [tree_scores(x, roots, splits, votes, **given)]
    return benday.InferenceSession(ir, options=benday.Options(poison=True))


@pytest.mark.parametrize("seed", range(12))
def test_scores_are_those_of_a_plain_walk(seed):
    random, dtype = np.random.default_rng(seed), ("float32", "float64")[seed % 2]
    aggregate, combine = [("Add", sum), ("Min", min), ("Max", max)][seed % 3]
    targets, per_leaf = [(1, 1), (3, 4), (5, 1), (37, 2)][seed // 3]
    roots, splits, votes, members = random_forest(random, dtype, 1 + 2 * seed, targets, per_leaf)
    x, expected = (
        random.choice(edge_values(dtype), (150, FEATURES)),
        np.zeros((150, targets), dtype),
    )
    for row, scores in zip(x, expected):
        leaves = [leaf_of(row, root, splits, members) for root in roots]
        cast = np.concatenate([np.flatnonzero(votes.leaves == leaf) for leaf in leaves])
        for target in set(votes.targets[cast]):
            scores[target] = combine(votes.weights[cast][votes.targets[cast] == target])
    session = session_for(dtype, roots, splits, votes, members, targets, aggregate)
    for rows in (150, 1):
        [scores] = session.run(None, {"x": x[:rows]})
        np.testing.assert_array_equal(scores, expected[:rows], strict=True)


def test_trees_that_are_single_leaves():
    _, splits, votes, _ = random_forest(np.random.default_rng(0), "float32", 1, 1, 1)
    session = session_for(
        "float32", np.array([~3, ~4]), Splits(*(x[:0] for x in splits)), votes, None, 1
    )
    [scores] = session.run(None, {"x": np.ones((2, FEATURES), np.float32)})
    assert scores.tolist() == [[votes.weights[np.isin(votes.leaves, (3, 4))].sum()]] * 2


@pytest.mark.parametrize(
    ("part", "field", "value", "message"),
    [
        (1, "if_false", 7, "cycle"),
        (1, "if_true", SPLITS, "node 60"),
        (1, "if_true", ~LEAVES, "leaf 25"),
        (1, "features", FEATURES, "feature 5"),
        (1, "features", -1, "feature -1"),
        (1, "modes", 7, "mode 7"),
        (2, "targets", 3, "target 3"),
        (2, "leaves", -1, "leaf -1"),
    ],
)
def test_a_malformed_tree_is_refused(part, field, value, message):
    forest = random_forest(np.random.default_rng(0), "float32", 4, 3)
    getattr(forest[part], field)[7] = value
    with pytest.raises(benday.ModelError, match=message):
        session_for("float32", *forest)
