"""Passes over an `Ir`; `benday.compiler` lists them in order."""
