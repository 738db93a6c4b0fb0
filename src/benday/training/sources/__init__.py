"""The two kinds of model that can be trained, behind one interface."""

from benday.training.sources.irs import IrSource, _Resizer
from benday.training.sources.onnx_models import OnnxSource

__all__ = ["IrSource", "OnnxSource", "_Resizer"]
