"""The files that PyTorch's two exporters write for the architectures, kept between runs."""

import hashlib
import inspect
import os
import tempfile
import warnings
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import source_models
import torch
from architectures import ARCHITECTURES
from filelock import FileLock

FOLDER = Path(os.environ.get("BENDAY_TEST_EXPORTS", Path(__file__).parents[2] / "build/exports"))
TOOLS = ("onnx", "onnx-ir", "onnxscript", "torch", "transformers")


@dataclass(frozen=True)
class Export:
    name: str
    exporter: str

    def __str__(self):
        return f"{self.name}-{self.exporter}"

    @property
    def architecture(self):
        return ARCHITECTURES[self.name]

    def path(self, twin=False):
        """The file, whose one output is "logits". It must not be changed."""
        folder = FOLDER / f"{self}{'-twin' * twin}-{digest(self.architecture)}"
        FOLDER.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
                    written = Path(scratch, "export")
                    written.mkdir()
                    write(self.architecture, self.exporter, twin, written / "model.onnx")
                    written.rename(folder)
        return folder / "model.onnx"


EXPORTS = [
    Export(name, exporter) for name in ARCHITECTURES for exporter in ("dynamo", "torchscript")
]


def digest(architecture):
    """Of all that decides the file, so that a change to one architecture exports only it again."""
    parts = [version(tool) for tool in TOOLS]
    parts += [inspect.getsource(source_models), inspect.getsource(write)]
    parts += [repr(architecture.inputs), *definitions(architecture.build)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


def definitions(function):
    """A function's source, and that of the functions and settings that it names."""
    yield inspect.getsource(function)
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if inspect.isfunction(value):
            yield from definitions(value)
        elif isinstance(value, dict | tuple):
            yield repr(value)


def write(architecture, exporter, twin, path):
    feeds = architecture.feeds(0, "right", batch=2, length=7)
    axes = {
        x.name: {axis: size for axis, size in enumerate(x.shape) if isinstance(size, str)}
        for x in architecture.inputs
    }
    if exporter == "dynamo":
        settings = {"dynamic_shapes": (tuple(axes.values()),), "verbose": False}
    else:
        settings = {"dynamic_axes": axes, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            architecture.model(twin),
            source_models.tensors(feeds),
            path,
            input_names=list(feeds),
            output_names=["logits"],
            **settings,
        )
