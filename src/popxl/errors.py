"""PopXL's own exception, and the translation of a run's failures into PopART's."""

from __future__ import annotations

from contextlib import AbstractContextManager

from popart.errors import popart_runtime_error, translated

SCALE_OUT_OF_RANGE = "log2_scale must be from -32 to 31"


class UndefinedValue(Exception):
    """A tensor was asked for something that only its producer could tell."""


def running() -> AbstractContextManager[None]:
    return translated(popart_runtime_error, of_application=SCALE_OUT_OF_RANGE)
