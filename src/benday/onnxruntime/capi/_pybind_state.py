"""ONNX Runtime's other name for its extension module."""

from benday.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
from benday.onnxruntime.capi.onnxruntime_pybind11_state import __getattr__  # noqa: F401
