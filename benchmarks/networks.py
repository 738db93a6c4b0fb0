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


NETWORKS = {"train-mlp": mlp, "train-cnn": cnn, "train-bert": Bert}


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
