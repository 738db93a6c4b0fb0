"""Moving micro-batches between the caller's arrays and a session."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from popart.enums import SyntheticDataMode
from popart.errors import popart_exception, popart_runtime_error
from popart.log import log
from popart.tensors import Array, DType, are_one_type, is_float


class Stream(NamedTuple):
    """An input or an anchor, of which one run moves `transfers` values."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    transfers: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Streams(NamedTuple):
    """What a run moves. Arrays may be given for `unused` and `weights` too, and are not read."""

    inputs: Mapping[str, Stream]
    anchors: Mapping[str, Stream]
    unused: Collection[str]
    """The inputs that nothing reads."""
    weights: Mapping[str, Stream]
    """What each initializer would be if it were streamed."""


def _contiguous(arrays: Mapping[str, Any], owner: str) -> dict[str, Array]:
    result = {name: np.asarray(array) for name, array in arrays.items()}
    for name, array in result.items():
        if not array.flags.c_contiguous:
            raise popart_exception(
                f"{owner} cannot use the array for {name!r}, which is not C-contiguous; "
                "pass numpy.ascontiguousarray(array)"
            )
    return result


def _check(stream: Stream, array: Array, written: bool) -> None:
    resized = not written and are_one_type(array.dtype, stream.dtype)
    if array.dtype != stream.dtype and not resized:
        raise popart_runtime_error(
            f"the array for {stream.name!r} has the type {array.dtype}, but the model's is "
            f"{stream.dtype}; convert it with astype"
        )
    if written and not array.flags.writeable:
        raise popart_runtime_error(f"the array for anchor {stream.name!r} is read-only")


def _wrong_count(stream: Stream, array: Array, transfers: int) -> str:
    return (
        f"the array for {stream.name!r} has {array.size} elements, but {transfers * stream.size} "
        f"are expected: {transfers} times the shape {list(stream.shape)}"
    )


class IStepIO(abc.ABC):
    _asserts = True

    def enableRuntimeAsserts(self, enable: bool) -> None:
        self._asserts = enable

    @abc.abstractmethod
    def _begin(self, streams: Streams, first_run: bool) -> None:
        """Raise whatever can be known before the run changes anything."""

    @abc.abstractmethod
    def _read(self, stream: Stream) -> Array:
        """The next value, which stays as it is until the micro-batch has run."""

    @abc.abstractmethod
    def _write(self, stream: Stream, value: Array) -> None: ...


class PyStepIO(IStepIO):
    """Reads from and fills the given arrays in C order.

    Without runtime asserts, an array may hold any number of micro-batches, and is gone round.
    """

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        self._arrays = _contiguous(inputs, "PyStepIO"), _contiguous(outputs, "PyStepIO")
        self._positions: dict[tuple[bool, str], int] = {}

    def _begin(self, streams: Streams, first_run: bool) -> None:
        for name, array in self._arrays[False].items():
            if name in streams.weights:
                weight = streams.weights[name]
                if self._asserts and array.size != weight.size * weight.transfers:
                    raise popart_runtime_error(_wrong_count(weight, array, weight.transfers))
            elif name in streams.unused:
                if first_run:
                    log.warning("input %r was optimised away, so its array is not read", name)
            else:
                self._check_known(name, streams.inputs, "input")
        self._check_arrays(streams.inputs, written=False)
        for name in self._arrays[True]:
            self._check_known(name, streams.anchors, "anchor")
        self._check_arrays(streams.anchors, written=True)

    def _check_known(self, name: str, streams: Mapping[str, Stream], what: str) -> None:
        if self._asserts and name not in streams:
            raise popart_runtime_error(f"{name!r} is no {what}; they are {list(streams)}")

    def _check_arrays(self, streams: Mapping[str, Stream], written: bool) -> None:
        arrays, what = self._arrays[written], "anchor" if written else "input"
        for name, stream in streams.items():
            if name not in arrays:
                raise popart_runtime_error(f"PyStepIO has no array for {what} {name!r}")
            array = arrays[name]
            _check(stream, array, written)
            whole = array.size and stream.size and array.size % stream.size == 0
            if array.size == stream.size * stream.transfers:
                # A run that failed has left it in the middle.
                self._positions[written, name] = 0
            elif self._asserts or not whole:
                raise popart_runtime_error(_wrong_count(stream, array, stream.transfers))

    def _next(self, stream: Stream, written: bool) -> Array:
        flat, key = self._arrays[written][stream.name].reshape(-1), (written, stream.name)
        start = self._positions.get(key, 0)
        start = start if start + stream.size <= flat.size else 0
        self._positions[key] = start + stream.size
        return flat[start : start + stream.size].reshape(stream.shape)

    def _read(self, stream: Stream) -> Array:
        return self._next(stream, False)

    def _write(self, stream: Stream, value: Array) -> None:
        self._next(stream, True)[...] = value


