"""The attributes of small random tree ensembles."""

import collections

import numpy as np

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
FEATURES = 4


def rows(dtype=np.float32, count=60):
    """Many lie on a threshold, and some are missing."""
    random = np.random.default_rng(1)
    x = random.integers(-4, 5, (count, FEATURES)) / 2
    if np.dtype(dtype).kind == "f":
        x[random.random(x.shape) < 0.1] = np.nan
    return x.astype(dtype)


def forest(prefix, voted, low=-1.0, high=1.0, trees=3, sparse=False):
    """Each leaf votes for the targets `voted`, or if `sparse` for one of them."""
    random, lists = np.random.default_rng(2), collections.defaultdict(list)
    for tree in range(trees):
        for node in range(15):
            is_leaf = node >= 7
            fields = {
                "treeids": 2 * tree,
                "nodeids": node,
                "modes": "LEAF" if is_leaf else MODES[random.integers(len(MODES))],
                "featureids": int(random.integers(FEATURES)),
                "values": random.integers(-2, 3) / 2,
                "truenodeids": 0 if is_leaf else 2 * node + 1,
                "falsenodeids": 0 if is_leaf else 2 * node + 2,
                "missing_value_tracks_true": int(random.integers(2)),
            }
            for name, value in fields.items():
                lists[f"nodes_{name}"].append(value)
            targets = [voted[random.integers(len(voted))]] if sparse else voted
            for target in targets if is_leaf else ():
                weight = random.uniform(low, high) / trees
                fields = {"treeids": 2 * tree, "nodeids": node, "ids": target, "weights": weight}
                for name, value in fields.items():
                    lists[f"{prefix}_{name}"].append(value)
    return dict(lists)
