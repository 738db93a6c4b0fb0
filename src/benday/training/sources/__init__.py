"""The two kinds of model that can be trained, behind one interface."""

from benday.training.sources.irs import IrSource, Resizer
from benday.training.sources.onnx_models import OnnxSource
from benday.training.sources.source import Source

__all__ = ["IrSource", "OnnxSource", "Resizer", "Source"]
