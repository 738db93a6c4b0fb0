"""ONNX's message classes, without the second that `import onnx` takes to load `ml_dtypes`."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from google.protobuf.internal import api_implementation

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "SparseTensorProto",
    "StringStringEntryProto",
    "TensorProto",
    "TypeProto",
]


def _generated_module() -> ModuleType:
    """The module that `protoc` wrote, run apart from its package.

    Protobuf's native implementation has one class for each message, however often that is defined.
    So these are the very classes that `onnx` has, should it be imported later.
    """
    if "onnx" not in sys.modules and api_implementation.Type() == "upb":
        package = importlib.util.find_spec("onnx")
        folders = package.submodule_search_locations if package else None
        spec = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders or [])
        if spec is not None and spec.loader is not None:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        SparseTensorProto,
        StringStringEntryProto,
        TensorProto,
        TypeProto,
    )
else:
    _module = _generated_module()
    globals().update({name: getattr(_module, name) for name in __all__})


def parsed(kind: str, serialized: bytes) -> Any:
    """The message of the class that has this name."""
    return globals()[kind].FromString(serialized)
