"""The models of `benchmarks.gpu`, with random weights. The `tiny` ones only exercise its code."""

import itertools

import torch
import transformers
from torch import nn
from torch.nn import functional

from benchmarks.exports import FirstOutput


def bert(tiny, labels=None):
    """BERT-base, without dropout so that engines can be compared. With `labels`, a classifier."""
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "max_position_embeddings": 16,
    }
    configuration = transformers.BertConfig(
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **(sizes if tiny else {})
    )
    if labels is None:
        model = transformers.BertModel(configuration, add_pooling_layer=False)
    else:
        configuration.num_labels = labels
        model = transformers.BertForSequenceClassification(configuration)
    return _distinct(FirstOutput(model, ["input_ids"]))


def resnet(tiny, images):
    """ResNet-50. With fresh statistics the activations would vanish, and any answer would pass."""
    sizes = {"embedding_size": 4, "hidden_sizes": [16], "depths": [1]} if tiny else {}
    configuration = transformers.ResNetConfig(num_labels=10 if tiny else 1000, **sizes)
    model = FirstOutput(transformers.ResNetForImageClassification(configuration), ["pixel_values"])
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
    return _distinct(model)


def convolutions(tiny):
    """A classifier of images without normalization, whose training steps engines agree on."""
    layers, widths = [], [3, 4] if tiny else [3, 64, 128, 256, 512]
    for before, after in itertools.pairwise(widths):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
    return nn.Sequential(*layers, *head)


def _distinct(model):
    """The exporter merges equal weights, and fresh biases and scales are all equal."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.01 * torch.randn_like(weight)
    return model


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, remember, visible):
        """`remember` takes the new keys and values, and gives all of them."""
        parts = self.project(self.norms[0](x)).chunk(3, -1)
        query, key, value = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in parts)
        found = functional.scaled_dot_product_attention(query, *remember(key, value), visible)
        x = x + self.merge(found.transpose(1, 2).flatten(2))
        return x + self.mix(self.norms[1](x))


class Decoder(nn.Module):
    """GPT-2's sizes. It reads one token, and its cache goes in and out, as exporters write it."""

    def __init__(self, tiny):
        super().__init__()
        self.words, width, self.heads, depth = (50, 32, 2, 1) if tiny else (50257, 768, 12, 12)
        self.head_width = width // self.heads
        self.tokens, self.places = nn.Embedding(self.words, width), nn.Embedding(1024, width)
        self.layers = nn.ModuleList(Layer(width, self.heads) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, self.words, bias=False))
        _distinct(self)

    def logits(self, token, position, remember, visible=None):
        x = self.tokens(token) + self.places(position)
        for layer in self.layers:
            x = layer(x, remember, visible)
        return self.head(x)

    def forward(self, *inputs):
        (token, position, *pasts), presents = inputs, []

        def remember(*news):
            for new in news:
                presents.append(torch.cat([pasts[len(presents)], new], 2))
            return presents[-2:]

        return self.logits(token, position, remember), *presents


class StaticDecoder(nn.Module):
    """The same with a cache of fixed size, which PyTorch's CUDA graphs need."""

    def __init__(self, decoder, capacity, dtype):
        super().__init__()
        self.decoder = decoder
        self.register_buffer("places", torch.arange(capacity))
        for number in range(2 * len(decoder.layers)):
            shape = 1, decoder.heads, capacity, decoder.head_width
            self.register_buffer(f"cache_{number}", torch.zeros(shape, dtype=dtype))

    def forward(self, token, position):
        used = []

        def remember(*news):
            for new in news:
                used.append(getattr(self, f"cache_{len(used)}").index_copy_(2, position[0], new))
            return used[-2:]

        return self.decoder.logits(token, position, remember, self.places <= position)
