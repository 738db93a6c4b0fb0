"""Building and extending ONNX models."""
