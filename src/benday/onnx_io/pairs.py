"""The inputs and outputs that a state joins. This module needs no `onnx`."""

from __future__ import annotations

from typing import NamedTuple

LENGTH = "the state's length, plus one"
"""An input of a program that appends in place. No symbol is 0, and one program serves them all."""


class Pair(NamedTuple):
    """Each run's `output` is the next one's `input`."""

    input: str
    output: str
    axis: int | None = None
    """The axis along which it grows, or None if each run replaces it."""
    fixed: bool = False
    """Whether it has its full size from the start, and runs fill its rows, as by TensorScatter."""
    keeps_rows: bool = False
    """Whether the nodes show that the output begins with all of the input."""


class CannotAppend(Exception):
    """No one program writes every growing output after its input, so they must be fed back."""
