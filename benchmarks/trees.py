"""Forests and boosted trees beside ONNX Runtime, as their converters write them."""

import numpy as np

from benchmarks.engines import ORACLE, bind, open_engines
from benchmarks.rows import row, speedup
from benchmarks.timing import take_turns

FEATURES = 30


def examples(count, seed):
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, FEATURES), np.float32)
    value = np.sin(x[:, :8]).sum(1) + x[:, 8] * x[:, 9] + 0.5 * random.standard_normal(count)
    return x, value, np.digitize(value, [-1, 1])


def converted(kind):
    import onnxmltools
    import skl2onnx
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn import ensemble

    x, value, label = examples(5000, seed=0)
    types = [("X", FloatTensorType([None, FEATURES]))]
    match kind:
        case "forest":
            return skl2onnx.to_onnx(
                ensemble.RandomForestClassifier(random_state=0).fit(x, label), x[:1]
            )
        case "boosting":
            model = ensemble.GradientBoostingRegressor(random_state=0, max_features=0.3)
            return skl2onnx.to_onnx(model.fit(x, value), x[:1])
        case "lightgbm":
            import lightgbm

            model = lightgbm.LGBMClassifier(n_jobs=1, verbose=-1).fit(x, np.sign(label))
            return onnxmltools.convert_lightgbm(model, initial_types=types)
        case "xgboost":
            import xgboost

            model = xgboost.XGBClassifier(n_jobs=1).fit(x, label)
            return onnxmltools.convert_xgboost(model, initial_types=types)
    raise KeyError(kind)


def as_array(output):
    return np.array([[*x.values()] for x in output]) if isinstance(output, list) else output


@row("trees-xgboost", "xgboost")
@row("trees-lightgbm", "lightgbm")
@row("trees-boosting", "boosting")
@row("trees-forest", "forest")
def trees(name, settings, kind):
    """With the libraries' default sizes. The forest and LightGBM give a dict for each row."""
    model = converted(kind).SerializeToString()
    _, runners = open_engines(model, settings.threads, openvino=False)
    for rows, target in [(3000, 2.0), (1, 1.0)]:
        feeds = {"X": examples(rows, seed=1)[0]}
        ours, theirs = ([*map(as_array, runners[x](feeds))] for x in ("Benday", ORACLE))
        np.testing.assert_allclose(ours[-1], theirs[-1], rtol=1e-4, atol=1e-5)
        if len(ours) > 1:
            # Where two classes have as many votes, the order of the sum decides.
            second, first = np.sort(theirs[1])[:, -2:].T
            np.testing.assert_array_equal(*(x[0][first - second > 1e-5] for x in (ours, theirs)))
        seconds = take_turns(bind(runners, feeds), settings)
        yield speedup(f"{name}-{rows}", seconds, at_least=target, unit="us")
