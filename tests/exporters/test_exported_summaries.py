"""`summary` points out what PyTorch's exporters split and merge."""

import pytest
import torch

import benday

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Tangled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.statistics = torch.nn.Conv1d(4, 4, 1), torch.nn.BatchNorm1d(4)
        self.first, self.second = torch.nn.LayerNorm(4), torch.nn.LayerNorm(4)
        self.twice, self.both_ways = torch.nn.Linear(4, 4), torch.nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        x = self.twice(self.twice(self.first(self.statistics(self.conv(x)))).tanh())
        return self.second((x @ self.both_ways).tanh() @ self.both_ways.T)


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        (
            {"dynamo": False},
            [
                "Split: 'both_ways', 'onnx::MatMul_",
                "Merged: 'first.weight' is one weight for the modules 'first', 'second'.",
                "Merged: 'first.bias' is one weight for the modules 'first', 'second'.",
                "fold a batch normalization",
            ],
        ),
        (
            {"dynamo": True},
            [
                "come from the parameter 'both_ways', and train apart",
                "Merged: 'first.weight' is one weight for the modules 'first', 'second'.",
                "Merged: 'first.bias' is one weight for the modules 'first', 'second'.",
                "'statistics.weight', 'statistics.bias', 'second.weight', 'second.bias'.",
            ],
        ),
        ({"dynamo": True, "optimize": False}, []),
    ],
    ids=["torchscript", "dynamo", "unoptimized"],
)
def test_notes(how, expected, tmp_path):
    """A module that is called twice is neither split nor merged."""
    path = tmp_path / "model.onnx"
    torch.onnx.export(Tangled().eval(), (torch.zeros(2, 4, 4),), path, output_names=["y"], **how)
    _, *notes = benday.TrainingSession(path, "y").summary().split("\n\n")[1].splitlines()
    assert len(notes) == len(expected), notes
    for part, note in zip(expected, notes):
        assert part in note
