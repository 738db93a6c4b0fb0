"""Exported files run and train as their source models do in PyTorch."""

import numpy as np
import pytest
import torch
from batches import LOSS, PADDINGS, labelled, logits_of, peer, unpadded, without_labels
from exports import EXPORTS
from provenance import derived
from source_models import tensors

import benday
from sampling import sampled


def pytorch_gradients(model, batch):
    logits = model(*tensors(without_labels(batch)))
    labels = torch.tensor(batch["labels"])
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def joined(parts):
    return torch.cat([part.detach().flatten() for part in parts]).numpy()


def identities(values, twin_values):
    """A number for each element, which only a copy of that element shares."""
    return np.stack([values.ravel(), twin_values.ravel()], 1).view(np.uint64).ravel()


def assert_same_gradients(export, gradients, batch, figure):
    """An exporter copies a parameter's elements, transposed, joined or repeated, or folds them with
    other numbers. Copies are found by their values and compared one by one. What is folded is
    compared by the derivative in the direction of the twin."""
    model = export.architecture.model()
    values = joined(model.parameters())
    twin_values = joined(export.architecture.model(twin=True).parameters())
    expected = joined(pytorch_gradients(model, batch)).astype(np.float64)
    known = identities(values, twin_values)
    order = np.argsort(known)
    assert np.unique(known).size == known.size

    actual, copied, derivative = np.zeros(known.size), np.zeros(known.size, bool), 0.0
    for name, (constant, twin_constant) in derived(export).items():
        elements = identities(constant, twin_constant)
        if np.isin(elements, known).all():
            places = order[np.searchsorted(known, elements, sorter=order)]
            np.add.at(actual, places, gradients[name].ravel())
            copied[places] = True
        else:
            derivative += np.sum(gradients[name] * (twin_constant - constant), dtype=np.float64)

    worst, start = 0.0, 0
    for name, parameter in model.named_parameters():
        part, start = slice(start, start + parameter.numel()), start + parameter.numel()
        # Some gradients, such as that of the keys' bias, are 0 but for rounding.
        scale = np.abs(expected[part]).max() + 0.01 * np.abs(expected).max()
        error = np.abs(actual[part] - expected[part])[copied[part]].max(initial=0) / scale
        assert error <= 1e-4, name
        worst = max(worst, error)
    figure("error of a gradient, relative to PyTorch's", worst)

    terms = (expected * (twin_values - values))[~copied]
    # Folding multiplies parameters, so the difference has a second-order part of about 1e-3.
    assert abs(derivative - terms.sum()) <= 0.01 * np.linalg.norm(terms)


@pytest.mark.parametrize("export", EXPORTS, ids=str)
def test_gradients_on_padded_batches_are_those_of_pytorch(export, figure):
    session = benday.TrainingSession(export.path(), LOSS, benday.SGD())
    for seed, padding in enumerate(PADDINGS):
        batch = labelled(export, seed, padding)
        assert_same_gradients(export, session.gradients(batch), batch, figure)


@pytest.mark.parametrize("export", sampled(EXPORTS, every=11), ids=str)
def test_gradients_of_a_single_row_are_those_of_pytorch(export, figure):
    session = benday.TrainingSession(export.path(), LOSS, benday.SGD())
    batch = labelled(export, 0, "left", batch=1, length=12)
    assert_same_gradients(export, session.gradients(batch), batch, figure)


@pytest.mark.parametrize("export", sampled(EXPORTS, every=5), ids=str)
def test_logits_are_those_of_pytorch_at_any_size(export):
    architecture, session = export.architecture, benday.InferenceSession(export.path())
    model = architecture.model()
    for padding, batch, length in [("left", 3, 9), ("right", 5, 20), ("left", 1, 4)]:
        feeds = architecture.feeds(0, padding, batch, length)
        expected = unpadded(architecture, feeds, model(*tensors(feeds)).detach().numpy())
        actual = logits_of(session, architecture, [feeds])
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max(), rtol=0)


@pytest.mark.parametrize("export", sampled(EXPORTS, every=5, start=2), ids=str)
def test_bfloat16_stays_near_float32(export):
    batch, results = labelled(export, 0, "left"), []
    for precision in ("float32", "bfloat16"):
        options = benday.Options(precision=precision, poison=True)
        inference = benday.InferenceSession(export.path(), options=options)
        logits = logits_of(inference, export.architecture, [without_labels(batch)])
        training = benday.TrainingSession(export.path(), LOSS, benday.SGD(), options=options)
        gradients = [x.ravel() for x in training.gradients(batch).values()]
        results.append((logits, np.concatenate(gradients)))
    # A Relu whose operand changes its sign moves a gradient by far more than a rounding does.
    for exact, near, tolerance in zip(*results, (0.03, 0.15), strict=True):
        assert np.linalg.norm(near - exact) <= tolerance * np.linalg.norm(exact)


@pytest.mark.parametrize("export", sampled(EXPORTS, every=9, start=1), ids=str)
def test_steps_lower_the_loss_and_the_saved_file_runs_in_onnx_runtime(export, tmp_path):
    session = benday.TrainingSession(export.path(), LOSS, benday.Adam(lr=1e-3))
    batch = labelled(export, 0, "left")
    losses = [session.step(batch) for _ in range(5)]
    assert losses[-1] < 0.98 * losses[0]

    session.save(tmp_path / "tuned.onnx")
    batches = [export.architecture.feeds(1, "right")]
    trained, saved, original = (
        logits_of(runner, export.architecture, batches)
        for runner in (session, peer(tmp_path / "tuned.onnx"), peer(export.path()))
    )
    np.testing.assert_allclose(saved, trained, atol=1e-5 * np.abs(trained).max(), rtol=0)
    assert np.abs(saved - original).max() > 1e-3 * np.abs(trained).max()
