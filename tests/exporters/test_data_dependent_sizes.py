"""PyTorch modules whose sizes depend on their data, trained beside their source."""

import warnings

import numpy as np
import pytest
import torch
from cut_models import Longest, detector, exported, sequences

import benday
from sampling import sampled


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


def assert_steps_agree(model, session, batches, loss_of):
    """The session's optimizer is SGD with a rate of 0.1."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for feeds in batches:
        optimizer.zero_grad()
        loss = loss_of(feeds)
        loss.backward()
        optimizer.step()
        assert session.step(feeds) == pytest.approx(loss.item(), rel=1e-4)
        weights = session.weights()
        for name, parameter in model.named_parameters():
            np.testing.assert_allclose(weights[name], parameter.detach(), atol=1e-5, err_msg=name)


def test_a_detector_follows_pytorch(tmp_path):
    model, path = detector(tmp_path)
    builder = benday.Builder(path)
    squares = builder.op.Mul("classes", "classes")
    builder.output(builder.op.Add(*map(builder.op.ReduceMean, (squares, "boxes"))), "loss")
    session, counts = benday.TrainingSession(builder.model, "loss", benday.SGD(lr=0.1)), set()

    def loss_of(feeds):
        classes, boxes, kept = model(**feeds)
        counts.add(len(kept))
        return classes.square().mean() + boxes.mean()

    batches = [{"image": 4 * torch.randn(1, 3, 16 + n, 24 - n)} for n in range(6)]
    assert_steps_agree(model, session, batches, loss_of)
    assert len(counts) > 2
    assert session.compilations == 3


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_model_that_masks_by_its_longest_sequence_follows_pytorch(dtype, tmp_path):
    torch.manual_seed(0)
    model = Longest()
    path = exported(model, tmp_path / "m.onnx", sequences(5, dtype), ["logits"])
    session = benday.TrainingSession(path, benday.CrossEntropy("logits", "y"), benday.SGD(lr=0.1))

    def loss_of(feeds):
        return torch.nn.functional.cross_entropy(
            model(feeds["tokens"], feeds["lengths"]), feeds["y"]
        )

    batches = [sequences(n, dtype) | {"y": torch.randint(3, (3,))} for n in (7, 4, 9, 11, 3)]
    assert_steps_agree(model, session, batches, loss_of)
    assert session.compilations <= 3
