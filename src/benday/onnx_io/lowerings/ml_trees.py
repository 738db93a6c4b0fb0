"""The tree ensembles of ai.onnx.ml."""

from __future__ import annotations

from typing import Any

import numpy as np

from benday import ops
from benday.errors import ModelError, UnsupportedError
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, FLOAT64, INT64, STRING, Array, is_float
from benday.onnx_io.importer.registry import ML, Deferred, lowers
from benday.onnx_io.lowerings.common import check_choice
from benday.onnx_io.lowerings.ml_common import (
    NO_FLOATS,
    NO_INTEGERS,
    NO_STRINGS,
    TRANSFORMS,
    beside,
    best,
    both_classes,
    check_count,
    entries,
    exceeds,
    finished,
    one_of,
    transformed,
)
from benday.onnx_io.lowerings.ml_forests import (
    Forest,
    floats_in,
    read_forest,
    thresholds_in,
    tree_rows,
)
from benday.ops.trees import Members, Mode, Splits, Votes, tree_scores

# In the order of TreeEnsemble's numbers for them.
_AGGREGATES = {"AVERAGE": "Add", "SUM": "Add", "MIN": "Min", "MAX": "Max"}


def _scores(
    x: Tensor, forest: Forest, targets: int, aggregate: str = "SUM", members: Members | None = None
) -> Tensor:
    """In float64 if `x` is, and else in float32."""
    check_choice("aggregate_function", aggregate, _AGGREGATES)
    if targets < 1:
        raise ModelError(f"n_targets is {targets}, but must be positive")
    roots, splits, votes, tree_of_leaf = forest
    _refuse_training(x)
    x = tree_rows(x, splits.features)
    if members is not None:
        members = members._replace(values=thresholds_in(x.dtype, members.values, np.array(Mode.EQ)))
    scores = tree_scores(
        x,
        roots,
        splits._replace(thresholds=thresholds_in(x.dtype, splits.thresholds, splits.modes)),
        votes._replace(weights=votes.weights.astype(x.dtype)),
        leaves=len(tree_of_leaf),
        targets=targets,
        aggregate=_AGGREGATES[aggregate],
        members=members,
    )
    return scores / len(roots) if aggregate == "AVERAGE" else scores


def _refuse_training(x: Tensor) -> None:
    """A weight before the trees would get the gradient 0, and silently stay as it is."""
    pending, reached = [x], {x}
    for tensor in pending:
        if tensor.role == "variable":
            raise UnsupportedError(
                f"trees have no gradient, so {tensor.name!r} cannot be trained through them",
                hint="leave it out of `trainable`, or fit the model again in its own library",
            )
        sources = tensor.producer.inputs if tensor.producer else ()
        pending += [y for y in dict.fromkeys(sources) if is_float(y.dtype) and y not in reached]
        reached.update(sources)


def _plus(scores: Tensor, bases: Array) -> Tensor:
    return scores + scores.graph.constant(bases, scores.dtype) if bases.any() else scores


