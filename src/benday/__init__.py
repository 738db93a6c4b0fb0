"""Benday runs and trains ONNX models as native code."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from benday.errors import (
    CheckpointError,
    Error,
    InputError,
    ModelError,
    StoppedError,
    UnsupportedError,
)
from benday.options import Options

if TYPE_CHECKING:
    from benday import ops
    from benday.autodiff import Pullback, grad, has_gradient
    from benday.compiler import rewrite_names
    from benday.cpu.limits import measure_limits
    from benday.exporting import export
    from benday.generation.generator import TextGenerator
    from benday.generation.rows import TextFolder
    from benday.inference import InferenceSession
    from benday.ir import Graph, Ir, Op, Tensor
    from benday.onnx_io.builder.builder import Builder
    from benday.onnx_io.file.writer import save
    from benday.onnx_io.importer.loading import load
    from benday.onnx_io.importer.standard import lower
    from benday.ops.host import NumpyOperator
    from benday.runtime.device_arrays import DeviceArray
    from benday.runtime.profiles import Profile
    from benday.runtime.program import Program
    from benday.training.adapters import LoRA
    from benday.training.checkpoints import checkpoint_facts
    from benday.training.losses import (
        CTC,
        L1,
        BinaryCrossEntropy,
        CrossEntropy,
        Loss,
        MeanSquaredError,
    )
    from benday.training.optimizers import SGD, Adagrad, Adam, AdamW, Lamb, RMSprop
    from benday.training.schedules import Cosine, Linear
    from benday.training.session import TrainingSession


class _UnsupportedSystemError(UnsupportedError, ImportError):
    """Also an ImportError, for programs to which Benday is optional."""


if sys.platform == "win32" or not hasattr(os, "register_at_fork"):
    raise _UnsupportedSystemError(
        "Benday needs a POSIX system such as Linux, and does not run on Windows",
        hint="on Windows, install it inside WSL",
    )

__version__ = "0.1.0"

__all__ = [
    "CTC",
    "L1",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "BinaryCrossEntropy",
    "Builder",
    "CheckpointError",
    "Cosine",
    "CrossEntropy",
    "DeviceArray",
    "Error",
    "Graph",
    "InferenceSession",
    "InputError",
    "Ir",
    "Lamb",
    "Linear",
    "LoRA",
    "Loss",
    "MeanSquaredError",
    "ModelError",
    "NumpyOperator",
    "Op",
    "Options",
    "Profile",
    "Program",
    "Pullback",
    "RMSprop",
    "StoppedError",
    "Tensor",
    "TextFolder",
    "TextGenerator",
    "TrainingSession",
    "UnsupportedError",
    "checkpoint_facts",
    "export",
    "grad",
    "has_gradient",
    "load",
    "lower",
    "measure_limits",
    "ops",
    "rewrite_names",
    "save",
]

# Names load on first use, so that running a cached program imports neither onnx nor the compiler.
_SUBMODULES = ("autodiff", "backend", "cache", "onnxruntime", "ops", "torch")
_MODULES = {
    "Adagrad": "training.optimizers",
    "Adam": "training.optimizers",
    "AdamW": "training.optimizers",
    "BinaryCrossEntropy": "training.losses",
    "Builder": "onnx_io.builder.builder",
    "CTC": "training.losses",
    "Cosine": "training.schedules",
    "CrossEntropy": "training.losses",
    "DeviceArray": "runtime.device_arrays",
    "Graph": "ir",
    "InferenceSession": "inference",
    "Ir": "ir",
    "L1": "training.losses",
    "Lamb": "training.optimizers",
    "Linear": "training.schedules",
    "LoRA": "training.adapters",
    "Loss": "training.losses",
    "MeanSquaredError": "training.losses",
    "NumpyOperator": "ops.host",
    "Op": "ir",
    "Profile": "runtime.profiles",
    "Program": "runtime.program",
    "Pullback": "autodiff",
    "RMSprop": "training.optimizers",
    "SGD": "training.optimizers",
    "Tensor": "ir",
    "TextFolder": "generation.rows",
    "TextGenerator": "generation.generator",
    "TrainingSession": "training.session",
    "checkpoint_facts": "training.checkpoints",
    "export": "exporting",
    "grad": "autodiff",
    "has_gradient": "autodiff",
    "load": "onnx_io.importer.loading",
    "lower": "onnx_io.importer.standard",
    "measure_limits": "cpu.limits",
    "rewrite_names": "compiler",
    "save": "onnx_io.file.writer",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"benday.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'benday' has no attribute {name!r}")
    return getattr(importlib.import_module(f"benday.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
