"""Loading, building and saving ONNX models."""

RANDOM_COUNTER = "benday.random_counter"
"""The hidden variable that makes random operators draw anew on each run."""
