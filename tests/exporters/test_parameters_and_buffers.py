"""Small modules that hold every kind of parameter and buffer, fresh or trained."""

import pytest
import torch
from torch import nn

import benday

pytestmark = pytest.mark.filterwarnings("ignore")


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1))
        self.register_buffer("deviation", torch.tensor([0.2, 0.25, 0.3]).view(1, 3, 1, 1))
        self.patches = nn.Conv2d(3, 8, 2, 2, bias=False)
        self.token = nn.Parameter(torch.zeros(1, 1, 8))
        self.positions = nn.Parameter(torch.zeros(1, 5, 8))
        self.layer_scale = nn.Parameter(torch.full((8,), 0.01))
        self.plain_norm = nn.LayerNorm(8, elementwise_affine=False)
        self.middle = nn.Linear(8, 6, bias=False)
        self.gain = nn.Parameter(torch.zeros(6))
        self.head = nn.Linear(6, 3, bias=False)
        self.register_buffer("offset", torch.tensor([[0.5, 0, -1]]))
        self.temperature = nn.Parameter(torch.tensor(2.6))

    def forward(self, image):
        x = self.patches((image - self.mean) / self.deviation).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
        x = self.middle(self.plain_norm(x) * self.layer_scale) * (1 + self.gain)
        return (self.head(x) + self.offset) * self.temperature.exp()

    def example(self):
        return torch.randn(1, 3, 4, 4)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        frequencies = 100 ** -(torch.arange(4) / 4)
        angles = torch.arange(20)[:, None] * frequencies
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1))
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(20))
        self.embedding, self.query = nn.Embedding(11, 8), nn.Linear(8, 8)
        self.recurrence = nn.GRU(8, 5, batch_first=True)
        self.first_state = nn.Parameter(torch.zeros(1, 1, 5))

    def forward(self, ids):
        x = self.embedding(ids) + self.positions[:7]
        angles = torch.arange(7)[:, None] * self.frequencies
        angles = torch.cat([angles, angles], 1)
        query = self.query(x) * angles.cos() + x * angles.sin()
        x = (query @ x.transpose(1, 2) + self.causal[:7, :7]).softmax(-1) @ x
        return self.recurrence(x + torch.ones_like(self.query.bias), self.first_state)[0]

    def example(self):
        return torch.randint(11, (1, 7))


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(("kind", "fresh"), [(Vision, True), (Vision, False), (Text, True)])
def test_as_many_numbers_are_trained_as_the_parameters_hold(kind, fresh, dynamo, tmp_path):
    torch.manual_seed(0)
    module, path = kind().eval(), tmp_path / "model.onnx"
    for parameter in () if fresh else module.parameters():
        parameter.data += torch.randn_like(parameter)
    torch.onnx.export(module, (module.example(),), path, output_names=["y"], dynamo=dynamo)
    weights = benday.TrainingSession(path, "y").weights()
    assert sum(x.size for x in weights.values()) == sum(x.numel() for x in module.parameters())

    name = "middle.weight" if kind is Vision else "query.weight"
    (matrix,) = benday.TrainingSession(path, "y", trainable=[name]).weights().values()
    assert sorted(matrix.flat) == sorted(module.get_parameter(name).detach().numpy().flat)
