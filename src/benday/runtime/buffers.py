"""Outputs that go into the caller's arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benday.errors import InputError, suggestion
from benday.ir.types import Array
from benday.runtime.device_arrays import DeviceArray, overwrite

_WORTH_CHECKING = 1 << 15
"""Fewer bytes are copied sooner than their place is compared with the inputs'."""


def in_order(into: Mapping[str, Array], names: Sequence[str]) -> list[Array | None]:
    """The buffer for each of the run's outputs."""
    if not isinstance(into, Mapping):
        raise InputError(f"into cannot be a {type(into).__name__}", "give {output name: array}")
    known = set(names)
    for name, buffer in into.items():
        if name not in known:
            raise InputError(f"this run has no output named {name!r}", suggestion(name, names))
        is_resident = isinstance(buffer, DeviceArray) and buffer._is_writable
        if not (is_resident or (isinstance(buffer, np.ndarray) and buffer.flags.writeable)):
            raise InputError(f"the buffer for {name!r} cannot be written", "give a writable array")
    return [into.get(name) for name in names]


def writable_at_once(buffers: Sequence[Array | None], inputs: Sequence[Array]) -> dict[int, Array]:
    """By position, those that are dense, and share no byte with an input or another buffer."""
    offered = {
        position: buffer
        for position, buffer in enumerate(buffers)
        if type(buffer) is np.ndarray and buffer.nbytes >= _WORTH_CHECKING
    }
    if not offered or not all(x is None or x.flags.c_contiguous for x in buffers):
        return {}
    spans = sorted(
        (start := array.ctypes.data, start + array.nbytes, position)
        for position, array in enumerate((*buffers, *inputs))
        if array is not None and array.size
    )
    reach, farthest = 0, -1
    for start, end, position in spans:
        if start < reach:
            offered.pop(position, None)
            offered.pop(farthest, None)
        if end > reach:
            reach, farthest = end, position
    return offered


def filled(buffers: Sequence[Any], results: list[Any], names: Sequence[str]) -> list[Any]:
    """The results, with each buffer in the place of its own. All are checked before any copy."""
    left = [each for each in zip(buffers, results, names) if each[0] is not each[1]]
    for buffer, result, name in left:
        if buffer is None:
            continue
        if not isinstance(result, np.ndarray):
            raise InputError(f"output {name!r} is no tensor", "give it no buffer")
        if result.shape != buffer.shape or result.dtype != buffer.dtype:
            raise InputError(
                f"output {name!r} is {result.dtype}{list(result.shape)}, "
                f"but its buffer is {buffer.dtype}{list(buffer.shape)}",
                hint="give a buffer of that type and shape",
            )
    for buffer, result, _ in left:
        if isinstance(buffer, DeviceArray):
            overwrite(buffer, result)
        elif buffer is not None:
            buffer[...] = result
    return [result if buffer is None else buffer for buffer, result in zip(buffers, results)]
