"""Files from skl2onnx and onnxmltools give ONNX Runtime's values and types."""

import warnings

import lightgbm
import numpy as np
import onnxmltools
import pytest
import xgboost
from onnxmltools.convert.common import data_types as tool_types
from skl2onnx import convert_sklearn
from skl2onnx.common import data_types as types
from sklearn import (
    calibration,
    cluster,
    compose,
    decomposition,
    ensemble,
    feature_extraction,
    feature_selection,
    impute,
    linear_model,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import is_classifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline

import benday
from against_runtime import assert_same, peer_of, text

ROWS = 150
RANDOM = np.random.default_rng(0)
NUMBERS = RANDOM.standard_normal((ROWS, 5)).astype(np.float32)
CODES = RANDOM.integers(0, 6, (ROWS, 2))
AMOUNT = NUMBERS[:, 0] + NUMBERS[:, 1] * NUMBERS[:, 2] + 2 * np.isin(CODES[:, 0], (1, 4)) - 0.7
THREE = np.digitize(AMOUNT, [-0.6, 0.6])
SENTENCE = "The cat, sat on a mat. Dogs don't bark; Zürich café 42 e-mail and of it"
INPUTS = {
    "floats": NUMBERS,
    "doubles": NUMBERS.astype(np.float64),
    "missing": np.where(RANDOM.random(NUMBERS.shape) < 0.15, np.float32("nan"), NUMBERS),
    "codes": CODES,
    "colours": text(["red", "grün", "blue", "", "teal", "pink"])[CODES],
    "texts": text([" ".join(RANDOM.choice(SENTENCE.split(), n % 12)) for n in range(1, ROWS + 1)]),
}
TARGETS = {
    "amount": AMOUNT,
    "amounts": np.stack([AMOUNT, NUMBERS[:, 3]], 1),
    "two": (AMOUNT > 0) * 1,
    "three": THREE * 10,
    "yes or no": np.array(["no", "yes"])[(AMOUNT > 0) * 1],
    "names": np.array(["low", "middle", "high"])[THREE],
    "two labels": np.stack([THREE, CODES[:, 0] % 2], 1),
}
SMALL = {"n_estimators": 6, "random_state": 0}
logistic = linear_model.LogisticRegression

# The input, the target, whether probabilities come as maps, and the steps.
PIPELINES = {
    "scaled logistic": ("floats", "names", True, [preprocessing.StandardScaler(), logistic()]),
    "binary logistic": ("floats", "two", False, [preprocessing.MinMaxScaler(), logistic()]),
    "double logistic": ("doubles", "three", False, [preprocessing.StandardScaler(), logistic()]),
    "ridge": ("floats", "amounts", False, [preprocessing.RobustScaler(), linear_model.Ridge()]),
    "ridge classifier": ("floats", "yes or no", False, [linear_model.RidgeClassifier()]),
    "hinge": (
        "floats",
        "three",
        False,
        [preprocessing.Normalizer("l1"), linear_model.SGDClassifier(random_state=0)],
    ),
    "svc": ("floats", "names", True, [svm.SVC(probability=True, random_state=0)]),
    "binary svc": ("floats", "two", False, [svm.SVC(kernel="poly")]),
    "voting svc": ("floats", "three", False, [svm.NuSVC(kernel="sigmoid")]),
    "svr": ("missing", "amount", False, [impute.SimpleImputer(), svm.SVR()]),
    "one class": ("floats", "two", False, [svm.OneClassSVM()]),
    "forest": ("floats", "names", True, [ensemble.RandomForestClassifier(**SMALL)]),
    "binary forest": ("missing", "two", True, [ensemble.RandomForestClassifier(**SMALL)]),
    "double forest": ("doubles", "amount", False, [ensemble.ExtraTreesRegressor(**SMALL)]),
    "scaled tree": (
        *("floats", "amounts", False),
        [preprocessing.StandardScaler(), tree.DecisionTreeRegressor(random_state=0)],
    ),
    "boosting": ("floats", "three", False, [ensemble.GradientBoostingClassifier(**SMALL)]),
    "binary boosting": (
        "floats",
        "yes or no",
        True,
        [ensemble.GradientBoostingClassifier(**SMALL)],
    ),
    "histograms": ("missing", "two", False, [ensemble.HistGradientBoostingClassifier(max_iter=5)]),
    "adaboost": ("floats", "names", True, [ensemble.AdaBoostClassifier(**SMALL)]),
    "isolation": ("floats", "two", False, [ensemble.IsolationForest(n_estimators=2)]),
    "bayes": ("floats", "names", True, [decomposition.PCA(3), naive_bayes.GaussianNB()]),
    "binarized": ("floats", "two", True, [preprocessing.Binarizer(), naive_bayes.BernoulliNB()]),
    "neighbours": ("floats", "names", True, [neighbors.KNeighborsClassifier(3)]),
    "perceptron": ("floats", "names", True, [neural_network.MLPClassifier(8, max_iter=5)]),
    "clusters": ("floats", "two", False, [feature_selection.SelectKBest(k=3), cluster.KMeans(3)]),
    "bins": ("floats", "amount", False, [preprocessing.KBinsDiscretizer(3, encode="onehot-dense")]),
    "calibrated": ("floats", "two", True, [calibration.CalibratedClassifierCV(logistic(), cv=2)]),
    "one against all": ("floats", "names", True, [multiclass.OneVsRestClassifier(logistic())]),
    "two outputs": ("floats", "two labels", False, [multioutput.MultiOutputClassifier(logistic())]),
    "one-hot codes": ("codes", "three", True, [preprocessing.OneHotEncoder(), logistic()]),
    "ordinal codes": ("codes", "amount", False, [preprocessing.OrdinalEncoder(), svm.LinearSVR()]),
    "one-hot strings": (
        *("colours", "names", True),
        [preprocessing.OneHotEncoder(drop="first"), logistic()],
    ),
    "missing strings": (
        *("colours", "two", False),
        [
            impute.SimpleImputer(missing_values="", strategy="most_frequent"),
            preprocessing.OrdinalEncoder(),
            tree.DecisionTreeClassifier(),
        ],
    ),
    "hashed": (
        *("colours", "two", False),
        [feature_extraction.FeatureHasher(8, input_type="string", dtype=np.float32)],
    ),
    "tf-idf": ("texts", "names", True, [TfidfVectorizer(ngram_range=(1, 2)), logistic()]),
    "counts": (
        *("texts", "two", False),
        [CountVectorizer(stop_words=["and", "of"]), naive_bayes.MultinomialNB()],
    ),
    "characters": ("texts", "two", False, [TfidfVectorizer(analyzer="char", ngram_range=(1, 2))]),
}


@pytest.fixture(autouse=True)
def quiet_libraries():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def declared(name, x, module=types):
    kinds = {"float32": "Float", "float64": "Double", "int64": "Int64", "object": "String"}
    return name, getattr(module, f"{kinds[x.dtype.name]}TensorType")([None, *x.shape[1:]])


def converted(pipeline, inputs, zipmap):
    last = pipeline.steps[-1][1]
    settings = {"target_opset": {"": 21, "ai.onnx.ml": 3}}
    if is_classifier(last):
        settings["options"] = {id(last): {"zipmap": zipmap}}
    if isinstance(last, ensemble.ExtraTreesRegressor):
        # The operator gives float32, and ONNX Runtime refuses a file that declares double.
        settings["final_types"] = [("y", types.FloatTensorType([None, 1]))]
    model = convert_sklearn(pipeline, "model", inputs, **settings)
    # Not every machine has the locale that ONNX Runtime asks for by default.
    for node in model.graph.node:
        if node.op_type == "StringNormalizer" and all(x.name != "locale" for x in node.attribute):
            node.attribute.add(name="locale", type=3, s=b"C.UTF-8")
    return model


def compare(model, feeds):
    session, peer = benday.InferenceSession(model, threads=1), peer_of(model)
    for ours, theirs in [
        *zip(session.get_inputs(), peer.get_inputs(), strict=True),
        *zip(session.get_outputs(), peer.get_outputs(), strict=True),
    ]:
        assert (ours.name, ours.type) == (theirs.name, theirs.type)
    for rows in (slice(None), slice(7, 8)):
        some = {name: x[rows] for name, x in feeds.items()}
        assert_same(session.run(None, some), peer.run(None, some), 1e-4)
    return session


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_of_scikit_learn(name):
    kind, target, zipmap, steps = PIPELINES[name]
    x = INPUTS[kind]
    pipeline = make_pipeline(*steps).fit(x, TARGETS[target])
    compare(converted(pipeline, [declared("x", x)], zipmap), {"x": x})


def test_a_table_of_mixed_columns_takes_one_program_after_its_text():
    columns = [*INPUTS["missing"].T[:2], *INPUTS["colours"].T]
    feeds = {f"column{n}": column[:, None] for n, column in enumerate(columns)}
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    categories = preprocessing.OneHotEncoder(handle_unknown="ignore")
    steps = compose.make_column_transformer((numbers, [0, 1]), (categories, [2, 3]))
    pipeline = make_pipeline(steps, ensemble.RandomForestClassifier(**SMALL))
    pipeline.fit(np.hstack(list(feeds.values())), TARGETS["names"])
    model = converted(pipeline, [declared(*each) for each in feeds.items()], True)
    feeds["column2"] = np.where(CODES[:, :1] == 0, "unseen", feeds["column2"])
    session = compare(model, feeds)
    kinds = [timing.kernel.kind == "host" for timing in session.profile(feeds, 1)]
    assert kinds == sorted(kinds, reverse=True)


def test_a_dictionary_of_features():
    rows = [{f"f{n}": float(x) for n, x in enumerate(row) if x > 0} for row in NUMBERS]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(), linear_model.Ridge())
    kind = types.DictionaryType(types.StringTensorType([1]), types.FloatTensorType([]))
    model = converted(pipeline.fit(rows, AMOUNT), [("x", kind)], False)
    session, peer = benday.InferenceSession(model), peer_of(model)
    assert session.get_inputs()[0].type == peer.get_inputs()[0].type
    for row in (rows[0], {"f1": 2.0, "unseen": 1.0}):
        assert_same(session.run(None, {"x": row}), peer.run(None, {"x": row}))


