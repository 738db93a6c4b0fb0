"""ONNX files: reading, checking and writing them."""
