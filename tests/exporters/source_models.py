"""PyTorch models with seeded parameters, and padded batches for them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

VOCABULARY = 64
# A twin's parameters are near enough to the model's for the difference to give a derivative.
TWIN_DISTANCE = 1e-3


@dataclass(frozen=True)
class Input:
    name: str
    kind: str
    """One of "tokens", "mask" and "signal"."""
    shape: tuple[int | str, ...]
    """A string names a size that may change. Padding is along the last axis."""


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    inputs: tuple[Input, ...]
    output_mask: str | None
    """The input that says which positions of the output are not padding."""

    def model(self, twin=False):
        """The module, as if trained. Its twin has the same buffers and other parameters."""
        torch.manual_seed(0)
        model = self.build().eval().requires_grad_()
        with torch.no_grad():
            for parameter in model.parameters():
                noise = torch.randn_like(parameter)
                if parameter.ndim > 1:
                    parameter.copy_(noise * parameter[0].numel() ** -0.5)
                else:
                    parameter.add_(0.1 * noise)
            for module in model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.running_mean.normal_(0, 0.1)
                    module.running_var.uniform_(0.5, 1.5)
            for parameter in model.parameters() if twin else ():
                size = parameter.square().mean().sqrt()
                parameter.add_(TWIN_DISTANCE * size * torch.randn_like(parameter))
        return model

    def feeds(self, seed, padding=None, batch=3, length=9):
        """A batch whose rows are padded on the "left" or the "right": the first by a third, the
        second not at all, and the others at random."""
        random = np.random.default_rng(seed)
        sizes = {"batch": batch, "length": length, "targets": length - 2, "samples": 20 * length}
        shares = np.array([1 / 3, 0, *random.uniform(0, 0.6, batch)])[:batch] * bool(padding)
        feeds = {}
        for name, kind, symbols in ((x.name, x.kind, x.shape) for x in self.inputs):
            shape = [sizes.get(size, size) for size in symbols]
            kept = np.arange(shape[-1]) >= np.floor(shares * shape[-1])[:, None]
            kept = kept[:, ::-1] if padding == "right" else kept
            kept = kept.reshape(batch, *[1] * (len(shape) - 2), -1)
            if kind == "signal":
                values = random.standard_normal(shape, np.float32)
            elif kind == "tokens":
                values = random.integers(3, VOCABULARY, shape)
            else:
                values = np.ones(shape, np.int64)
            feeds[name] = np.where(kept, values, 0)
        return feeds


class FirstOutput(nn.Module):
    """A transformers model that takes its inputs by position and returns one tensor."""

    def __init__(self, model, inputs, **settings):
        super().__init__()
        self.model, self.names, self.settings = model, [x.name for x in inputs], settings

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)), **self.settings)[0]


def tensors(feeds):
    return tuple(torch.tensor(feed) for feed in feeds.values())
