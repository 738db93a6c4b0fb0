"""The trees of TreeEnsembleClassifier and TreeEnsembleRegressor, read from their attributes."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from benday import ops
from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import guard
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, FLOAT64, INT64, Array, DType
from benday.onnx_io.lowerings.ml_common import (
    NO_FLOATS,
    NO_INTEGERS,
    NO_STRINGS,
    as_rows,
    check_count,
)
from benday.ops.trees import Mode, Splits, Votes

_LEAF, _UNKNOWN = -1, -2
_MODES = {"LEAF": _LEAF} | {f"BRANCH_{x.name}": int(x) for x in Mode if x != Mode.MEMBER}
_AGAIN = "convert the model again"


class Forest(NamedTuple):
    roots: Array
    splits: Splits
    votes: Votes
    tree_of_leaf: Array
    """The trees are numbered from 0."""


def tree_rows(x: Tensor, features: Array) -> Tensor:
    """As floats that are wide enough for these features."""
    rows = as_rows(x)
    if not guard(rows.shape[1], ">", needed := int(features.max(initial=-1))):
        raise ShapeError(f"a tree names feature {needed}, which {x.describe()} lacks")
    return rows if rows.dtype == FLOAT64 else ops.cast(rows, FLOAT32)


def floats_in(attributes: dict[str, Any], name: str) -> Array:
    """Takes out an attribute that is a list, or from version 3 on a tensor."""
    listed, tensor = attributes.pop(name, NO_FLOATS), attributes.pop(f"{name}_as_tensor", NO_FLOATS)
    if listed.size and tensor.size:
        raise ModelError(f"it has both {name} and {name}_as_tensor", _AGAIN)
    if tensor.dtype.kind != "f":
        raise ModelError(f"{name}_as_tensor must hold floats", _AGAIN)
    values: Array = tensor.ravel() if tensor.size else listed
    return values


def thresholds_in(dtype: DType, thresholds: Array, modes: Array) -> Array:
    """Thresholds of `dtype` that divide its numbers exactly as these do."""
    with np.errstate(over="ignore"):
        near = thresholds.astype(dtype)
    if dtype.itemsize >= thresholds.dtype.itemsize:
        return near
    below = np.where(near > thresholds, np.nextafter(near, -np.inf), near)
    above = np.where(near < thresholds, np.nextafter(near, np.inf), near)
    cases = [np.isin(modes, (Mode.LEQ, Mode.GT)), np.isin(modes, (Mode.LT, Mode.GTE))]
    return np.select(cases, [below, above], np.where(near == thresholds, near, np.nan))


class _Index:
    """Finds the positions of nodes from their trees and numbers."""

    def __init__(self, trees: Array, nodes: Array) -> None:
        if min(trees.min(), nodes.min()) < -(2**31) or max(trees.max(), nodes.max()) >= 2**31:
            raise ModelError("the number of a tree or a node does not fit 32 bits", _AGAIN)
        self._trees, self._nodes, keys = trees, nodes, (trees << 32) + nodes
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        for at in self._order[1:][np.diff(self._keys) == 0][:1]:
            raise ModelError(f"tree {trees[at]} has two nodes numbered {nodes[at]}", _AGAIN)

    def find(self, attribute: str, trees: Array, nodes: Array) -> Array:
        found: Array = self._order.take(self._keys.searchsorted((trees << 32) + nodes), mode="clip")
        for at in np.flatnonzero((self._trees[found] != trees) | (self._nodes[found] != nodes))[:1]:
            message = f"{attribute} names node {nodes[at]} of tree {trees[at]}, which has none such"
            raise ModelError(message, _AGAIN)
        return found


def read_forest(attributes: dict[str, Any], prefix: str) -> Forest:
    """`prefix` begins the names of the leaves' attributes. None may be left over."""
    given = dict(attributes)

    def column(name: str, count: int) -> Array:
        values: Array = given.pop(name, NO_INTEGERS)
        check_count(name, values, count)
        return values

    names = given.pop("nodes_modes", NO_STRINGS)
    if not (count := len(names)):
        raise ModelError("it has no nodes_modes, and so no tree", _AGAIN)
    modes = np.fromiter(map(_MODES.get, names.tolist(), itertools.repeat(_UNKNOWN)), INT64, count)
    for name in names[modes == _UNKNOWN][:1]:
        raise ModelError(f"nodes_modes cannot hold {name!r:.40}", f"use {', '.join(_MODES)}")
    trees, is_leaf = column("nodes_treeids", count), modes == _LEAF
    index, inner = _Index(trees, column("nodes_nodeids", count)), ~is_leaf
    as_child = np.where(is_leaf, -is_leaf.cumsum(), inner.cumsum() - 1)
    thresholds = floats_in(given, "nodes_values")
    check_count("nodes_values", thresholds, count)
    missing = given.pop("nodes_missing_value_tracks_true", NO_INTEGERS)
    check_count("nodes_missing_value_tracks_true", missing, 0, count)
    if_true, if_false = (
        as_child[index.find(name, trees[inner], column(name, count)[inner])]
        for name in ("nodes_truenodeids", "nodes_falsenodeids")
    )
    features = column("nodes_featureids", count)[inner]
    follows = missing[inner] == 1 if missing.size else np.zeros(len(features), bool)
    splits = Splits(features, modes[inner], thresholds[inner], if_true, if_false, follows)

    weights = floats_in(given, f"{prefix}_weights")
    voters = [column(f"{prefix}_{name}", len(weights)) for name in ("treeids", "nodeids")]
    leaves = ~as_child[index.find(f"{prefix}_nodeids", *voters)]
    # Old converters give weights to inner nodes too, which ONNX Runtime ignores.
    votes = Votes(
        *(x[leaves >= 0] for x in (leaves, column(f"{prefix}_ids", len(weights)), weights))
    )
    floats_in(given, "nodes_hitrates")
    for name in given:
        raise ModelError(f"it has no attribute {name!r}", hint="check its spelling")
    # The first node that a tree lists is its root.
    _, firsts, numbers = np.unique(trees, return_index=True, return_inverse=True)
    return Forest(as_child[np.sort(firsts)], splits, votes, numbers[is_leaf])
