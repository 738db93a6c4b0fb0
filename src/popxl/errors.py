"""PopXL's own exception, and the door through which a run's failures become PopART's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import benday
import popart
from popart.errors import translated

SCALE_OUT_OF_RANGE = "log2_scale must be from -32 to 31"


class UndefinedValue(Exception):
    """A tensor was asked for something that only its producer could tell."""


@contextlib.contextmanager
def running() -> Iterator[None]:
    with translated(popart.popart_runtime_error):
        try:
            yield
        except benday.Error as error:
            if SCALE_OUT_OF_RANGE in str(error):
                raise popart.poplar_application_runtime_error(str(error)) from error
            raise
