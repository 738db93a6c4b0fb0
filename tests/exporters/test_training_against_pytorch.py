"""Optimizers and losses beside PyTorch's own."""

import numpy as np
import pytest
import torch

import benday
from test_losses import evaluate
from test_optimizers import CASES
from training_models import assert_close, batch, perceptron, trainer


def train_both(kind, settings, changes=None):
    """Five steps. `changes` holds the settings to replace before some of them."""
    session = trainer(kind(**settings), perceptron(np.float64))
    twins = {name: torch.tensor(value) for name, value in session.weights().items()}
    optimizer = getattr(torch.optim, kind.__name__)(twins.values(), **settings)
    for step in range(5):
        for name, value in (changes or {}).get(step, {}).items():
            setattr(session.optimizer, name, value)
            optimizer.param_groups[0][name] = value
        feeds = batch(seed=step, dtype=np.float64)
        for name, gradient in session.gradients(feeds).items():
            twins[name].grad = torch.tensor(gradient)
        optimizer.step()
        session.step(feeds)
    assert_close(session.weights(), {name: twin.numpy() for name, twin in twins.items()}, 1e-10)


@pytest.mark.parametrize(("kind", "settings"), [x[::2] for x in CASES if x[0] is not benday.Lamb])
def test_optimizers(kind, settings):
    train_both(kind, settings)


def test_a_dampened_momentum_that_is_switched_on_off_and_on():
    changes = {1: {"momentum": 0.5}, 3: {"momentum": 0}, 4: {"momentum": 0.9}}
    train_both(benday.SGD, {"lr": 0.1, "dampening": 0.3}, changes)


@pytest.mark.parametrize("target", [0, 0.25, 1])
def test_binary_cross_entropy_of_probabilities(target):
    chances = torch.tensor([-800, -30, -1, 0, 2, 30, 800], dtype=torch.float64).sigmoid()
    targets = torch.full_like(chances.requires_grad_(), target)
    expected = torch.nn.functional.binary_cross_entropy(chances, targets)
    expected.backward()
    loss = benday.BinaryCrossEntropy("y", "goal", from_logits=False)
    value, gradient = evaluate(loss, chances.detach().numpy(), targets.numpy())
    assert value == pytest.approx(expected.item())
    np.testing.assert_allclose(gradient, chances.grad, 1e-6, 1e-12)
