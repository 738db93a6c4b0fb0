"""The training problems, in PyTorch. Benday trains their ONNX exports."""

import torch
from torch import nn


def mlp():
    return nn.Sequential(
        nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )


def cnn():
    layers = []
    for before, after in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))


class Bert(nn.Module):
    """A classifier of MiniLM's size. Without dropout, so that engines' losses can be compared."""

    def __init__(self):
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        configuration = BertConfig(
            hidden_size=384,
            num_hidden_layers=6,
            num_attention_heads=12,
            intermediate_size=1536,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        self.model = BertForSequenceClassification(configuration)

    def forward(self, x):
        return self.model(input_ids=x).logits


class Vit(nn.Module):
    """A vision transformer for images of 32x32, also without dropout."""

    def __init__(self):
        from transformers import ViTConfig, ViTForImageClassification

        super().__init__()
        configuration = ViTConfig(
            hidden_size=192,
            num_hidden_layers=6,
            num_attention_heads=3,
            intermediate_size=768,
            image_size=32,
            patch_size=4,
            num_labels=10,
        )
        self.model = ViTForImageClassification(configuration)

    def forward(self, x):
        return self.model(pixel_values=x).logits


class Recurrent(nn.Module):
    """Classifies sequences of 64 features, from all the outputs of a layer of 128 units."""

    def __init__(self, kind, **settings):
        super().__init__()
        self.layer = kind(64, 128, batch_first=True, **settings)
        self.head = nn.Linear(128 * (1 + self.layer.bidirectional), 10)

    def forward(self, x):
        return self.head(self.layer(x)[0].mean(1))


class Cell(nn.Module):
    """The same with an LSTM's cell written out. Scripted, it is exported as a Loop."""

    def __init__(self):
        super().__init__()
        self.gates, self.head = nn.Linear(64 + 128, 4 * 128), nn.Linear(128, 10)

    def forward(self, x):
        hidden = memory = total = x.new_zeros(x.shape[0], 128)
        for time in range(x.shape[1]):
            admit, keep, new, emit = self.gates(torch.cat([x[:, time], hidden], 1)).chunk(4, 1)
            memory = keep.sigmoid() * memory + admit.sigmoid() * new.tanh()
            hidden = emit.sigmoid() * memory.tanh()
            total = total + hidden
        return self.head(total / x.shape[1])


class Table(nn.Module):
    """Classifies bags of ids by the mean of their rows."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(1_000_000, 32, sparse=True), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.table(x).mean(1))


RECURRENT = {
    "train-lstm": lambda: Recurrent(nn.LSTM),
    "train-gru": lambda: Recurrent(nn.GRU),
    "train-bidirectional": lambda: Recurrent(nn.LSTM, num_layers=2, bidirectional=True),
    "train-cell": lambda: torch.jit.script(Cell()),
}
NETWORKS = {
    "train-mlp": mlp,
    "train-cnn": cnn,
    "train-bert": Bert,
    "train-vit": Vit,
    "train-table": Table,
    **RECURRENT,
}


def build(name):
    """The network, with the same weights in every process."""
    torch.manual_seed(0)
    network = NETWORKS[name]()
    # The exporter merges equal weights, and fresh biases and normalization scales are all equal.
    with torch.no_grad():
        for weight in network.parameters():
            if weight.ndim == 1:
                weight += 0.01 * torch.randn_like(weight)
    return network
