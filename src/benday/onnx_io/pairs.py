"""An input and an output that a state joins. This module needs no `onnx`."""

from __future__ import annotations

from typing import NamedTuple

LENGTH = "the state's length"
"""The name under which a program that appends in place is fed the number of rows so far."""


class Pair(NamedTuple):
    """Each run's `output` is the next one's `input`."""

    input: str
    output: str
    axis: int | None = None
    """The axis along which it grows, or None if each run replaces it."""
    fixed: bool = False
    """Whether it has its full size from the start, and runs fill its rows, as by TensorScatter."""
