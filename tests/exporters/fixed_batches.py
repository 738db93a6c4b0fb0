"""Files that PyTorch's exporters write for one batch size, and more architectures for them."""

import hashlib
import inspect
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import architectures
import exports
import source_models
import torch
import transformers
from architectures import IMAGE, LAYER, TEXT, TOKENS
from filelock import FileLock
from source_models import Architecture, FirstOutput, Input
from torch import nn

SERIES = (Input("series", "signal", ("batch", "length", 8)),)
ARCHITECTURES = dict(architectures.ARCHITECTURES)


def architecture(inputs):
    def register(build):
        ARCHITECTURES[build.__name__] = Architecture(build, inputs, None)
        return build

    return register


class Layers(nn.Module):
    """Layers by name, and a function of them and the inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@architecture(SERIES)
def lstm():
    def forward(self, x):
        rows, (last, _) = self.lstm(x)
        return self.head(torch.cat([rows[:, -1], last[-1]], 1))

    recurrence = nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True)
    return Layers(forward, lstm=recurrence, head=nn.Linear(48, 10))


@architecture(SERIES)
def gru():
    def forward(self, x):
        _, last = self.gru(x, self.start.repeat(1, x.shape[0], 1))
        return self.head(last.squeeze(0))

    start = nn.Parameter(torch.zeros(1, 1, 16))
    return Layers(forward, gru=nn.GRU(8, 16, batch_first=True), start=start, head=nn.Linear(16, 10))


@architecture(SERIES)
def transformer_encoder():
    def forward(self, x):
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        return self.head(self.encoder(tokens)[:, 0])

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    token = nn.Parameter(torch.zeros(1, 1, 8))
    return Layers(
        forward, encoder=nn.TransformerEncoder(layer, 2), token=token, head=nn.Linear(8, 10)
    )


@architecture(SERIES)
def attention_pooling():
    def forward(self, x):
        x = x.transpose(0, 1)
        pooled, weights = self.attention(self.query.repeat(1, x.shape[1], 1), x, x)
        return self.head(pooled[0]) + weights.amax(2)

    attention, query = nn.MultiheadAttention(8, 2), nn.Parameter(torch.zeros(1, 1, 8))
    return Layers(forward, attention=attention, query=query, head=nn.Linear(8, 10))


@architecture(IMAGE)
def shuffle_net():
    def forward(self, x):
        kept, changed = self.stem(x).relu().chunk(2, 1)
        x = torch.cat([kept, self.branch(changed)], 1)
        batch, channels, height, width = x.shape
        x = x.view(batch, 2, channels // 2, height, width).transpose(1, 2)
        x = self.mix(x.reshape(batch, -1, height, width)).relu()
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).squeeze())

    return Layers(
        forward,
        stem=nn.Conv2d(3, 8, 3, 2),
        branch=nn.Conv2d(4, 4, 3, padding=1, groups=4),
        mix=nn.Conv2d(8, 16, 1, groups=2),
        head=nn.Linear(16, 10),
    )


@architecture(IMAGE)
def segmenter():
    def forward(self, x):
        fine = self.norm(self.down(x)).relu()
        coarse = nn.functional.pixel_shuffle(self.deep(fine), 2)
        scores = self.head(torch.cat([fine, coarse], 1))
        return nn.functional.interpolate(scores, x.shape[2:], mode="bilinear").permute(0, 2, 3, 1)

    return Layers(
        forward,
        down=nn.Conv2d(3, 8, 3, 2, 1),
        norm=nn.GroupNorm(2, 8),
        deep=nn.Conv2d(8, 16, 3, 2, 1),
        head=nn.Conv2d(12, 10, 1),
    )


@architecture(IMAGE)
def siamese():
    def forward(self, x):
        both = self.tower(torch.cat([x, x.flip(3)])).relu().flatten(1)
        plain, mirrored = both.split(x.shape[0])
        return self.head(plain - 2 * mirrored)

    return Layers(forward, tower=nn.Conv2d(3, 4, 8, 8), head=nn.Linear(64, 10))


@architecture(TEXT)
def gpt2_classifier():
    """It picks each row's last token, by an index that counts the rows."""
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": 1, "n_positions": 32, "num_labels": 10}
    model = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**sizes, **TOKENS))
    return FirstOutput(model, TEXT, use_cache=False)


@architecture(TEXT)
def roberta_classifier():
    configuration = transformers.RobertaConfig(
        num_hidden_layers=1, max_position_embeddings=32, num_labels=10, **LAYER, **TOKENS
    )
    return FirstOutput(transformers.RobertaForSequenceClassification(configuration), TEXT)


@dataclass(frozen=True)
class FixedExport:
    name: str
    exporter: str
    batch: int = 1
    open_lengths: bool = False

    def __str__(self):
        return f"{self.name}-{self.exporter}-batch-{self.batch}{'-lengths' * self.open_lengths}"

    @property
    def architecture(self):
        return ARCHITECTURES[self.name]

    def path(self):
        """The file, whose one output is "logits". It must not be changed."""
        source = exports.digest(self.architecture) + inspect.getsource(FixedExport.write)
        folder = exports.FOLDER / f"{self}-{hashlib.sha256(source.encode()).hexdigest()[:12]}"
        exports.FOLDER.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=exports.FOLDER) as scratch:
                    written = Path(scratch, "export")
                    written.mkdir()
                    self.write(written / "model.onnx")
                    written.rename(folder)
        return folder / "model.onnx"

    def write(self, path):
        feeds = self.architecture.feeds(0, "right", batch=self.batch)
        axes = {
            x.name: {axis: n for axis, n in enumerate(x.shape) if axis and isinstance(n, str)}
            for x in self.architecture.inputs
        }
        settings = {"dynamo": self.exporter == "dynamo", "verbose": False}
        if self.open_lengths and settings["dynamo"]:
            settings["dynamic_shapes"] = (tuple(axes.values()),)
        elif self.open_lengths:
            settings["dynamic_axes"] = axes
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self.architecture.model(),
                source_models.tensors(feeds),
                path,
                input_names=list(feeds),
                output_names=["logits"],
                **settings,
            )
