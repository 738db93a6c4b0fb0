"""Files that were exported for one batch size take any after `open_batch`, as PyTorch does."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from fixed_batches import ARCHITECTURES, FixedExport, Layers
from source_models import tensors

import benday
from against_runtime import peer_of
from opened_batches import opened
from sampling import sampled

EXPORTERS = ("dynamo", "torchscript")
AT_ONE = [FixedExport(name, exporter) for name in ARCHITECTURES for exporter in EXPORTERS]


def pytorch_logits(architecture, feeds):
    with torch.no_grad():
        return architecture.model()(*tensors(feeds)).numpy()


def assert_gives_pytorchs(export, model, **sizes):
    feeds = export.architecture.feeds(1, "right", **sizes)
    expected = pytorch_logits(export.architecture, feeds)
    # Where padding attends to padding alone, PyTorch differs from its own export.
    mask = export.architecture.output_mask
    counted = feeds[mask] == 1 if mask else ...
    for session in (benday.InferenceSession(model), peer_of(model)):
        (logits,) = session.run(None, feeds)
        assert logits.shape == expected.shape
        np.testing.assert_allclose(logits[counted], expected[counted], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("export", sampled(AT_ONE, 5), ids=str)
def test_a_file_of_one_row_takes_eight(export):
    model = opened(export.path())
    onnx.checker.check_model(model, full_check=True)
    assert_gives_pytorchs(export, model, batch=8)


FEW = ("bert", "gpt2_classifier", "lstm", "shuffle_net", "siamese", "vit")
AT_TWO = [FixedExport(name, exporter, batch=2) for name in FEW for exporter in EXPORTERS]


@pytest.mark.parametrize("export", sampled(AT_TWO, 11, 9), ids=str)
def test_a_file_of_two_rows_takes_three(export):
    assert_gives_pytorchs(export, opened(export.path()), batch=3)


@pytest.mark.parametrize("exporter", sampled(EXPORTERS, 2, 1))
@pytest.mark.parametrize("name", sampled(["bert", "llama"], 2))
def test_open_lengths_stay_open(name, exporter):
    export = FixedExport(name, exporter, open_lengths=True)
    model = opened(export.path())
    assert_gives_pytorchs(export, model, batch=8, length=5)
    assert_gives_pytorchs(export, model, batch=1, length=12)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_an_opened_file_trains_the_same_weights_with_pytorchs_gradients(exporter):
    export = FixedExport("shuffle_net", exporter)
    feeds, labels = export.architecture.feeds(1, batch=8), np.arange(8)
    session = benday.TrainingSession(opened(export.path()), benday.CrossEntropy("logits", "labels"))
    gradients = session.gradients({**feeds, "labels": labels})
    module = export.architecture.model()
    torch.nn.functional.cross_entropy(module(*tensors(feeds)), torch.tensor(labels)).backward()
    # TorchScript's exporter transposes the matrix of a layer that reads a vector, and renames it.
    expected = [parameter.grad.numpy() for parameter in module.parameters()]
    by_size = sorted(gradients.values(), key=np.linalg.norm), sorted(expected, key=np.linalg.norm)
    for ours, theirs in zip(*by_size, strict=True):
        np.testing.assert_allclose(
            ours if ours.shape == theirs.shape else ours.T, theirs, atol=1e-5
        )


def test_a_file_that_takes_any_batch_is_left_alone():
    once = opened(FixedExport("siamese", "torchscript").path())
    assert opened(once) == once


def exported(function, *examples, **layers):
    file = io.BytesIO()
    names = list("xy")[: len(examples)]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Layers(function, **layers), examples, file, input_names=names, dynamo=False
        )
    return benday.Builder(file.getvalue())


def test_axes_name_the_batch_of_each_input():
    builder = exported(lambda _, x, y: (x * y).sum(0), torch.zeros(5, 1, 3), torch.zeros(1, 3))
    builder.open_batch({"x": 1, "y": None})
    assert (builder.shape("x"), builder.shape("y")) == ((5, "batch", 3), (1, 3))
    x, y = np.arange(120, dtype=np.float32).reshape(5, 8, 3), np.float32([[1, 2, 3]])
    (result,) = peer_of(builder.model).run(None, {"x": x, "y": y})
    np.testing.assert_array_equal(result, (x * y).sum(0))


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda _, x: x - x.mean(0), "ReduceMean"),
        (lambda _, x: x.softmax(0), "Softmax"),
        (lambda _, x: x @ x.T, "MatMul"),
    ],
)
def test_a_model_that_mixes_its_rows_is_refused_and_left_as_it_was(function, operator):
    builder = exported(function, torch.zeros(2, 3))
    before = builder.model
    with pytest.raises(benday.UnsupportedError, match=rf"\({operator}\).*mix the rows"):
        builder.open_batch()
    assert builder.model == before


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"z": 0}, "has no input 'z'"),
        ({"x": 2}, r"'x' of shape \[1, 3\] has no axis 2"),
        ({"x": 0, "y": 1}, "'y' has a batch of 3, and another of 1"),
        ({"x": None, "y": None}, "no input has an axis for the batch"),
        (8, "axes cannot be 8"),
    ],
)
def test_wrong_axes_are_refused(axes, message):
    builder = exported(lambda _, x, y: x + y, torch.zeros(1, 3), torch.zeros(1, 3))
    with pytest.raises(benday.InputError, match=message):
        builder.open_batch(axes)
