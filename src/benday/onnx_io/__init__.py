"""Loading, building and saving ONNX models."""