TABLE = np.hstack([CODES, INPUTS["missing"]]).astype(np.float32)


@pytest.mark.parametrize(
    ("target", "zipmap"), [("amount", False), ("two", True), ("three", False), ("names", True)]
)
def test_lightgbm_with_categorical_splits(target, zipmap):
    kind = lightgbm.LGBMRegressor if target == "amount" else lightgbm.LGBMClassifier
    lenient = {"min_child_samples": 3, "min_data_per_group": 3, "cat_smooth": 1, "cat_l2": 1}
    booster = kind(**SMALL, **lenient, n_jobs=1, verbose=-1)
    booster.fit(TABLE, TARGETS[target], categorical_feature=[0, 1])
    inputs = [declared("x", TABLE, tool_types)]
    model = onnxmltools.convert_lightgbm(booster, initial_types=inputs, zipmap=zipmap)
    assert b"BRANCH_EQ" in model.SerializeToString()
    assert compare(model, {"x": TABLE}).compilations == 1


@pytest.mark.parametrize(
    ("kind", "y", "objective"),
    [
        (xgboost.XGBRegressor, AMOUNT, "reg:squarederror"),
        (xgboost.XGBRegressor, np.exp(AMOUNT / 4), "count:poisson"),
        (xgboost.XGBClassifier, TARGETS["two"], "binary:logistic"),
        (xgboost.XGBClassifier, THREE, "multi:softprob"),
    ],
)
def test_xgboost(kind, y, objective):
    booster = kind(**SMALL, objective=objective, n_jobs=1).fit(TABLE, y)
    model = onnxmltools.convert_xgboost(booster, initial_types=[declared("x", TABLE, tool_types)])
    assert compare(model, {"x": TABLE}).compilations == 1


def test_the_paths_and_leaves_of_a_forest():
    forest = ensemble.RandomForestClassifier(2, max_depth=3, random_state=0).fit(NUMBERS, THREE)
    options = {"zipmap": False, "decision_path": True, "decision_leaf": True}
    model = convert_sklearn(forest, "model", [declared("x", NUMBERS)], options=options)
    leaves = compare(model, {"x": NUMBERS}).run(["decision_leaf"], {"x": NUMBERS})[0]
    assert leaves.tolist() == forest.apply(NUMBERS).tolist()
