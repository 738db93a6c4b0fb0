"""Single nodes of ai.onnx.ml, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import benday
from against_runtime import ML, check, model_of, one_node, peer_of, results_of, text
from random_forests import forest, rows

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]
X = np.random.default_rng(0).random((30, 4), np.float32) - np.float32(0.3)
WORDS = text([["a", "é"], ["", "zz"]])


def numbers(count, seed=0):
    return (np.random.default_rng(seed).random(count) - 0.4).tolist()


def agrees(operator, *inputs, tolerance=2e-5, **attributes):
    outputs = 2 if operator.endswith("Classifier") else 1
    check(*one_node(operator, *inputs, outputs=outputs, domain=ML, **attributes), tolerance)


def ours(operator, *inputs, **attributes):
    outputs = 2 if operator.endswith("Classifier") else 1
    return results_of(*one_node(operator, *inputs, outputs=outputs, domain=ML, **attributes))


def a_map(key, value, items):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, [])), items


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int32"])
def test_features_of_each_type(dtype):
    x = rows(dtype)
    agrees("Scaler", x, offset=numbers(4), scale=numbers(4, 1), tolerance=0)
    for norm in ("MAX", "L1", "L2"):
        agrees("Normalizer", np.vstack([x, 0 * x[:1]]), norm=norm)
    agrees("FeatureVectorizer", x, x, inputdimensions=[2, 6])
    agrees("ArrayFeatureExtractor", x[0], np.array([[3, 0], [0, 1]]))
    agrees("TreeEnsembleClassifier", x, classlabels_int64s=[3, 1, 2], **forest("class", [0, 1, 2]))


FLOAT_MAP = a_map(TensorProto.INT64, TensorProto.FLOAT, {4: 2.5, 1: -1.25})
TEXT_MAP = a_map(TensorProto.INT64, TensorProto.STRING, {4: "25", 1: "-1"})
KEYS = np.random.default_rng(0).permutation(2000)[:777]
NODES = [
    ("Imputer", rows(), {"imputed_value_floats": numbers(4), "replaced_value_float": np.nan}),
    ("Imputer", rows(), {"imputed_value_floats": [9.0], "replaced_value_float": 0.5}),
    ("Imputer", rows("int64"), {"imputed_value_int64s": [9], "replaced_value_int64": -1}),
    ("Binarizer", np.nan_to_num(rows()), {"threshold": 0.5}),
    ("OneHotEncoder", np.nan_to_num(rows()), {"cats_int64s": [0, 1, 1, -2]}),
    ("OneHotEncoder", WORDS, {"cats_strings": ["é", "", "a"]}),
    ("CategoryMapper", WORDS, {"cats_strings": ["é", "a"], "cats_int64s": [4, 2]}),
    ("CategoryMapper", rows("int64"), {"cats_strings": ["é", "a"], "cats_int64s": [1, -2]}),
    ("LabelEncoder", WORDS, {"ml": 1, "classes_strings": ["zz", "a"]}),
    ("LabelEncoder", rows("int64"), {"ml": 1, "classes_strings": ["zz", "a"]}),
    ("LabelEncoder", WORDS, {"keys_strings": ["zz", "a"], "values_strings": ["y", "b"]}),
    ("LabelEncoder", text("a"), {"keys_strings": ["zz", "a"], "values_floats": [1.0, 2.0]}),
    ("LabelEncoder", np.array(2), {"keys_int64s": [2], "values_strings": ["two"]}),
    ("LabelEncoder", np.arange(-1, 2001), {"keys_int64s": KEYS, "values_floats": numbers(777)}),
    ("LabelEncoder", rows(), {"ml": 4, "keys_floats": [0.5, np.nan], "values_int64s": [4, 5]}),
    ("ZipMap", X, {"classlabels_strings": list("dbca")}),
    ("ZipMap", X[0], {"classlabels_int64s": [4, 1, 2, 3]}),
    ("DictVectorizer", FLOAT_MAP, {"int64_vocabulary": [4, 0, 1, 4]}),
    *(
        ("CastMap", FLOAT_MAP, {"cast_to": to, "map_form": form, "max_map": 6})
        for to in ("TO_FLOAT", "TO_INT64", "TO_STRING")
        for form in ("DENSE", "SPARSE")
    ),
]


@pytest.mark.parametrize(("operator", "x", "attributes"), NODES, ids=[x[0] for x in NODES])
def test_a_node(operator, x, attributes):
    agrees(operator, x, **attributes)


def test_a_nan_is_no_category():
    """ONNX Runtime casts it to an integer, which on Arm is 0."""
    (found,) = ours("OneHotEncoder", np.float32([np.nan, 0, 1]), cats_int64s=[0, 1])
    np.testing.assert_array_equal(found, [[0, 0], [1, 0], [0, 1]])


def test_a_map_of_strings():
    """ONNX Runtime cannot be fed one."""
    assert ours("DictVectorizer", TEXT_MAP, int64_vocabulary=[4, 0])[0].tolist() == [["25", ""]]
    assert ours("CastMap", TEXT_MAP)[0].tolist() == [[-1, 25]]


def machine(classes, probabilities=False):
    pairs = classes * (classes - 1) // 2
    attributes = {
        "classlabels_ints": list(range(5, 5 + classes)),
        "coefficients": numbers(2 * classes * (classes - 1)),
        "vectors_per_class": [2] * classes,
        "support_vectors": numbers(8 * classes, 1),
        "rho": [0.01] * pairs,
        "kernel_params": [0.5, 0.1, 3.0],
    }
    slopes = {"prob_a": [20 * x for x in numbers(pairs)], "prob_b": numbers(pairs, 2)}
    return attributes | slopes if probabilities else attributes


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("scores", [1, 3])
def test_transforms(transform, scores):
    common = {"post_transform": transform, "tolerance": 1e-3 if transform == "PROBIT" else 2e-5}
    linear = {"coefficients": numbers(4 * scores), "intercepts": numbers(scores), **common}
    agrees("LinearRegressor", X, targets=scores, **linear)
    trees = forest("target", range(scores)) | {"base_values": [0.1] * scores}
    agrees("TreeEnsembleRegressor", rows(), n_targets=scores, **trees, **common)
    # With two classes and PROBIT, ONNX Runtime leaves a column unwritten.
    if scores > 1 or transform != "PROBIT":
        labels = list("abc")[: max(scores, 2)]
        agrees("LinearClassifier", X, classlabels_strings=labels, **linear)
        agrees("SVMClassifier", X, **machine(len(labels)), **common)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_kernels(kernel):
    agrees("SVMClassifier", X, kernel_type=kernel, **machine(4))
    shared = {name: machine(2)[name] for name in ("support_vectors", "kernel_params", "rho")}
    agrees("SVMRegressor", X, kernel_type=kernel, n_supports=4, coefficients=numbers(4), **shared)


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_probabilities_of_support_vectors(classes):
    agrees("SVMClassifier", X, kernel_type="RBF", **machine(classes, probabilities=True))


@pytest.mark.parametrize("classes", [2, 3])
def test_machines_without_support_vectors(classes):
    common = {"rho": [0.1], "kernel_params": [0.0] * 3}
    labels = list("abc")[:classes]
    weights = numbers(4 * classes)
    agrees("SVMClassifier", X, classlabels_strings=labels, coefficients=weights, **common)
    agrees("SVMRegressor", X, coefficients=numbers(4), one_class=classes - 2, **common)


@pytest.mark.parametrize("bases", [[], [0.1], [0.1, -0.2]])
@pytest.mark.parametrize("lowest", [0, -1])
@pytest.mark.parametrize("voted", [[0], [1], [0, 1]])
def test_trees_with_two_classes(voted, lowest, bases):
    trees = forest("class", voted, lowest) | ({"base_values": bases} if bases else {})
    agrees("TreeEnsembleClassifier", rows(), classlabels_int64s=[5, 7], **trees)
    trees |= {"classlabels_strings": ["b", "a"], "post_transform": "LOGISTIC"}
    agrees("TreeEnsembleClassifier", rows(), **trees)


def test_a_class_without_votes_does_not_win():
    trees = forest("class", [0, 1, 2], high=-0.1, trees=2, sparse=True)
    agrees("TreeEnsembleClassifier", rows(), classlabels_strings=list("abc"), **trees)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates(aggregate):
    trees = forest("target", [0, 1], sparse=True)
    agrees("TreeEnsembleRegressor", rows(), n_targets=2, aggregate_function=aggregate, **trees)


@pytest.mark.parametrize("nudge", [-1e-12, 0, 1e-12])
def test_double_thresholds_divide_floats_exactly(nudge):
    trees = forest("target", [0])
    for name, shift in (("nodes_values", nudge), ("target_weights", 0)):
        trees[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(trees.pop(name)) + shift)
    agrees("TreeEnsembleRegressor", rows("float64"), n_targets=1, **trees)
    results = [
        ours("TreeEnsembleRegressor", rows(dtype), n_targets=1, **trees)[0]
        for dtype in ("float32", "float64")
    ]
    np.testing.assert_allclose(*results, atol=1e-6)


@pytest.mark.parametrize("operator", ["Div", "Mul"])
def test_scaled_features_meet_their_thresholds_exactly(operator):
    x, (offset, scale) = np.arange(1, 60, dtype=np.float32)[:, None], np.float32([0.3, 0.7])
    scaled = (x[:, 0] - offset) / scale if operator == "Div" else (x[:, 0] - offset) * scale
    stumps = np.arange(len(x)).tolist()
    trees = {
        "nodes_treeids": np.repeat(stumps, 3).tolist(),
        "nodes_nodeids": [0, 1, 2] * len(x),
        "nodes_modes": ["BRANCH_EQ", "LEAF", "LEAF"] * len(x),
        "nodes_values": np.repeat(scaled * scale, 3).tolist(),
        "nodes_featureids": [0] * 3 * len(x),
        "nodes_truenodeids": [1] * 3 * len(x),
        "nodes_falsenodeids": [2] * 3 * len(x),
        "target_treeids": stumps,
        "target_nodeids": [1] * len(x),
        "target_ids": [0] * len(x),
        "target_weights": [1.0] * len(x),
    }
    nodes = [
        helper.make_node("Sub", ["x", "offset"], ["centred"]),
        helper.make_node(operator, ["centred", "scale"], ["once"]),
        helper.make_node("Scaler", ["once"], ["twice"], domain=ML, scale=[float(scale)]),
        helper.make_node(
            "TreeEnsembleRegressor", ["twice"], ["y"], domain=ML, n_targets=1, **trees
        ),
    ]
    held = [numpy_helper.from_array(offset, "offset"), numpy_helper.from_array(scale, "scale")]
    (y,) = results_of(model_of(nodes, {"x": x}, ["y"], initializers=held), {"x": x})
    assert (y == 1).all()


def damaged(name, position, value):
    trees = forest("target", [0]) | {"n_targets": 1}
    trees[name][position : position + 1] = [] if value is None else [value]
    return trees


MALFORMED = [
    ("TreeEnsembleRegressor", damaged("nodes_truenodeids", 3, 0), "cycle"),
    ("TreeEnsembleRegressor", damaged("nodes_truenodeids", 3, 3), "cycle"),
    ("TreeEnsembleRegressor", damaged("nodes_falsenodeids", 3, 99), "node 99 of tree 0"),
    ("TreeEnsembleRegressor", damaged("nodes_falsenodeids", 3, 2**33 + 1), "has none such"),
    ("TreeEnsembleRegressor", damaged("nodes_nodeids", 3, 2), "two nodes"),
    ("TreeEnsembleRegressor", damaged("nodes_featureids", 3, 4), "feature 4"),
    ("TreeEnsembleRegressor", damaged("nodes_featureids", 3, -1), "feature -1"),
    ("TreeEnsembleRegressor", damaged("nodes_modes", 3, "BRANCH"), "'BRANCH'"),
    ("TreeEnsembleRegressor", damaged("nodes_values", 3, None), "nodes_values must have 45"),
    ("TreeEnsembleRegressor", damaged("target_ids", 3, 1), "target 1"),
    ("TreeEnsembleRegressor", damaged("target_treeids", 3, 1), "of tree 1"),
    ("TreeEnsembleRegressor", forest("target", [0]), "n_targets"),
    ("TreeEnsembleRegressor", forest("target", [0]) | {"n_targets": 1, "base": 1}, "'base'"),
    ("TreeEnsembleClassifier", forest("class", [0]), "exactly one of classlabels"),
    ("TreeEnsembleClassifier", forest("class", [2]) | {"classlabels_int64s": [0, 1]}, "target 2"),
    ("LinearRegressor", {"coefficients": numbers(3)}, "3 features"),
    ("LinearRegressor", {"coefficients": numbers(4), "targets": 3}, "3 rows"),
    ("LinearRegressor", {"coefficients": numbers(4), "post_transform": "EXP"}, "'EXP'"),
    ("LinearClassifier", {"coefficients": numbers(12), "classlabels_ints": [0, 1]}, "labels"),
    ("SVMClassifier", machine(3) | {"rho": [0.0]}, "rho must have 3"),
    ("SVMClassifier", machine(3) | {"vectors_per_class": [7, -1, 0]}, "negative"),
    ("SVMClassifier", machine(3) | {"kernel_type": "CUBIC"}, "'CUBIC'"),
    ("Scaler", {"scale": numbers(3)}, "scale must have 1 or 4"),
    ("Scaler", {"scale": [1, 2]}, "must be of type FLOATS"),
    ("Imputer", {"imputed_value_int64s": [1]}, "imputed_value_floats"),
    ("ZipMap", {"classlabels_int64s": [1]}, "1 features"),
    ("ZipMap", {"classlabels_strings": [b"\xff"]}, "UTF-8"),
    ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [1, 2]}, "values must have 1"),
    ("LabelEncoder", {"keys_strings": ["a"], "values_int64s": [1]}, "keys are strings"),
    ("DictVectorizer", {"int64_vocabulary": [1]}, "must be a map"),
]


@pytest.mark.parametrize(("operator", "attributes", "cause"), MALFORMED)
def test_a_malformed_node_is_named(operator, attributes, cause):
    with pytest.raises(benday.ModelError, match=f"node 'tested'.*{cause}"):
        ours(operator, X, **attributes)


@pytest.mark.parametrize(
    ("x", "categories"), [(WORDS, {"cats_strings": ["a"]}), (np.arange(2), {"cats_int64s": [1]})]
)
def test_an_unknown_category_is_refused_where_the_model_asks(x, categories):
    with pytest.raises(benday.InputError, match=r"'tested'.*unknown"):
        ours("OneHotEncoder", x, zeros=0, **categories)


@pytest.mark.parametrize("given", [[{1: 1.0}], {"1": 1.0}, {1: "one"}, {1: [1.0, 2.0]}])
def test_a_wrong_map_is_refused(given):
    with pytest.raises(benday.InputError, match="input 'x0'"):
        ours("DictVectorizer", (FLOAT_MAP[0], given), int64_vocabulary=[1])


def test_no_rows_give_no_results():
    labels, scores = ours("SVMClassifier", X[:0], **machine(3, probabilities=True))
    assert (labels.shape, scores.shape) == ((0,), (0, 3))
    trees = forest("class", [0]) | {"classlabels_strings": ["a", "b"]}
    labels, scores = ours("TreeEnsembleClassifier", X[:0], **trees)
    assert (labels.dtype, labels.shape, scores.shape) == (object, (0,), (0, 2))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 2])
def test_a_leaf_that_votes_twice_for_a_target(aggregate, targets):
    trees = forest("target", [0, targets - 1, 0])
    settings = {"n_targets": targets, "aggregate_function": aggregate}
    check(*one_node("TreeEnsembleRegressor", rows(), domain=ML, **settings, **trees))


VECTORS = {"support_vectors": numbers(20), "kernel_type": "RBF", "kernel_params": [0.7, 0.0, 3.0]}
CLASSES = {"classlabels_ints": [0, 1, 2], "coefficients": numbers(12), "intercepts": numbers(3)}
DIFFERENTIABLE = {
    "ArrayFeatureExtractor": {},
    "FeatureVectorizer": {"inputdimensions": [3]},
    "Imputer": {"imputed_value_floats": [9.0], "replaced_value_float": np.nan},
    "LinearClassifier": {**CLASSES, "post_transform": "SOFTMAX"},
    "LinearRegressor": {"coefficients": numbers(8), "intercepts": numbers(2), "targets": 2},
    "Normalizer": {"norm": "L2"},
    "Scaler": {"offset": numbers(4), "scale": numbers(4, 1)},
    "SVMRegressor": {**VECTORS, "coefficients": numbers(5), "n_supports": 5, "rho": [0.1]},
    "SVMClassifier": {
        **VECTORS,
        "classlabels_ints": [0, 1, 2],
        "coefficients": numbers(10),
        "rho": numbers(3),
        "vectors_per_class": [2, 1, 2],
    },
}


@pytest.mark.parametrize("operator", DIFFERENTIABLE)
def test_gradients_are_the_peers_differences(operator):
    inputs = [X[:3], np.array([3, 0, 3])][: 1 + (operator == "ArrayFeatureExtractor")]
    outputs = 2 if operator.endswith("Classifier") else 1
    model, feeds = one_node(
        operator, *inputs, outputs=outputs, domain=ML, **DIFFERENTIABLE[operator]
    )
    (name, x), peer, random = next(iter(feeds.items())), peer_of(model), np.random.default_rng(0)
    factors = random.standard_normal(peer.run(None, feeds)[-1].shape, np.float32)
    ir = benday.load(model, {key: feed.shape for key, feed in feeds.items()})
    loss = benday.ops.reduce_sum(ir.main.outputs[-1] * factors)
    ir.main.outputs = benday.grad(loss, ir.main.inputs[:1])
    [gradient] = benday.InferenceSession(ir).run(None, feeds)
    step = 1e-3 * random.standard_normal(x.shape, np.float32)
    high, low = (peer.run(None, {**feeds, name: x + each})[-1] for each in (step, -step))
    np.testing.assert_allclose(np.sum(gradient * step), np.sum((high - low) * factors) / 2, 0.01)
