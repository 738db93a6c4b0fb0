"""What a loss does with the predictions and targets that files and users really give."""

import numpy as np
import onnx
import pytest

import benday
from training_models import assert_close, batch, by_hand, perceptron, trainer

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(2, 4, 3)).astype("f4"), RANDOM.normal(size=(3, 3)).astype("f4")


def parsed(body, opset=17, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}]> g (float[n, 4, 3] x) => (y) {{ {body} }}'
    )
    for name, value in {"w": W, **weights}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def negative_log(chances, labels, axis=-1):
    chosen = np.take_along_axis(chances, np.expand_dims(labels, axis), axis)
    return -np.log(chosen).mean()


def loss_of(model, loss, target):
    session = benday.TrainingSession(model, loss, benday.SGD(0), trainable=["w"], threads=1)
    return session.step({"x": X, "t": target})


CHANCES = softmax(X @ W)
ENDINGS = {
    "plain": ("y = Softmax(s)", CHANCES, -1),
    "identity": ("p = Softmax(s) y = Identity(p)", CHANCES, -1),
    "half": ("h = Cast<to = 10>(s) p = Softmax(h) y = Cast<to = 1>(p)", CHANCES, -1),
    "flattened": ("p = Softmax(s) y = Flatten<axis = 2>(p)", CHANCES.reshape(8, 3), -1),
    "transposed": ("p = Softmax(s) y = Transpose<perm = [0, 2, 1]>(p)", CHANCES.swapaxes(1, 2), 1),
    "sliced": ("p = Softmax(s) y = Slice(p, one, three, one)", CHANCES[:, 1:3], -1),
    "written out": ("e = Exp(s) u = ReduceSum(e, two) y = Div(e, u)", CHANCES, -1),
    "quantized": (
        "p = Softmax(s) q = QuantizeLinear(p, step) y = DequantizeLinear(q, step)",
        CHANCES,
        -1,
    ),
    # These are no probabilities of the classes, so they count as logits.
    "another axis": ("y = Softmax<axis = 1>(s)", softmax(softmax(X @ W, 1)), -1),
    "some classes": ("p = Softmax(s) y = Slice(p, one, three, two)", softmax(CHANCES[..., 1:]), -1),
    "mixed rows": (
        "p = Softmax(s) y = Flatten<axis = 1>(p)",
        softmax(CHANCES.reshape(2, 12)),
        -1,
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_cross_entropy_takes_a_softmax_once(ending):
    text, chances, axis = ENDINGS[ending]
    numbers = {"one": [1], "two": [2], "three": [3], "step": np.float32(1 / 255)}
    model = parsed(f"s = MatMul(x, w) {text}", **numbers)
    labels = chances.argmin(axis)
    found = loss_of(model, benday.CrossEntropy("y", "t", axis=axis), labels)
    assert found == pytest.approx(negative_log(chances, labels, axis), 1e-3)


def test_the_gradients_through_a_final_softmax_are_those_of_the_logits():
    builder = benday.Builder(perceptron())
    builder.output(builder.op.Softmax("logits"), "chances")
    session = trainer(model=builder.model, loss=benday.CrossEntropy("chances", "labels"))
    assert_close(session.gradients(batch()), by_hand(session.weights(), batch())[1])


@pytest.mark.parametrize("from_logits", [True, False])
def test_binary_cross_entropy_takes_a_sigmoid_once(from_logits):
    model = parsed("s = MatMul(x, w) p = Sigmoid(s) y = Flatten(p)")
    chances, target = 1 / (1 + np.exp(-X @ W)), X > 0
    loss = benday.BinaryCrossEntropy("y", "t", from_logits=from_logits)
    expected = -np.log(np.where(target, chances, 1 - chances)).mean()
    assert loss_of(model, loss, target.reshape(2, 12)) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("ending", ["y = Identity(p)", "y = Gather<axis = 2>(p, one)"])
def test_binary_cross_entropy_puts_no_sigmoid_on_a_softmax(ending):
    model = parsed(f"s = MatMul(x, w) p = Softmax(s) {ending}", one=1)
    chances, target = (x[..., 1] if "Gather" in ending else x for x in (CHANCES, X > 0))
    expected = -np.log(np.where(target, chances, 1 - chances)).mean()
    found = loss_of(model, benday.BinaryCrossEntropy("y", "t"), target)
    assert found == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("value", [255, -1, np.nan])
def test_a_binary_target_beyond_0_and_1_is_refused(value):
    target = np.where(X > 0, value, 0)
    with pytest.raises(benday.InputError, match=f"'t' holds a target, {value}, that is not"):
        loss_of(parsed("y = MatMul(x, w)"), benday.BinaryCrossEntropy("y", "t"), target)


def test_a_teacher_is_not_trained():
    text = "h = Mul(x, shared) y = MatMul(h, w) teacher = MatMul(h, v)"
    model = parsed(text, v=W.T.copy(), shared=np.float32([1, 2, 3]))
    loss = benday.MeanSquaredError("y", "teacher")
    gradients = benday.TrainingSession(model, loss).gradients({"x": X})
    hidden = (X * [1, 2, 3]).reshape(8, 3)
    error = 2 * (hidden @ W - hidden @ W.T) / 24
    expected = {"w": hidden.T @ error, "shared": (error @ W.T * X.reshape(8, 3)).sum(0)}
    assert_close(gradients, expected)
    with pytest.raises(benday.InputError, match="no gradient flows into a target"):
        benday.TrainingSession(model, loss, trainable=["v"])


def test_a_teacher_in_an_ir_is_not_trained():
    ir = benday.Ir()
    x = ir.main.input("x", "float32", [3])
    ir.main.outputs = [(x * ir.main.variable(n, W[0] * len(n))).named(n * 2) for n in ("s", "tt")]
    session = benday.TrainingSession(ir, benday.L1("ss", "tttt"))
    assert list(session.weights()) == ["s"]


@pytest.mark.parametrize("label", [3, -1])
def test_a_wrong_label_is_named_with_the_number_of_classes(label):
    feeds = batch()
    feeds["labels"][5] = label
    with pytest.raises(benday.InputError, match=f"a label, {label}, but 'logits' has 3 classes"):
        trainer().step(feeds)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist])
def test_soft_labels_get_no_hint_to_cast(convert):
    with pytest.raises(benday.InputError, match="soft=True") as caught:
        trainer().step({**batch(), "labels": convert(np.full((12, 3), 1 / 3))})
    assert "cast" not in str(caught.value)


def test_evaluations_draw_anew_by_the_seed_and_leave_the_steps_alone():
    model = parsed("s = MatMul(x, w) noise = RandomNormalLike(s) y = Mul(s, noise)")

    def history(seed, runs):
        session = benday.TrainingSession(model, "y", benday.SGD(0), seed=seed, threads=1)
        draws = [session.run(["noise"], {"x": X})[0].tobytes() for _ in range(runs)]
        return draws, [session.step({"x": X}, ["noise"])[0].tobytes() for _ in range(2)]

    draws, steps = history(1, 3)
    assert len({*draws, *steps, *history(2, 3)[0]}) == 8
    assert history(1, 3) == (draws, steps)
    assert history(1, 0)[1] == steps
