"""Exports one model with PyTorch: `python -m benchmarks.exports NAME FILE`."""

import sys

import torch
import transformers
from torch import nn

from benchmarks import models, networks

CLASSIFIERS = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}


class FirstOutput(nn.Module):
    """A transformers model that takes its inputs by position and returns one tensor."""

    def __init__(self, model, names, **settings):
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)), **self.settings)[0]


class CachedDecoder(nn.Module):
    """A language model whose key-value cache goes in and out as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        input_ids, attention_mask, position_ids, *past = inputs
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2])):
            cache.update(key, value, layer)
        logits = self.model(
            input_ids,
            past_key_values=cache,
            attention_mask=attention_mask,
            position_ids=position_ids,
        ).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


class ChannelsLast(nn.Sequential):
    """A convolution of NHWC tensors. ONNX has only NCHW ones, so converters transpose around it."""

    def __init__(self, before, after, size=1, stride=1, groups=1, normalized=True):
        super().__init__(nn.Conv2d(before, after, size, stride, size // 2, groups=groups))
        if normalized:
            self.append(nn.BatchNorm2d(after))

    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class InvertedBlock(nn.Module):
    def __init__(self, before, after, expansion, size, stride):
        super().__init__()
        wide = before * expansion
        expand = [ChannelsLast(before, wide), nn.SiLU()] if expansion > 1 else []
        self.mix = nn.Sequential(*expand, ChannelsLast(wide, wide, size, stride, wide), nn.SiLU())
        self.gate = nn.Sequential(
            ChannelsLast(wide, before // 4, normalized=False),
            nn.SiLU(),
            ChannelsLast(before // 4, wide, normalized=False),
            nn.Sigmoid(),
        )
        self.project = ChannelsLast(wide, after)

    def forward(self, x):
        y = self.mix(x)
        y = self.project(y * self.gate(y.mean((1, 2), keepdim=True)))
        return x + y if x.shape == y.shape else y


class EfficientNet(nn.Module):
    """EfficientNet-B0 in TensorFlow's layout, which spares the benchmark TensorFlow itself."""

    def __init__(self):
        super().__init__()
        layers, width = [ChannelsLast(3, 32, 3, 2), nn.SiLU()], 32
        for count, after, expansion, size, stride in [
            (1, 16, 1, 3, 1),
            (2, 24, 6, 3, 2),
            (2, 40, 6, 5, 2),
            (3, 80, 6, 3, 2),
            (3, 112, 6, 5, 1),
            (4, 192, 6, 5, 2),
            (1, 320, 6, 3, 1),
        ]:
            for index in range(count):
                layers.append(InvertedBlock(width, after, expansion, size, 1 if index else stride))
                width = after
        self.body = nn.Sequential(*layers, ChannelsLast(width, 1280), nn.SiLU())
        self.head = nn.Linear(1280, 1000)

    def forward(self, image):
        return self.head(self.body(image).mean((1, 2)))


def calibrated(model, name):
    """With fresh statistics the activations vanish, and any answer would pass for right."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    (images,) = models.feeds(name, batch=16, seed=2000).values()
    with torch.no_grad():
        model.train()(torch.from_numpy(images))
    return model


def transformers_model(name):
    if name == "whisper-encoder":
        return transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    if name in CLASSIFIERS:
        return transformers.AutoModelForImageClassification.from_pretrained(CLASSIFIERS[name])
    if name == "dinov2":
        return transformers.AutoModel.from_pretrained("facebook/dinov2-small")

    # The other two have random weights, which cost the same time as trained ones.
    torch.manual_seed(0)
    if name == "resnet18":
        configuration = transformers.ResNetConfig(
            layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
        )
    else:
        configuration = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
    return calibrated(transformers.AutoModelForImageClassification.from_config(configuration), name)


def export(module, feeds, outputs, file, dynamic=None, **settings):
    torch.onnx.export(
        module.eval(),
        tuple(torch.tensor(feed) for feed in feeds.values()),
        file,
        input_names=list(feeds),
        output_names=outputs,
        dynamic_shapes=dynamic,
        **settings,
    )


def export_distilgpt2(name, file):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    # The exporter takes an example extent of 0 or 1 for a constant.
    feeds = models.feeds(name, batch=2, length=5)
    tokens = {0: "batch", 1: "length"}
    if name == "distilgpt2":
        module = FirstOutput(model, list(feeds), use_cache=False)
        export(module, feeds, ["logits"], file, ((tokens, tokens),))
        return
    for past in models.GPT2_PAST:
        feeds[past] = torch.zeros(2, models.GPT2_HEADS, 3, models.GPT2_HEAD_WIDTH).numpy()
    feeds["attention_mask"] = torch.ones(2, 8, dtype=torch.int64).numpy()
    presents = [past.replace("past_key_values", "present") for past in models.GPT2_PAST]
    pasts = [{0: "batch", 2: "past"}] * len(presents)
    dynamic = ((tokens, {0: "batch", 1: "total"}, tokens, *pasts),)
    export(CachedDecoder(model), feeds, ["logits", *presents], file, dynamic)


def main(name, file):
    if name in networks.RECURRENT:
        # Only the older exporter writes a scripted loop, and a recurrence of any length.
        feeds, axes = {"x": models.feeds(name, batch=8)["x"]}, {"x": {0: "batch", 1: "length"}}
        export(networks.build(name), feeds, ["logits"], file, dynamo=False, dynamic_axes=axes)
    elif name in networks.NETWORKS:
        feeds = {"x": models.feeds(name, batch=8)["x"]}
        axes = {0: "batch", 1: "length"} if name in ("train-bert", "train-table") else {0: "batch"}
        # The optimizer would fold weights into constants, and so change what is trained.
        export(networks.build(name), feeds, ["logits"], file, (axes,), optimize=False)
    elif name.startswith("distilgpt2"):
        export_distilgpt2(name, file)
    elif name == "nhwc":
        torch.manual_seed(0)
        export(calibrated(EfficientNet(), name), models.feeds(name), ["output"], file)
    else:
        feeds = models.feeds(name)
        export(FirstOutput(transformers_model(name), list(feeds)), feeds, ["output"], file)


if __name__ == "__main__":
    main(*sys.argv[1:])
