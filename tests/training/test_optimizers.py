"""Each optimizer against its published formula, on gradients computed by hand."""

import numpy as np
import pytest

import benday
from training_models import assert_close, batch, by_hand, perceptron, trainer


def sgd(w, g, s, t, lr=1e-3, momentum=0, weight_decay=0, nesterov=False, dampening=0):
    g = g + weight_decay * w
    if momentum:
        s["b"] = g if t == 1 else momentum * s["b"] + (1 - dampening) * g
        g = g + momentum * s["b"] if nesterov else s["b"]
    return w - lr * g


def moments(g, s, t, betas, eps, amsgrad=False):
    s["m"] = betas[0] * s.get("m", 0) + (1 - betas[0]) * g
    s["v"] = betas[1] * s.get("v", 0) + (1 - betas[1]) * g * g
    s["used"] = np.maximum(s.get("used", 0), s["v"]) if amsgrad else s["v"]
    return s["m"] / (1 - betas[0] ** t) / (np.sqrt(s["used"] / (1 - betas[1] ** t)) + eps)


def adam(w, g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
    return w - lr * moments(g + weight_decay * w, s, t, betas, eps, amsgrad)


def adamw(w, g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
    return w - lr * weight_decay * w - lr * moments(g, s, t, betas, eps)


def lamb(w, g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0):
    direction = moments(g, s, t, betas, eps) + weight_decay * w
    return w - lr * np.linalg.norm(w) / np.linalg.norm(direction) * direction


def rmsprop(w, g, s, t, lr=1e-2, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0, centered=False):
    g = g + weight_decay * w
    s["v"] = alpha * s.get("v", 0) + (1 - alpha) * g * g
    s["m"] = alpha * s.get("m", 0) + (1 - alpha) * g
    s["b"] = momentum * s.get("b", 0) + g / (np.sqrt(s["v"] - centered * s["m"] ** 2) + eps)
    return w - lr * s["b"]


def adagrad(
    w, g, s, t, lr=1e-2, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10
):
    g = g + weight_decay * w
    s["sum"] = s.get("sum", initial_accumulator_value) + g * g
    return w - lr / (1 + (t - 1) * lr_decay) * g / (np.sqrt(s["sum"]) + eps)


CASES = [
    (benday.SGD, sgd, {}),
    (benday.SGD, sgd, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    (benday.SGD, sgd, {"lr": 0.1, "momentum": 0.5, "dampening": 0.3}),
    (benday.Adam, adam, {}),
    (benday.Adam, adam, {"betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    (benday.AdamW, adamw, {}),
    (benday.Lamb, lamb, {"lr": 0.01, "weight_decay": 0.1}),
    (benday.RMSprop, rmsprop, {}),
    (
        benday.RMSprop,
        rmsprop,
        {"alpha": 0.8, "weight_decay": 0.1, "momentum": 0.5, "centered": True},
    ),
    (benday.Adagrad, adagrad, {}),
    (
        benday.Adagrad,
        adagrad,
        {"lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 1},
    ),
]


@pytest.mark.parametrize(("kind", "formula", "settings"), CASES)
def test_formula(kind, formula, settings):
    session = trainer(kind(**settings), perceptron(np.float64))
    weights = session.weights()
    states = {name: {} for name in weights}
    for step in range(1, 6):
        feeds = batch(seed=step, dtype=np.float64)
        loss, gradients = by_hand(weights, feeds)
        assert session.step(feeds) == pytest.approx(loss, rel=1e-10)
        for name, gradient in gradients.items():
            weights[name] = formula(weights[name], gradient, states[name], step, **settings)
    assert_close(session.weights(), weights, 1e-10)


def test_a_new_rate_takes_effect_without_compiling():
    session = trainer(benday.SGD(0.1))
    session.step(batch())
    before, compiled = session.weights(), session.compilations
    session.optimizer.lr = 0.5
    session.step(batch())
    gradients = by_hand(before, batch())[1]
    assert_close(session.weights(), {name: before[name] - 0.5 * gradients[name] for name in before})
    assert session.compilations == compiled


@pytest.mark.parametrize("dampening", [0, 0.3])
@pytest.mark.parametrize("resumed", [False, True])
def test_momentum_can_be_switched_on_later(dampening, resumed, tmp_path):
    session = trainer(benday.SGD(0.1, dampening=dampening))
    session.step(batch())
    session.optimizer.momentum = 0.5
    weights, states = session.weights(), {}
    for step in (1, 2):
        if resumed:
            session.save_checkpoint(tmp_path / "state")
            session = trainer(benday.SGD(0.1, 0.5, dampening=dampening))
            session.load_checkpoint(tmp_path / "state")
        session.step(batch())
        for name, gradient in by_hand(weights, batch())[1].items():
            state = states.setdefault(name, {})
            weights[name] = sgd(weights[name], gradient, state, step, 0.1, 0.5, dampening=dampening)
    assert_close(session.weights(), weights)


def test_maximize_climbs():
    session = trainer(benday.SGD(0.1, maximize=True))
    assert session.step(batch()) < session.step(batch())


@pytest.mark.parametrize(
    "make",
    [
        lambda: benday.SGD(-1),
        lambda: benday.SGD("0.1"),
        lambda: benday.SGD(0.1, nesterov=True),
        lambda: benday.Adam(betas=(0.9, 1)),
        lambda: benday.Adam(betas=0.9),
        lambda: setattr(benday.Adam(), "lr", float("nan")),
        lambda: setattr(benday.Adam(), "learning_rate", 0.1),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(benday.InputError):
        make()
