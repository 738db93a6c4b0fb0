"""The loop builder, and the code for single elements."""
