"""`State`: tensors that pass from each run of a session to the next."""

from __future__ import annotations

import contextlib
import math
import mmap
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.errors import InputError
from benday.ir.dimensions import LARGEST_SYMBOL
from benday.ir.types import FLOAT32, is_whole
from benday.onnx_io.pairs import LENGTH, Pair
from benday.runtime import device_arrays
from benday.runtime.device_arrays import ARRAYS, DeviceArray
from benday.runtime.feeds import Interface, require_fed
from benday.runtime.pairing import chosen_pairs, first_shape
from benday.runtime.ports import dense

if TYPE_CHECKING:
    from benday.device import Accelerator
    from benday.ir.types import Array, DType
    from benday.runtime.rerun import Rerun

_FLOAT16 = np.dtype(np.float16)
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 * hasattr(mmap, "MADV_HUGEPAGE"))
"""Linux's flag, which Python names from 3.13 on."""


class State:
    """The values of some inputs for a session's next run. `InferenceSession.new_state` makes one.

    A tensor that grows is held either with room for `capacity` rows, which programs append to, or
    as the array that a program returned. Rows from `length` on mean nothing, so a run may write
    them before it is sure to succeed.
    """

    def __init__(
        self,
        interface: Interface,
        capacity: int,
        pairs: Mapping[str, str] | None,
        dtype: Any,
        accelerator: Accelerator[Any] | None = None,
    ) -> None:
        if not _is_count(capacity, LARGEST_SYMBOL) or capacity == 0:
            raise InputError(f"capacity cannot be {capacity!r}", "give a positive number of rows")
        self._interface, self._capacity = interface, int(capacity)
        self._accelerator = accelerator
        self._halves = _asks_for_halves(dtype)
        self._pairs = chosen_pairs(interface, pairs)
        self._growing = tuple(pair for pair in self._pairs if pair.axis is not None)
        self._replaced = tuple(pair for pair in self._pairs if pair.axis is None)
        paired = {name for pair in self._pairs for name in (pair.input, pair.output)}
        self._unpaired_inputs = [x.name for x in interface.inputs if x.name not in paired]
        self._unpaired_outputs = tuple(x.name for x in interface.outputs if x.name not in paired)
        self._lock = threading.Lock()
        self._length, self._has_room = 0, False
        self._values: dict[str, Any] = {}
        """With an accelerator, most are `DeviceArray`s, and all of those with room."""
        self._rerun: tuple[Hashable, Rerun] | None = None
        """The last call, if it appended in place, and what it fetched."""

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def length(self) -> int:
        """The rows of the tensors that grow; for a language model, its tokens so far."""
        return self._length

    def reset(self) -> None:
        """Start again, with any batch size."""
        with self._lock:
            self._roll_back(was_empty=True)

    def truncate(self, length: int) -> None:
        """Forget the rows from `length` on."""
        if not _is_count(length, self._length):
            hint = f"give a length from 0 to {self._length}"
            raise InputError(f"a state cannot be truncated to {length!r}", hint)
        if length == 0:
            self.reset()
            return
        with self._lock:
            lossy = [*self._replaced]
            lossy += [] if self._has_room else [x for x in self._growing if not x.keeps_rows]
            if lossy and length < self._length:
                raise InputError(
                    f"each run replaces {lossy[0].input!r}, so its earlier value is gone",
                    hint="keep a copy() of the state to go back to",
                )
            dropped, self._length = self._length - int(length), int(length)
            if self._has_room:
                self._clear_unused_rows()
                return
            for pair in self._growing:
                value = self._values[pair.input]
                kept = max(value.shape[_axis(pair)] - dropped, 0)
                self._values[pair.input] = _first_rows(pair, value, kept)

    def copy(self) -> State:
        """A state that goes on from here by itself."""
        with self._lock:
            twin = State.__new__(State)
            vars(twin).update(vars(self))
            twin._lock, twin._rerun = threading.Lock(), None
            twin._values = self._with_room() if self._has_room else dict(self._values)
            return twin

    __copy__ = copy

    def __deepcopy__(self, _: object) -> State:
        return self.copy()

    def arrays(self) -> dict[str, Array]:
        """Copies of what the next run would be fed, by the inputs' names. None before the first."""
        with self._lock:
            return {name: np.array(value) for name, value in self._without_room().items()}

    def __repr__(self) -> str:
        return f"<State of {len(self._pairs)} tensors, with {self._length} rows>"

    # A session calls these, with the lock held.

    def _begin(self, feeds: Mapping[str, Any], complete: bool) -> None:
        """If the state is empty, `feeds` may give its tensors' first values."""
        if complete:
            require_fed(self._unpaired_inputs, feeds)
        if not self._values:
            self._start(feeds)
        elif not self._values.keys().isdisjoint(feeds):
            name = next(name for name in feeds if name in self._values)
            raise InputError(f"the state feeds {name!r}", "leave it out, or reset() the state")

    def _can_append(self) -> bool:
        """Programs that append take one length for all tensors."""
        lengths = {self._rows_used(x) for x in self._growing if not x.fixed}
        return bool(self._growing) and lengths <= {self._length}

    def _feeds(self, feeds: dict[str, Any], in_place: bool) -> dict[str, Any]:
        if not in_place:
            return feeds | self._without_room()
        if not self._has_room:
            self._values, self._has_room = self._with_room(), True
        return self._changing(feeds) | self._values

    def _changing(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """What a program that appends in place is fed besides the tensors that it appends to."""
        values = {**feeds, LENGTH: np.array(self._length + 1)}
        for pair in self._replaced:
            values[pair.input] = self._values[pair.input]
        return values

    def _commit(self, results: Sequence[Array], in_place: bool) -> None:
        """`results` has the outputs of `_replaced`, then the new length or those of `_growing`."""
        values = self._values
        if self._replaced:
            values = values | {x.input: result for x, result in zip(self._replaced, results)}
        if in_place:
            length = int(results[-1])
        else:
            grown = dict(zip(self._growing, results[len(self._replaced) :], strict=True))
            values = values | {x.input: self._stored(x, result) for x, result in grown.items()}
            length = _longest(grown)
        self._require_room(length)
        self._values, self._length, self._has_room = values, length, in_place

    def _roll_back(self, was_empty: bool) -> None:
        self._rerun = None
        if was_empty:
            self._length, self._has_room, self._values = 0, False, {}
        elif self._has_room:
            self._clear_unused_rows()

    def _start(self, feeds: Mapping[str, Any]) -> None:
        values, fed = {}, {name: x.shape for name, x in feeds.items() if isinstance(x, ARRAYS)}
        for pair in self._pairs:
            if pair.input in feeds:
                values[pair] = self._stored(pair, np.array(feeds[pair.input]))
            else:
                shape = first_shape(self._interface, pair, self._capacity, fed)
                values[pair] = np.zeros(shape, self._dtype(pair))
        length = _longest({pair: values[pair] for pair in self._growing})
        self._require_room(length)
        self._values, self._length = {pair.input: x for pair, x in values.items()}, length

    def _require_room(self, length: int) -> None:
        if length > self._capacity:
            raise InputError(
                f"{length} rows are more than the state's capacity, {self._capacity}",
                hint="truncate the state, or make one with a larger capacity",
            )

    def _dtype(self, pair: Pair) -> DType | None:
        declared = self._interface.port(pair.input).dtype
        halved = self._halves and pair.axis is not None and declared == FLOAT32
        return _FLOAT16 if halved else declared

    def _stored(self, pair: Pair, value: Array) -> Array:
        if (dtype := self._dtype(pair)) is None or dtype == value.dtype:
            return value
        value = np.asarray(value)
        with np.errstate(over="ignore"):
            halves = value.astype(dtype)
        if (np.isinf(halves) != np.isinf(value)).any():
            raise InputError(
                f"{pair.output!r} holds a number beyond the range of float16",
                hint="make the state without dtype",
            )
        return halves

    def _rows_used(self, pair: Pair) -> int:
        extent: int = self._values[pair.input].shape[_axis(pair)]
        return self._length if self._has_room and not pair.fixed else extent

    def _used(self, pair: Pair) -> Any:
        value = self._values[pair.input]
        return (
            _first_rows(pair, value, self._length) if self._has_room and not pair.fixed else value
        )

    def _used_rows(self) -> dict[str, Array]:
        return self._values | {pair.input: self._used(pair) for pair in self._growing}

    def _without_room(self) -> dict[str, Array]:
        values = dict(self._values)
        for pair in self._growing if values else ():
            used, dtype = self._used(pair), self._interface.port(pair.input).dtype
            is_ready = isinstance(used, DeviceArray) and used.dtype == dtype
            values[pair.input] = used if is_ready else dense(np.asarray(used, dtype))
        return values

    def _with_room(self) -> dict[str, Array]:
        values = dict(self._values)
        for pair in self._growing:
            value, axis, used = self._values[pair.input], _axis(pair), self._rows_used(pair)
            shape = list(value.shape)
            shape[axis] = used if pair.fixed else self._capacity
            if self._accelerator is None:
                values[pair.input] = _untouched(shape, value.dtype)
                values[pair.input][_rows(pair, 0, used)] = value[_rows(pair, 0, used)]
                continue
            if not isinstance(value, DeviceArray):
                value = device_arrays.uploaded(self._accelerator, value)
            values[pair.input] = device_arrays.resized(value, axis, used, shape[axis])
        return values

    def _clear_unused_rows(self) -> None:
        """A model reads all of a tensor of fixed size."""
        for pair in self._growing:
            if pair.fixed and self._accelerator:
                device_arrays.clear_from(self._values[pair.input], _axis(pair), self._length)
            elif pair.fixed:
                self._values[pair.input][_rows(pair, self._length, None)] = 0


def _is_count(value: object, most: int) -> bool:
    return is_whole(value) and 0 <= int(value) <= most


def _asks_for_halves(dtype: Any) -> bool:
    name = getattr(dtype, "__name__", str(dtype))
    if name not in ("None", "float32", "float16"):
        raise InputError(f"a state's dtype cannot be {dtype!r}", 'give "float16", or None')
    return name == "float16"


def _axis(pair: Pair) -> int:
    assert pair.axis is not None
    return pair.axis


def _rows(pair: Pair, start: int, stop: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * _axis(pair), slice(start, stop))


def _first_rows(pair: Pair, value: Any, count: int) -> Any:
    """A view on the host, and a copy on a device."""
    if isinstance(value, DeviceArray):
        return device_arrays.resized(value, _axis(pair), count, count)
    return value[_rows(pair, 0, count)]


def _longest(values: Mapping[Pair, Array]) -> int:
    return max((x.shape[_axis(pair)] for pair, x in values.items() if not pair.fixed), default=0)


def _untouched(shape: Sequence[int], dtype: DType) -> Array:
    """Zeros that take memory only where they are written, in small pages."""
    size = math.prod(shape) * dtype.itemsize
    try:
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError):
        raise InputError(
            f"the system has no room for a tensor of the shape {list(shape)}",
            hint="make the state with a smaller capacity",
        ) from None
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(shape, dtype, pages)
