"""What `Builder`'s edits refuse, and a loss that is made of nodes."""

import numpy as np
import onnx
import pytest

import benday
from against_runtime import peer_of
from onnx_text import parse

X = np.random.default_rng(0).standard_normal((6, 4), np.float32)
WEIGHT = np.random.default_rng(1).standard_normal((4, 2), np.float32)


def scaled_layer(opset=21):
    builder = benday.Builder(opset=opset)
    x, gain = builder.input("x", "float32", ["batch", 4]), builder.input("gain", "float32", [4])
    builder.output(builder.op.MatMul(builder.op.Mul(x, gain), builder.weight("w", WEIGHT)), "y")
    return builder


def test_a_fixed_input_is_never_trained():
    builder = scaled_layer()
    builder.fix_input("gain", [1, 2, 3, 4])
    session = benday.TrainingSession(builder.model, "y")
    assert list(session.weights()) == ["w"]
    (y,) = peer_of(builder.model).run(None, {"x": X})
    np.testing.assert_allclose(y, X * [1, 2, 3, 4] @ WEIGHT, rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("fix_input", ("bias", 0), "has no input 'bias'"),
        ("fix_input", ("gain", [1, 2]), r"has the shape \[4\], but the value has \[2\]"),
        ("fix_input", ("gain", "one"), "holds float32, which 'one' does not fit"),
        ("fix_input", ("gain", None), "holds float32, which None does not fit"),
        ("fix_input", ("gain", 1e300), "does not fit"),
        ("fix_input", ("x", 0), "no other input has its open sizes"),
        ("keep", ([],), "needs an output"),
        ("keep", (None,), "needs an output"),
        ("keep", (["y", "gains"],), "no tensor named 'gains'"),
        ("replace_head", (0,), "0 is no number of classes"),
        ("replace_head", (["cat", "dog"],), "is no number of classes"),
    ],
)
def test_a_wrong_edit_is_refused_and_changes_nothing(method, arguments, message):
    builder = scaled_layer()
    before = builder.model
    with pytest.raises(benday.Error, match=message):
        getattr(builder, method)(*arguments)
    assert builder.model == before


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("fix_input", ("gain", 1)), ("keep", ("y",)), ("open_batch", ()), ("replace_head", (3,))],
)
def test_a_body_cannot_be_edited(method, arguments):
    with pytest.raises(benday.ModelError, match="subgraph 'body' is no model"):
        getattr(scaled_layer().subgraph("body"), method)(*arguments)


@pytest.mark.parametrize(
    ("opset", "message"),
    [(9, "from opset 21 to 9"), (99, "no opset 99"), ("17", "no opset '17'"), (17.5, "no opset")],
)
def test_an_opset_out_of_reach_is_refused(opset, message):
    with pytest.raises(benday.ModelError, match=message):
        benday.Builder(scaled_layer().model, opset=opset)


def test_an_operator_that_the_older_opset_cannot_express_is_named():
    builder = benday.Builder(opset=21)
    size = builder.input("size", "int64", [])
    builder.output(builder.op.Trilu(builder.input("x", "float32", [3, 3]), size, name="upper"))
    with pytest.raises(benday.ModelError, match=r"'upper' \(Trilu\): that opset lacks"):
        benday.Builder(builder.model, opset=13)


FEEDS = {"x": X, "gain": np.ones(4, np.float32)}
TUNED = X @ (WEIGHT - 0.01 * X.T @ np.sign(X @ WEIGHT - X[:, :2]))
"""The result after one step of SGD on the summed absolute error."""


def trained(model, loss, path):
    session = benday.TrainingSession(model, loss, benday.SGD(lr=0.01))
    session.step({**FEEDS, "target": X[:, :2]})
    session.save(path)
    return onnx.load(path)


def assert_took_a_step_and_needs_no_target(model):
    assert [info.name for info in model.graph.input] == ["x", "gain"]
    np.testing.assert_allclose(peer_of(model).run(None, FEEDS)[0], TUNED, atol=1e-5)


def test_a_loss_function_is_no_part_of_the_saved_file(tmp_path):
    loss = benday.Loss(
        lambda tensors: abs(tensors["y"] - tensors["target"]), {"target": ("float32", ["batch", 2])}
    )
    assert_took_a_step_and_needs_no_target(trained(scaled_layer().model, loss, tmp_path / "m.onnx"))


@pytest.mark.parametrize("is_output", [False, True])
def test_a_loss_of_nodes_is_saved_and_keep_takes_it_out(is_output, tmp_path):
    builder = scaled_layer()
    loss = builder.op.Abs(builder.op.Sub("y", builder.input("target", "float32", ["batch", 2])))
    if is_output:
        builder.output(loss)
    saved = trained(builder.model, loss, tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="target"):
        peer_of(saved).run(["y"], FEEDS)
    np.testing.assert_allclose(
        benday.InferenceSession(saved).run(["y"], FEEDS)[0], TUNED, atol=1e-5
    )
    builder = benday.Builder(saved)
    builder.keep(["y"])
    assert_took_a_step_and_needs_no_target(builder.model)


def test_opening_the_batch_keeps_a_sparse_weight_of_a_branch():
    model = parse("""g (float[1, 4] x) => (float[1, 4] y) <bool c = {1}> {
        y = If(c) <then_branch = a () => (float[1, 4] t) { t = Add(x, w) },
                   else_branch = b () => (float[1, 4] u) { u = Neg(x) }>
    }""")
    parts = map(onnx.numpy_helper.from_array, (np.float32([5]), np.int64([1])), ("w", ""))
    branch = model.graph.node[0].attribute[0].g
    branch.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [4]))
    builder = benday.Builder(model)
    builder.open_batch()
    (y,) = peer_of(builder.model).run(None, {"x": X})
    np.testing.assert_array_equal(y, X + np.float32([0, 5, 0, 0]))
