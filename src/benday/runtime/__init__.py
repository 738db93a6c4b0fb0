"""Sessions: check feeds, pick a program, run it."""
