"""The inner modules of ONNX Runtime that libraries import from."""

from types import ModuleType

from benday.onnxruntime import installing
from benday.onnxruntime.capi import (
    _pybind_state,
    onnxruntime_inference_collection,
    onnxruntime_pybind11_state,
)

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]


def __getattr__(name: str) -> ModuleType:
    return installing.real_part(__name__, name)
