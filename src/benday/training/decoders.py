"""The inputs of a decoder that a training step can do without."""

from __future__ import annotations

from collections.abc import Mapping

from benday.ir.types import Array
from benday.runtime.feeds import Interface


def left_out(interface: Interface, values: Mapping[str, Array]) -> dict[str, Array]:
    """Values for those of them that are not fed."""
    return {}
