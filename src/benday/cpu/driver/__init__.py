"""The native function that runs a program, its table and its threads."""
