"""PyTorch's loaders and data sets in `fit`, against a loop in PyTorch."""

import copy
import io

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import benday
from token_models import timeless
from training_models import assert_same_bits

torch.manual_seed(0)
X = torch.randn(22, 5)
Y = X[:, :3].argmax(1)
NETWORK = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))


@pytest.fixture(scope="module")
def session():
    file, names = io.BytesIO(), {"input_names": ["x"], "output_names": ["logits"]}
    torch.onnx.export(NETWORK, (X,), file, dynamo=False, dynamic_axes={"x": [0]}, **names)
    loss = benday.CrossEntropy("logits", "labels")
    return lambda: benday.TrainingSession(file.getvalue(), loss, benday.SGD(0.1))


def losses_in_torch(loader, epochs):
    network, losses = copy.deepcopy(NETWORK), []
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for x, y in (batch for _ in range(epochs) for batch in loader):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(network(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def losses_of(session, data, **arguments):
    steps = []
    session.fit(data, 2, **arguments, callbacks=[steps.append], progress=False)
    return [step.loss for step in steps]


class Streamed(IterableDataset):
    def __iter__(self):
        return zip(X, Y)

    def __len__(self):
        return len(X)


@pytest.mark.parametrize(
    "rows",
    [
        TensorDataset(X, Y),
        Streamed(),
        [{"x": x, "labels": y} for x, y in zip(X, Y)],
        [{"x": x, "labels": y} for x, y in zip(X.tolist(), Y.tolist())],
    ],
    ids=["tuples", "iterable", "dicts", "lists"],
)
def test_a_data_set_and_its_loader(rows, session):
    expected = pytest.approx(losses_in_torch(DataLoader(TensorDataset(X, Y), 5), 2), 1e-5)
    assert losses_of(session(), DataLoader(rows, 5)) == expected
    assert losses_of(session(), rows, batch_size=5, shuffle=False) == expected


def test_a_loader_shuffles_as_in_pytorch(session):
    loader = DataLoader(TensorDataset(X, Y), 5, shuffle=True)
    torch.manual_seed(1)
    expected = losses_in_torch(loader, 2)
    torch.manual_seed(1)
    assert losses_of(session(), loader) == pytest.approx(expected, 1e-5)


def test_a_seeded_loader_resumes_with_the_same_bits(session, tmp_path):
    def script(folder, *callbacks):
        torch.manual_seed(1)
        trained, rows = session(), TensorDataset(X, Y)
        arguments = {"checkpoint": tmp_path / folder, "callbacks": callbacks, "progress": False}
        loader, held_out = DataLoader(rows, 5, shuffle=True), DataLoader(rows, 8)
        return timeless(trained.fit(loader, 4, None, held_out, **arguments)), trained.weights()

    with pytest.raises(ZeroDivisionError):
        script("broken", lambda step: 1 / (step.step - 13))
    found, expected = script("broken"), script("whole")
    assert found[0] == expected[0]
    assert_same_bits(found[1], expected[1])
