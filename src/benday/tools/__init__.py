"""The `benday` command. It is built on the public names alone."""
