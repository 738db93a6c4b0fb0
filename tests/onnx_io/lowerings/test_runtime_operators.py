"""Operators whose meaning ONNX Runtime gives: its own, and those that ONNX has withdrawn."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import benday
from onnx_text import parse
from single_nodes import Case, Fed, floats, ints, peer_session, poisoned_session, run_node, whole

SIZES = [{"N": 2, "H": 4, "W": 5}, {"N": 3, "H": 7, "W": 6}]
IMAGES = ("N", 3, "H", "W")
ACTIVATIONS = {
    "Elu": {"alpha": 0.7},
    "HardSigmoid": {"alpha": 0.3, "beta": 0.4},
    "LeakyRelu": {"alpha": 0.2},
    "ParametricSoftplus": {"alpha": 2.0, "beta": 0.5},
    "Relu": {},
    "ScaledTanh": {"alpha": 2.0, "beta": 0.5},
    "Selu": {"alpha": 1.5, "gamma": 0.8},
    "Sigmoid": {},
    "Softplus": {},
    "Softsign": {},
    "Tanh": {},
    "ThresholdedRelu": {"alpha": 0.3},
}

OLD = [
    Case("Affine", 8, [IMAGES], {"alpha": 2.0, "beta": 0.3}),
    Case("Crop", 8, [IMAGES], {"border": [1, 0, 2, 1]}),
    Case("Crop", 8, [IMAGES], {"border": [1, 2, 9, 9], "scale": [2, 3]}),
    Case("DynamicSlice", 9, [IMAGES, ints(1, -3), ints(99, -1), ints(3, 2)]),
    Case("DynamicSlice", 9, [IMAGES, whole(0, 2, 1), ints(99)]),
    Case("ImageScaler", 8, [IMAGES], {"scale": 2.0, "bias": [1.0, -2.0, 3.0]}),
    Case("MeanVarianceNormalization", 8, [IMAGES]),
    Case("MeanVarianceNormalization", 8, [("N", 3, "W")]),
    Case("MeanVarianceNormalization", 7, [IMAGES], {"across_channels": 1}),
    Case("MeanVarianceNormalization", 7, [IMAGES], {"normalize_variance": 0}),
    Case("ParametricSoftplus", 8, [IMAGES], {"alpha": 2.0, "beta": -60.0}),
    Case("Reshape", 4, [IMAGES], {"shape": [0, -1, 3]}),
    Case("Scale", 8, [IMAGES], {"scale": 3.0}),
    Case("ScaledTanh", 8, [IMAGES], {"alpha": 2.0, "beta": 0.3}),
]
MICROSOFT = [
    Case("CDist", 21, [("N", 3), ("H", 3)], {"metric": "euclidean"}),
    Case("CDist", 21, [("N", 3), ("H", 3)]),
    Case("ConvTransposeWithDynamicPads", 21, [IMAGES, (3, 2, 3, 3), ints(1, 0, 0, 2), (2,)]),
    Case("ExpandDims", 21, [IMAGES, np.array(-2, np.int32)]),
    Case("GatherND", 21, [IMAGES, whole(0, 2, 5, 2)]),
    Case("Inverse", 21, [Fed(("N", 3, 3), lambda random, n: random.random(n) + 3 * np.eye(3))]),
    Case(
        "NhwcMaxPool",
        21,
        [whole(-99, 99, "N", "H", "W", 3, dtype="int8")],
        {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "strides": [2, 1]},
    ),
    Case("Pad", 21, [("H", "W"), ints(1, 0, 2, 3), floats(7)]),
    Case("Range", 21, [whole(0, 3), np.array(9)]),
    Case("Trilu", 21, [IMAGES, np.array(-1)], {"upper": 0}),
    Case("UnfoldTensor", 21, [IMAGES], {"dim": 2, "size": 3, "step": 2}),
    Case("Unique", 21, [whole(0, 4, "W", dtype="float32")], outputs=3),
]


def of_microsoft(case):
    model = case.model()
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def assert_agrees(model, all_feeds, peer=None):
    session, peer = poisoned_session(model), peer or peer_session(model)
    for feeds in all_feeds:
        for ours, theirs in zip(session.run(None, feeds), peer.run(None, feeds), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize("case", OLD, ids=str)
def test_old_operators(case):
    assert_agrees(case.model(), map(case.feeds, SIZES))


@pytest.mark.parametrize("case", MICROSOFT, ids=str)
def test_operators_on_plain_tensors(case):
    assert_agrees(of_microsoft(case), map(case.feeds, SIZES))


def test_a_singular_matrix_spoils_only_its_own_inverse():
    session = poisoned_session(of_microsoft(Case("Inverse", 21, [(2, 2, 2)])))
    (y,) = session.run(None, {"x0": [[[1, 2], [2, 4]], [[2, 0], [0, 4]]]})
    assert np.isnan(y[0]).all()
    assert y[1].tolist() == [[0.5, 0], [0, 0.25]]


@pytest.mark.parametrize(
    "attributes", [{"border": [3, 0, 3, 0]}, {"border": [0, 2, 0, 0], "scale": [3, 3]}]
)
def test_a_crop_beyond_the_image_is_refused(attributes):
    with pytest.raises(benday.ModelError, match="do not fit"):
        run_node("Crop", 8, np.ones((1, 1, 4, 5), np.float32), **attributes)


@pytest.mark.parametrize(
    ("producer", "activation", "attributes"),
    [
        *(("Gemm", name, attributes) for name, attributes in ACTIVATIONS.items()),
        ("Conv", "Clip", {"min": -0.5, "max": 1.0}),
        ("Conv", "HardSigmoid", ACTIVATIONS["HardSigmoid"]),
        ("Conv", "LeakyRelu", ACTIVATIONS["LeakyRelu"]),
    ],
)
def test_activations_that_the_optimizer_fuses(tmp_path, producer, activation, attributes):
    random = np.random.default_rng(0)
    spatial = [1, 1] if producer == "Conv" else []
    x, w = (random.standard_normal([n, 4, *spatial], np.float32) for n in (6, 4))
    case = Case(producer, 9, [x.shape, w, floats(1, -1, 0, 2)])
    if activation == "ThresholdedRelu":
        case.opset = 10
    model = case.model()
    model.graph.node[0].output[0] = "product"
    model.graph.node.append(helper.make_node(activation, ["product"], ["y0"], **attributes))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    peer = onnxruntime.InferenceSession(model.SerializeToString(), options)
    optimized = onnx.load(options.optimized_model_filepath)
    assert [node.op_type for node in optimized.graph.node] == [f"Fused{producer}"]
    assert_agrees(optimized, [{"x0": x}], peer)


@pytest.mark.parametrize(
    ("queries", "keys", "past"), [(1, 4, None), (1, 4, 2), (3, 5, None), (4, 2, None), (2, 2, 3)]
)
def test_causal_attention_with_more_or_fewer_keys_than_queries(queries, keys, past):
    pasts = [] if past is None else [None] * 3 + [(2, 2, past, 4)] * 2
    inputs = [(2, "S", 8), (2, "L", 8), (2, "L", 8), *pasts]
    case = Case("MultiHeadAttention", 21, inputs, {"num_heads": 2, "unidirectional": 1}, 3)
    assert_agrees(of_microsoft(case), [case.feeds({"S": queries, "L": keys})])


def grouped(lengths, total, more=(), **attributes):
    """A case with a batch of `lengths`, in which S, L and C count queries, new keys and slots."""
    batch = len(lengths)
    inputs = [(batch, "S", 64), *[(batch, "L", 32)] * 2, *[(batch, 2, "C", 16)] * 2]
    inputs += [np.array(lengths, np.int32) - 1, np.array(total, np.int32), *more]
    return Case(
        "GroupQueryAttention", 21, inputs, {"num_heads": 4, "kv_num_heads": 2, **attributes}, 3
    )


@pytest.mark.parametrize("settings", [{}, {"do_rotary": 1, "local_window_size": 2}], ids=str)
@pytest.mark.parametrize(
    ("queries", "lengths", "capacity"), [(1, [5, 3], 8), (3, [5], 5), (3, [3, 2], 3)]
)
def test_attention_with_no_new_keys_leaves_the_cache_alone(queries, lengths, capacity, settings):
    case = grouped(lengths, max(lengths), [(16, 8)] * 2 if settings else [], **settings)
    model, feeds = of_microsoft(case), case.feeds({"S": queries, "L": 0, "C": capacity})
    result, keys, values = poisoned_session(model).run(None, feeds)
    np.testing.assert_allclose(result, peer_session(model).run(None, feeds)[0], 1e-4, 2e-5)
    np.testing.assert_array_equal([keys, values], [feeds["x3"], feeds["x4"]])


@pytest.mark.parametrize(("keys", "capacity", "message"), [(0, 3, "all 5 tokens"), (1, 5, "keys")])
def test_keys_that_fill_no_cache_are_refused(keys, capacity, message):
    case = grouped([5], 5)
    with pytest.raises(benday.ModelError, match=message):
        poisoned_session(of_microsoft(case)).run(
            None, case.feeds({"S": 2, "L": keys, "C": capacity})
        )


@pytest.mark.parametrize(("lengths", "past"), [([3, 3], 0), ([5], 2)])
def test_a_first_prompt_reads_only_its_first_position(lengths, past):
    more = [(16, 8), (16, 8), whole(0, 12, len(lengths), "S")]
    case = grouped(lengths, max(lengths), more, do_rotary=1)
    assert_agrees(of_microsoft(case), [case.feeds({"S": 3, "L": 3, "C": past})])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("QuickGelu", 21, [(2,)], {"alpah": 1.0}), r"no attribute 'alpah'\n.*'alpha'"),
        (Case("QuickGelu", 21, [(2,)], {"alpha": "a"}), "'alpha' must be of type FLOAT"),
        (Case("QuickGelu", 21, [(2,), (2,)]), "2 inputs and needs at most 1"),
        (Case("FusedGemm", 21, [(2, 2), (2, 2)], {"transa": 1}), "no attribute 'transa'"),
        (Case("FusedMatMul", 21, [None, (2, 2)]), "input 0, 'left', is missing"),
        (Case("MultiHeadAttention", 21, [(1, 2, 8)] * 3), "needs the attribute 'num_heads'"),
    ],
    ids=str,
)
def test_a_node_with_no_schema_is_told_what_is_wrong(case, message):
    with pytest.raises(benday.ModelError, match=f"the_node.*{message}"):
        poisoned_session(of_microsoft(case)).run(None, case.feeds({}))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("AffineGrid", 20, [(1, 2, 3), ints(1)]), r"size must have the shape \[4\]"),
        (Case("Mean", 13, [None]), "its input 0, 'first', is missing"),
        (
            Case(
                "Unpack",
                29,
                [whole(0, 9, 1, 2, dtype="uint8"), np.array(2)],
                {"axis": 5, "bits": 4},
            ),
            "axis is out of range",
        ),
    ],
    ids=str,
)
def test_a_malformed_node_shows_no_exception_of_python_s(case, message):
    with pytest.raises(benday.ModelError, match=rf"the_node.*\): {message}"):
        poisoned_session(case.model()).run(None, case.feeds({}))


@pytest.mark.parametrize(
    "node",
    [
        "LogCumSumExp<axes = 1>(x)",
        "Scan<num_scan_inputs = 1, axes = [1], body = b (float[2] r) => (a) { a = Neg(r) }>(x)",
    ],
)
def test_a_misspelt_attribute_is_not_passed_over_where_a_body_runs(node):
    model = parse(f"g (float[2, 2] x) => (float[2, 2] y) {{ y = {node} }}", 29)
    with pytest.raises(benday.ModelError, match="no attribute 'axes'"):
        poisoned_session(model)


def test_a_tool_s_note_on_a_node_is_no_attribute():
    assert run_node("Relu", 21, floats(-1, 2), __origin="tool").tolist() == [0, 2]
