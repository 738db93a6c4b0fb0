"""A step is all or nothing: no NaN or infinity reaches a weight, a sum or an optimizer's state."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import benday
from training_models import assert_close, assert_same_bits, batch, perceptron, trainer

OPTIMIZERS = {
    "sgd": lambda: benday.SGD(0.1),
    "momentum": lambda: benday.SGD(0.1, momentum=0.9, weight_decay=0.01),
    "adam": lambda: benday.Adam(0.1, amsgrad=True),
    "adamw": lambda: benday.AdamW(0.1),
    "lamb": lambda: benday.Lamb(0.1),
    "rmsprop": lambda: benday.RMSprop(momentum=0.5, centered=True),
    "adagrad": lambda: benday.Adagrad(0.1),
}
every_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)


def spoiled():
    """Tanh hides the infinity from the loss, but not from the first layer's gradient."""
    feeds = batch()
    feeds["x"][3, 2] = np.inf
    return feeds


def gain(optimizer, dtype=np.float32, **settings):
    """The loss is the sum of gain * x, so the gradient is x."""
    builder = benday.Builder(opset=17)
    x, weight = builder.input("x", dtype, [2]), builder.weight("gain", np.ones(2, dtype))
    builder.output(builder.op.Mul(x, weight), "y")
    return benday.TrainingSession(builder.model, "y", optimizer, threads=1, **settings)


def stored(session, path):
    session.save_checkpoint(path / "state")
    return load_file(path / "state")


@pytest.mark.parametrize("name", ["sgd", "adamw", "lamb"])
@pytest.mark.parametrize("settings", [{}, {"accumulate": 2}, {"accumulate": 2, "clip_norm": 1}])
def test_only_the_batch_whose_gradient_is_not_finite_is_refused(name, settings):
    session, undisturbed = (trainer(OPTIMIZERS[name](), **settings) for _ in range(2))
    for seed in range(4):
        with pytest.raises(benday.InputError, match=r"gradient of 'first\.weight' is not finite"):
            session.step(spoiled())
        assert session.step(batch(seed=seed)) == undisturbed.step(batch(seed=seed))
    assert_same_bits(session.weights(), undisturbed.weights())
    assert session.steps == 4


@pytest.mark.parametrize("options", [{"inplace": False}, {"fuse": False}, {"rewrites": []}])
def test_the_refusal_holds_under_every_option(options):
    session = trainer(options=benday.Options(**options))
    before = session.weights()
    with pytest.raises(benday.InputError, match="gradient"):
        session.step(spoiled())
    assert_same_bits(session.weights(), before)


def test_a_sum_of_finite_gradients_that_overflows_is_refused():
    session = gain(benday.SGD(1e-38), accumulate=3)
    huge = {"x": np.float32([3e38, 0])}
    session.step(huge)
    with pytest.raises(benday.InputError, match="gradient of 'gain'"):
        session.step(huge)
    for _ in range(2):
        session.step({"x": np.zeros(2, "f")})
    np.testing.assert_allclose(session.weights()["gain"], [0, 1], atol=1e-5)


def test_a_huge_gradient_is_clipped_like_any_other():
    session = gain(benday.SGD(1), accumulate=2, clip_norm=0.5)
    session.step({"x": np.float32([3e30, 4e30])})
    session.step({"x": np.float32([1, 1])})
    np.testing.assert_allclose(session.weights()["gain"], [0.7, 0.6], 1e-6)


@pytest.mark.parametrize(("dtype", "value"), [(np.float32, 1e38), (np.float16, 1e4)])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_beyond_the_range_of_the_weights_type_is_refused(dtype, value, accumulate):
    session = gain(benday.SGD(10), dtype, accumulate=accumulate)
    with pytest.raises(benday.InputError, match=f"'gain' is beyond the range of {dtype.__name__}"):
        session.step({"x": np.array([value, 1], dtype)})
    for _ in range(accumulate):
        session.step({"x": np.array([1, 2], dtype)})
    assert session.weights()["gain"].tolist() == [-9, -19]


@pytest.mark.parametrize("name", ["adam", "adamw", "lamb", "rmsprop", "adagrad"])
def test_training_goes_on_after_a_gradient_whose_square_overflows(name, tmp_path):
    session, usual = gain(OPTIMIZERS[name]()), gain(OPTIMIZERS[name]())
    session.step({"x": np.float32([1e20, -1e20])})
    usual.step({"x": np.float32([1, -1])})
    assert_close(session.weights(), usual.weights(), 1e-4)
    before = session.weights()["gain"]
    session.step({"x": np.float32([-1, 1])})
    assert (np.float32([1, -1]) * (session.weights()["gain"] - before) > 0.01).all()
    assert all(np.isfinite(x).all() for x in stored(session, tmp_path).values())


def test_no_gradient_and_no_epsilon_leave_a_weight_alone():
    session = gain(benday.Adam(0.25, eps=0))
    session.step({"x": np.float32([0, 1])})
    np.testing.assert_allclose(session.weights()["gain"], [1, 0.75], 1e-6)


@every_optimizer
def test_minus_infinity_in_a_bias_stays_and_the_rest_trains_as_without_it(optimizer, tmp_path):
    def classifier(bias):
        builder = benday.Builder(opset=17)
        x = builder.input("x", np.float32, [1, len(bias)])
        builder.output(builder.op.Add(x, builder.weight("bias", np.float32(bias))), "logits")
        session = trainer(optimizer(), builder.model, trainable=["bias"])
        for label in (0, 1, 1):
            session.step({"x": np.ones((1, len(bias)), "f"), "labels": [label]})
        return session

    masked, plain = classifier([0.5, 0, -np.inf]), classifier([0.5, 0])
    expected = [*plain.weights()["bias"], -np.inf]
    np.testing.assert_allclose(masked.weights()["bias"], expected, 1e-5)
    slots = [x for name, x in stored(masked, tmp_path).items() if name.startswith("optimizer/")]
    assert all(np.isfinite(x).all() for x in slots)


def test_a_running_variance_that_overflows_is_refused(tmp_path):
    session = trainer(model=perceptron(batch_norm=True), batch_norm="live", trainable=["second.*"])
    before, feeds = stored(session, tmp_path), batch()
    with pytest.raises(benday.InputError, match=r"statistic 'norm\.variance'"):
        session.step({**feeds, "x": feeds["x"] * np.float32(1e25)})
    assert_same_bits(stored(session, tmp_path), before)
