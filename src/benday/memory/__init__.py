"""Which tensors share storage, and where that storage lies."""
