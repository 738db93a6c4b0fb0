"""Where ONNX Runtime defines its Python classes, and where libraries' annotations look for them."""

from benday.onnxruntime import InferenceSession, IOBinding, OrtDevice, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session"]

Session = InferenceSession