class PyStepIOCallback(IStepIO):
    """Asks for an array for each micro-batch and replica. Nothing is prefetched."""

    def __init__(
        self,
        input_callback: Callable[[str, bool], Any],
        input_complete_callback: Callable[[str], Any],
        output_callback: Callable[[str], Any],
        output_complete_callback: Callable[[str], Any],
    ) -> None:
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    def _begin(self, streams: Streams, first_run: bool) -> None:
        """Each array is checked as it arrives."""

    def _checked(self, stream: Stream, given: Any, written: bool) -> Array:
        if given is None or (written and not isinstance(given, np.ndarray)):
            raise popart_runtime_error(f"the callback returned no array for {stream.name!r}")
        (array,) = _contiguous({stream.name: given}, "PyStepIOCallback").values()
        _check(stream, array, written)
        if array.size < stream.size or (array.size > stream.size and self._asserts):
            raise popart_runtime_error(_wrong_count(stream, array, 1))
        return array.reshape(-1)[: stream.size].reshape(stream.shape)

    def _read(self, stream: Stream) -> Array:
        # The caller may refill its buffer for the next replica as soon as this one is complete.
        value = self._checked(stream, self._input(stream.name, False), False).copy()
        self._input_complete(stream.name)
        return value

    def _write(self, stream: Stream, value: Array) -> None:
        self._checked(stream, self._output(stream.name), True)[...] = value
        self._output_complete(stream.name)


class SyntheticIO(IStepIO):
    """Makes up the inputs, and drops the anchors."""

    def __init__(self, mode: SyntheticDataMode) -> None:
        self._mode = mode

    def _begin(self, streams: Streams, first_run: bool) -> None:
        """There are no arrays to check."""

    def _read(self, stream: Stream) -> Array:
        random = np.random.default_rng()
        if self._mode is SyntheticDataMode.RandomNormal and is_float(stream.dtype):
            return random.normal(size=stream.shape).astype(stream.dtype)
        if self._mode is SyntheticDataMode.RandomUniform and is_float(stream.dtype):
            return random.uniform(-1, 1, stream.shape).astype(stream.dtype)
        return np.zeros(stream.shape, stream.dtype)

    def _write(self, stream: Stream, value: Array) -> None:
        """Nothing reaches the host."""


class PyWeightsIO:
    """Arrays for any of the variables, to read the host's copy into or to write it from."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._arrays = _contiguous(weights, "PyWeightsIO")

    def _pairs(self, host: Mapping[str, Array]) -> dict[str, Array]:
        """Views of the arrays with the shapes that the variables have."""
        views = {}
        for name, array in self._arrays.items():
            if name not in host:
                raise popart_runtime_error(
                    f"{name!r} is no weight of the session; check it, or take it out of PyWeightsIO"
                )
            if array.nbytes != host[name].nbytes:
                raise popart_runtime_error(
                    f"the array for {name!r} has {array.nbytes} bytes, but the variable, "
                    f"{host[name].dtype}{list(host[name].shape)}, has {host[name].nbytes}"
                )
            if array.dtype != host[name].dtype:
                raise popart_runtime_error(
                    f"the array for {name!r} has the type {array.dtype}, but the variable's is "
                    f"{host[name].dtype}; convert it with astype"
                )
            views[name] = array.reshape(host[name].shape)
        return views
