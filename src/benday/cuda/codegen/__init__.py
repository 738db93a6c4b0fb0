"""Writing Triton source: statements, values, indices, and reads and writes of tensors."""
