"""Scripted PyTorch modules whose sizes depend on their data, trained beside their source."""

import warnings

import numpy as np
import pytest
import torch
from sampling import sampled

import benday


class Shrinking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = torch.nn.Linear(3, 3), torch.nn.Linear(3, 2)

    def step(self, h):
        return 0.6 * h + 0.1 * self.cell(h).tanh()


class Stacked(Shrinking):
    def forward(self, x):
        states = []
        while bool(x.abs().max() > 1):
            x = self.step(x)
            states.append(x)
        return self.head(torch.stack(states, 1).mean(1))


class Joined(Shrinking):
    def forward(self, x):
        states = [x]
        for _ in range(6):
            x = self.step(x)
            states.append(x)
            if bool(x.abs().max() < 1):
                break
        return self.head(torch.cat(states).mean(0) + x)


class Indexed(Shrinking):
    def forward(self, x):
        states = []
        while bool(x.abs().max() > 1):
            x = self.step(x)
            states.append(x)
        return self.head(states[0] + states[-1] / len(states))


class Selecting(Shrinking):
    def forward(self, x):
        h = self.step(x)
        return self.head(h - h[h > 0].mean())


@pytest.mark.parametrize("module", sampled([Stacked, Joined, Indexed, Selecting], every=2))
def test_an_epoch_ends_with_pytorchs_weights(module, tmp_path):
    torch.manual_seed(0)
    model, path = module(), tmp_path / "model.onnx"
    x, target = torch.randn(8, 3) * torch.logspace(0.7, 1.6, 8)[:, None], torch.randn(8, 2)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            torch.jit.script(model),
            (x,),
            path,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes={"x": {0: "batch"}},
            do_constant_folding=False,
            dynamo=False,
        )
    loss, data = benday.MeanSquaredError("y", "target"), {"x": x.numpy(), "target": target.numpy()}
    session = benday.TrainingSession(path, loss, benday.SGD(lr=0.002))
    (epoch,) = session.fit(data, batch_size=2, validation=data, shuffle=False, progress=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    batches = list(zip(x.split(2), target.split(2)))
    for rows, wanted in batches:
        optimizer.zero_grad()
        (model(rows) - wanted).square().mean().backward()
        optimizer.step()
    weights = session.weights()
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(weights[name], parameter.detach(), atol=1e-5)
    losses = [(model(rows) - wanted).square().mean().item() for rows, wanted in batches]
    assert epoch["validation_loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert session.compilations == 4