@lowers("TreeEnsembleRegressor", domain=ML)
def tree_regressor(
    x: Tensor,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Tensor:
    bases = floats_in(attributes, "base_values")
    check_count("base_values", bases, 0, n_targets)
    forest = read_forest(attributes, "target")
    if n_targets == 1:
        # As in ONNX Runtime. For a decision path, skl2onnx repeats a leaf's weight for each class.
        # A vote for another target stays, to be refused.
        kept = forest.votes.targets != 0
        kept[np.unique(forest.votes.leaves, return_index=True)[1]] = True
        forest = forest._replace(votes=Votes(*(column[kept] for column in forest.votes)))
    scores = _scores(x, forest, n_targets, aggregate_function)
    return finished(ops.cast(_plus(scores, bases), FLOAT32), post_transform)


@lowers("TreeEnsembleClassifier", domain=ML)
def tree_classifier(
    x: Tensor,
    *,
    classlabels_int64s: Array = NO_INTEGERS,
    classlabels_strings: Array = NO_STRINGS,
    post_transform: str = "NONE",
    **attributes: Any,
) -> tuple[Tensor | Deferred, Tensor]:
    check_choice("post_transform", post_transform, TRANSFORMS)
    labels = one_of(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    bases, forest = floats_in(attributes, "base_values"), read_forest(attributes, "class")
    if len(labels) <= 2:
        return _two_classes(x, forest, labels, bases, post_transform)
    check_count("base_values", bases, 0, len(labels))
    ranked = scores = _plus(_scores(x, forest, len(labels)), bases)
    if not bases.size and not _unvoted_lose(forest, len(labels)):
        # A class without a vote scores 0, but cannot win.
        counting = forest.votes._replace(weights=np.ones_like(forest.votes.weights))
        counts = _scores(x, forest._replace(votes=counting), len(labels))
        ranked = ops.where(counts > 0, scores, -np.inf)
    return entries(labels, best(ranked)), transformed(ops.cast(scores, FLOAT32), post_transform)


def _unvoted_lose(forest: Forest, classes: int) -> bool:
    """Whether any vote beats none, or else each class has a tree whose leaves all vote for it."""
    leaves, targets, weights = forest.votes
    if (weights > 0).all():
        return True
    keys = np.sort(leaves * classes + targets)
    leaves, targets = np.divmod(keys[np.diff(keys, prepend=-1) != 0], classes)
    pairs, counts = np.unique(forest.tree_of_leaf[leaves] * classes + targets, return_counts=True)
    is_whole = counts == np.bincount(forest.tree_of_leaf)[pairs // classes]
    return len(np.unique(pairs[is_whole] % classes)) == classes


def _two_classes(
    x: Tensor, forest: Forest, labels: Array, bases: Array, transform: str
) -> tuple[Tensor | Deferred, Tensor]:
    """ONNX Runtime's rules, which converters rely on. Most give only the second class's score."""
    check_count("base_values", bases, 0, 1, 2)
    votes = forest.votes
    voted = np.unique(votes.targets).tolist()
    is_binary = len(labels) == 2 and len(voted) == 1
    is_probability = is_binary and bool((votes.weights >= 0).all())
    scores = _scores(x, forest, len(labels) if any(voted) else 1)
    first = ops.narrow(scores, 1, 0, 1)
    zero = x.graph.zeros(first.dtype, first.shape)
    if len(bases) == 2 and (1 in voted or len(labels) == 1):
        decisive = _plus(first, bases[1:])
        scores = beside(-decisive if 0 in voted else zero, decisive)
    elif 1 in voted:
        decisive = ops.narrow(scores, 1, 1, 1)
        scores = beside(_plus(first, bases) if 0 in voted else zero, decisive)
    else:
        decisive = _plus(first, bases[:1])
        scores = beside(decisive, zero) if len(bases) == 2 else decisive
    scores = ops.cast(scores, FLOAT32)
    if scores.shape[1] < len(labels):
        results = both_classes(scores, transform, is_probability)
    else:
        results = ops.narrow(finished(scores, transform), 1, 0, len(labels))
    if not is_binary and labels.dtype != STRING:
        labels = np.arange(2)
    return entries(np.resize(labels, 2), exceeds(decisive, 0.5 if is_probability else 0)), results


@lowers("TreeEnsemble", since=5, domain=ML)
def tree_ensemble(
    x: Tensor,
    *,
    leaf_targetids: Array,
    leaf_weights: Array,
    nodes_falseleafs: Array,
    nodes_falsenodeids: Array,
    nodes_featureids: Array,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Array,
    nodes_truenodeids: Array,
    tree_roots: Array,
    aggregate_function: int = 1,
    membership_values: Array = NO_FLOATS,
    n_targets: int | None = None,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Array = NO_INTEGERS,
    post_transform: int = 0,
) -> Tensor:
    check_choice("aggregate_function", aggregate_function, range(len(_AGGREGATES)))
    check_choice("post_transform", post_transform, range(len(TRANSFORMS)))
    if not all(is_float(each.dtype) for each in (x, leaf_weights, nodes_splits, membership_values)):
        raise ModelError("its input, leaf_weights, nodes_splits and members must be floats")
    if nodes_modes.dtype.kind not in "iu":
        raise ModelError("nodes_modes must hold integers")
    modes, missing = nodes_modes.ravel().astype(INT64), nodes_missing_value_tracks_true
    check_count("nodes_splits", nodes_splits, len(modes))
    check_count("nodes_missing_value_tracks_true", missing, 0, len(modes))
    splits = Splits(
        nodes_featureids,
        modes,
        nodes_splits.ravel().astype(FLOAT64),
        _children("nodes_truenodeids", nodes_truenodeids, nodes_trueleafs),
        _children("nodes_falsenodeids", nodes_falsenodeids, nodes_falseleafs),
        missing != 0 if missing.size else np.zeros(len(modes), bool),
    )
    leaves = np.arange(leaf_weights.size)
    roots = _children("tree_roots", tree_roots, np.zeros_like(tree_roots))
    forest = Forest(roots, splits, Votes(leaves, leaf_targetids, leaf_weights.ravel()), leaves)
    targets = int(leaf_targetids.max(initial=0)) + 1 if n_targets is None else n_targets
    members = _members(modes, membership_values.ravel().astype(FLOAT64))
    scores = _scores(x, forest, targets, list(_AGGREGATES)[aggregate_function], members)
    return ops.cast(finished(scores, TRANSFORMS[post_transform]), x.dtype)


def _children(attribute: str, numbers: Array, are_leaves: Array) -> Array:
    check_count(attribute, numbers, len(are_leaves))
    if numbers.min(initial=0) < 0:
        raise ModelError(f"{attribute} holds {numbers.min()}, which is no position")
    return np.where(are_leaves, ~numbers, numbers)


def _members(modes: Array, values: Array) -> Members:
    """A NaN ends each set, though the last may lack its own."""
    owners, ends = np.flatnonzero(modes == Mode.MEMBER), np.isnan(values)
    count = int(ends.sum()) + bool(values.size and not ends[-1])
    if count != len(owners):
        raise ModelError(
            f"membership_values has {count} set(s), but {len(owners)} node(s) need one"
        )
    return Members(owners[ends.cumsum()[~ends]], values[~ends])
