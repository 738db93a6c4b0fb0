"""The names of ONNX Runtime's extension module: the errors, and the package's own."""

from typing import Any

from benday.onnxruntime import *  # noqa: F403
from benday.onnxruntime import installing
from benday.onnxruntime.errors import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # The real `quantization` rounds weights with these, which have no part in inference.
    if name.startswith("quantize_"):
        return installing.real_native(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
